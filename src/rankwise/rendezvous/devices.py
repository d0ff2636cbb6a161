"""Which device and backend each rank gets. The choices are pure; only `survey` and `select` touch hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.messages import name_ranks, table

_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "mps": "gloo", "cpu": "gloo"}  # ROCm calls itself cuda.


class Hardware(NamedTuple):
    """What one process can see."""

    devices: Mapping[str, int]
    """How many devices of each kind."""
    backends: Sequence[str]


@dataclass(frozen=True)
class DeviceRequest:
    """What a rank wants, before it knows its neighbours."""

    kind: str
    backend: str
    index: int | None = None
    visible: Sequence[str] = ()
    """The UUIDs of its accelerators, by index. Indices say nothing: each task may see its own as 0."""


def choose_kind(device: torch.device | None, backend: str | None, hardware: Hardware) -> tuple[str, str]:
    """The kind of device and the backend, from what the user asked for and what is there."""
    present = [kind for kind in ("cuda", "xpu") if hardware.devices.get(kind)]
    kind = device.type if device is not None else next(iter(present), "cpu")
    if kind not in _BACKENDS:
        raise LaunchError(f"device={kind!r} is not supported. Choose one of {', '.join(_BACKENDS)}.")
    count = hardware.devices.get(kind, 0)
    if kind != "cpu" and count <= (device.index or 0 if device is not None else 0):
        raise LaunchError(f"device={str(device)!r} was asked for, but this process sees {count} of that kind.")
    if backend is None:
        return kind, _BACKENDS[kind] if _BACKENDS[kind] in hardware.backends else "gloo"
    for name in (part.rpartition(":")[2] for part in backend.split(",")):  # nccl, or cpu:gloo,cuda:nccl
        if name not in hardware.backends:
            have = ", ".join(hardware.backends) or "none"
            raise LaunchError(f"backend={backend!r} is not in this build of torch, which has: {have}.")
    if backend in ("nccl", "xccl") and backend != _BACKENDS[kind]:
        raise LaunchError(f"backend={backend!r} cannot work with the device {kind!r}. Use backend='gloo'.")
    return kind, backend


def assign(host: str, requests: Mapping[int, DeviceRequest]) -> dict[int, int | None]:
    """Each rank's device index on one host. `requests` is keyed by rank, in order of local rank."""
    indices: dict[int, int | None] = {}
    turns: dict[tuple[str, ...], int] = {}
    for rank, request in requests.items():
        # Ranks that see the same devices take them in turn. So a rank with its own gets index 0.
        turn = turns[tuple(request.visible)] = turns.get(tuple(request.visible), -1) + 1
        indices[rank] = (
            None if not request.visible else turn % len(request.visible) if request.index is None else request.index
        )
    taken = _taken(requests, indices)
    if len(set(taken.values())) < len(taken) and any(request.backend != "gloo" for request in requests.values()):
        rows = [(f"rank {rank}", f"{requests[rank].kind}:{indices[rank]}", uuid) for rank, uuid in taken.items()]
        raise LaunchError(
            f"Several ranks on {host} would use the same GPU.\n{table(rows, most=16)}\n"
            "Start one rank per GPU; if you make the group yourself, call torch.cuda.set_device first. "
            "To share GPUs on purpose, pass backend='gloo'."
        )
    return indices


def remarks(host: str, requests: Mapping[int, DeviceRequest], indices: Mapping[int, int | None]) -> dict[str, str]:
    """What is worth a notice about one host's GPUs, by topic."""
    seen = {uuid for request in requests.values() for uuid in request.visible}
    found = {}
    if idle := len(seen) - len(set(_taken(requests, indices).values())):
        found["idle"] = (
            f"{idle} of the {len(seen)} GPUs on {host} are idle. To use them, start one rank per GPU, "
            "as `rankwise run` does."
        )
    if len(seen) > 1 and all(len(request.visible) == 1 and request.backend == "nccl" for request in requests.values()):
        found["isolated"] = (
            f"{name_ranks(requests)} on {host} each see one GPU only. If nccl fails with 'invalid device "
            "ordinal', ask for GPUs per node instead of per task, or add --gpu-bind=none."
        )
    return found


def _taken(requests: Mapping[int, DeviceRequest], indices: Mapping[int, int | None]) -> dict[int, str]:
    return {rank: requests[rank].visible[index] for rank, index in indices.items() if index is not None}


def survey(device: torch.device | None = None) -> Hardware:
    """Count the devices, but only of the kind asked for: a CPU job must not wake CUDA."""
    kinds = ("cuda", "xpu") if device is None else {device.type} & {"cuda", "xpu", "mps"}
    backends = dist.Backend.backend_list if dist.is_available() else []
    return Hardware(
        {kind: torch.get_device_module(kind).device_count() for kind in kinds},
        [name for name in backends if name not in ("undefined", "fake") and dist.is_backend_available(name)],
    )


def make_request(device: torch.device | None, backend: str | None) -> DeviceRequest:
    hardware = survey(device)
    kind, backend = choose_kind(device, backend, hardware)
    if kind not in ("cuda", "xpu"):
        return DeviceRequest(kind, backend)
    module = torch.get_device_module(kind)
    visible = [_identity(module.get_device_properties(index), index) for index in range(hardware.devices[kind])]
    return DeviceRequest(kind, backend, device.index if device is not None else None, visible)


def _identity(properties: object, index: int) -> str:
    uuid = str(getattr(properties, "uuid", ""))
    if uuid.strip("0-"):
        return uuid
    # Some ROCm and XPU builds tell no UUID.
    bus = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    return f"device {index}" if None in bus else "pci " + ":".join(map(str, bus))


def select(device: torch.device) -> None:
    """Make the device current. Whatever used it before this would leave a context on GPU 0."""
    if device.index is not None:
        torch.get_device_module(device).set_device(device.index)
