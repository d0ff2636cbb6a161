"""The facts about this rank: where its threads are, and which calls they have started and not finished.

The probe only looks. It reads no source text, and draws no conclusion about other ranks.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

import psutil

from rankwise import torch_internals
from rankwise.messages import summarize
from rankwise.monitor import stacks, threads
from rankwise.monitor.activity import Activity
from rankwise.monitor.loader_workers import WorkerStacks
from rankwise.monitor.records import Ending, LoaderWorker, Operation, RankState
from rankwise.monitor.threads import ThreadSample
from rankwise.monitor.torch_groups import GroupFacts, Recorder, TorchGroups
from rankwise.torch_internals import RecordedCall

_SOME_CALL = "a torch.distributed call"
_MOST_THREADS = 16
_SECONDS_BETWEEN_MEMORY_READINGS = 10.0
_SECONDS_TO_EXIT = 2.0  # A program that has raised is usually gone by then, and says so itself.


class Stopwatch:
    """Since when each thing has been seen in every sample."""

    def __init__(self) -> None:
        self.now = 0.0
        self._seen: dict[Hashable, float] = {}
        self._seen_before: dict[Hashable, float] = {}

    def next_sample(self, now: float) -> None:
        self.now, self._seen_before, self._seen = now, self._seen, {}

    def since(self, *thing: Hashable) -> float:
        return self._seen.setdefault(thing, self._seen_before.get(thing, self.now))


class Probe:
    """For the monitor's thread alone."""

    def __init__(self, rank: int, size: int, activity: Activity) -> None:
        self.identity = RankState(rank, socket.gethostname(), os.getpid())
        self._activity = activity
        self._groups, self._recorder, self._stopwatch = TorchGroups(rank, size), Recorder(), Stopwatch()
        self._samples: dict[int, ThreadSample] = {}
        self._still_since: dict[int, float] = {}
        self._host_memory = 0
        self._memory_is_due = 0.0
        self.worker_stacks = WorkerStacks() if hasattr(socket, "AF_UNIX") else None

    def sample(self, now: float, *, patience: float, thorough: bool) -> RankState:
        """A `thorough` sample has every thread and exact counts. Others miss gloo calls younger than `patience`."""
        self._stopwatch.next_sample(now)
        groups = self._groups.all()
        unchanged_since = self._read_recorder(patience, thorough)
        self._sample_threads(thorough)
        operations = [*self._rankwise_operations(), *self._recorded_operations(groups, unchanged_since)]
        still = {thread: int(now - since) for thread, since in self._still_since.items()}
        described = threads.describe_threads(self._samples, still, with_exceptions=thorough)
        working = next((thread.id for thread in described if not thread.is_joining), None)
        for thread in self._samples.keys() - {operation.thread for operation in operations}:
            operations += self._unrecorded_operations(thread, groups, thread == working, 0 if thorough else patience)
        operations = [operation for operation in operations if thorough or operation.seconds]
        wanted = {working, *(operation.thread for operation in operations)}
        shown = [
            thread for index, thread in enumerate(described) if thread.id in wanted or index < _MOST_THREADS * thorough
        ]
        workers = self._loader_workers(working)
        self._samples = {}  # They hold groups.
        timer = self._activity.timer
        return replace(
            self.identity,
            threads=shown,
            operations=operations,
            started=self._activity.started | self._torch_counts(groups, thorough),
            callers=self._activity.callers | self._torch_callers(groups) if thorough else {},
            failures=self._activity.failures.copy(),
            ending=self._slow_exit(),
            idle=int(now - self._last_progress(groups)),
            workers=workers,
            steps_per_second=float(f"{timer.steps_per_second:.3g}") if timer else 0,
            host_memory=self._memory_in_use(now),
            device_memory=timer.device_memory if timer else 0,
        )

    def failed_call(self, error: BaseException) -> Operation:
        """The call in which torch has raised a connection error. After `work.wait()`, its group is not known."""
        frames, seconds = stacks.frames_of_error(error), torch_internals.seconds_waited(error)
        name = torch_internals.waiting_call(frames)
        arguments = torch_internals.call_arguments(stacks.chain_of_error(error))
        self._recorder.read_progress()
        self._recorder.read_entries()
        recorded = self._recorder.last
        candidates = []
        if arguments and arguments.group:
            candidates = self._groups.facts_of(arguments.group)
        elif name and not arguments:  # As in backward: the stack does not tell the group, but its call was the last.
            candidates = [each for each in self._groups.all() if [each.torch_name] == list(recorded)[-1:]]
            in_use = [each for each in self._groups.all() if each.started]
            if not recorded and seconds is not None and len(in_use) == 1:  # With no flight recorder, by elimination.
                last = self._last_collective(name, in_use[0], is_overdue=False)
                assert last is not None
                return replace(last, site=stacks.site(frames), seconds=seconds, error="timeout")
        group = next((each for each in candidates if each.is_gloo == torch_internals.is_from_gloo(error)), None)
        operation = self._torch_operation(name or _SOME_CALL, group, arguments.peers if arguments else None)
        if group and not (arguments and arguments.peers is not None):
            call = recorded.get(group.torch_name) if group.is_gloo else None
            operation = _numbered(operation, call) if call else _counted(operation, group)
        return replace(
            operation,
            site=stacks.site(frames),
            seconds=seconds or 0,
            error="closed" if seconds is None else "timeout",
            is_asynchronous=not arguments and len(recorded) > 1,  # Another group's call may be the one that failed.
        )

    def interrupt(self, operation: Operation, peers: Collection[int] | None) -> bool:
        if operation.owner == "torch":
            return self._groups.interrupt(operation.group, peers)
        call = self._activity.running.get(operation.group)
        return call is not None and call.interrupt(peers)

    def _read_recorder(self, patience: float, thorough: bool) -> dict[int, float]:
        """Returns since when each gloo backend has neither started nor finished a call."""
        recorder, since = self._recorder, {}
        recorder.read_progress()
        for backend_id, (started, done) in recorder.progress.items():
            since[backend_id] = self._stopwatch.since("backend", backend_id, started, done)
            is_overdue = started != done and self._stopwatch.now - since[backend_id] >= patience
            if thorough or (is_overdue and not recorder.is_current(backend_id)):
                recorder.read_entries()
        return since

    def _sample_threads(self, thorough: bool) -> None:
        wanted = {threading.main_thread().ident, *(call.thread for call in self._recorder.unfinished())}
        wanted.update(self._activity.callers.copy().values())
        self._samples = threads.sample_threads(None if thorough else wanted)
        self._still_since = {
            thread: self._stopwatch.since("thread", thread, tuple(sample.frames), sample.instruction)
            for thread, sample in self._samples.items()
        }

    def _rankwise_operations(self) -> Iterator[Operation]:
        for call in self._activity.running.copy().values():
            operation = call.describe()
            if operation and operation.thread in self._samples:
                since = self._stopwatch.since("call", operation.group, operation.number)
                yield self._placed(operation, operation.thread, since)

    def _recorded_operations(self, groups: Sequence[GroupFacts], since: dict[int, float]) -> Iterator[Operation]:
        """gloo's unfinished collectives, whoever has started them: the user, DDP or a library."""
        by_name = {group.torch_name: group for group in groups if group.is_gloo}
        for call in self._recorder.unfinished():
            # The thread that started it may have ended, or may be autograd's, which shows no Python.
            thread = call.thread if call.thread in self._samples else threading.main_thread().ident or 0
            if call.group_name in by_name and thread in self._samples:
                name = torch_internals.waiting_call(self._samples[thread].frames)
                operation = self._torch_operation(name or f"an asynchronous {call.name}", by_name[call.group_name])
                operation = replace(_numbered(operation, call), is_asynchronous=not name)
                yield self._placed(operation, thread, max(since[call.backend_id], self._still_since[thread]))

    def _unrecorded_operations(
        self, thread: int, groups: Sequence[GroupFacts], is_working: bool, patience: float
    ) -> Iterator[Operation]:
        """What gloo's flight recorder does not show: sends and receives, new groups, and calls on other backends."""
        frames, arguments = self._samples[thread].frames, self._samples[thread].arguments
        name = torch_internals.waiting_call(frames)
        unrecorded = [group for group in groups if not (group.is_gloo and self._recorder.progress)]

        def since(group: GroupFacts | None) -> float:
            mark = (group.name, group.started) if group else ("groups", len(groups))
            return max(self._still_since[thread], self._stopwatch.since(*mark))

        if name and arguments and arguments.group is None:
            yield self._placed(self._torch_operation(name, None, arguments.peers), thread, since(None))
            return
        if name and arguments and arguments.group:
            passed = self._groups.facts_of(arguments.group)
            if arguments.peers is not None:
                if passed and is_working:  # Another thread may listen for messages for as long as the job runs.
                    yield self._placed(
                        self._torch_operation(name, passed[0], arguments.peers), thread, since(passed[0])
                    )
                return
            unrecorded = [group for group in passed if group.name in (each.name for each in unrecorded)]
            if len(passed) == len(unrecorded) == 1:
                yield self._placed(
                    _counted(self._torch_operation(name, passed[0]), passed[0]), thread, since(passed[0])
                )
                return
        # gloo blocks only inside torch. nccl's calls return at once, so the wait for them can be on any line.
        for group in unrecorded:
            if group.started and (name or (is_working and not group.is_gloo)):
                is_overdue = self._stopwatch.now - since(group) >= patience
                if operation := self._last_collective(name, group, is_overdue):
                    yield self._placed(operation, thread, since(group))

    def _last_collective(self, name: str | None, group: GroupFacts, is_overdue: bool) -> Operation | None:
        """Unless it is known to be done. Looking can cost some milliseconds, so only an overdue one is looked at."""
        is_unfinished = self._groups.is_in_a_collective(group) if is_overdue else None
        if is_unfinished is False:
            return None
        return replace(
            self._torch_operation(name or _SOME_CALL, group),
            number=group.started or 0,
            is_certain=bool(is_unfinished),
            is_asynchronous=not name,
            can_be_interrupted=False,
        )

    def _torch_operation(self, name: str, group: GroupFacts | None, peers: Sequence[int] | None = None) -> Operation:
        members = group.members if group else None
        return Operation(
            name,
            owner="torch",
            group=group.name if group else "",
            members=members if peers is None else sorted({self.identity.rank, *peers}),
            can_be_interrupted=bool(group and group.is_gloo and not torch_internals.torchs_gloo_is_lazy()),
            is_nccl=bool(group and torch_internals.is_nccl(group.backend)),
        )

    def _placed(self, operation: Operation, thread: int, since: float) -> Operation:
        site = stacks.site(threads.whole_stack(self._samples, thread))
        seconds = round(self._stopwatch.now - since, 2)
        return replace(operation, thread=thread, site=site, seconds=seconds, serial=round(since * 1000))

    def _torch_counts(self, groups: Sequence[GroupFacts], exact: bool) -> dict[str, int]:
        counts = {}
        for group in groups:
            if group.started is not None:
                last = self._recorder.last.get(group.torch_name) if exact and group.is_gloo else None
                counts[group.name] = min(group.started, last.number) if last else group.started
        return counts

    def _torch_callers(self, groups: Sequence[GroupFacts]) -> dict[str, int]:
        recorded = self._recorder.last
        known = (group for group in groups if group.is_gloo and group.torch_name in recorded)
        return {group.name: recorded[group.torch_name].thread for group in known}

    def _last_progress(self, groups: Sequence[GroupFacts]) -> float:
        calls = sum(self._activity.started.copy().values()) + sum(group.started or 0 for group in groups)
        return self._stopwatch.since("progress", calls, self._activity.timer and self._activity.timer.steps)

    def _loader_workers(self, thread: int | None) -> Sequence[LoaderWorker]:
        if self.worker_stacks is None:
            return ()
        self.worker_stacks.receive(self._stopwatch.now)
        return tuple(self.worker_stacks.describe(self._samples[thread].workers if thread else ()))

    def _memory_in_use(self, now: float) -> int:
        if now >= self._memory_is_due:
            self._memory_is_due = now + _SECONDS_BETWEEN_MEMORY_READINGS
            with contextlib.suppress(psutil.Error, OSError):
                self._host_memory = psutil.Process().memory_info().rss
        return self._host_memory

    def _slow_exit(self) -> Ending | None:
        error = threads.uncaught_exception()
        if error is None or self._stopwatch.now - self._stopwatch.since("raised", id(error)) < _SECONDS_TO_EXIT:
            return None
        return Ending("raised", summarize(error), stacks.condense(stacks.frames_of_error(error)), has_left="nothing")


def _numbered(operation: Operation, call: RecordedCall) -> Operation:
    return replace(operation, number=call.number, needs_every_member=call.needs_every_member, elements=call.elements)


def _counted(operation: Operation, group: GroupFacts) -> Operation:
    """A call in progress is the group's last. But gloo's count includes sends, so it is not that call's number."""
    return operation if group.is_gloo else replace(operation, number=group.started or 0)
