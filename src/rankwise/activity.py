"""What this process's calls are doing. The rest of rankwise writes it here, and the monitor reads it from its thread.

This is all that the rest knows of the monitor, which may be off.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from rankwise.errors import Cause

Certainty = Literal["waits", "is unfinished", "may be done"]
"""What is known of a call whose thread stands still.

"waits": the thread is in the call. "is unfinished": the call has returned, so the thread may be busy with something
else. "may be done": it is only the group's last collective.
"""
WorkerInit = Callable[[int], None]


class WaitId(NamedTuple):
    """What tells one of a rank's waits from its others."""

    thread: int
    group: str
    serial: int


@dataclass(frozen=True)
class Operation:
    """A call that a rank has started, and that has not finished."""

    name: str
    site: str = ""
    thread: int = 0
    owner: Literal["rankwise", "torch"] = "rankwise"
    group: str = ""
    """Empty if it is not known, or not made yet."""
    members: Sequence[int] | None = None
    """The ranks that take part. None for the whole job."""
    number: int = 0
    """Which of the group's collectives it is. 0 if that is not known, and for a send or a receive."""
    seconds: float = 0
    serial: int = 0
    """A part of its `identity`."""
    certainty: Certainty = "waits"
    on_purpose: bool = False
    """Whether it waits on purpose, for `main_first` or `run_on_main`."""
    report_after: float = 0
    """The seconds that do not count towards a report, as with a checkpoint's disk."""
    timeout: float = 0
    """That of the call or of its group, where one has been chosen."""
    can_be_interrupted: bool = True
    is_nccl: bool = False
    needs_every_member: bool = False
    """Whether no member can finish it before all have started it. A broadcast's source, for one, can."""
    elements: int = 0
    error: Literal["", "closed", "timeout"] = ""
    """If the call has just failed, and the rank asks why."""

    @property
    def is_certain(self) -> bool:
        return self.certainty != "may be done"

    @property
    def surely_waits(self) -> bool:
        return self.certainty == "waits"

    @property
    def blocks(self) -> bool:
        """Whether its rank cannot go on without it. On nccl, all later work on the stream waits for it."""
        return self.surely_waits or (self.is_nccl and self.is_certain)

    def is_overdue(self, threshold: float) -> bool:
        return self.seconds >= threshold + self.report_after

    @property
    def identity(self) -> WaitId:
        return WaitId(self.thread, self.group, self.serial)


class RunningCall(Protocol):
    def describe(self) -> Operation | None:
        """None as long as it only prepares, and so waits for nobody."""

    def interrupt(self, peers: Collection[int] | None) -> bool:
        """Make it raise; with `peers`, only if it waits for one of them directly. Returns whether that worked."""


class Observer(Protocol):
    """The monitor, as other threads see it."""

    def explain(self, operation: Operation) -> Cause | None:
        """Why one of our calls has failed, if the job can tell within a few seconds."""

    def explain_torch_error(self, error: BaseException) -> Cause | None:
        """Why torch has raised a connection error, if the job can tell within a few seconds."""

    def watch_workers(self, users_own: WorkerInit | None) -> WorkerInit | None:
        """The `worker_init_fn` with which workers that are not forked send their stacks."""

    def leave_to_parent(self) -> None:
        """Close a forked child's copies of the sockets, which would hide its parent's death."""


class CallTimer(Protocol):
    optimizer_steps: int

    def begin_call(self, *, on_purpose: bool) -> bool:
        """Returns whether the call is timed. Only then must `end_call` follow."""

    def end_call(self, *, is_of_whole_job: bool, on_purpose: bool) -> None: ...


@dataclass
class Activity:
    """Its dicts are by the name of the group."""

    running: dict[str, RunningCall] = field(default_factory=dict)
    started: dict[str, int] = field(default_factory=dict)
    """How many calls this rank has started."""
    callers: dict[str, int] = field(default_factory=dict)
    """The thread that started the group's last call."""
    failures: dict[str, Cause] = field(default_factory=dict)
    """The one record of failure: the groups, ours or torch's, that this rank has given up, and why. In order."""
    survived: int = 0
    """How many of the failures came before the last of our calls that worked."""
    interruption: Cause | None = None
    """Why the monitor interrupts a call right now. The caller may wake before that is among the failures."""
    obstacle: Cause | None = None
    """Why a wait in torch may never end, once the user has been told. Our own waits for torch then give up."""
    muted_print: str = ""
    """The line and the text of the last print that was muted."""
    stop_reason: str = ""
    """Why the program stops before its end, once it has seen a stop signal."""
    monitor: Observer | None = None
    timer: CallTimer | None = None

    @property
    def first_failure(self) -> Cause | None:
        return self._failure_after(0)

    @property
    def fresh_failure(self) -> Cause | None:
        """The first failure that the program has not moved on from."""
        return self._failure_after(self.survived)

    def _failure_after(self, count: int) -> Cause | None:
        interruption = self.interruption  # Read first, since it is cleared last.
        return next(iter(list(self.failures.copy().values())[count:]), interruption)


def name_group(torchs_name: str, members: Sequence[int]) -> str:
    """A name that is the same on all members, and that no other rank's group has."""
    return f"{torchs_name}/{zlib.crc32(repr(list(members)).encode()):x}"
