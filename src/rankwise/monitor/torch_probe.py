"""The torch.distributed calls that this rank has not finished, whoever has made them: the user, DDP or a library.

No one source shows them all. They come from the flight recorders, the groups' counters, and the threads' stacks.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist

from rankwise import stacks
from rankwise.activity import Operation, name_group
from rankwise.monitor import threads
from rankwise.monitor.threads import Stopwatch, ThreadSample
from rankwise.torch_internals.connections import break_gloo, is_from_gloo, seconds_waited, torchs_gloo_is_lazy
from rankwise.torch_internals.frames import CallArguments, call_arguments, waiting_call
from rankwise.torch_internals.groups import all_groups, backends_of, chosen_timeout, is_nccl, sequence_number
from rankwise.torch_internals.recorder import RecordedCall, gloo_progress, nccl_is_in_a_collective, recorded_gloo_calls

_SOME_CALL = "a torch.distributed call"


class Moment(NamedTuple):
    """This process at one sample. Do not keep it: the threads' samples would keep groups alive."""

    now: float
    groups: Sequence[GroupFacts]
    samples: dict[int, ThreadSample]
    still_since: Mapping[int, float]
    """By thread: since when it has been at the same instruction."""

    def locate(self, operation: Operation, thread: int, since: float) -> Operation:
        """Add the thread, its line, and the time that it has waited."""
        site = stacks.site(threads.whole_stack(self.samples, thread))
        seconds = round(self.now - since, 2)
        return replace(operation, thread=thread, site=site, seconds=seconds, serial=round(since * 1000))


