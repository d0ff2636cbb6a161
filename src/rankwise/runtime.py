"""The one object that owns this process's part in the job, and the one global that holds it.

The public functions look it up, and pass down what the layers below need. Loading this module does not load torch.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from rankwise.monitor.activity import Activity

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence, Set
    from concurrent.futures import Future

    from torch.distributed import ProcessGroup, Store
    from torch.nn.parallel import DistributedDataParallel

    from rankwise.comm.pool import Communicators
    from rankwise.coordination.turns import Turns
    from rankwise.errors import Cause
    from rankwise.lifecycle.exit_line import ExitLine
    from rankwise.monitor.service import Monitor
    from rankwise.world import World


class Turn(NamedTuple):
    """A block that the ranks run one after another."""

    name: str
    thread: int
    turns: Turns | None = None
    """How far the ranks are, if the others run the block too."""


@dataclass
class Saves:
    """What the job's checkpoints tell the code that stops it."""

    count: int = 0
    write: Future[None] | None = None
    """The last one in the background. One runs at a time."""
    has_step: bool | None = None
    """Whether a `Checkpoints` has saved or restored a step. None if the job uses none."""
    unheeded_signals: Set[int] = frozenset()

    def finish_writing(self) -> bool:
        """Wait for the last write. False if it has failed."""
        return self.write is None or self.write.exception() is None


class Runtime:
    """Every process has one. Before `init` it has no world and no monitor, and serves the groups that others made."""

    def __init__(self, world: World | None = None, inherited_group: ProcessGroup | None = None) -> None:
        self.world = world
        self.inherited_group = inherited_group
        """In a forked child, its parent's default group, which it must not use."""
        self.activity = Activity()
        self.monitor: Monitor | None = None
        self.joined_group: weakref.ref[ProcessGroup] | None = None
        """The default group that `init` made or adopted. The user may destroy it."""
        self.store: Store | None = None
        self.notices: Sequence[str] = ()
        """What the roll call has said of the job script's variables."""
        self.node_group: ProcessGroup | None = None
        self.turn: Turn | None = None
        self.saves = Saves()
        self.is_evaluating = False
        self.cleanup: contextlib.ExitStack | None = None
        """What undoes `init`. Only the process that has joined has it."""
        self.exit_line: ExitLine | None = None
        self.muted_print = ""
        """The last, and where it was."""
        self.release_from_debugger: Callable[[], None] | None = None
        """Lets the ranks go on that wait for this one's last `breakpoint`."""
        self.stale_input = 0
        """The lines on standard input that were typed for another rank's debugger."""
        self.is_exiting = False
        self.has_just_joined = False
        """Whether the last call of `init` was the one that joined."""
        self.open_blocks: list[bool] = []
        """For each `with` block on the world, whether it is the one that joined."""
        self.wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, tuple[str, ...]] = weakref.WeakKeyDictionary()
        """Those from `ddp`, each with a key that is the same on the ranks of its group."""
        self.wrapper_counts: collections.Counter[str] = collections.Counter()
        """By group."""
        self.splits: dict[str, tuple[int, int, int, str, bool]] = {}
        """By line, what this rank has split since the last collective."""
        self._communicators: dict[None, Communicators] = {}  # Made on first use. `setdefault` needs no lock.

    @property
    def communicators(self) -> Communicators:
        if not self._communicators:
            from rankwise.comm.pool import Communicators

            self._communicators.setdefault(None, Communicators(self.activity))
        return self._communicators[None]

    @property
    def failure(self) -> Cause | None:
        """Why the job has failed: the cause for which this rank first gave up a group."""
        return self.activity.first_failure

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
        if self.monitor:
            self.monitor.leave_to_parent()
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
