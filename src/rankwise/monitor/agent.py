"""The monitor's thread in each rank: it sends the probe's facts, and carries out the decisions that come back."""

from __future__ import annotations

import functools
import itertools
import random
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise import attempt
from rankwise.activity import Activity, Operation, WaitId, WorkerInit
from rankwise.errors import Cause
from rankwise.messages import notify, summarize
from rankwise.monitor import policy, report, times
from rankwise.monitor.coordinator import Coordinator
from rankwise.monitor.heartbeat import Heartbeat
from rankwise.monitor.loader_workers import send_stacks_and_call
from rankwise.monitor.overview import Job
from rankwise.monitor.probe import Probe
from rankwise.monitor.progress import ProgressNotes
from rankwise.monitor.protocol import Command, Contact, Decision, Ending, Greeting, RankState, Snapshot
from rankwise.monitor.reporter import Reporter, Settings
from rankwise.monitor.sockets import EventLoop, accept_all
from rankwise.monitor.step_timer import StepTimer
from rankwise.stacks import labelled
from rankwise.timeouts import Deadline, ServiceThread


class _Interruption(NamedTuple):
    due: float
    decision: Decision


class _StopRequest(NamedTuple):
    ending: Ending
    lingers: bool


class Monitor:
    """Only its own thread touches the sockets and the probe. Other threads set a field, and wake it.

    Whatever goes wrong in that thread ends only the thread.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        threshold: float,
        activity: Activity,
        timer: StepTimer,
        listener: socket.socket | None,
        timeout: float,
        *,
        is_passive: bool,
    ) -> None:
        """A lone rank has no `listener`."""
        self._size, self._threshold, self._activity, self._listener = size, threshold, activity, listener
        self._timer, self._is_passive = timer, is_passive
        self._probe, self._loop = Probe(rank, size, activity, self._timer), EventLoop()
        self._progress = ProgressNotes(timeout)
        if listener:
            self._loop.add(listener, self._accept)
        self._reporter: Reporter | None = None
        self._coordinator: Coordinator | None = None
        self._heartbeats: list[Heartbeat] = []
        self._thread = ServiceThread(self._run, "rankwise-monitor")
        self._is_alert = self._job_has_failed = False
        self._state = self._last_sent = self._probe.identity
        self._next_sample = self._sent_at = 0.0
        self._jitter = random.Random()  # Regular samples could fall in step with the loop, and always see one line.
        self._questions = Questions(activity, times.explanation(size), self._loop.wake)
        self._interruptions: dict[WaitId, _Interruption] = {}
        self._told: set[Cause] = set()
        self.all_leave_together = False
        """After `stop`: whether every other rank is known to be leaving right now too."""
        self._stop_request: _StopRequest | None = None
        activity.monitor = self  # From now on a forked child must close the sockets.

    # Before the thread starts

    @property
    def port(self) -> int:
        return self._listener.getsockname()[1] if self._listener else 0

    def coordinate(self, token: str) -> None:
        self._coordinator = Coordinator(self._loop, self._state.rank, self._size, token, self._threshold)

    def report_to(self, coordinator: Contact, connection: socket.socket, token: str, own_address: str | None) -> None:
        greeting = Greeting(token, own_address, self.port)
        self._heartbeats.append(Heartbeat(self._loop, coordinator, connection, self._state, greeting, self._receive))

    def report_to_itself(self, coordinator: Contact, token: str) -> None:
        assert self._coordinator is not None
        own, coordinators = socket.socketpair()
        self._coordinator.roster.adopt(coordinators)
        self.report_to(coordinator, own, token, coordinator.address)

    def start(self, job: Job, settings: Settings) -> None:
        if self._coordinator:
            self._reporter = Reporter(self._loop, self._coordinator, job, self._threshold, settings)
        self._questions.can_be_answered = True
        self._thread.start()

    # For other threads

    def watch_workers(self, users_own: WorkerInit | None) -> WorkerInit | None:
        workers = self._probe.worker_stacks
        return functools.partial(send_stacks_and_call, workers.sender, users_own) if workers else users_own

    def explain(self, operation: Operation) -> Cause | None:
        return self._questions.ask(lambda: operation)

    def explain_torch_error(self, error: BaseException) -> Cause | None:
        known: dict[str, Cause | None] = vars(error)  # The excepthook asks, and then the exit.
        if "_rankwise_cause" not in known:
            known["_rankwise_cause"] = self._questions.ask(functools.partial(self._probe.failed_call, error))
        return known["_rankwise_cause"]

    def is_news(self, cause: Cause) -> bool:
        """Whether the user has yet to hear of it. The caller then tells them."""
        was_told = cause in self._told
        self._told.add(cause)
        return not was_told

    def stop(self, ending: Ending, *, lingers: bool) -> None:
        """Tell the job how this rank ends. If it `lingers`, it gives the other ranks a moment to end too."""
        self._stop_request = _StopRequest(ending, lingers)
        self._loop.wake()
        self._thread.wait_for_end(lingers * times.LINGER + times.STOP)

    def leave_to_parent(self) -> None:
        self.close_sockets()
        if self._probe.worker_stacks:
            self._probe.worker_stacks.leave_to_parent()

    def close_sockets(self) -> None:
        self._loop.close()

    # The thread

    def _run(self) -> None:
        try:
            while self._stop_request is None:
                self._serve(self._next_sample - self._loop.now)
                self._beat()
                self._interrupt_if_due()
            self._leave(*self._stop_request)
        except Exception as error:  # The sockets stay open, so that the others do not take this rank for dead.
            notify(
                f"the monitor of rank {self._state.rank} has failed, and is off ({summarize(error)}). The job goes on. "
                "Please report this as a bug in rankwise."
            )
        finally:
            self._questions.can_be_answered = False
            self._progress.close()
            if self._reporter:
                self._reporter.close()

    @property
    def _is_busy(self) -> bool:
        """Whether something is under way that no socket will wake the thread for."""
        if self._questions.are_waiting or self._interruptions:
            return True
        if self._coordinator and self._coordinator.is_busy:
            return True
        return any(heartbeat.is_reconnecting for heartbeat in self._heartbeats)

    def _serve(self, timeout: float) -> None:
        self._loop.run_once(min(timeout, times.BUSY_TICK) if self._is_busy else timeout)
        for heartbeat in self._heartbeats:
            heartbeat.tick()
        if self._coordinator:
            self._coordinator.tick()
        if self._reporter:
            self._reporter.tick(self._loop.now)

    def _accept(self) -> None:
        """A rank that is no coordinator is only called to see whether it lives."""
        if self._listener:
            accept_all(self._listener, self._coordinator.roster.adopt if self._coordinator else socket.socket.close)

    def _beat(self) -> None:
        now, has_new_question = self._loop.now, self._questions.review()
        thorough = has_new_question or any(heartbeat.is_polled for heartbeat in self._heartbeats)
        if not thorough and now < self._next_sample:
            return
        state = self._sample(thorough=thorough)
        is_due = now >= self._sent_at + times.beat(self._size, self._threshold)
        if thorough or is_due or _news_in(state, self._is_alert) != _news_in(self._last_sent, self._is_alert):
            self._last_sent, self._sent_at = state, now
            steps = self._timer.take_times()
            for heartbeat in self._heartbeats:
                heartbeat.send(state, steps, thorough=thorough)
        if not any(heartbeat.is_connected for heartbeat in self._heartbeats):
            self._decide_alone()

    def _sample(self, *, thorough: bool) -> RankState:
        patience = times.SETTLE if self._is_alert else min(self._threshold / 2, self._progress.patience)
        state = self._probe.sample(self._loop.now, patience=patience, thorough=thorough)
        if not thorough:  # A thorough sample has more threads and counts, which would look like a change.
            self._progress.review(state, self._timer.optimizer_steps)
        failed = self._questions.failed_calls
        others = [each for each in state.operations if all(each.group != call.group for call in failed)]
        if self._is_passive:
            others = [replace(each, can_be_interrupted=False) for each in others]
        interval = min(times.beat(self._size, self._threshold), times.SETTLE)
        self._next_sample = self._loop.now + interval * self._jitter.uniform(0.75, 1.25)
        self._state = replace(state, operations=[*failed, *others])
        return self._state

    def _decide_alone(self) -> None:
        """With no coordinator, a rank knows only itself, and how the coordinators' ranks have ended."""
        ended = {state.rank: state for each in self._heartbeats if (state := each.coordinators_final_state)}
        unconfirmed = {each.coordinator.rank for each in self._heartbeats if each.is_reconnecting}
        self._is_alert |= bool(ended)
        snapshot = Snapshot(self._size, ended | {self._state.rank: self._state}, list(ended), unconfirmed)
        for _, operation, decision in policy.decide(snapshot, self._threshold):
            if operation.error != "timeout":  # It would blame every rank that it cannot hear.
                self._carry_out(operation.identity, decision)
        if not unconfirmed:
            self._questions.give_up()

    def _receive(self, command: Command) -> None:
        self._is_alert |= command.is_alert
        self._job_has_failed |= command.has_failed
        self.all_leave_together |= command.all_leave_together
        if command.wait and command.decision:
            self._carry_out(command.wait, command.decision)

    def _carry_out(self, wait: WaitId, decision: Decision) -> None:
        if decision.action == "answer":
            self._questions.answer(wait, decision.cause)
        elif decision.action == "announce":
            for operation in self._state.operations:
                if operation.identity == wait:
                    self._announce(operation, decision.cause, is_sure=decision.is_sure)
        elif wait not in self._interruptions or decision.peers is None:
            self._interruptions[wait] = _Interruption(self._loop.now + decision.delay, decision)

    def _interrupt_if_due(self) -> None:
        for wait, (due, decision) in list(self._interruptions.items()):
            if due <= self._loop.now:
                del self._interruptions[wait]
                for operation in self._sample(thorough=True).operations:  # It may have finished meanwhile.
                    if operation.identity == wait:
                        self._interrupt(operation, decision)

    def _interrupt(self, operation: Operation, decision: Decision) -> None:
        self._activity.interruption = decision.cause
        try:
            is_broken = self._probe.interrupt(operation, decision.peers)
            if is_broken:
                self._activity.failures.setdefault(operation.group, decision.cause)
        finally:
            self._activity.interruption = None
        if operation.owner == "torch":  # Its error names nobody, and the program may catch it.
            self._announce(operation, decision.cause, is_sure=is_broken)

    def _announce(self, operation: Operation, cause: Cause, *, is_sure: bool) -> None:
        if self.is_news(cause):
            notify(report.describe_wait(operation, cause, is_sure=is_sure), cause.ranks)
        self._activity.obstacle = cause
        if is_sure and operation.blocks:
            attempt.tell(attempt.Stuck(cause.text, time.time()))

    def _leave(self, ending: Ending, lingers: bool) -> None:
        final_state = replace(self._sample(thorough=True), threads=(), operations=(), callers={}, ending=ending)
        for heartbeat in self._heartbeats:
            heartbeat.send(final_state, (), thorough=True)
        leave_at = self._loop.now + lingers * times.LINGER
        while self._loop.now < leave_at and not self._job_is_over():
            self._serve(times.BUSY_TICK)
        if self._coordinator:
            self._accept()
            self.all_leave_together |= self._coordinator.close(final_state)
        for heartbeat in self._heartbeats:
            heartbeat.close()
        if self._probe.worker_stacks:
            self._probe.worker_stacks.close()
        self._loop.close()

    def _job_is_over(self) -> bool:
        if self._job_has_failed:  # Staying would only hide from the launcher which rank ended first.
            return True
        if self._coordinator:
            return self._coordinator.all_have_ended
        return all(heartbeat.coordinators_final_state for heartbeat in self._heartbeats)


