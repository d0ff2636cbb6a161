"""Joining a job and leaving it."""

import contextlib
import os
import sys

import torch

from rankwise import runtime, seeds, world
from rankwise.arguments import optional_integer
from rankwise.errors import LaunchError
from rankwise.launchers import Placement, inherited
from rankwise.launchers.current import refuse_if_wasteful
from rankwise.launchers.detection import notice_before_meeting
from rankwise.lifecycle import start
from rankwise.lifecycle.options import Options, connection_of, options_of_group, read_options
from rankwise.messages import notify
from rankwise.runtime import World
from rankwise.stacks import labelled
from rankwise.timeouts import Duration


@labelled("joining or leaving")
def init(
    *,
    seed: int | None = None,
    device: torch.device | str | None = None,
    backend: str | None = None,
    timeout: Duration | None = None,
    startup_timeout: Duration | None = None,
    stall_warning: Duration | None = None,
    placement: Placement | None = None,
) -> World:
    """Join the job that this process was started for, under any launcher, and select its device.

    Every rank must call it, and it returns when all have. A second call returns the same World. If a default process
    group already exists, `init` uses that group.

    Each option but `seed` and `placement` can also be set as RANKWISE_<OPTION>. A duration is seconds, a timedelta, or
    a text such as "30m".

    Args:
        seed: Gives all ranks the same random numbers during the set-up, so they make one split and one model. From the
            first batch or optimizer step on, ranks that get different data get different ones.
        device: Such as "cpu", "cuda" or "cuda:1". By default one accelerator for each rank, or else the CPU.
        backend: The backend of the default process group. By default torch's choice for the device.
        timeout: The longest wait in a collective. By default 1800 s.
        startup_timeout: The longest wait for all ranks to call `init`. By default 600 s.
        stall_warning: After this long in one wait, the job reports who is late. By default 120 s. 0 switches the
            monitor off.
        placement: This process's place in the job, for a launcher that rankwise does not know.

    Returns:
        This rank's World: its rank, the job's size, its device and so on.

    Raises:
        LaunchError: If the job cannot form, if a variable has a bad value, or if a second call asks for another
            device, backend or placement.
        PeerError: If another rank fails or ends while the ranks connect.
        TypeError, ValueError: If an argument has a bad type or value.

    >>> init()  # under `srun -N2 --ntasks-per-node=4`
    World(rank=5, size=8, local_rank=1, local_size=4, node_rank=1, node_count=2, device=..., ...)
    """
    options = read_options(
        device, backend, timeout=timeout, startup_timeout=startup_timeout, stall_warning=stall_warning
    )
    if placement is not None and not isinstance(placement, Placement):
        raise TypeError(f"placement must be a rankwise.Placement, not {type(placement).__name__}.")
    seed = optional_integer(seed, "A seed")
    if _user_has_destroyed_the_group():
        shutdown()
    known = _world_without_joining(placement)
    if known:
        _check_agrees(known, options if device or backend else None, placement)
    joined, current = known or _join(placement, options), runtime.current()
    current.has_just_joined = known is None
    if seed is not None:
        (current.cleanup or contextlib.ExitStack()).enter_context(seeds.share_until_training(seed))
    return joined


def shutdown() -> None:
    """Leave the job. It also runs when the process exits, and does nothing if no job is joined.

    Each rank calls it when it is done. Afterwards all ranks can call `init` again. A default process group that
    existed before `init` stays open.

    Raises:
        RankwiseError: If work that is queued on the GPU cannot finish, and is aborted. It is a PeerError if another
            rank is the cause.
    """
    runtime.current().close(sys.exc_info()[1])


def _user_has_destroyed_the_group() -> bool:
    ours, group = runtime.current().joined_group, runtime.default_group()
    return ours is not None and (group is None or ours() is not group)


def _world_without_joining(placement: Placement | None) -> World | None:
    """That of an earlier call. A rank's child, such as a loader worker, learns its parent's place but never joins."""
    if own := runtime.current().world:
        return own
    parents = world.joined_world()
    return parents if parents and parents.size > 1 and placement is None else None


def _join(placement: Placement | None, options: Options) -> World:
    group = runtime.default_group()
    if group is not None and group is runtime.current().inherited_group:
        raise LaunchError(
            "This process was forked from one that has a process group, so it cannot join a job. "
            "Start it with multiprocessing's 'spawn' method instead."
        )
    if group is None:
        placement = placement or inherited.launcher_placement()
        for name in inherited.inherited_variables():
            del os.environ[name]
    else:
        found = world.group_placement(group.rank(), group.size())
        _check_place(found.rank, found.world_size, placement)
        placement, options = placement or found, options_of_group(group, options)
    if notice := notice_before_meeting(placement):
        refuse_if_wasteful(placement, notice, os.environ)
        notify(notice)
    return start.join(placement, options, None if group is None else connection_of(group))


def _check_agrees(known: World, options: Options | None, placement: Placement | None) -> None:
    _check_place(known.rank, known.size, placement)
    if options is None:
        return
    device, backend = options.device or known.device, options.backend or known.backend
    index_differs = None not in (device.index, known.device.index) and device.index != known.device.index
    if device.type != known.device.type or index_differs or backend != known.backend:
        raise LaunchError(
            f"init asks for {device} with {backend}, but this process has already joined on {known.device} "
            f"with {known.backend}. Call rankwise.shutdown() first."
        )


def _check_place(rank: int, size: int, placement: Placement | None) -> None:
    if placement and (placement.rank, placement.world_size) != (rank, size):
        raise LaunchError(
            f"The placement says rank {placement.rank} of {placement.world_size}, but this process is "
            f"already rank {rank} of {size}. Correct the placement, or leave it out."
        )
