"""One group's calls: one at a time, in step on all members, or else failed for good.

Communicators share nothing, so a background thread with one of its own can work beside the training loop.
"""

from __future__ import annotations

import socket
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from rankwise.activity import Activity, Operation
from rankwise.comm import algorithms, headers
from rankwise.comm.algorithms import Entry
from rankwise.comm.headers import DisagreementError, Replies, Whereabouts
from rankwise.comm.transport import LostPeerError, Peers, Transport
from rankwise.errors import Cause, MismatchError, PeerError, RankwiseError
from rankwise.messages import summarize
from rankwise.stacks import call_site, traceback_outside_rankwise
from rankwise.timeouts import FOREVER, in_background

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


Result = TypeVar("Result")


class Communicator:
    """`members` are ranks in the job, and `rank` an index among them. `connect` runs in the first call, if needed."""

    def __init__(
        self,
        name: str,
        rank: int,
        members: Sequence[int],
        activity: Activity,
        connect: Callable[[], Transport] | None,
        timeout: Callable[[], float],
    ) -> None:
        self.name, self.members, self.timeout = name, members, timeout
        self.peers = Peers(rank, len(members))
        self.inline_limit = max(4 << 10, min(64 << 10, (4 << 20) // len(members)))
        """The bytes that may ride in a header. Every rank receives every header, so it falls with size."""
        self.count_nccl_calls: Callable[[], int | None] | None = None
        """If the group has nccl, which pairs the ranks' calls by their order alone. The count rides in each header."""
        self.transport: Transport | None = None
        self.is_in_step = True
        """False from a call's first header to its last message."""
        self._activity, self._connect = activity, connect
        self._is_interrupted = False
        self._notes: dict[str, Any] = {}
        self._refused_calls = 0

    @classmethod
    def alone(cls) -> Communicator:
        """A communicator for one call of a process that has no group."""
        return cls("alone", 0, (0,), Activity(), None, lambda: FOREVER)

    @property
    def failure(self) -> Cause | None:
        return self._activity.failures.get(self.name)

    def use(self, transport: Transport) -> None:
        self.peers.backend, self.peers.streams, self.transport = transport.backend, transport.streams, transport

    def add_note(self, topic: str, value: Any) -> None:
        """A small hashable value, which rides with the next call. See `Call.differing_notes`."""
        self._notes[topic] = value

    def run(self, call: Call, body: Callable[[Call], Result]) -> Result:
        """Run `body`, which prepares what to send, calls `agree` or `combine`, and makes the transfers."""
        # A signal handler can raise at the start or the end of any function call. So the group is taken and given
        # back here, in one frame and with no call in `finally`: a lock in a `with` of our own could stay taken.
        running = self._activity.running
        try:
            if running.setdefault(self.name, call) is not call:
                self._refused_calls += 1
                raise RankwiseError(
                    f"{call.name} was called while another collective runs on the same group, from another "
                    "thread or a signal handler. Give each thread its own group."
                )
            return self._run_timed(call, body)
        finally:
            if self.name in running and running[self.name] is call:
                del running[self.name]

    def begin(self, call: Call) -> None:
        """Before a header leaves. From here on, the other ranks count on this one."""
        if call.number:
            return
        self.is_in_step = False
        activity = self._activity
        call.number = activity.started[self.name] = activity.started.get(self.name, 0) + 1
        activity.callers[self.name] = call.thread
        if self.count_nccl_calls:
            call.nccl_calls = self._notes[headers.NCCL_CALLS] = self.count_nccl_calls()
        if self._notes:
            notes, self._notes = self._notes, {}
            call.notes += tuple(sorted(notes.items()))
        if self.transport is None and call.size > 1:
            self._wait_until_connected()

    def interrupt(self, peers: Collection[int] | None = None) -> bool:
        """From another thread: make the running call raise. With `peers`, only if it waits for one of those ranks."""
        if self.transport is None:
            self._is_interrupted = True
            return True
        if peers is None:
            return self.transport.close()
        peer = self.peers.waiting_for
        return peer is not None and self.members[peer] in peers and self.transport.close([peer])

    def _run_timed(self, call: Call, body: Callable[[Call], Result]) -> Result:
        timer = self._activity.timer
        if timer is None or not timer.begin_call(on_purpose=call.wait.on_purpose):
            return self._run_in_step(call, body)
        try:
            return self._run_in_step(call, body)
        finally:
            timer.end_call(is_of_whole_job=isinstance(self.members, range), on_purpose=call.wait.on_purpose)

    def _run_in_step(self, call: Call, body: Callable[[Call], Result]) -> Result:
        """Our errors are raised outside any `except`, so that an exception that the user is handling stays in view."""
        if not self.is_in_step:  # A second signal has cut short the handling of the first.
            self._fail(self._own_failure("was interrupted in an earlier call"))
        if cause := self.failure:
            raise cause.as_error(f"{call.name} cannot run, as the job has failed: ")
        if self._refused_calls:
            call.notes = ((headers.REFUSED_CALLS, self._refused_calls),)
        try:
            outcome = self._complete(call, body)
        except LostPeerError as lost:
            outcome = self._give_up(call, lost.peer)
        except BaseException as error:
            if not self.is_in_step:  # The others are in the middle of a transfer.
                self._fail(self._own_failure(f"failed during {call.name} at {call_site()}: {summarize(error)}"))
            raise
        if isinstance(outcome, tuple):
            self._activity.survived = len(self._activity.failures)
            return outcome[0]
        raise outcome

    def _complete(self, call: Call, body: Callable[[Call], Result]) -> tuple[Result] | RankwiseError:
        try:
            result = body(call)
        except DisagreementError as error:
            disagreement = error.with_traceback(None)
        except Exception as error:  # After Ctrl-C, it is as if the call was never made.
            if not call.number:
                self._report(call, error)
            raise
        else:
            self.is_in_step = True
            return (result,)
        mismatch = call.explain(disagreement)
        self.is_in_step = True
        return mismatch

    def _report(self, call: Call, error: Exception) -> None:
        try:
            call.report(error)
            self.is_in_step = True
        except LostPeerError as lost:  # This rank's own error came first.
            self._give_up(call, lost.peer)

    def _wait_until_connected(self) -> None:
        """Connecting waits for the other members in ways that nothing can interrupt, so another thread does it."""
        assert self._connect is not None
        connecting, self._connect = in_background(self._connect), None
        while not wait([connecting], timeout=0.1).done:
            if self._is_interrupted:
                raise LostPeerError(None)
        self.use(connecting.result())

    def _give_up(self, call: Call, peer: int | None) -> PeerError:
        seconds, site = call.timed_out_after, call_site()
        operation = call.describe()
        cause = self.failure
        if cause is None and (monitor := self._activity.monitor) and operation:
            error: Any = "closed" if seconds is None else "timeout"
            cause = monitor.explain(replace(operation, site=site, seconds=seconds or 0, error=error))
        cause = self._fail(cause or self._guess_cause(peer, seconds))
        what = "cannot finish" if seconds is None else "timed out"
        return cause.as_error(f"{call.name} at {site} {what}: ")

    def _guess_cause(self, peer: int | None, seconds: float | None) -> Cause:
        what = "closed its connection" if seconds is None else f"did not answer within {seconds:g} s"
        if peer is None:
            return Cause(f"a member of the group {what}.")
        is_only_other_rank = self.members == range(2)  # A subgroup's members are a list.
        hint = "" if is_only_other_rank else "; it may have been waiting for another rank"
        return Cause(f"rank {self.members[peer]} {what}{hint}.", [self.members[peer]], not is_only_other_rank)

    def _own_failure(self, what: str) -> Cause:
        rank = self.members[self.peers.rank]
        return Cause(f"rank {rank} ({socket.gethostname()}) {what}", [rank])

    def _fail(self, cause: Cause) -> Cause:
        """The ranks are out of step for good. The first cause is the one that stays."""
        if self.peers.size > 1:
            cause = self._activity.failures.setdefault(self.name, cause)
            self.interrupt()
        self.is_in_step = True
        return cause


# One checked collective, as the code that gives it its meaning sees it.
#
# Every call begins with one exchange of headers, whatever else happens: so ranks that disagree, or that fail
# before they can send, find out together and stay in step.

Value = TypeVar("Value")

_LONGEST_FORM = 128  # Where only its equality matters, a longer one travels as a digest.


class Wait(NamedTuple):
    """How a call waits for the other ranks."""

    timeout: float | None = None
    """For the whole call, in place of the group's timeout for each message."""
    report_after: float = 0
    """The seconds that it may well take, on top of those after which any wait is reported."""
    on_purpose: bool = False
    """Whether another rank does work of its own meanwhile. The call then waits for as long as the others live."""


USUAL, ON_PURPOSE = Wait(), Wait(on_purpose=True)


def first_given(earlier: Any, later: Any) -> Any:
    """For `Call.combine`: the value of the lowest rank that has one."""
    return earlier or later


def greatest(earlier: Any, later: Any) -> Any:
    """For `Call.combine`: of tuples, the greatest value in each place."""
    return tuple(map(max, earlier, later))


class Call:
    """`group` carries the tensors that are on an accelerator."""

    number = 0
    """Which of the group's calls this is, from when its first header leaves."""
    timed_out_after: float | None = None
    notes: headers.Notes = ()
    nccl_calls: int | None = None
    """How many collectives this rank had started on the group's nccl before this call."""
    differing_notes: Mapping[str, Sequence[Any]] = {}
    """After the headers: for each topic on which the ranks' notes differ, every rank's value."""

    def __init__(self, name: str, communicator: Communicator, group: ProcessGroup | None, wait: Wait) -> None:
        self.name, self.communicator, self.group, self.wait = name, communicator, group, wait
        self.peers = communicator.peers
        self.rank, self.size = self.peers.rank, self.peers.size
        self.thread = threading.get_ident()
        self._variants: list[int] = []

    def agree(self, form: bytes = b"", detail: Any = None, *, subject: str | None = None) -> Replies:
        """Exchange headers. It returns only if every rank is here, with the same `subject` (or name)."""
        self.communicator.begin(self)
        return self._check(algorithms.share(self.peers, ((subject or self.name, form, self.notes), detail)))

    def agree_or_combine(
        self, form: bytes, value: Value, function: Callable[[Value, Value], Value], *, subject: str | None = None
    ) -> tuple[Value] | Replies:
        """If all headings are equal: the ranks' values, combined on the way. Only otherwise, `agree`'s full table."""
        self.communicator.begin(self)
        subject = subject or self.name
        digest = form if len(form) <= _LONGEST_FORM else headers.short_hash(form)
        combined = algorithms.combine(self.peers, ((subject, digest, self.notes), value), function)
        return combined or self._check(algorithms.share(self.peers, ((subject, form, self.notes), value)))

    def meet(self) -> None:
        """In place of `agree`, for a call that has nothing to tell."""
        self.combine(None, lambda earlier, later: None)

    def combine(self, value: Value, function: Callable[[Value, Value], Value], *, subject: str | None = None) -> Value:
        """In place of `agree`: the ranks' values, combined on the way by an associative `function`."""
        outcome = self.agree_or_combine(b"", value, function, subject=subject)
        if isinstance(outcome, Replies):  # Only notes differ.
            return cast(Value, algorithms.combine_here(outcome.details, function))
        return outcome[0]

    def report(self, error: BaseException) -> None:
        """In place of `agree`: the other ranks raise a PeerError from this call."""
        text = summarize(error)
        if self.wait.on_purpose:  # It is the user's own code that failed, so they will want to see where.
            text += traceback_outside_rankwise(error)
        self.communicator.begin(self)
        algorithms.share(self.peers, ((headers.FAILED, b"", ()), (socket.gethostname(), call_site(), text)))

    def explain(self, disagreement: DisagreementError) -> MismatchError:
        """A second exchange, for the ranks' hosts and lines."""
        handled = sys.exc_info()[1]
        own = socket.gethostname(), call_site(), summarize(handled) if handled else ""
        places = (Whereabouts(*detail) for _, detail in algorithms.share(self.peers, (None, own)))
        by_rank = dict(zip(self.communicator.members, places, strict=True))
        return headers.mismatch_error(self.name, disagreement, self._variants, by_rank)

    def _check(self, entries: Sequence[Entry]) -> Replies:
        headings, self._variants = headers.number_variants([heading for heading, _ in entries])
        details = [detail for _, detail in entries]
        if len(headings) == 1:
            return Replies((headings[0][1],), self._variants, details)

        if error := headers.peer_error(self.name, entries, self.communicator.members):
            self.communicator.is_in_step = True
            raise error
        self.differing_notes = headers.differing_notes(entries)
        if headers.REFUSED_CALLS in self.differing_notes:
            counts = [dict(notes).get(headers.REFUSED_CALLS, 0) for _, _, notes in headings]
            raise DisagreementError(
                "some have skipped a call, which was refused while another ran on the same group",
                {variant: f"{count} refused" for variant, count in enumerate(counts)},
                "Their calls on this group no longer match. Give each thread its own group.",
            )
        subjects = [subject for subject, _, _ in headings]
        if len(set(subjects)) > 1:
            advice = "Every rank must make the same calls, in the same order."
            raise DisagreementError(None, dict(enumerate(subjects)), advice)
        forms, self._variants = headers.number_variants([heading[1] for heading, _ in entries])
        return Replies(forms, self._variants, details)

    # For the monitor's thread

    def describe(self) -> Operation | None:
        if not self.number:
            return None
        members = self.communicator.members
        return Operation(
            self.name,
            thread=self.thread,
            group=self.communicator.name,
            members=None if isinstance(members, range) else sorted(members),
            number=self.number,
            on_purpose=self.wait.on_purpose,
            report_after=self.wait.report_after,
            timeout=0 if self.wait.report_after else self.wait.timeout or self.communicator.timeout(),
            needs_every_member=True,
        )

    def interrupt(self, peers: Collection[int] | None) -> bool:
        return self.communicator.interrupt(peers)