class TorchCalls:
    """For the monitor's thread alone. Each sample begins with `read_recorder`."""

    def __init__(self, rank: int, groups: TorchGroups, stopwatch: Stopwatch) -> None:
        self._rank, self._groups, self._stopwatch = rank, groups, stopwatch
        self._recorder = Recorder()
        self._unchanged_since: dict[int, float] = {}  # by gloo backend: since it has started or finished a call

    def read_recorder(self, patience: float, thorough: bool) -> None:
        """Its entries are costly. Unless `thorough`, they are read only for a call that has taken `patience`."""
        recorder, self._unchanged_since = self._recorder, {}
        recorder.read_progress()
        if thorough:
            recorder.read_entries()
        for backend_id, (started, done) in recorder.progress.items():
            since = self._unchanged_since[backend_id] = self._stopwatch.since("backend", backend_id, started, done)
            is_overdue = started != done and self._stopwatch.now - since >= patience
            if is_overdue and not recorder.is_current(backend_id):
                recorder.read_entries()

    def calling_threads(self) -> set[int]:
        """Those that have started an unfinished gloo collective."""
        return {call.thread for call in self._recorder.unfinished()}

    def counts(self, groups: Sequence[GroupFacts], *, exact: bool) -> dict[str, int]:
        """By group: how many collectives this rank has started."""
        return {
            group.name: self._recorder.count(group.torch_name, group.started)
            if exact and group.is_gloo
            else group.started
            for group in groups
            if group.started is not None
        }

    def callers(self, groups: Sequence[GroupFacts]) -> dict[str, int]:
        """By group: the thread that has started the last collective."""
        recorded = self._recorder.last
        known = (group for group in groups if group.is_gloo and group.torch_name in recorded)
        return {group.name: recorded[group.torch_name].thread for group in known}

    def recorded(self, moment: Moment) -> Iterator[Operation]:
        """The unfinished collectives in gloo's flight recorder."""
        by_name = {group.torch_name: group for group in moment.groups if group.is_gloo}
        for call in self._recorder.unfinished():
            # The thread that started it may have ended, or may be autograd's, which shows no Python.
            thread = call.thread if call.thread in moment.samples else threading.main_thread().ident or 0
            if call.group_name in by_name and thread in moment.samples:
                name = waiting_call(moment.samples[thread].frames)
                operation = self._operation(name or f"an asynchronous {call.name}", by_name[call.group_name])
                operation = replace(_numbered(operation, call), certainty="waits" if name else "is unfinished")
                since = max(self._unchanged_since[call.backend_id], moment.still_since[thread])
                yield moment.locate(operation, thread, since)

    def unrecorded(self, moment: Moment, thread: int, *, is_working: bool, patience: float) -> Iterator[Operation]:
        """What gloo's flight recorder does not show: sends and receives, new groups, and calls on other backends.

        `is_working` says that this is the thread that runs the program.
        """
        sample = moment.samples[thread]
        name, arguments = waiting_call(sample.frames), sample.arguments
        candidates = [group for group in moment.groups if not (group.is_gloo and self._recorder.progress)]

        def since(group: GroupFacts | None) -> float:
            mark = (group.name, group.started) if group else ("groups", len(moment.groups))
            return max(moment.still_since[thread], self._stopwatch.since(*mark))

        def located(operation: Operation, group: GroupFacts | None) -> Operation:
            return moment.locate(operation, thread, since(group))

        if name and arguments and arguments.group is None:  # It makes a group.
            yield located(self._operation(name, None, arguments.peers), None)
            return
        if name and arguments and arguments.group:
            backends = self._groups.facts_of(arguments.group)
            if arguments.peers is not None:  # It sends or receives.
                if backends and is_working:  # Another thread may listen for messages for as long as the job runs.
                    yield located(self._operation(name, backends[0], arguments.peers), backends[0])
                return
            names = {group.name for group in candidates}
            candidates = [group for group in backends if group.name in names]
            if len(backends) == len(candidates) == 1:
                yield located(_counted(self._operation(name, backends[0]), backends[0]), backends[0])
                return
        for group in candidates:
            # gloo blocks only inside torch. nccl's calls return at once, so the wait for them can be on any line.
            may_wait_here = name or (is_working and not group.is_gloo)
            if group.started and may_wait_here:
                is_overdue = moment.now - since(group) >= patience
                if operation := self._last_collective(name, group, is_overdue):
                    yield located(operation, group)

    def failed(self, error: BaseException) -> Operation:
        """The call in which torch has raised a connection error. After `work.wait()`, its group is not known."""
        frames, seconds = stacks.frames_of_error(error), seconds_waited(error)
        name = waiting_call(frames)
        arguments = call_arguments(stacks.chain_of_error(error))
        self._recorder.read_progress()
        self._recorder.read_entries()
        recorded = self._recorder.last

        is_on_unknown_group = name and not arguments
        if is_on_unknown_group and not recorded and seconds is not None:  # A timeout, with no flight recorder.
            in_use = [group for group in self._groups.all() if group.started]
            if len(in_use) == 1:
                last = self._last_collective(name, in_use[0], is_overdue=False)
                assert last is not None
                return replace(last, site=stacks.site(frames), seconds=seconds, error="timeout")

        was_on_gloo = is_from_gloo(error)
        group = next((each for each in self._backends_of_call(name, arguments) if each.is_gloo == was_on_gloo), None)
        peers = arguments.peers if arguments else None
        operation = self._operation(name or _SOME_CALL, group, peers)
        if group and peers is None:
            call = recorded.get(group.torch_name) if group.is_gloo else None
            operation = _numbered(operation, call) if call else _counted(operation, group)
        return replace(
            operation,
            site=stacks.site(frames),
            seconds=seconds or 0,
            error="closed" if seconds is None else "timeout",
            # Another group's call may be the one that has failed.
            certainty="is unfinished" if not arguments and len(recorded) > 1 else "waits",
        )

    def _backends_of_call(self, name: str | None, arguments: CallArguments | None) -> list[GroupFacts]:
        if arguments and arguments.group:
            return self._groups.facts_of(arguments.group)
        if name and not arguments:  # As in backward: the stack does not tell the group, but its call was the last.
            last_used = next(reversed(self._recorder.last), None)
            return [group for group in self._groups.all() if group.torch_name == last_used]
        return []

    def _last_collective(self, name: str | None, group: GroupFacts, is_overdue: bool) -> Operation | None:
        """Unless it is known to be done. Looking can cost some milliseconds, so only an overdue one is looked at."""
        is_unfinished = self._groups.is_in_a_collective(group) if is_overdue else None
        if is_unfinished is False:
            return None
        return replace(
            self._operation(name or _SOME_CALL, group),
            number=group.started or 0,
            certainty=("waits" if name else "is unfinished") if is_unfinished else "may be done",
            can_be_interrupted=False,
        )

    def _operation(self, name: str, group: GroupFacts | None, peers: Collection[int] | None = None) -> Operation:
        members = group.members if group else None
        return Operation(
            name,
            owner="torch",
            group=group.name if group else "",
            members=members if peers is None else sorted({self._rank, *peers}),
            can_be_interrupted=bool(group and group.is_gloo and not torchs_gloo_is_lazy()),
            is_nccl=bool(group and is_nccl(group.backend)),
            timeout=group.timeout if group else 0,
        )


def _numbered(operation: Operation, call: RecordedCall) -> Operation:
    return replace(operation, number=call.number, needs_every_member=call.needs_every_member, elements=call.elements)


def _counted(operation: Operation, group: GroupFacts) -> Operation:
    """A call in progress is the group's last. But gloo's count includes sends, so it is not that call's number."""
    return operation if group.is_gloo else replace(operation, number=group.started or 0)


# torch's groups as the probe sees them: who is in each, how far this rank has come, and what is unfinished

