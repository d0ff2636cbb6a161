"""Drop-ins for the helpers that BasicSR, KAIR, OpenPCDet and Depth-Anything took from mmcv."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.compat import _join, _queries, get_rank, get_world_size, is_dist_avail_and_initialized
from rankwise.compat._collectives import gather_grad, reduce_loss_dict, reduce_sum
from rankwise.compat._queries import master_only
from rankwise.compat.comm import all_gather, gather

__all__ = [
    "all_gather",
    "gather_grad",
    "get_dist_info",
    "get_rank",
    "get_world_size",
    "init_dist",
    "init_dist_pytorch",
    "init_dist_slurm",
    "master_only",
    "merge_results_dist",
    "reduce_loss_dict",
    "reduce_sum",
    "setup_distributed",
]

Result = TypeVar("Result")

_DEPTH_ANYTHING_PORT = 10685


def init_dist(launcher: str, backend: str = "nccl", **kwargs: Any) -> None:
    """Join the job, and make "spawn" the start method if none is set. Every rank must call this.

    Args:
        launcher: "pytorch" or "slurm".
        backend: "nccl" becomes "gloo" if there is no GPU.
        **kwargs: Those of torch's `init_process_group`. With "slurm", also the `port` where the ranks meet.

    Raises:
        ValueError: `launcher` is something else.
    """
    if launcher not in ("pytorch", "slurm"):
        raise ValueError(f"launcher must be 'pytorch' or 'slurm', not {launcher!r}.")
    _join.prefer_spawn()
    port, timeout = kwargs.pop("port", None), kwargs.pop("timeout", None)
    if launcher == "slurm":
        _join.meet_at(port)
    if kwargs and not is_dist_avail_and_initialized():  # Only torch knows them, so it makes the group.
        if torch.cuda.device_count():
            torch.cuda.set_device(rw.local_rank() % torch.cuda.device_count())
        dist.init_process_group(_join.usable_backend(backend), timeout=timeout, **kwargs)
        rw.init(timeout=timeout)
    else:
        _join.join_with_group(backend, timeout=timeout)


def setup_distributed(backend: str = "nccl", port: str | int | None = None) -> tuple[int, int]:
    """Join the job. Every rank must call this.

    Args:
        backend: "nccl" becomes "gloo" if there is no GPU.
        port: Where the ranks of a Slurm step meet. By default MASTER_PORT, or else 10685.

    Returns:
        The rank and the world size.
    """
    if "SLURM_JOB_ID" in os.environ:
        _join.meet_at(port, _DEPTH_ANYTHING_PORT)
    world = _join.join_with_group(backend)
    return world.rank, world.size


def init_dist_slurm(tcp_port: str | int, local_rank: int | None, backend: str = "nccl") -> tuple[int, int]:
    """Join a Slurm step at `tcp_port`, and return the world size and the rank. Every rank must call this.

    `local_rank` is not used.
    """
    _join.meet_at(tcp_port)
    world = _join.join_with_group(backend)
    return world.size, world.rank


def init_dist_pytorch(tcp_port: str | int, local_rank: int | None, backend: str = "nccl") -> tuple[int, int]:
    """Join the job, and make "spawn" the start method if none is set. Every rank must call this.

    Args:
        tcp_port, local_rank: Not used: the launcher gives them.
        backend: "nccl" becomes "gloo" if there is no GPU.

    Returns:
        This node's number of GPUs, and the rank.
    """
    init_dist("pytorch", backend)
    return _gpus_per_node(), get_rank()


def get_dist_info(return_gpu_per_machine: bool = False) -> tuple[int, ...]:
    """The rank and the world size, and on request this node's number of GPUs, or with none its number of ranks."""
    rank, size = _queries.get_dist_info()
    return (rank, size, _gpus_per_node()) if return_gpu_per_machine else (rank, size)


def merge_results_dist(result_part: list[Result], size: int, tmpdir: object = None) -> list[Result] | None:
    """On rank 0, the first `size` results, one from each rank in turn. Every rank must call this.

    `tmpdir` is not used.
    """
    parts = gather(list(result_part))
    if not parts:
        return None
    merged = [part[turn] for turn in range(max(map(len, parts))) for part in parts if turn < len(part)]
    return merged[:size]


def _gpus_per_node() -> int:
    """Callers divide by it, so on the CPU each rank counts as one."""
    return torch.cuda.device_count() or (_queries.get_local_size() if is_dist_avail_and_initialized() else 1)
