"""Which device and backend each rank gets. The choices are pure; the functions from `survey` on look at hardware."""

import contextlib
import os
import re
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError, passing
from rankwise.messages import name_ranks, summarize, table
from rankwise.torch_internals.groups import accelerator_kind

_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "mps": "gloo", "cpu": "gloo"}  # ROCm calls itself cuda.
UNNUMBERED = ("cpu", "mps")
HOW_TO_SEE_GPUS = "Check the driver and that this build of torch is for GPUs, or set RANKWISE_DEVICE=cpu."
_NO_UUID = ("", "5858")  # Without the zeros. An AMD card with no unique id gives "XX" in hex.


class Hardware(NamedTuple):
    """What one process can see."""

    devices: Mapping[str, int]
    """How many devices of each kind, the preferred kind first."""
    backends: Sequence[str]
    default_backends: Mapping[str, str] = _BACKENDS
    """The usual backend for each kind of device that torch knows."""


@dataclass(frozen=True)
class DeviceRequest:
    """What a rank wants, before it knows its neighbours."""

    kind: str
    backend: str
    index: int | None = None
    visible: Sequence[str] = ()
    """The UUIDs of its accelerators, by index. Indices say nothing: each task may see its own as 0."""
    may_share: bool = False


def choose_kind(device: torch.device | None, backend: str | None, hardware: Hardware) -> tuple[str, str]:
    """The kind of device and the backend, from what the user asked for and what is there."""
    present = [kind for kind, count in hardware.devices.items() if count and kind not in UNNUMBERED]
    defaults = hardware.default_backends
    kind = device.type if device is not None else next(iter(present), "cpu")
    if kind not in defaults:
        raise LaunchError(
            f"device={kind!r} is not supported. Choose one of {', '.join(defaults)}, or first import the package "
            "that makes it torch's accelerator."
        )
    count = hardware.devices.get(kind, 0)
    index = 0 if device is None else device.index or 0
    if kind != "cpu" and index >= count:
        raise LaunchError(
            f"device={str(device)!r} was asked for, but this process sees {count} of that kind. "
            "Check which devices the job was given, or choose another."
        )
    if backend is None:
        return kind, defaults[kind] if defaults[kind] in hardware.backends else "gloo"
    for name in _names_in(backend):
        if name not in hardware.backends:
            have = ", ".join(hardware.backends) or "none"
            raise LaunchError(f"backend={backend!r} is not in this build of torch, which has: {have}.")
    if backend.startswith(("nccl", "xccl")) and not backend.startswith(defaults[kind]):
        raise LaunchError(f"backend={backend!r} cannot work with the device {kind!r}. Use backend='gloo'.")
    return kind, backend


def _names_in(backend: str) -> list[str]:
    """Takes the backends' names from "nccl", or from "cpu:gloo,cuda:nccl"."""
    return [part.rpartition(":")[2] for part in backend.split(",")]


def assign(host: str, requests: Mapping[int, DeviceRequest]) -> dict[int, int | None]:
    """Each rank's device index on one host. `requests` is keyed by rank, in order of local rank."""
    indices: dict[int, int | None] = {}
    earlier_ranks: Counter[tuple[str, ...]] = Counter()
    for rank, request in requests.items():
        visible = tuple(request.visible)
        if not visible:
            indices[rank] = None
        elif request.index is not None:
            indices[rank] = request.index
        else:  # Ranks that see the same devices take them in turn. So a rank with its own gets index 0.
            indices[rank] = earlier_ranks[visible] % len(visible)
        earlier_ranks[visible] += 1
    taken = _taken(requests, indices)
    can_share = all(each.backend == "gloo" or (each.may_share and "nccl" in each.backend) for each in requests.values())
    if are_shared(requests, indices) and not can_share:
        rows = [(f"rank {rank}", f"{requests[rank].kind}:{indices[rank]}", uuid) for rank, uuid in taken.items()]
        raise LaunchError(
            f"Several ranks on {host} would use the same GPU.\n{table(rows, most=16)}\n"
            "Start one rank per GPU; if you make the group yourself, call torch.cuda.set_device first. "
            "To share a GPU for debugging, use `rankwise run --share-gpu`, set RANKWISE_SHARE_GPU=1, or pass "
            "backend='gloo'."
        )
    return indices


def are_shared(requests: Mapping[int, DeviceRequest], indices: Mapping[int, int | None]) -> bool:
    """Whether two ranks of one host have the same GPU."""
    taken = _taken(requests, indices)
    return len(set(taken.values())) < len(taken)


def remarks(host: str, requests: Mapping[int, DeviceRequest], indices: Mapping[int, int | None]) -> dict[str, str]:
    """What is worth a notice about one host's GPUs, by topic."""
    seen = {uuid for request in requests.values() for uuid in request.visible}
    found = {}
    if idle := len(seen) - len(set(_taken(requests, indices).values())):
        found["idle"] = (
            f"{idle} of the {len(seen)} GPUs on {host} are idle. To use them, start one rank per GPU, "
            "as `rankwise run` does."
        )
    if len(seen) > 1 and all(len(each.visible) == 1 and "nccl" in each.backend for each in requests.values()):
        found["isolated"] = (
            f"{name_ranks(requests)} on {host} each see one GPU only. If nccl fails with 'invalid device "
            "ordinal', ask for GPUs per node instead of per task, or add --gpu-bind=none."
        )
    return found