def _news_in(state: RankState, is_alert: bool) -> object:
    """What a coordinator must hear at once, even in a job so large that heartbeats are rare."""
    waits = [each.identity for each in state.operations if is_alert and each.seconds >= times.SETTLE]
    return waits, state.ending, list(state.failures)


# A thread whose call has failed asks the monitor why, and waits a few seconds for the answer


@dataclass(eq=False)
class _Question:
    describe: Callable[[], Operation]
    """Gives the call that has failed. Only the monitor's thread may call it."""
    operation: Operation | None = None
    cause: Cause | None = None
    is_closed: threading.Event = field(default_factory=threading.Event)


class Questions:
    """`ask` is for any thread, and the rest for the monitor's. `wake` wakes that thread."""

    def __init__(self, activity: Activity, seconds_to_answer: float, wake: Callable[[], None]) -> None:
        self._activity, self._seconds_to_answer, self._wake = activity, seconds_to_answer, wake
        self._asked: list[_Question] = []
        self._serials = itertools.count(-1, -1)  # The probe's are positive.
        self.can_be_answered = False
        """While the monitor's thread runs."""

    @labelled("asking the monitor")
    def ask(self, describe: Callable[[], Operation]) -> Cause | None:
        question, deadline = _Question(describe), Deadline(self._seconds_to_answer)
        try:
            self._asked.append(question)
            self._wake()
            while self.can_be_answered and deadline.left > 0 and not question.is_closed.wait(0.25):
                pass
        finally:
            self._asked.remove(question)
        return question.cause

    @property
    def are_waiting(self) -> bool:
        return bool(self._asked)

    @property
    def failed_calls(self) -> list[Operation]:
        return [question.operation for question in self._asked.copy() if question.operation]

    def review(self) -> bool:
        """Describe the new ones, and answer those whose group has a known failure. Whether any new one is left."""
        has_new = False
        for question in self._asked.copy():
            is_new = question.operation is None
            if question.operation is None:
                question.operation = replace(question.describe(), serial=next(self._serials))
            if cause := self._activity.failures.get(question.operation.group):
                self._close(question, question.operation, cause)
            elif is_new:
                has_new = True
        return has_new

    def answer(self, wait: WaitId, cause: Cause) -> None:
        for question in self._asked.copy():
            if question.operation and question.operation.identity == wait:
                self._close(question, question.operation, cause)

    def give_up(self) -> None:
        """No answer will come, so nobody should wait for one."""
        for question in self._asked.copy():
            if question.operation:
                question.is_closed.set()

    def _close(self, question: _Question, operation: Operation, cause: Cause) -> None:
        if operation.group and operation.surely_waits:  # The group's first cause is the one that stays.
            cause = self._activity.failures.setdefault(operation.group, cause)
        question.cause = cause
        question.is_closed.set()
