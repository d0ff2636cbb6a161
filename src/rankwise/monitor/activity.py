"""What this process's communicators are doing. They write it, and the probe reads it from another thread."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rankwise.errors import Cause
    from rankwise.monitor.records import Operation
    from rankwise.monitor.timing.timer import StepTimer


class RunningCall(Protocol):
    def describe(self) -> Operation | None:
        """None as long as it only prepares, and so waits for nobody."""

    def interrupt(self, peers: Collection[int] | None) -> bool:
        """Make it raise; with `peers`, only if it waits for one of them directly. Whether that worked."""


@dataclass
class Activity:
    """The dicts are by the name of the group."""

    running: dict[str, RunningCall] = field(default_factory=dict)
    started: dict[str, int] = field(default_factory=dict)
    """How many calls this rank has started."""
    callers: dict[str, int] = field(default_factory=dict)
    """The thread that started the last one."""
    failures: dict[str, Cause] = field(default_factory=dict)
    """The one record of failure: the groups, ours or torch's, that this rank has given up, and why. In order."""
    survived: int = 0
    """How many of those came before the last of our calls that worked."""
    interruption: Cause | None = None
    """Why the monitor interrupts a call right now. The caller may wake before that is among the failures."""
    timer: StepTimer | None = None
    """While the monitor is on."""

    @property
    def first_failure(self) -> Cause | None:
        return self._failure_after(0)

    @property
    def fresh_failure(self) -> Cause | None:
        """The first that the program has not moved on from."""
        return self._failure_after(self.survived)

    def _failure_after(self, count: int) -> Cause | None:
        interruption = self.interruption  # Read first, since it is cleared last.
        return next(iter(list(self.failures.copy().values())[count:]), interruption)
