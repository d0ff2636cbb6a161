"""From a `group` argument to a call on its communicator."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, ParamSpec, TypeAlias, TypeVar, Union

import torch
import torch.distributed as dist

from rankwise import runtime, world
from rankwise.collectives import splits
from rankwise.comm.communicator import ON_PURPOSE, USUAL, Call, Communicator, Wait
from rankwise.errors import RankwiseError
from rankwise.rendezvous.roll_call import read_nodes
from rankwise.torch_internals.groups import splits_new_groups
from rankwise.torch_internals.models import compiler_is_loaded

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = Union[dist.ProcessGroup, "DeviceMesh"]
"""What `group=` takes. A mesh must have one dimension."""
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def run(name: str, group: Group | Communicator | None, body: Callable[[Call], Result], wait: Wait = USUAL) -> Result:
    """One collective. `group` may also be a communicator from `Communicators.separate`."""
    if isinstance(group, Communicator):
        return group.run(Call(name, group, None, wait), body)
    group = None if group is None else world.member_of(group)
    communicator = communicator_for(group, name)
    if splits.pending:
        splits.send_along(communicator)
    call = Call(name, communicator, group, wait)
    result = communicator.run(call, body)
    if call.differing_notes:
        splits.refuse_differences(call.differing_notes)
    return result


def pass_failure_on(name: str, group: Group | Communicator | None, error: BaseException) -> None:
    """The ranks that wait for this one's turn raise a PeerError. If they have gone, its own error matters more."""
    with contextlib.suppress(RankwiseError):
        run(name, group, functools.partial(Call.report, error=error), ON_PURPOSE)


def communicator_for(group: Group | None, call: str) -> Communicator:
    current = runtime.current()
    communicators = current.communicators
    if group is None and communicators.job and not current.turn:
        return communicators.job
    group = None if group is None else world.member_of(group)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch ProcessGroup or a DeviceMesh, not {type(group).__name__}.")
    default = runtime.default_group()
    is_whole_job = group is None or group is default
    if turn := current.turn:
        is_inside = turn.thread == threading.get_ident()
        if is_whole_job or (is_inside and world.world_size(group) > 1):
            raise RankwiseError(
                f"{call} was called inside {turn.name}, which the ranks do not run together, so it could never "
                "complete. Move it out."
            )
    if is_whole_job and communicators.job:
        return communicators.job
    if default is not None and default is not current.inherited_group:
        return communicators.of(group or default)
    rank, size = world.rank(), world.world_size()
    if size == 1:
        return Communicator.alone()
    if default is not None or world.joined_world():
        raise RankwiseError(f"{call} was called in a child process of rank {rank}. Only the rank itself can.")
    raise RankwiseError(f"This is rank {rank} of {size}, so {call} needs the others. Call rankwise.init() first.")


def node_group() -> dist.ProcessGroup:
    """The ranks on this node, as a torch process group. Every rank must make the first call, which creates it.

    Raises:
        RankwiseError: Before `init`.
    """
    current = runtime.current()
    if current.meeting is None:
        raise RankwiseError("node_group() needs a process that has called rankwise.init().")
    if current.node_group is None:
        timeout = timedelta(seconds=current.communicators.timeout)
        nodes, default = [*map(sorted, read_nodes(current.meeting.store))], runtime.default_group()
        if default and splits_new_groups(default):  # Then one split for all, and not one for each node.
            current.node_group = dist.split_group(split_ranks=nodes, timeout=timeout)
        else:
            current.node_group, _ = dist.new_subgroups_by_enumeration(nodes, timeout=timeout)
        assert current.node_group is not None
    return current.node_group


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, but without importing the compiler, which takes seconds."""
    disabled: Callable[Arguments, Result] | None = None

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal disabled
        if disabled is None:
            if not compiler_is_loaded():
                return function(*args, **kwargs)
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    # The compiler counts recompilations by code object, and would warn if all collectives shared one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return call
