"""This process's place in the job, and the queries on it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rankwise.errors import RankwiseError
from rankwise.launchers import Placement
from rankwise.launchers.current import current_placement
from rankwise.launchers.variables import UNSET

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

# Tells a child process, such as a spawned loader worker, which rank it belongs to.
_PARENT = "RANKWISE_PARENT"
# If one of these changes, a new launcher has run since `init`, and the child is a rank of another job.
_LAUNCH_MARKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_OUTER_MARKS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PMI_RANK", "SUBMITIT_LOCAL_JOB_ID")


@dataclass(frozen=True)
class World:
    """A process's place in its job, as `init` returns it. As a context manager, it shuts down on leaving."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    node_rank: int
    node_count: int
    device: torch.device
    backend: str
    launcher: str

    def __enter__(self) -> World:
        return self

    def __exit__(self, *error: object) -> None:
        if _membership is not None:
            _membership.leave()


class Membership(NamedTuple):
    """What `init` leaves behind for the queries."""

    world: World
    pid: int
    node_group: Callable[[], ProcessGroup]
    leave: Callable[[], None]


_membership: Membership | None = None


def rank(group: ProcessGroup | None = None) -> int:
    """This process's rank in the job, or in `group`."""
    return _known("rank") if group is None else member_of(group).rank()


def world_size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in the job, or in `group`."""
    return _known("size") if group is None else member_of(group).size()


def local_rank() -> int:
    """This process's index among the ranks on its node."""
    return _known("local_rank")


def local_size() -> int:
    """The number of ranks on this node."""
    return _known("local_size")


def node_rank() -> int:
    """This node's index among the job's nodes."""
    return _known("node_rank")


def node_count() -> int:
    """The number of nodes in the job."""
    return _known("node_count")


def is_main() -> bool:
    """Whether this is rank 0."""
    return rank() == 0


def is_local_main() -> bool:
    """Whether this is the first rank of its node."""
    return local_rank() == 0


def device() -> torch.device:
    """The device that `init` selected for this rank."""
    world = joined_world()
    if world is None:
        raise RankwiseError("No device has been selected yet. Call rankwise.init() first.")
    return world.device


def node_group() -> ProcessGroup:
    """A torch group of the ranks on this node. Every rank must make the first call, which creates it."""
    if _membership is None or _membership.pid != os.getpid():
        raise RankwiseError("node_group() needs a process that has called rankwise.init().")
    return _membership.node_group()


def member_of(group: ProcessGroup) -> ProcessGroup:
    if isinstance(group, int):  # What torch's new_group gives the ranks that it leaves out.
        raise ValueError(f"rank {rank()} is not a member of this group.")
    return group


def set_membership(membership: Membership | None) -> None:
    global _membership
    _membership = membership


def joined_world() -> World | None:
    """The World of this process, or of the rank whose child it is."""
    if _membership is not None:
        return _membership.world
    parent = _parent()
    if parent is None or not _unchanged(parent, _LAUNCH_MARKS + _OUTER_MARKS):
        return None
    import torch

    return World(**{**parent["world"], "device": torch.device(parent["world"]["device"])})


def launcher_placement() -> Placement:
    """What the launcher says of this process, leaving aside what a parent's `init` exported."""
    inherited = inherited_exports()
    return current_placement({name: value for name, value in os.environ.items() if name not in inherited})


def inherited_exports() -> list[str]:
    """The variables that a parent's `init` set, and that no launcher has set anew."""
    parent = _parent()
    if parent is None:
        return []
    relaunched = not _unchanged(parent, _LAUNCH_MARKS)
    kept = [name for name, value in parent["exported"].items() if os.environ.get(name) == value]
    return [_PARENT, *(name for name in kept if name == "GLOO_SOCKET_IFNAME" or not relaunched)]


def exports(world: World, more: Mapping[str, str]) -> dict[str, str]:
    """The variables to set for other libraries and for children. What the user has set is left alone."""
    wanted = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": world.local_size,
        "GROUP_RANK": world.node_rank,
        **more,
    }
    new = {name: str(value) for name, value in wanted.items() if os.environ.get(name, "").strip() in UNSET}
    parent = {
        "world": {**vars(world), "device": str(world.device)},
        "marks": {name: new.get(name, os.environ.get(name)) for name in _LAUNCH_MARKS + _OUTER_MARKS},
        "exported": new,
    }
    return {**new, _PARENT: json.dumps(parent)}


def _parent() -> Any:
    return json.loads(os.environ.get(_PARENT) or "null")


def _unchanged(parent: Any, names: tuple[str, ...]) -> bool:
    return all(os.environ.get(name) == parent["marks"].get(name) for name in names)


def _known(field: str) -> int:
    if world := joined_world():
        return int(getattr(world, field))
    # Without torch loaded there can be no group, and a query should not cost the import.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        placement = group_placement(dist.get_rank(), dist.get_world_size())
    else:
        placement = launcher_placement()
    value: int | None = getattr(placement, "world_size" if field == "size" else field)
    if value is None:
        raise RankwiseError(
            f"The launcher ({placement.launcher}) does not tell the {field.replace('_', ' ')}. "
            "Call rankwise.init() first: it works that out."
        )
    return value


def group_placement(rank: int, size: int) -> Placement:
    """The placement in a default group that someone else made: the launcher's, if it describes that group."""
    try:
        placement = launcher_placement()
        if (placement.rank, placement.world_size) == (rank, size):
            return replace(placement, notice=None)
    except RankwiseError:  # The group exists, whatever the variables say.
        pass
    return Placement(rank=rank, world_size=size, launcher="adopted")
