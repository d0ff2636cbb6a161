"""The one object that owns this process's part in the job, and the one global that holds it.

The public functions look it up, and pass down what the layers below need. Loading this module does not load torch.
"""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rankwise.activity import Activity

if TYPE_CHECKING:
    from collections.abc import Set
    from concurrent.futures import Future

    import torch
    from torch.distributed import ProcessGroup

    from rankwise.comm.pool import Communicators
    from rankwise.rendezvous.meeting import Meeting


@dataclass(frozen=True)
class World:
    """A process's place in its job, as `init` returns it.

    In `with rankwise.init():`, the end of the block calls `shutdown`, unless an earlier `init` had joined the job.

    Attributes:
        rank: This process's number in the job, from 0.
        size: The number of ranks in the job.
        local_rank: This process's number among the ranks on its node.
        local_size: The number of ranks on this node.
        node_rank: This node's number in the job.
        node_count: The number of nodes in the job.
        device: The device that `init` selected for this rank.
        backend: The backend of the default process group, such as "nccl" or "gloo".
        launcher: What started the job, such as "slurm" or "torchrun". It is "none" for plain python.
    """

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
        _current.open_blocks.append(_current.has_just_joined)
        _current.has_just_joined = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not _current.open_blocks or _current.open_blocks.pop():  # None is open if the job was joined anew inside.
            _current.close(error)


@dataclass(frozen=True)
class Turn:
    """A block that the ranks run one after another."""

    name: str
    thread: int


@dataclass
class Saves:
    """What the job's checkpoints tell the code that stops it."""

    count: int = 0
    write: Future[None] | None = None
    """The last write in the background. One runs at a time."""
    has_step: bool | None = None
    """Whether a `Checkpoints` has saved or restored a step. None if the job uses none."""
    unheeded_signals: Set[int] = frozenset()
    loops: set[object] = field(default_factory=set)
    """Those of `Checkpoints` that are running."""

    def finish_writing(self) -> bool:
        """Wait for the last write. False if it has failed."""
        return self.write is None or self.write.exception() is None


class Runtime:
    """Every process has one. Before `init` it has no world, and serves the groups that others made."""

    def __init__(self, world: World | None = None, inherited_group: ProcessGroup | None = None) -> None:
        self.world = world
        self.inherited_group = inherited_group
        """In a forked child, its parent's default group, which it must not use."""
        self.activity = Activity()
        self.meeting: Meeting | None = None
        self.joined_group: weakref.ref[ProcessGroup] | None = None
        """The default group that `init` made or adopted. The user may destroy it."""
        self.node_group: ProcessGroup | None = None
        self.turn: Turn | None = None
        self.saves = Saves()
        self.cleanup: contextlib.ExitStack | None = None
        """What undoes `init`. Only the process that has joined has it."""
        self.has_just_joined = False
        """Whether the last call of `init` was the one that joined."""
        self.open_blocks: list[bool] = []
        """For each `with` block on the world, whether it is the one that joined."""
        self._communicators: dict[None, Communicators] = {}  # Made on first use. `setdefault` needs no lock.

    @property
    def communicators(self) -> Communicators:
        if not self._communicators:
            from rankwise.comm.pool import Communicators

            self._communicators.setdefault(None, Communicators(self.activity))
        return self._communicators[None]

    def close(self, error: BaseException | None) -> None:
        """Leave the job. `error` is the exception that is under way."""
        self.saves.finish_writing()
        cleanup, self.cleanup = self.cleanup, None
        if cleanup:
            cleanup.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def before_fork(self) -> None:
        for communicators in self._communicators.values():
            communicators.before_fork()

    def for_forked_child(self) -> Runtime:
        """The child knows its parent's place. It has copies of the sockets, but none of the threads."""
        if self.activity.monitor:
            self.activity.monitor.leave_to_parent()
        for communicators in self._communicators.values():
            communicators.leave_to_parent()
        return Runtime(self.world, default_group())


_current = Runtime()


def current() -> Runtime:
    return _current


def install(runtime: Runtime) -> None:
    global _current
    _current = runtime


def default_group() -> ProcessGroup | None:
    dist = sys.modules.get("torch.distributed")  # Without torch there is none, and a query should not cost the import.
    return dist.group.WORLD if dist and hasattr(dist, "is_initialized") and dist.is_initialized() else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _current.before_fork(), after_in_child=lambda: install(_current.for_forked_child())
    )
