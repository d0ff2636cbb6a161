"""torch's process groups and their backends."""

from __future__ import annotations

import ctypes
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwise.torch_internals import instances_of, optional


def accelerator_kind() -> str | None:
    """The kind of accelerator that this torch is built for, whether or not there is one."""
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6, without one
        return None
    return None if accelerator is None else accelerator.type


@optional("binding nccl to its device", lambda: True)
def should_bind_nccl() -> bool:
    """Whether to pass `device_id` for nccl.

    Up to 2.14, the ranks outside a new group then split nccl's communicator even if that group is for gloo, and hang;
    2.7.0 also hangs at random. Later versions look at the backend, and their new nccl guesses an unbound device.
    """
    return "requested_backend" in inspect.signature(dist.distributed_c10d._get_split_source).parameters


def mute_advice_to_bind() -> None:
    """Without `device_id`, torch's barrier warns that it takes the current device. `init` has selected that one."""
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context|No device id is provided")


def all_gather_single(output: torch.Tensor, own: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    # This name and the next changed in 2.13, where the old ones warn.
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, own, group=group)


def reduce_scatter_single(output: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(output, whole, group=group)


def _default_group_alone() -> list[dist.ProcessGroup]:
    return [dist.group.WORLD] if dist.is_initialized() and dist.group.WORLD else []


@optional("watching torch's groups other than the default one", _default_group_alone)
def all_groups() -> list[dist.ProcessGroup]:
    """The groups that this rank is a member of."""
    return [group for group in dist.distributed_c10d._world.pg_map.copy() if not isinstance(group, int)]


@optional("counting torch's collectives", lambda group: None)
def sequence_number(group: Any) -> int | None:
    """How many collectives this rank has started in a group or a backend. gloo counts sends and receives too."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # A backend that does not count.
        return None


@optional("looking into torch's backends", lambda group: {})
def backends_of(group: dist.ProcessGroup) -> dict[str, Any]:
    """By name. A group such as "cpu:gloo,cuda:nccl" has two."""
    backends = (group._get_backend(device) for device in group._device_types)
    unwrapped = (getattr(backend, "wrapped_pg", backend) for backend in backends)  # TORCH_DISTRIBUTED_DEBUG wraps them.
    return {backend.name(): backend for backend in unwrapped}


def is_nccl(backend_name: str) -> bool:
    return backend_name.startswith("nccl")  # From torch 2.15, "nccl" makes one that calls itself nccl2.


def nccl_counter(group: dist.ProcessGroup) -> Callable[[], int | None] | None:
    """A function that tells how many collectives this rank has started on the group's nccl, if it has one.

    nccl leaves sends and receives out of that count. gloo and xccl do not. The function keeps no group alive.
    """
    name = next(filter(is_nccl, backends_of(group)), None)
    reference = weakref.ref(group)

    def count() -> int | None:
        living = reference()
        return None if living is None else sequence_number(backends_of(living).get(name or "", living))

    return count if name else None


def nccl_backends() -> list[Any]:
    groups = all_groups() if dist.is_available() else ()
    return [backend for group in groups for name, backend in backends_of(group).items() if is_nccl(name)]


def nccl_error() -> str | None:
    """Why the watchdog has aborted one of this rank's groups, such as "TIMEOUT". torch 2.6 does not tell."""
    errors = (backend.get_error().name for backend in nccl_backends() if hasattr(backend, "get_error"))
    return next((name for name in errors if name != "SUCCESS"), None)


def splits_new_groups(group: dist.ProcessGroup) -> bool:
    """Whether each `new_group` would split this group's communicator, which takes all its ranks."""
    return group.bound_device_id is not None and should_bind_nccl()


def cuda_graphs() -> list[torch.cuda.CUDAGraph]:
    return instances_of(torch.cuda.CUDAGraph)


@optional("using a group's own timeout", lambda group: None)
def chosen_timeout(group: dist.ProcessGroup) -> float | None:
    """The group's timeout in seconds, unless it is the default of its backend."""
    backends = backends_of(group)
    timeouts = {backend.options._timeout for backend in backends.values() if hasattr(backend, "options")}
    has_only_nccl = all(map(is_nccl, backends))
    defaults = {dist.constants.default_pg_timeout, dist.constants.default_pg_nccl_timeout if has_only_nccl else None}
    return max((timeout.total_seconds() for timeout in timeouts - defaults), default=None)


def backend_for(group: dist.ProcessGroup | None, kind: str) -> str:
    """The backend that a group has for a kind of device, from such as "cpu:gloo,cuda:nccl"; else gloo."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((backend for device, _, backend in pairs if device == kind), "gloo")


def store_of(group: dist.ProcessGroup) -> dist.Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # torch 2.6 and 2.7


@optional("ending nccl's unfinished work", lambda: dist.destroy_process_group())
def abort_groups() -> None:
    """Destroy all groups without waiting for their work."""
    default: Any = dist.group.WORLD
    can_abort = torch.__version__ >= "2.7" or any(map(is_nccl, backends_of(default)))
    if can_abort:
        dist.distributed_c10d._abort_process_group(default)
    else:
        dist.destroy_process_group()


def never_destroy(more: object) -> None:
    """In a forked child. gloo's destructors would wait for the parent's threads, and unhook its sockets."""
    keep_forever((more, all_groups()))


def keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
