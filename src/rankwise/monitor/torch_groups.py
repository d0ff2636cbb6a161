"""torch's groups as the probe sees them: who is in each, how far this rank has come, and what is unfinished."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from rankwise.activity import name_group
from rankwise.torch_internals.connections import break_gloo
from rankwise.torch_internals.groups import all_groups, backends_of, is_nccl, sequence_number
from rankwise.torch_internals.recorder import RecordedCall, gloo_progress, nccl_is_in_a_collective, recorded_gloo_calls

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
            self._facts[group] = GroupFacts(name_group(group.group_name, members), group.group_name, some, "")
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
