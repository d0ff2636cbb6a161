"""Which device and backend each rank gets. The choices are pure; only `survey` and `select` touch hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.messages import name_ranks, table

_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "mps": "gloo", "cpu": "gloo"}  # ROCm calls itself cuda.


class Machine(NamedTuple):
    """What one process can see."""

    devices: Mapping[str, int]
    """How many devices of each kind."""
    backends: Sequence[str]


@dataclass(frozen=True)
class Wish:
    """What a rank wants, before it knows its neighbours."""

    kind: str
    backend: str
    index: int | None = None
    visible: Sequence[str] = ()
    """The UUIDs of its accelerators, by index. Indices say nothing: each task may see its own as 0."""


def choose_kind(device: torch.device | None, backend: str | None, machine: Machine) -> tuple[str, str]:
    """The kind of device and the backend, from what the user asked for and what is there."""
    present = [kind for kind in ("cuda", "xpu") if machine.devices.get(kind)]
    kind = device.type if device is not None else next(iter(present), "cpu")
    if kind not in _BACKENDS:
        raise LaunchError(f"device={kind!r} is not supported. Choose one of {', '.join(_BACKENDS)}.")
    count = machine.devices.get(kind, 0)
    if kind != "cpu" and count <= (device.index or 0 if device is not None else 0):
        raise LaunchError(f"device={str(device)!r} was asked for, but this process sees {count} of that kind.")
    if backend is None:
        return kind, _BACKENDS[kind] if _BACKENDS[kind] in machine.backends else "gloo"
    for name in (part.rpartition(":")[2] for part in backend.split(",")):  # nccl, or cpu:gloo,cuda:nccl
        if name not in machine.backends:
            have = ", ".join(machine.backends) or "none"
            raise LaunchError(f"backend={backend!r} is not in this build of torch, which has: {have}.")
    if backend in ("nccl", "xccl") and backend != _BACKENDS[kind]:
        raise LaunchError(f"backend={backend!r} cannot work with the device {kind!r}. Use backend='gloo'.")
    return kind, backend


def assign(host: str, wishes: Mapping[int, Wish]) -> dict[int, int | None]:
    """Each rank's device index on one host. `wishes` is keyed by rank, in order of local rank."""
    indices: dict[int, int | None] = {}
    turns: dict[tuple[str, ...], int] = {}
    for rank, wish in wishes.items():
        # Ranks that see the same devices take them in turn. So a rank with its own gets index 0.
        turn = turns[tuple(wish.visible)] = turns.get(tuple(wish.visible), -1) + 1
        indices[rank] = None if not wish.visible else turn % len(wish.visible) if wish.index is None else wish.index
    taken = _taken(wishes, indices)
    if len(set(taken.values())) < len(taken) and any(wish.backend != "gloo" for wish in wishes.values()):
        rows = [(f"rank {rank}", f"{wishes[rank].kind}:{indices[rank]}", uuid) for rank, uuid in taken.items()]
        raise LaunchError(
            f"Several ranks on {host} would use the same GPU.\n{table(rows, most=16)}\n"
            "Start one rank per GPU; if you make the group yourself, call torch.cuda.set_device first. "
            "To share GPUs on purpose, pass backend='gloo'."
        )
    return indices


def remarks(host: str, wishes: Mapping[int, Wish], indices: Mapping[int, int | None]) -> dict[str, str]:
    """What is worth a notice about one host's GPUs, by topic."""
    seen = {uuid for wish in wishes.values() for uuid in wish.visible}
    found = {}
    if idle := len(seen) - len(set(_taken(wishes, indices).values())):
        found["idle"] = (
            f"{idle} of the {len(seen)} GPUs on {host} are idle. To use them, start one rank per GPU, "
            "as `rankwise run` does."
        )
    if len(seen) > 1 and all(len(wish.visible) == 1 and wish.backend == "nccl" for wish in wishes.values()):
        found["isolated"] = (
            f"{name_ranks(wishes)} on {host} each see one GPU only. If nccl fails with 'invalid device "
            "ordinal', ask for GPUs per node instead of per task, or add --gpu-bind=none."
        )
    return found


def _taken(wishes: Mapping[int, Wish], indices: Mapping[int, int | None]) -> dict[int, str]:
    return {rank: wishes[rank].visible[index] for rank, index in indices.items() if index is not None}


def survey(device: torch.device | None = None) -> Machine:
    """Count the devices, but only of the kind asked for: a CPU job must not wake CUDA."""
    kinds = ("cuda", "xpu") if device is None else {device.type} & {"cuda", "xpu", "mps"}
    backends = dist.Backend.backend_list if dist.is_available() else []
    return Machine(
        {kind: torch.get_device_module(kind).device_count() for kind in kinds},
        [name for name in backends if name not in ("undefined", "fake") and dist.is_backend_available(name)],
    )


def make_wish(device: torch.device | None, backend: str | None) -> Wish:
    machine = survey(device)
    kind, backend = choose_kind(device, backend, machine)
    if kind not in ("cuda", "xpu"):
        return Wish(kind, backend)
    module = torch.get_device_module(kind)
    visible = [_identity(module.get_device_properties(index), index) for index in range(machine.devices[kind])]
    return Wish(kind, backend, device.index if device is not None else None, visible)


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