def are_gpus_given(env: Mapping[str, str]) -> bool:
    """CUDA takes an index or a UUID. Any other word hides the GPUs, such as -1 or Slurm's NoDevFiles."""
    return bool(re.match(r"\s*(\d|GPU-|MIG-)", env.get("CUDA_VISIBLE_DEVICES", "")))


def refuse_to_miss_gpus() -> None:
    """For a process that is about to fall back on the CPU."""
    if are_gpus_given(os.environ) and os.environ.get("RANKWISE_DEVICE", "").strip().lower() != "cpu":
        raise LaunchError(
            f"CUDA_VISIBLE_DEVICES gives GPUs to this process on {socket.gethostname()}, but torch sees none, so it "
            f"would train on the CPU. {HOW_TO_SEE_GPUS}"
        )


def _taken(requests: Mapping[int, DeviceRequest], indices: Mapping[int, int | None]) -> dict[int, str]:
    return {rank: requests[rank].visible[index] for rank, index in indices.items() if index is not None}


def survey(device: torch.device | None = None, backend: str | None = None) -> Hardware:
    """Count the devices, but only of the kind asked for: a CPU job must not start CUDA."""
    asked = None if device is None else device.type
    known = [] if asked == "cpu" else [*filter(None, [accelerator_kind(), "cuda", "xpu", "mps"])]
    kinds = [kind for kind in known if kind == asked] if asked else [kind for kind in known if kind != "mps"]
    # torch lists some backends only once it has been asked for them.
    backends = dict.fromkeys(
        [*dist.Backend.backend_list, *(_names_in(backend) if backend else ())] if dist.is_available() else ()
    )
    return Hardware(
        {kind: torch.get_device_module(kind).device_count() for kind in kinds},
        [name for name in backends if name not in ("undefined", "fake") and dist.is_backend_available(name)],
        {kind: _torchs_backend(kind) for kind in kinds} | _BACKENDS,
    )


def _torchs_backend(kind: str) -> str:
    with contextlib.suppress(AttributeError, ValueError):  # No torch.distributed, or no backend for that kind.
        return dist.get_default_backend_for_device(kind)
    return "gloo"


def make_request(device: torch.device | None, backend: str | None, *, may_share: bool = False) -> DeviceRequest:
    hardware = survey(device, backend)
    kind, backend = choose_kind(device, backend, hardware)
    if kind in UNNUMBERED:
        if device is None:
            refuse_to_miss_gpus()
        return DeviceRequest(kind, backend)
    visible = identities(_properties(kind, hardware.devices[kind]))
    choose_kind(device, backend, hardware._replace(devices={kind: len(visible)}))  # There may be fewer than counted.
    return DeviceRequest(kind, backend, device.index if device is not None else None, visible, may_share)


def _properties(kind: str, count: int) -> list[object]:
    """Of the devices that really work. The count comes from the driver's tools, which need not agree."""
    module, found = torch.get_device_module(kind), []
    for index in range(count):
        try:
            found.append(module.get_device_properties(index) if hasattr(module, "get_device_properties") else None)
        except Exception as error:
            if found:  # Under MIG, NVML counts the host's cards, but CUDA shows one instance.
                break
            failure = LaunchError(
                f"torch counts {count} {kind} device(s) on {socket.gethostname()}, but cannot start them: "
                f"{summarize(error)}\nCheck the driver on that host. To run on the CPU, set RANKWISE_DEVICE=cpu."
            )
            raise passing(failure) from None  # A killed rank may still hold one.
    return found


def identities(devices: Sequence[object]) -> list[str]:
    """What tells each device from the host's others, from their properties."""
    uuids = [str(getattr(properties, "uuid", "")) for properties in devices]
    found = []
    for index, (uuid, properties) in enumerate(zip(uuids, devices, strict=True)):
        address = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
        if uuid.strip("0-") not in _NO_UUID and uuids.count(uuid) == 1:
            found.append(uuid)
        else:
            found.append(f"device {index}" if None in address else "pci " + ":".join(map(str, address)))
    return found


def name_of(device: torch.device) -> str | None:
    """The device's product name, such as "NVIDIA H100 80GB HBM3"."""
    if device.index is None:
        return None
    return getattr(_properties(device.type, device.index + 1)[-1], "name", None)


def sharing_variables(rank: int, node_count: int, env: Mapping[str, str]) -> dict[str, str]:
    """What lets nccl run several ranks on one GPU. It refuses that only on one host, so each rank claims to be its own.

    The ranks then talk over sockets. What the user has set is kept, but for the host's id.
    """
    settings = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    settings |= dict.fromkeys(["NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_CUMEM_HOST_ENABLE"], "0")
    if node_count == 1:
        settings["NCCL_SOCKET_IFNAME"] = "lo"
    return {name: value for name, value in settings.items() if name not in env} | {"NCCL_HOSTID": f"rank-{rank}"}


def select(device: torch.device) -> None:
    """Make the device current. Whatever used it before this would leave a context on GPU 0."""
    if device.index is not None:
        torch.get_device_module(device).set_device(device.index)
