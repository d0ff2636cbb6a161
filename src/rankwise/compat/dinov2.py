"""Drop-ins for DINOv2's `distributed` package."""

import os

import torch

import rankwise as rw
from rankwise.compat import _join, _queries, is_main_process, setup_for_distributed
from rankwise.compat.comm import get_local_rank, get_local_size

__all__ = [
    "enable",
    "get_global_rank",
    "get_global_size",
    "get_local_rank",
    "get_local_size",
    "is_enabled",
    "is_main_process",
]

is_enabled = _queries.is_dist_avail_and_initialized
get_global_rank = _queries.get_rank
get_global_size = _queries.get_world_size


def enable(*, set_cuda_current_device: bool = True, overwrite: bool = False, allow_nccl_timeout: bool = False) -> None:
    """Join the job, or make a group of one, and mute `print` except on rank 0. Every rank must call this.

    Args:
        set_cuda_current_device: If False, a GPU that the program has already selected is kept.
        overwrite: Not used.
        allow_nccl_timeout: Set TORCH_NCCL_ASYNC_ERROR_HANDLING to 1, unless it is set.

    Raises:
        RankwiseError: A default group exists already, or the job cannot start.
    """
    if is_enabled():
        raise rw.RankwiseError("Distributed mode has already been enabled. Call enable() once.")
    if allow_nccl_timeout:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    keeps_device = not set_cuda_current_device and torch.cuda.is_initialized()
    world = _join.join_with_group(device=_queries.dev() if keeps_device else None)
    setup_for_distributed(world.rank == 0)