Progress = tuple[int, int]
"""Marks of the call that a backend has last started, and of the one that it has last finished."""


class GroupFacts(NamedTuple):
    """Of one backend of a group. The two of "cpu:gloo,cuda:nccl" count their calls apart."""

    name: str
    """The same on all members, and on no other rank's group."""
    torch_name: str
    members: Sequence[int] | None
    """None for the whole job."""
    backend: str
    started: int | None = None
    """How many collectives this rank has started. With gloo it may be too high."""
    timeout: float = 0
    """If it has been given another one than the default group."""

    @property
    def is_gloo(self) -> bool:
        return self.backend == "gloo"


class TorchGroups:
    """It keeps no group alive."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._facts: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupFacts] = weakref.WeakKeyDictionary()

    def all(self) -> list[GroupFacts]:
        return [facts for group in all_groups() for facts in self.facts_of(group)]

    def facts_of(self, group: dist.ProcessGroup) -> list[GroupFacts]:
        """gloo's come first. Empty for a group of one, and for one that is half made, destroyed, or of another job."""
        default = dist.group.WORLD
        if default is None or (default.rank(), default.size()) != (self._rank, self._size) or group.size() == 1:
            return []
        if group not in self._facts:
            try:
                members = dist.get_process_group_ranks(group)
            except (KeyError, ValueError):
                return []
            some = None if len(members) == self._size else sorted(members)
            name, timeout = name_group(group.group_name, members), chosen_timeout(group) or 0
            own_timeout = 0 if timeout == chosen_timeout(default) else timeout
            self._facts[group] = GroupFacts(name, group.group_name, some, "", timeout=own_timeout)
        common, backends = self._facts[group], backends_of(group) or {"unknown": group}
        facts = [
            common._replace(name=f"{common.name}/{name}", backend=name, started=sequence_number(backend))
            for name, backend in backends.items()
        ]
        return sorted(facts, key=lambda each: not each.is_gloo)

    def is_in_a_collective(self, facts: GroupFacts) -> bool | None:
        """Whether the GPU has yet to finish one. None if that cannot be told."""
        group = self._find(facts.name) if is_nccl(facts.backend) else None
        if group is None:
            return None
        return nccl_is_in_a_collective(backends_of(group)[facts.backend], facts.torch_name)

    def interrupt(self, name: str, peers: Collection[int] | None) -> bool:
        """Make the calls on one gloo group raise. With `peers`, only if a connection to one of them is still open."""
        group = self._find(name)
        if group is None:
            return False
        members = dist.get_process_group_ranks(group)
        others = [index for index, rank in enumerate(members) if rank != self._rank]
        chosen = [index for index in others if peers is None or members[index] in peers]
        return break_gloo(backends_of(group)["gloo"], chosen)

    def _find(self, name: str) -> dist.ProcessGroup | None:
        known = ((group, self._facts.get(group)) for group in all_groups())
        return next((group for group, facts in known if facts and facts.name == name.rpartition("/")[0]), None)


class Recorder:
    """gloo's flight recorder. Its summary is cheap, but its entries are not, so they are read only when needed."""

    def __init__(self) -> None:
        self.progress: Mapping[int, Progress] = {}
        self.last: dict[str, RecordedCall] = {}
        """By torch's name of the group, the most recent last. As of the last `read_entries`."""
        self._unfinished: list[RecordedCall] = []
        self._progress_when_read: Mapping[int, Progress] = {}
        self._has_all_calls = False

    def read_progress(self) -> None:
        self.progress = gloo_progress()

    def is_current(self, backend_id: int) -> bool:
        return self.progress.get(backend_id) == self._progress_when_read.get(backend_id)

    def read_entries(self) -> None:
        if self.progress and self.progress == self._progress_when_read:
            return
        calls, self._has_all_calls = recorded_gloo_calls()
        self._progress_when_read, self.last = self.progress, {}
        for call in calls:
            self.last.pop(call.group_name, None)
            self.last[call.group_name] = call
        # A group that was destroyed leaves entries under a name that the next default group takes again.
        current = (call for call in calls if call.backend_id == self.last[call.group_name].backend_id)
        self._unfinished = [call for call in current if not call.is_done]

    def count(self, torch_name: str, started: int) -> int:
        """How many collectives a group has started. gloo's own count, `started`, includes sends and receives."""
        if last := self.last.get(torch_name):
            return min(started, last.number)
        return 0 if self._has_all_calls else started

    def unfinished(self) -> list[RecordedCall]:
        """Of each thread on each group, the first, which holds up the rest."""
        current = (call for call in reversed(self._unfinished) if self.is_current(call.backend_id))
        return list({(call.thread, call.group_name): call for call in current}.values())
