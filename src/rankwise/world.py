"""This process's place in the job, and the queries on it. Before `init`, they give the launcher's answer."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from rankwise import runtime
from rankwise.errors import RankwiseError
from rankwise.launchers import Placement
from rankwise.launchers.inherited import launcher_placement, parents_world
from rankwise.runtime import World

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    Group: TypeAlias = ProcessGroup | DeviceMesh


def rank(group: Group | None = None) -> int:
    """This process's rank. It communicates nothing, and before `init` it gives the launcher's answer.

    Args:
        group: A process group or a one-dimensional DeviceMesh to count in. By default the whole job.

    Returns:
        A number from 0 to `world_size(group) - 1`.

    Raises:
        ValueError: If this rank is not a member of `group`.
        LaunchError: Before `init`, if the launcher's variables are malformed.
    """
    return _known("rank") if group is None else member_of(group).rank()


def world_size(group: Group | None = None) -> int:
    """The number of ranks. It communicates nothing, and before `init` it gives the launcher's answer.

    Args:
        group: A process group or a one-dimensional DeviceMesh to count in. By default the whole job.

    Returns:
        The same number on every rank of the group. It is 1 under plain python.

    Raises:
        ValueError: If this rank is not a member of `group`.
        LaunchError: Before `init`, if the launcher's variables are malformed.
    """
    return _known("size") if group is None else member_of(group).size()


def local_rank() -> int:
    """This process's number among the ranks on its node, from 0. It communicates nothing.

    Raises:
        RankwiseError: Before `init`, if the launcher does not tell it.
    """
    return _known("local_rank")


def local_size() -> int:
    """The number of ranks on this node. It communicates nothing.

    Raises:
        RankwiseError: Before `init`, if the launcher does not tell it.
    """
    return _known("local_size")


def node_rank() -> int:
    """This node's number among the job's nodes, from 0. It communicates nothing.

    Raises:
        RankwiseError: Before `init`, if the launcher does not tell it.
    """
    return _known("node_rank")


def node_count() -> int:
    """The number of nodes in the job. It communicates nothing.

    Raises:
        RankwiseError: Before `init`, if the launcher does not tell it.
    """
    return _known("node_count")


def is_main() -> bool:
    """Whether this is rank 0. It communicates nothing, and works before `init`, as `rank` does."""
    return rank() == 0


def is_local_main() -> bool:
    """Whether this is the first rank of its node. It communicates nothing.

    Raises:
        RankwiseError: Before `init`, if the launcher does not tell it.
    """
    return local_rank() == 0


def device() -> torch.device:
    """The device that `init` selected for this rank. It communicates nothing.

    Raises:
        RankwiseError: Before `init`.
    """
    world = joined_world()
    if world is None:
        raise RankwiseError("No device has been selected yet. Call rankwise.init() first.")
    return world.device


def member_of(group: Any) -> ProcessGroup:
    """The process group that a `group` argument stands for."""
    if hasattr(group, "mesh_dim_names"):
        if group.ndim != 1:
            name = (group.mesh_dim_names or ["dp"])[0]
            raise ValueError(f'group is a mesh of {group.ndim} dimensions. Pass one of them, as in mesh["{name}"].')
        group = -1 if group.get_coordinate() is None else group.get_group()
    if isinstance(group, int):  # What torch's new_group gives the ranks that it leaves out.
        raise ValueError(f"rank {rank()} is not a member of this group.")
    return group  # type: ignore[no-any-return]


def joined_world() -> World | None:
    """The World of this process, or of the rank whose child it is."""
    if world := runtime.current().world:
        return world
    fields = parents_world()
    if fields is None:
        return None
    import torch

    return World(**{**fields, "device": torch.device(fields["device"])})


def _known(field: str) -> int:
    if world := joined_world():
        return int(getattr(world, field))
    group = runtime.default_group()
    placement = launcher_placement() if group is None else group_placement(group.rank(), group.size())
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
