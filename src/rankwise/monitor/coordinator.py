"""The coordinator hears every rank's heartbeat, and carries out the policy.

Rank 0 runs one, and so does a rank on another node. Both send decisions, but the second reports stalls only if
rank 0 is silent or gone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise.activity import Operation
from rankwise.monitor import policy, times
from rankwise.monitor.connections import EventLoop
from rankwise.monitor.protocol import Beat, Order, RankState, Snapshot
from rankwise.monitor.roster import Roster
from rankwise.timeouts import notify_in_time


@dataclass
class _Poll:
    """Heartbeats are brief and may be old. So before it decides, the coordinator asks every rank for all its facts."""

    number: int
    started: float
    unanswered: set[int]
    listeners: Sequence[Callable[[Snapshot], None]]
    answers: dict[int, RankState] = field(default_factory=dict)


class _Recovery(NamedTuple):
    """A stall has ended, and the user has not been told yet."""

    seen_at: float
    stalled_for: float


class Coordinator:
    def __init__(self, loop: EventLoop, rank: int, size: int, token: str, threshold: float) -> None:
        self.roster = Roster(loop, size, token, self._on_beat, self._alert)
        self.on_beat: Callable[[Beat], None] = lambda beat: None
        self.rank = rank
        self._loop, self._size, self._threshold = loop, size, threshold
        self._listeners: list[Callable[[Snapshot], None]] = []  # for the next poll
        self._poll: _Poll | None = None
        self._polls = 0
        self._needs_poll = self._is_alert = self._has_failed = False
        self._troubles: dict[int, tuple[object, ...]] = {}  # of the ranks that have an ending, or have given a group up
        self._has_new_trouble = False
        self._examined: dict[tuple[int, int], float] = {}  # how long each wait had lasted at the last poll
        self._history = policy.History()
        self._recovery: _Recovery | None = None
        self._suspended = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._poll or self._wants_poll or self._recovery) or self.roster.is_checking

    @property
    def all_have_ended(self) -> bool:
        return sum(state.has_ended for state in self.roster.states.values()) == self._size

    @property
    def alarms(self) -> tuple[bool, bool]:
        """Whether a rank has been lost or has ended, and whether one has failed."""
        return self._is_alert, self._has_failed

    def poll(self, listener: Callable[[Snapshot], None]) -> None:
        """Ask every rank for all its facts. The `listener` gets them in a later `tick`."""
        self._listeners.append(listener)

    def should_report(self, snapshot: Snapshot) -> bool:
        """The second coordinator reports only if the first cannot."""
        if self.rank == 0:
            return True
        first = snapshot.states.get(0)
        return first is None or bool(first.silent) or first.has_ended

    def tick(self) -> None:
        now = self._loop.now
        self.roster.tick()
        was_suspended = self._loop.clock.suspended - self._suspended >= self._threshold / 4
        if was_suspended:  # If that made others wait, the other coordinator has reported it.
            self._poll, self._history = None, replace(self._history, quiet_until=now + self._threshold)
        self._suspended = self._loop.clock.suspended
        if self._poll:
            self._continue_poll(self._poll)
        if self._has_new_trouble and not self._poll:
            self._review_waits()
        if self._wants_poll and not self._poll:
            self._start_poll()
        if self._recovery and now >= self._recovery.seen_at + times.RECOVERY:
            self._report_recovery()

    def close(self, final_state: RankState) -> bool:
        """Returns whether all ranks leave together: all have ended, and none has gone yet. They are told that too."""
        self.roster.record(Beat(final_state))
        self._report_recovery()
        together = self.all_have_ended and len(self.roster.links) == self._size
        self.roster.close(Order(final_state=final_state, all_leave_together=together))
        return together

    @property
    def _wants_poll(self) -> bool:
        return self._needs_poll or bool(self._listeners)

    def _on_beat(self, beat: Beat) -> None:
        self.on_beat(beat)
        state = beat.state
        if self._poll and (beat.poll == self._poll.number or state.has_ended):
            self._poll.unanswered.discard(state.rank)
            self._poll.answers[state.rank] = state
        self._note_trouble(state)
        self._note_recovery(state)
        if not state.has_ended and any(self._wait_needs_poll(state.rank, each) for each in state.operations):
            self._needs_poll = True

    def _note_trouble(self, state: RankState) -> None:
        if not (state.ending or state.failures):
            self._troubles.pop(state.rank, None)
        elif self._troubles.get(state.rank) != (trouble := (state.ending, *state.failures)):
            self._alert()
            if state.has_failed and not self._has_failed:
                self._has_failed = True
                self.roster.tell(self.roster.links, Order(has_failed=True))
            self._troubles[state.rank], self._has_new_trouble = trouble, True

    def _alert(self) -> None:
        """From now on, the ranks tell of every wait at once."""
        if not self._is_alert:
            self._is_alert = True
            self.roster.tell(self.roster.links, Order(is_alert=True))

    def _review_waits(self) -> None:
        """A rank has just ended or failed. Poll if a wait that is already known depends on it."""
        self._has_new_trouble, self._examined = False, {}
        living = (state for state in self.roster.states.values() if not state.has_ended)
        longest: dict[tuple[str, str], Operation] = {}
        for operation in sorted((each for state in living for each in state.operations), key=lambda each: each.seconds):
            longest[operation.group, operation.error] = operation
        self._needs_poll |= any(policy.concerns(each, self._troubles) for each in longest.values())

    def _wait_needs_poll(self, rank: int, operation: Operation) -> bool:
        if operation.is_overdue(self._threshold) and self._loop.now >= self._history.quiet_until:
            return True
        if not policy.concerns(operation, self._troubles):
            return False
        # A poll costs every rank some time, so a wait that goes on is looked at less and less often.
        examined = self._examined.get((rank, operation.serial))
        return examined is None or operation.seconds > 2 * examined

    def _start_poll(self) -> None:
        self._polls += 1
        asked = {rank for rank in self.roster.links if not self.roster.states[rank].has_ended}
        self._poll, self._listeners = _Poll(self._polls, self._loop.now, asked, self._listeners), []
        self.roster.tell(asked, Order(poll=self._polls, is_alert=self._is_alert))

    def _continue_poll(self, poll: _Poll) -> None:
        if self._loop.now >= poll.started + times.poll(self._size) or not poll.unanswered & self.roster.links.keys():
            self._poll, self._needs_poll = None, False
            snapshot = self.roster.snapshot(poll.answers)
            self._conclude(snapshot)
            for listener in poll.listeners:
                listener(snapshot)

    def _conclude(self, snapshot: Snapshot) -> None:
        states = snapshot.states.values()
        self._examined = {(state.rank, each.serial): each.seconds for state in states for each in state.operations}
        for rank, operation, decision in policy.decide(snapshot, self._threshold):
            self.roster.tell([rank], Order(wait=operation.identity, decision=decision))
        if any(seconds >= self._threshold for seconds in self._examined.values()):
            self._report_stall(snapshot)

    def _report_stall(self, snapshot: Snapshot) -> None:
        if not self.should_report(snapshot):
            self._history = replace(self._history, quiet_until=self._loop.now + self._threshold / 2)
            return
        cause, self._history = policy.stall_report(snapshot, self._loop.now, self._threshold, self._history)
        if cause:
            self._report_recovery()
            notify_in_time(str(cause), cause.ranks)

    def _note_recovery(self, state: RankState) -> None:
        history = self._history
        if state.has_failed or any(operation.error for operation in state.operations):
            self._history, self._recovery = replace(history, waits={}), None
        elif history.has_moved(state):
            self._history = policy.History()
            if history.stalled_since is not None:
                self._recovery = _Recovery(self._loop.now, self._loop.now - history.stalled_since)

    def _report_recovery(self) -> None:
        if self._recovery:
            notify_in_time(f"the job moves again, after {self._recovery.stalled_for:.0f} s.")
            self._recovery = None
