"""torch's groups as the probe sees them: who is in each, how far this rank has come, and what is unfinished."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from rankwise import torch_internals
from rankwise.torch_internals import RecordedCall

Marks = tuple[int, int]


class GroupFacts(NamedTuple):
    name: str
    """The same on all members, and on no other rank's group."""
    torch_name: str
    members: Sequence[int] | None
    """None for the whole job."""
    is_gloo: bool
    started: int | None = None
    """How many collectives this rank has started. With gloo it may be too high."""


def name_of(group: dist.ProcessGroup, members: Sequence[int]) -> str:
    return f"{group.group_name}/{zlib.crc32(repr(list(members)).encode()):x}"


class TorchGroups:
    """It keeps no group alive."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._facts: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupFacts] = weakref.WeakKeyDictionary()

    def all(self) -> list[GroupFacts]:
        return [facts for group in torch_internals.all_groups() if (facts := self.facts_of(group))]

    def facts_of(self, group: dist.ProcessGroup) -> GroupFacts | None:
        """None for a group of one, and for one that is half made, destroyed, or part of another job."""
        default = dist.group.WORLD
        if default is None or (default.rank(), default.size()) != (self._rank, self._size) or group.size() == 1:
            return None
        gloo = torch_internals.gloo_backend(group)
        if group not in self._facts:
            try:
                members = dist.get_process_group_ranks(group)
            except (KeyError, ValueError):
                return None
            some = None if len(members) == self._size else sorted(members)
            self._facts[group] = GroupFacts(name_of(group, members), group.group_name, some, gloo is not None)
        return self._facts[group]._replace(started=torch_internals.sequence_number(gloo or group))

    def interrupt(self, name: str, peers: Collection[int] | None) -> bool:
        """Make the calls on one gloo group raise. With `peers`, only if a connection to one of them is still open."""
        for group in torch_internals.all_groups():
            facts = self.facts_of(group)
            if facts and facts.name == name and facts.is_gloo:
                members = dist.get_process_group_ranks(group)
                others = [index for index, rank in enumerate(members) if rank != self._rank]
                chosen = [index for index in others if peers is None or members[index] in peers]
                return torch_internals.break_gloo(torch_internals.gloo_backend(group), chosen)
        return False


class Recorder:
    """gloo's flight recorder. Its summary is cheap, but its entries are not, so they are read only when needed."""

    def __init__(self) -> None:
        self.progress: Mapping[int, Marks] = {}
        self.last: dict[str, RecordedCall] = {}
        """By torch's name of the group, the most recent last. As of the last `read_entries`."""
        self._unfinished: list[RecordedCall] = []
        self._progress_when_read: Mapping[int, Marks] = {}

    def read_progress(self) -> None:
        self.progress = torch_internals.gloo_progress()

    def is_current(self, backend_id: int) -> bool:
        return self.progress.get(backend_id) == self._progress_when_read.get(backend_id)

    def read_entries(self) -> None:
        if self.progress == self._progress_when_read:
            return
        calls = torch_internals.recorded_gloo_calls()
        self._progress_when_read, self.last = self.progress, {}
        for call in calls:
            self.last.pop(call.group_name, None)
            self.last[call.group_name] = call
        # A group that was destroyed leaves entries under a name that the next default group takes again.
        self._unfinished = [c for c in calls if not c.is_done and c.backend_id == self.last[c.group_name].backend_id]

    def unfinished(self) -> list[RecordedCall]:
        """Of each thread on each group, the first, which holds up the rest."""
        current = (call for call in reversed(self._unfinished) if self.is_current(call.backend_id))
        return list({(call.thread, call.group_name): call for call in current}.values())
