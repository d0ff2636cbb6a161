"""Questions about the job, and what only one rank does."""

import builtins
import contextlib
import datetime
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.migration.references.marks import variant_of

_MORE_LAUNCHERS = "The drop-in knows more launchers."
_LOCAL_PROCESS_GROUP: Any = None
_LOCAL_RANK: Any = None
_LOCAL_WORLD_SIZE: Any = None


def is_initialized() -> bool:
    return dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def get_dist_info() -> Any:
    return get_rank(), get_world_size()


def get_dist_info_with_gpus(return_gpu_per_machine: bool = False) -> Any:
    return (*get_dist_info(), torch.cuda.device_count()) if return_gpu_per_machine else get_dist_info()


def local_rank() -> int:
    return rw.local_rank() if dist.is_initialized() else 0


def local_size() -> int:
    return rw.local_size() if dist.is_initialized() else 1


def launchers_local_rank() -> int:
    return rw.local_rank()


def launchers_local_size() -> int:
    return rw.local_size()


@variant_of("launchers_local_rank", "Before a group exists, the drop-in gives the launcher's number, and not 0.")
def groups_local_rank() -> int:
    return local_rank()


@variant_of("launchers_local_size", "Before a group exists, the drop-in gives the launcher's number, and not 1.")
def groups_local_size() -> int:
    return local_size()


@variant_of("launchers_local_size", "The drop-in counts this node's ranks, and does not read LOCAL_SIZE.")
def local_size_as_exported() -> int:
    return int(os.environ["LOCAL_SIZE"])


@variant_of("local_rank")
def local_rank_as_saved() -> Any:
    return _LOCAL_RANK


@variant_of("local_size")
def local_size_as_saved() -> Any:
    return _LOCAL_WORLD_SIZE


def create_local_process_group(num_workers_per_machine: Any = None) -> None:
    global _LOCAL_PROCESS_GROUP
    size = num_workers_per_machine
    if size is None:
        size = torch.cuda.device_count()
    assert get_world_size() % size == 0
    for node in range(get_world_size() // size):
        group = dist.new_group(list(range(node * size, (node + 1) * size)))
        if node == get_rank() // size:
            _LOCAL_PROCESS_GROUP = group


def get_local_process_group() -> Any:
    return _LOCAL_PROCESS_GROUP


def is_rank_zero(args: Any) -> Any:
    return args.rank == 0


def is_local_primary(args: Any) -> Any:
    return args.local_rank == 0


def is_primary(args: Any, local: bool = False) -> Any:
    return is_local_primary(args) if local else is_rank_zero(args)


def has_launcher() -> bool:
    return any(name in os.environ for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"))


def world_info_from_env() -> Any:
    return (rw.local_rank(), rw.rank(), rw.world_size()) if has_launcher() else (0, 0, 1)


def is_distributed_env() -> bool:
    return has_launcher() and rw.world_size() > 1


@variant_of("world_info_from_env", _MORE_LAUNCHERS)
def world_info_from_torchrun() -> Any:
    return world_info_from_env() if "RANK" in os.environ else (0, 0, 1)


@variant_of("is_distributed_env", _MORE_LAUNCHERS)
def is_distributed_by_torchrun() -> bool:
    return "RANK" in os.environ and is_distributed_env()


def dev() -> Any:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@variant_of("dev", 'The drop-in names the current GPU by its index, as in "cuda:0".')
def dev_without_index() -> Any:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def should_stop() -> bool:
    return False


def update_progress(cur: Any, total: Any) -> None:
    pass


def print0(*args: Any, **kwargs: Any) -> None:
    if is_main_process():
        print(*args, **kwargs)


def save_on_master(*args: Any, **kwargs: Any) -> None:
    if is_main_process():
        torch.save(*args, **kwargs)


def master_only(func: Any) -> Any:
    @functools.wraps(func)
    def on_rank_0(*args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs) if is_main_process() else None

    return on_rank_0


@contextlib.contextmanager
def wait_for_the_master(local_rank: Any = None) -> Iterator[None]:
    own = (rw.local_rank() if dist.is_initialized() else 0) if local_rank is None else local_rank
    if own > 0:
        dist.barrier()
    yield
    if own == 0 and dist.is_initialized():
        dist.barrier()


def setup_for_distributed(is_master: bool) -> None:
    original = builtins.print

    def muted(*args: Any, force: bool = False, **kwargs: Any) -> None:
        if is_master or force:
            original(*args, **kwargs)

    builtins.print = muted


def setup_with_time(is_master: bool) -> None:
    original = builtins.print

    def muted(*args: Any, force: bool = False, **kwargs: Any) -> None:
        if is_master or force or get_world_size() > 8:
            original(f"[{datetime.datetime.now().time()}] ", end="")
            original(*args, **kwargs)

    builtins.print = muted
