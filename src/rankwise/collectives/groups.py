"""Which channel serves which torch group."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeAlias

import torch.distributed as dist

from rankwise import world
from rankwise.collectives.channel import Channel
from rankwise.collectives.wire import Wire, connect
from rankwise.errors import RankwiseError
from rankwise.watch.torch_groups import never_destroy, store_of

Group: TypeAlias = dist.ProcessGroup

# For a group that someone else made, when nobody has called init.
_TIMEOUT = 1800.0
_PATIENCE = 60.0

_job: Channel | None = None
_by_group: weakref.WeakKeyDictionary[Group, Channel] = weakref.WeakKeyDictionary()
_inherited: Group | None = None  # The default group of the process that forked this one.
_block: str | None = None
_thread_in_block = 0


def open_job(wire: Wire | None, rank: int, size: int) -> None:
    global _job
    _by_group.clear()
    _job = Channel(wire, "job", rank, range(size), range(size))


def close_job() -> None:
    global _job
    _by_group.clear()
    _job = None


def job_has_failed() -> bool:
    return _job is not None and _job.wire is not None and _job.wire.failure is not None


def is_inherited() -> bool:
    """Whether the default group is that of the process that forked this one."""
    return _inherited is not None and default_group() is _inherited


def default_group() -> Group | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


@contextlib.contextmanager
def apart(block: str) -> Iterator[None]:
    """While the ranks take turns, refuse collectives: they could never complete."""
    global _block, _thread_in_block
    _block, _thread_in_block = block, threading.get_ident()
    try:
        yield
    finally:
        _block = None


def current_block() -> str | None:
    return _block if threading.get_ident() == _thread_in_block else None


def channel_for(group: Group | None, call: str) -> Channel:
    if group is None and _job and not _block:
        return _job
    if group is not None and not isinstance(world.member_of(group), Group):
        raise TypeError(f"group must be a torch ProcessGroup, not {type(group).__name__}.")
    default = default_group()
    is_whole_job = group is None or group is default
    if _block and (is_whole_job or (threading.get_ident() == _thread_in_block and world.world_size(group) > 1)):
        raise RankwiseError(
            f"{call} was called inside {_block}, which the ranks do not run together, so it could never "
            "complete. Move it out."
        )
    if is_whole_job and _job:
        return _job
    if default is None or is_inherited():
        return _alone(call)
    group = default if group is None else group
    if group not in _by_group:
        _by_group[group] = _open(group)
    return _by_group[group]


def _alone(call: str) -> Channel:
    rank, size = world.rank(), world.world_size()
    if size == 1:
        return Channel(None, "alone", 0, (0,), (0,))
    if is_inherited() or world.joined_world():
        raise RankwiseError(f"{call} was called in a child process of rank {rank}. Only the rank itself can.")
    raise RankwiseError(f"This is rank {rank} of {size}, so {call} needs the others. Call rankwise.init() first.")


def _open(group: Group) -> Channel:
    members = dist.get_process_group_ranks(group)
    rank, size = group.rank(), group.size()
    name = f"{group.group_name}/{zlib.crc32(repr(members).encode()):x}"
    if _job:
        return Channel(_job.wire, name, rank, members, members)
    return Channel(_connect_through(group) if size > 1 else None, name, rank, range(size), members)


def _connect_through(group: Group) -> Wire:
    store = store_of(group)
    # The store may have served an earlier group of the same name.
    store = dist.PrefixStore(f"rankwise/wire/{store.add(f'rankwise/wires/{group.rank()}', 1)}", store)
    if store.add("came", 1) == group.size():
        store.set("all came", "")
    store.wait(["all came"], timedelta(seconds=_TIMEOUT))
    return connect(store, group.rank(), group.size(), _TIMEOUT, _PATIENCE)


def _forget_after_fork() -> None:
    global _inherited
    _inherited = default_group()
    never_destroy([channel.wire for channel in (_job, *_by_group.values()) if channel])
    close_job()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
