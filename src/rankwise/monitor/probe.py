"""The facts about this rank: where its threads are, and which calls they have started and not finished.

The probe only looks. It reads no source text, and draws no conclusion about other ranks.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import psutil

from rankwise import stacks
from rankwise.activity import Activity, Operation
from rankwise.messages import summarize
from rankwise.monitor import threads, times
from rankwise.monitor.loader_workers import WorkerStacks
from rankwise.monitor.protocol import Ending, LoaderWorker, RankState
from rankwise.monitor.step_timer import StepTimer
from rankwise.monitor.threads import Stopwatch
from rankwise.monitor.torch_probe import GroupFacts, Moment, TorchCalls, TorchGroups

_MOST_THREADS = 16


class Probe:
    """Only the monitor's thread may use it."""

    def __init__(self, rank: int, size: int, activity: Activity, timer: StepTimer) -> None:
        self.identity = RankState(rank, socket.gethostname(), os.getpid())
        self._activity, self._timer = activity, timer
        self._groups, self._stopwatch = TorchGroups(rank, size), Stopwatch()
        self._torch_calls = TorchCalls(rank, self._groups, self._stopwatch)
        self._forwards: dict[int, int] = {}  # By thread: how many calls of a module it was seen in.
        self._host_memory = 0
        self._memory_is_due = 0.0
        self.worker_stacks = WorkerStacks() if hasattr(socket, "AF_UNIX") else None

    def sample(self, now: float, *, patience: float, thorough: bool) -> RankState:
        """A `thorough` sample has every thread and exact counts. Others miss gloo calls younger than `patience`."""
        moment = self._look(now, patience, thorough)
        operations = [*self._rankwise_operations(moment), *self._torch_calls.recorded(moment)]
        still = {thread: int(now - since) for thread, since in moment.still_since.items()}
        described = threads.describe_threads(moment.samples, still, with_exceptions=thorough)
        working = next((thread.id for thread in described if not thread.is_joining), None)
        for thread in moment.samples.keys() - {operation.thread for operation in operations}:
            operations += self._torch_calls.unrecorded(
                moment, thread, is_working=thread == working, patience=0 if thorough else patience
            )
        operations = [operation for operation in operations if thorough or operation.seconds]

        wanted = {working, *(operation.thread for operation in operations)}
        if thorough:
            wanted.update(thread.id for thread in described[:_MOST_THREADS])
        workers = self._loader_workers(moment, working)
        groups, timer = moment.groups, self._timer
        return replace(
            self.identity,
            threads=[thread for thread in described if thread.id in wanted],
            operations=operations,
            started=self._activity.started | self._torch_calls.counts(groups, exact=thorough),
            callers=self._activity.callers | self._torch_calls.callers(groups) if thorough else {},
            failures=self._activity.failures.copy(),
            ending=self._slow_exit(),
            idle=int(now - self._last_progress(groups)),
            workers=workers,
            steps_per_second=float(f"{timer.steps_per_second:.3g}"),
            host_memory=self._memory_in_use(now),
            device_memory=timer.device_memory,
        )

    def failed_call(self, error: BaseException) -> Operation:
        """The call in which torch has raised a connection error."""
        return self._torch_calls.failed(error)

    def interrupt(self, operation: Operation, peers: Collection[int] | None) -> bool:
        if operation.owner == "torch":
            return self._groups.interrupt(operation.group, peers)
        call = self._activity.running.get(operation.group)
        return call is not None and call.interrupt(peers)

    def _look(self, now: float, patience: float, thorough: bool) -> Moment:
        self._stopwatch.next_sample(now)
        groups = self._groups.all()
        self._torch_calls.read_recorder(patience, thorough)
        wanted = {threading.main_thread().ident, *self._torch_calls.calling_threads()}
        wanted.update(self._activity.callers.copy().values())
        samples = threads.sample_threads(None if thorough else wanted)
        self._forwards = {
            thread: self._forwards.get(thread, 0) + each.is_new_forward for thread, each in samples.items()
        }
        still_since = {
            thread: self._stopwatch.since(
                "thread", thread, tuple(sample.frames), sample.instruction, self._forwards[thread]
            )
            for thread, sample in samples.items()
        }
        return Moment(now, groups, samples, still_since)

    def _rankwise_operations(self, moment: Moment) -> Iterator[Operation]:
        for call in self._activity.running.copy().values():
            operation = call.describe()
            if operation and operation.thread in moment.samples:
                since = self._stopwatch.since("call", operation.group, operation.number)
                yield moment.locate(operation, operation.thread, since)

    def _last_progress(self, groups: Sequence[GroupFacts]) -> float:
        calls = sum(self._activity.started.copy().values()) + sum(group.started or 0 for group in groups)
        return self._stopwatch.since("progress", calls, self._timer.steps)

    def _loader_workers(self, moment: Moment, thread: int | None) -> Sequence[LoaderWorker]:
        if self.worker_stacks is None:
            return ()
        self.worker_stacks.receive(moment.now)
        return tuple(self.worker_stacks.describe(moment.samples[thread].workers if thread else ()))

    def _memory_in_use(self, now: float) -> int:
        if now >= self._memory_is_due:
            self._memory_is_due = now + times.MEMORY_READING
            with contextlib.suppress(psutil.Error, OSError):
                self._host_memory = psutil.Process().memory_info().rss
        return self._host_memory

    def _slow_exit(self) -> Ending | None:
        """If the program has raised, and its threads or `atexit` handlers keep the process alive."""
        error = stacks.uncaught_exception()
        if error is None or self._stopwatch.now - self._stopwatch.since("raised", id(error)) < times.SLOW_EXIT:
            return None
        return Ending("raised", summarize(error), stacks.condense(stacks.frames_of_error(error)), has_left="nothing")
