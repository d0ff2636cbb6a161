"""One group's calls: one at a time, in step on all members, or else failed for good.

Communicators share nothing, so a background thread with one of its own can work beside the training loop.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, TypeVar

from rankwise.activity import Activity
from rankwise.comm import headers
from rankwise.comm.call import Call
from rankwise.comm.headers import DisagreementError
from rankwise.comm.peers import LostPeerError, Peers
from rankwise.comm.transport import Transport
from rankwise.errors import Cause, PeerError, RankwiseError
from rankwise.messages import summarize
from rankwise.stacks import call_site
from rankwise.timeouts import FOREVER, in_background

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
        """For one call of a process that has no group."""
        return cls("alone", 0, (0,), Activity(), None, lambda: FOREVER)

    @property
    def failure(self) -> Cause | None:
        return self._activity.failures.get(self.name)

    def use(self, transport: Transport) -> None:
        self.peers.backend, self.transport = transport.backend, transport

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
