"""Drop-ins for EDM's `torch_utils/distributed.py`."""

from typing import Any

from rankwise.compat import _join, get_rank, get_world_size

__all__ = ["get_rank", "get_world_size", "init", "print0", "should_stop", "update_progress"]


def init() -> None:
    """Join the job, or make a group of one. Every rank must call this.

    Call the repo's own `training_stats.init_multiprocessing` after it.
    """
    _join.join_with_group()


def print0(*args: object, **kwargs: Any) -> None:
    """`print`, on rank 0 only."""
    if get_rank() == 0:
        print(*args, **kwargs)


def should_stop() -> bool:
    """Always False, as in EDM. `rankwise.StopSignal` tells when a job should stop."""
    return False


def update_progress(cur: float, total: float) -> None:
    """Do nothing, as in EDM."""
