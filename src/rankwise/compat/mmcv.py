"""Drop-ins for the helpers that BasicSR, KAIR, OpenPCDet and Depth-Anything took from mmcv."""

import os
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.compat import get_rank, get_world_size, is_dist_avail_and_initialized, joining, queries
from rankwise.compat.comm import all_gather, gather
from rankwise.compat.queries import master_only
from rankwise.compat.reductions import gather_grad, reduce_loss_dict, reduce_sum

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
    """Join the job, and make "spawn" the start method if none is set.

    With "slurm", `kwargs` may have a `port`. With "pytorch", they are those of torch's `init_process_group`.
    """
    if launcher not in ("pytorch", "slurm"):
        raise ValueError(f"launcher must be 'pytorch' or 'slurm', not {launcher!r}.")
    joining.prefer_spawn()
    port, timeout = kwargs.pop("port", None), kwargs.pop("timeout", None)
    if launcher == "slurm":
        joining.meet_at(port)
    if kwargs and not is_dist_avail_and_initialized():  # Only torch knows them, so it makes the group.
        if torch.cuda.device_count():
            torch.cuda.set_device(rw.local_rank() % torch.cuda.device_count())
        dist.init_process_group(joining.usable_backend(backend), timeout=timeout, **kwargs)
        rw.init(timeout=timeout)
    else:
        joining.join_with_group(backend, timeout=timeout)


def setup_distributed(backend: str = "nccl", port: str | int | None = None) -> tuple[int, int]:
    """Join the job, and return the rank and the size. A Slurm step meets at `port`, else MASTER_PORT, else 10685."""
    if "SLURM_JOB_ID" in os.environ:
        joining.meet_at(port, _DEPTH_ANYTHING_PORT)
    world = joining.join_with_group(backend)
    return world.rank, world.size


def init_dist_slurm(tcp_port: str | int, local_rank: int | None, backend: str = "nccl") -> tuple[int, int]:
    """Join a Slurm step at `tcp_port`, and return the size and the rank. The launcher gives the local rank."""
    joining.meet_at(tcp_port)
    world = joining.join_with_group(backend)
    return world.size, world.rank


def init_dist_pytorch(tcp_port: str | int, local_rank: int | None, backend: str = "nccl") -> tuple[int, int]:
    """Join the job, and return this node's number of GPUs and the rank. The launcher gives port and local rank."""
    init_dist("pytorch", backend)
    return _gpus_per_node(), get_rank()


def get_dist_info(return_gpu_per_machine: bool = False) -> tuple[int, ...]:
    """The rank and the world size, and on request this node's number of GPUs."""
    rank, size = queries.get_dist_info()
    return (rank, size, _gpus_per_node()) if return_gpu_per_machine else (rank, size)


def merge_results_dist(result_part: list[Result], size: int, tmpdir: object = None) -> list[Result] | None:
    """On rank 0, the first `size` of all results, taking one from each rank in turn. Elsewhere None.

    It needs no shared folder, so `tmpdir` is left alone.
    """
    parts = gather(list(result_part))
    if not parts:
        return None
    merged = [part[turn] for turn in range(max(map(len, parts))) for part in parts if turn < len(part)]
    return merged[:size]


def _gpus_per_node() -> int:
    """Callers divide by it, so on the CPU each rank counts as one."""
    return torch.cuda.device_count() or (queries.get_local_size() if is_dist_avail_and_initialized() else 1)
