"""Drop-ins for the `comm.py` of detectron2, maskrcnn-benchmark, YOLOX, LoFTR, stylegan2-pytorch and UniDepth."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch.distributed as dist

import rankwise as rw
from rankwise.collectives.dispatch import Group
from rankwise.compat import (
    _collectives,
    _queries,
    barrier,
    get_dist_info,
    get_rank,
    get_world_size,
    is_dist_avail_and_initialized,
    is_main_process,
    is_rank_zero,
    setup_slurm,
    sync_string_across_gpus,
    sync_tensor_across_gpus,
)
from rankwise.compat._collectives import gather_grad, reduce_dict, reduce_loss_dict, reduce_sum

__all__ = [
    "all_gather",
    "barrier",
    "create_local_process_group",
    "gather",
    "gather_grad",
    "get_dist_info",
    "get_local_process_group",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "is_dist_avail_and_initialized",
    "is_main_process",
    "is_rank_zero",
    "reduce_dict",
    "reduce_loss_dict",
    "reduce_sum",
    "setup_slurm",
    "shared_random_seed",
    "sync_string_across_gpus",
    "sync_tensor_across_gpus",
    "synchronize",
    "wait_for_the_master",
]

Value = TypeVar("Value")

_LOCAL_PROCESS_GROUP: dist.ProcessGroup | None = None  # Under the copies' name, since YOLOX's launcher assigns it.
_made_for: tuple[Group | None, int | None] | None = None  # The default group and the argument of the last call.

synchronize = barrier


def all_gather(data: Value, group: Group | None = None) -> list[Value]:
    """A list with each rank's object. Every rank of the group must call this."""
    return _collectives.all_gather_objects(data, group)


def gather(data: Value, dst: int = 0, group: Group | None = None) -> list[Value]:
    """A list with each rank's object on `dst`, and an empty one elsewhere. Every rank of the group must call this."""
    if get_world_size() == 1 or rw.world_size(group) == 1:
        return [data]
    return rw.gather_object(data, dst, group=group) or []


def shared_random_seed() -> int:
    """Draw a number below 2**31 from NumPy's global generator, and return rank 0's. Every rank must call this."""
    own = np.random.randint(2**31)
    return own if get_world_size() == 1 else int(rw.broadcast(own))


def create_local_process_group(num_workers_per_machine: int | None = None) -> None:
    """Make a group for each node. Every rank must call this. Without a default group it does nothing.

    Args:
        num_workers_per_machine: The number of consecutive ranks in a group. By default, those that share a host.
    """
    global _LOCAL_PROCESS_GROUP, _made_for
    if not is_dist_avail_and_initialized() or _made_for == (dist.group.WORLD, num_workers_per_machine):
        return
    if num_workers_per_machine is None:
        rw.init()  # It adopts a group that the program has made, and finds out who shares this host.
        _LOCAL_PROCESS_GROUP = rw.node_group()
    else:  # Not `rw.init`: detectron2 selects the device only after this call.
        _LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(num_workers_per_machine)
    _made_for = (dist.group.WORLD, num_workers_per_machine)


def get_local_process_group() -> dist.ProcessGroup:
    """This node's group, once `create_local_process_group` has made it."""
    if _LOCAL_PROCESS_GROUP is None:
        raise rw.RankwiseError("This node has no group yet. Join the job, and call create_local_process_group().")
    return _LOCAL_PROCESS_GROUP


def get_local_rank() -> int:
    """This process's index on its node; 0 without a default group."""
    if not is_dist_avail_and_initialized():
        return 0
    return _queries.get_local_rank() if _LOCAL_PROCESS_GROUP is None else _LOCAL_PROCESS_GROUP.rank()


def get_local_size() -> int:
    """The number of ranks on this node; 1 without a default group."""
    if not is_dist_avail_and_initialized():
        return 1
    return _queries.get_local_size() if _LOCAL_PROCESS_GROUP is None else _LOCAL_PROCESS_GROUP.size()


@contextlib.contextmanager
def wait_for_the_master(local_rank: int | None = None) -> Iterator[None]:
    """A block that each node's first rank runs before the others. Every rank must enter it. `local_rank` is unused."""
    if get_world_size() == 1:
        yield
        return
    _queries.learn_about_the_node()
    with rw.main_first(per_node=True):
        yield
