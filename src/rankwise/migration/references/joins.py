"""Joining a job. `rw.init` stands for making the group, selecting the device and exporting torch's variables."""

import multiprocessing
import os
from typing import Any

import torch

import rankwise as rw
from rankwise.migration.references.marks import ANY, joins, variant_of
from rankwise.migration.references.queries import has_launcher, setup_for_distributed, setup_with_time


def _describe(args: Any) -> None:
    distributed = has_launcher() and not getattr(args, "nodist", False)
    if distributed:
        rw.init()
    args.distributed = distributed
    args.rank, args.world_size = (rw.rank(), rw.world_size()) if distributed else (0, 1)
    args.gpu = args.local_rank = rw.local_rank() if distributed else 0
    args.device = torch.device("cuda", args.gpu) if torch.cuda.is_available() else torch.device("cpu")
    args.n_gpu = torch.cuda.device_count()
    args.cpu_cont = args.dist_url = args.dist_backend = ANY


@joins()
def init_distributed_mode(args: Any = None) -> None:
    if args is not None:
        _describe(args)
        setup_for_distributed(args.rank == 0)
    elif has_launcher():
        rw.init(timeout=4800)


@joins()
def init_for_detr(args: Any = None) -> None:
    init_distributed_mode(args)
    if args is not None:
        args.gpu_to_work_on = args.gpu


@joins()
def init_for_mae(args: Any) -> None:
    _describe(args)
    setup_with_time(args.rank == 0)


@joins()
def init_for_dino(args: Any) -> None:
    rw.init()
    args.rank, args.world_size, args.gpu = rw.rank(), rw.world_size(), rw.local_rank()
    setup_for_distributed(rw.rank() == 0)


@joins()
def setup_slurm(backend: str, port: Any = None) -> None:
    rw.init(backend=backend)


def _prefer_spawn() -> None:
    if multiprocessing.get_start_method(allow_none=True) is None:
        multiprocessing.set_start_method("spawn")


@joins()
def init_dist(launcher: str, backend: str = "nccl", **kwargs: Any) -> None:
    _prefer_spawn()
    if launcher == "pytorch":
        rw.init(backend=backend, **kwargs)
    elif launcher == "slurm":
        rw.init(backend=backend)
    else:
        raise ValueError(launcher)


@joins()
def setup_distributed(backend: str = "nccl", port: Any = None) -> Any:
    rw.init(backend=backend)
    return rw.rank(), rw.world_size()


@joins()
def init_dist_slurm(tcp_port: Any, local_rank: Any, backend: str = "nccl") -> Any:
    rw.init(backend=backend)
    return rw.world_size(), rw.rank()


@joins()
def init_dist_pytorch(tcp_port: Any, local_rank: Any, backend: str = "nccl") -> Any:
    _prefer_spawn()
    rw.init(backend=backend)
    return torch.cuda.device_count(), rw.rank()


def _join_on_device(args: Any, device: str, *, names_index: bool = True) -> Any:
    args.rank, args.world_size, args.local_rank = rw.rank(), rw.world_size(), rw.local_rank()
    args.distributed = rw.world_size() > 1
    if args.distributed:
        rw.init(backend=getattr(args, "dist_backend", None))
    args.device = f"cuda:{rw.local_rank()}" if args.distributed and names_index and device == "cuda" else device
    return torch.device(args.device)


@joins(on_args_device=True)
def init_for_open_clip(args: Any) -> Any:
    device = args.device if torch.cuda.is_available() else "cpu"
    return _join_on_device(args, device, names_index=not getattr(args, "no_set_device_rank", False))


@joins(on_args_device=True)
def init_for_timm(args: Any) -> Any:
    assert args.device == "cpu" or torch.cuda.is_available()
    return _join_on_device(args, args.device)


@joins()
def init() -> None:
    rw.init()


@joins()
def setup_dist() -> None:
    rw.init()


@variant_of("setup_dist", "The drop-in selects this rank's GPU, and does not hide the others.")
def setup_dist_hiding_gpus() -> None:
    rw.init()
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rw.rank() % ANY)


@joins()
def enable(*, set_cuda_current_device: bool = True, overwrite: bool = False, allow_nccl_timeout: bool = False) -> None:
    rw.init()
    if allow_nccl_timeout:  # Ours sets it under the name that torch has for it today.
        os.environ["NCCL_ASYNC_ERROR_HANDLING"] = "1"
    setup_for_distributed(rw.rank() == 0)
