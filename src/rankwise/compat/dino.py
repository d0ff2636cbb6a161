"""Drop-ins for DINO's `utils.py`: those of DETR, but a lone process has a group too, and meters show six decimals."""

from typing import Any

from rankwise.compat import _join, meters
from rankwise.compat._join import set_fields
from rankwise.compat.detr import (
    all_gather,
    all_reduce_mean,
    barrier,
    get_rank,
    get_world_size,
    is_dist_avail_and_initialized,
    is_main_process,
    reduce_dict,
    save_on_master,
    setup_for_distributed,
)

__all__ = [
    "MetricLogger",
    "SmoothedValue",
    "all_gather",
    "all_reduce_mean",
    "barrier",
    "get_rank",
    "get_world_size",
    "init_distributed_mode",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "reduce_dict",
    "save_on_master",
    "setup_for_distributed",
]


def init_distributed_mode(args: Any) -> None:
    """Join the job, or make a group of one, and mute `print` except on rank 0. Every rank must call this.

    Args:
        args: It may have `rank`, `world_size`, `dist_url`, `device` and `dist_on_itp`. It gets `rank`, `world_size`
            and `gpu`.

    Raises:
        LaunchError: The job cannot start.
    """
    world, _ = _join.join(_join.read_request(args), getattr(args, "device", None), always_group=True)
    set_fields(args, rank=world.rank, world_size=world.size, gpu=_join.gpu_index(world))
    setup_for_distributed(world.rank == 0)


class SmoothedValue(meters.SmoothedValue):
    """A series of numbers, with statistics over the latest ones and the average of all. It shows six decimals."""

    _decimals = 6


class MetricLogger(meters.MetricLogger):
    """SmoothedValues by name, in `meters` and as attributes. They show six decimals."""

    _meter_class = SmoothedValue
