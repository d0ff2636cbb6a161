"""The coordinator hears every rank's heartbeat, and carries out the policy.

Rank 0 runs one, and so does a rank on another node. Both send decisions, but the second reports stalls only if
rank 0 is silent or gone.
"""

import hmac
import math
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise import attempt
from rankwise.activity import Operation
from rankwise.messages import name_ranks
from rankwise.monitor import policy, times
from rankwise.monitor.protocol import Beat, Command, Ending, Greeting, RankState, Snapshot, decode
from rankwise.monitor.sockets import Address, EventLoop, Link, Reconnector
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
        self.roster.close(Command(final_state=final_state, all_leave_together=together))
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
                self.roster.tell(self.roster.links, Command(has_failed=True))
            self._troubles[state.rank], self._has_new_trouble = trouble, True

    def _alert(self) -> None:
        """From now on, the ranks tell of every wait at once."""
        if not self._is_alert:
            self._is_alert = True
            self.roster.tell(self.roster.links, Command(is_alert=True))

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
        self.roster.tell(asked, Command(poll=self._polls, is_alert=self._is_alert))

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
            self.roster.tell([rank], Command(wait=operation.identity, decision=decision))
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
            if stall := policy.find_deadlock(snapshot, self._threshold):
                why = f"{name_ranks({*stall.ranks, *stall.late})} wait for each other, at {stall.operation.site}."
                attempt.tell(attempt.Stuck(why, time.time()))

    def _note_recovery(self, state: RankState) -> None:
        history = self._history
        if state.has_failed or any(operation.error for operation in state.operations):
            self._history, self._recovery = replace(history, waits={}), None
        elif history.has_moved(state):
            # Those who have waited through other ranks go on a moment later. Until then they would blame those ranks.
            self._history = policy.History(quiet_until=self._loop.now + self._threshold / 2)
            if history.stalled_since is not None:
                self._recovery = _Recovery(self._loop.now, self._loop.now - history.stalled_since)

    def _report_recovery(self) -> None:
        if self._recovery:
            notify_in_time(f"the job moves again, after {self._recovery.stalled_for:.0f} s.")
            self._recovery = None


# A coordinator's connections to the ranks, and the last that it has heard from each


class Roster:
    """`on_beat` gets each new state of a rank, and `on_loss` hears of a lost link."""

    def __init__(
        self,
        loop: EventLoop,
        size: int,
        token: str,
        on_beat: Callable[[Beat], None],
        on_loss: Callable[[], None],
    ) -> None:
        self.states: dict[int, RankState] = {}
        self.links: dict[int, Link] = {}
        self._loop, self._size, self._token = loop, size, token
        self._on_beat, self._on_loss = on_beat, on_loss
        self._ranks: dict[Link, int | None] = {}  # None until it has shown the token
        self._heard: dict[int, float] = {}
        self._listens_at: dict[int, Address] = {}
        self._checks: dict[int, Reconnector] = {}  # of the ranks whose connection is lost
        self._gone: dict[int, None] = {}  # the ranks that have an ending or no connection, earliest first

    @property
    def is_checking(self) -> bool:
        return any(map(self._is_unconfirmed, self._checks))

    def adopt(self, connection: socket.socket) -> None:
        self._ranks[Link(connection, self._loop, self._on_line, self._on_close)] = None

    def snapshot(self, answers: Mapping[int, RankState] | None = None, *, patience: float = math.inf) -> Snapshot:
        """The job by the `answers` to a poll, or as last heard, within `patience` seconds. Other ranks are silent."""
        states = {}
        for rank, last in self.states.items():
            is_recent = self._loop.now - self._heard[rank] < patience
            if last.has_ended:
                states[rank] = last
            elif rank not in self.links:
                states[rank] = self._silent(last)
            elif answers is not None:
                states[rank] = answers.get(rank) or self._silent(last)
            else:
                states[rank] = last if is_recent else self._silent(last)
        endings = [rank for rank in self._gone if states[rank].ending]
        return Snapshot(self._size, states, endings, set(filter(self._is_unconfirmed, self._checks)))

    def tell(self, ranks: Iterable[int], command: Command) -> None:
        for rank in ranks:
            if link := self.links.get(rank):
                link.send(command)

    def record(self, beat: Beat) -> None:
        state = beat.state
        self.states[state.rank], self._heard[state.rank] = state, self._loop.now
        if state.ending:
            self._gone.setdefault(state.rank)
        else:  # It may have counted as vanished, behind a firewall.
            self._gone.pop(state.rank, None)
        self._on_beat(beat)

    def tick(self) -> None:
        """A lost connection proves nothing. A process has ended if its own port then refuses connections."""
        for rank, check in list(self._checks.items()):
            if check.refused_for >= times.REFUSED:
                self._checks.pop(rank).cancel()
                self.record(Beat(_vanished(self.states[rank])))
            else:
                check.tick()

    def close(self, last: Command) -> None:
        for link in self._ranks:
            link.send(last)
            link.close()

    def _silent(self, last: RankState) -> RankState:
        return replace(last, silent=max(0.01, self._loop.now - self._heard[last.rank]))

    def _is_unconfirmed(self, rank: int) -> bool:
        check = self._checks[rank]
        return bool(check.refused_for) or self._loop.now - check.started < times.FIRST_REFUSAL

    def _on_line(self, link: Link, line: bytes) -> None:
        is_known = self._ranks[link] is not None
        try:
            beat = decode(Beat, line)
            if not is_known:
                self._admit(link, beat.state.rank, beat.greeting)
        except (ValueError, OSError):
            if not is_known:  # It is no rank of this job.
                del self._ranks[link]
                link.close()
            return
        self.record(beat)

    def _admit(self, link: Link, rank: int, greeting: Greeting | None) -> None:
        if greeting is None or not hmac.compare_digest(greeting.token.encode(), self._token.encode()):
            raise ValueError("wrong token")
        self._listens_at[rank] = greeting.address or link.socket.getpeername()[0], greeting.port
        if earlier := self.links.get(rank):  # Only the rank has noticed that it was lost.
            del self._ranks[earlier]
            earlier.close()
        if check := self._checks.pop(rank, None):
            check.cancel()
        self._ranks[link], self.links[rank] = rank, link

    def _on_close(self, link: Link) -> None:
        rank = self._ranks.pop(link)
        if rank is None:
            return
        del self.links[rank]
        if not self.states[rank].has_ended:
            self._gone.setdefault(rank)
            self._on_loss()
            self._checks[rank] = Reconnector(self._loop, self._listens_at[rank], socket.socket.close)


def _vanished(state: RankState) -> RankState:
    """Its counts are old, so they are dropped. If it had raised before, that is the better explanation."""
    ending = replace(state.ending, has_left="everything") if state.ending else Ending("vanished")
    return replace(state, operations=(), started={}, ending=ending)
