"""Drop-ins for the `misc.py` or `utils.py` of DETR, BEiT, BLIP, SLIP and torchvision's references."""

import os
from typing import Any, TypeVar

import torch

import rankwise as rw
from rankwise.arguments import path_to_write
from rankwise.checkpoints.files import replacing
from rankwise.compat import (
    _collectives,
    _join,
    barrier,
    get_local_rank,
    get_local_size,
    get_rank,
    get_world_size,
    is_dist_avail_and_initialized,
    is_main_process,
    load_state_dict,
    setup_for_distributed,
)
from rankwise.compat._collectives import (
    all_gather_batch,
    all_gather_batch_with_grad,
    reduce_across_processes,
    reduce_dict,
    scaled_all_reduce,
)
from rankwise.compat._queries import master_only
from rankwise.compat.meters import MetricLogger, SmoothedValue

__all__ = [
    "MetricLogger",
    "SmoothedValue",
    "all_gather",
    "all_gather_batch",
    "all_gather_batch_with_grad",
    "all_reduce_mean",
    "barrier",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "init_distributed_mode",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "load_state_dict",
    "main_process",
    "reduce_across_processes",
    "reduce_dict",
    "save_on_master",
    "scaled_all_reduce",
    "setup_for_distributed",
]

Value = TypeVar("Value")

main_process = master_only


def init_distributed_mode(args: Any) -> None:
    """Join the job under any launcher, and mute `print` except on rank 0. It sets `args.distributed`, and with a
    launcher also `rank`, `world_size`, `gpu` and `dist_backend`. A process that runs alone gets no group.

    Every rank must call this.

    Raises:
        LaunchError: The job cannot start.
    """
    _join.join_as_detr(args)
    setup_for_distributed(is_main_process())


def all_gather(data: Value) -> list[Value]:
    """A list with each rank's object. Every rank must call this."""
    return _collectives.all_gather_objects(data)


def all_reduce_mean(x: float) -> float:
    """The mean of a number over the ranks. Every rank must call this."""
    if get_world_size() == 1:
        return x
    return rw.average_metrics({"x": x})["x"]


def save_on_master(*args: Any, **kwargs: Any) -> None:
    """`torch.save` on rank 0, with no barrier. A file is replaced atomically, so it is never half written."""
    if is_main_process():
        _save(*args, **kwargs)


def _save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    # A device or a pipe, such as /dev/null, must be written to, not replaced.
    if isinstance(f, str | os.PathLike) and (os.path.isfile(f) or not os.path.exists(f)):
        with replacing(path_to_write(f)) as draft, draft.open("wb") as file:
            torch.save(obj, file, *args, **kwargs)
    else:
        torch.save(obj, f, *args, **kwargs)
