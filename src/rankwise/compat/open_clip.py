"""Drop-ins for open_clip's `distributed.py`."""

from typing import Any, TypeVar

import torch

import rankwise as rw
from rankwise.compat import _collectives, _join, get_world_size, is_rank_zero
from rankwise.compat._join import is_distributed_env, world_info_from_env
from rankwise.messages import notify
from rankwise.rendezvous.devices import refuse_to_miss_gpus

__all__ = [
    "all_gather_object",
    "broadcast_object",
    "init_distributed_device",
    "is_distributed_env",
    "is_global_master",
    "is_local_master",
    "is_master",
    "is_using_distributed",
    "world_info_from_env",
]

Value = TypeVar("Value")

is_master = _join.is_primary
is_global_master = is_rank_zero
is_local_master = _join.is_local_primary
is_using_distributed = is_distributed_env


def init_distributed_device(args: Any) -> torch.device:
    """Join the job. Every rank must call this. If there is no such device as `args.device`, the CPU is used.

    Args:
        args: It may have `device` (by default "cuda"), `dist_backend`, `dist_url` and `no_set_device_rank`. It gets
            `distributed`, `rank`, `world_size`, `local_rank`, and `device` as a string.

    Returns:
        This rank's device.
    """
    device = str(getattr(args, "device", None) or "cuda")
    if not torch.get_device_module(torch.device(device)).is_available():
        refuse_to_miss_gpus()
        if rw.is_main():
            notify(f"args.device is {device!r}, but this process sees no such device, so it runs on the CPU.")
        device = "cpu"
    return _join.join_on_device(args, device, names_index=not getattr(args, "no_set_device_rank", False))


def broadcast_object(args: Any, obj: Any, src: int = 0) -> Any:
    """The object of rank `src`, on every rank. Every rank must call this."""
    return obj if get_world_size() == 1 else rw.broadcast(obj, src)


def all_gather_object(args: Any, obj: Value, dst: int = 0) -> list[Value]:
    """A list with each rank's object. `dst` is not used. Every rank must call this."""
    return _collectives.all_gather_objects(obj)
