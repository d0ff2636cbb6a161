"""Drop-ins for the `misc.py` of MAE, MAR and CroCo: those of DETR, but printed lines start with the time of day."""

from typing import Any

from rankwise.compat import _join
from rankwise.compat._print import replace_print
from rankwise.compat.detr import (
    MetricLogger,
    SmoothedValue,
    all_gather,
    all_reduce_mean,
    barrier,
    get_rank,
    get_world_size,
    is_dist_avail_and_initialized,
    is_main_process,
    reduce_dict,
    save_on_master,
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

_MOST_RANKS_MUTED = 8


def init_distributed_mode(args: Any) -> None:
    """Join the job under any launcher, and call this module's `setup_for_distributed`. It sets `args.distributed`, and
    with a launcher also `rank`, `world_size`, `gpu` and `dist_backend`. A process that runs alone gets no group.

    Every rank must call this.
    """
    _join.join_as_detr(args)
    setup_for_distributed(is_main_process())


def setup_for_distributed(is_master: bool) -> None:
    """Make `print` start with the time of day. Up to 8 ranks, it is muted unless `is_master`."""
    replace_print(muted=not is_master and get_world_size() <= _MOST_RANKS_MUTED, shows_time=True)
