"""Noticing that the ranks have split different data, with no call of its own.

One rank may call `shard` alone. So each rank only notes what it has split, and the notes ride on the next collective.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankwise import runtime
from rankwise.collectives.warning import warn
from rankwise.comm.communicator import Communicator
from rankwise.messages import name_ranks, ranks_by, table

_TOPIC = "split by "
_ADVICE = (
    "So some samples are used twice and others never, and test samples may be in another rank's training set. The "
    "usual cause is random_split or a shuffle after rw.seed(0), which gives each rank its own stream. Call "
    "rw.seed(0, per_rank=False) before the data is made, and rw.seed(0) after it. Sort lists of files, and give "
    "TrainLoader the same seed on all ranks. If each rank has data of its own, do not split it again."
)


class Split(NamedTuple):
    """What one line has split since the last collective."""

    group: int
    """Which ranks should have the same: the lowest of them."""
    times: int
    digest: int
    """The sum over those times."""
    description: str
    """Of the first."""


def note(place: str, digest: int, description: str, group: int = 0) -> None:
    """`place` is a call and its line. Only the main thread's calls keep their order with the collectives."""
    current = runtime.current()
    if _is_main_thread() and place not in current.warned_splits:
        _, times, total, first = current.splits.get(place) or (group, 0, 0, description)
        current.splits[place] = group, times + 1, total + digest, first


def send_along(communicator: Communicator) -> None:
    current = runtime.current()
    if _is_main_thread() and len(communicator.members) > 1 and isinstance(communicator.members, range):
        splits, current.splits = current.splits, {}
        for place, split in splits.items():
            communicator.add_note(_TOPIC + place, split)


def warn_of_differences(notes: Mapping[str, Sequence[Any]], rank: int) -> None:
    for topic, by_rank in notes.items():
        if topic.startswith(_TOPIC) and (shown := _describe_difference(by_rank)):
            place = topic.removeprefix(_TOPIC)
            runtime.current().warned_splits.add(place)
            warn(f"ranks split different data in {place}.\n{shown}\n{_ADVICE}", is_shown=rank == 0)


def _describe_difference(notes: Sequence[Any]) -> str | None:
    """Ranks that have come by the line more often than others have also split something alone, and are not compared."""
    splits = {rank: Split(*note) for rank, note in enumerate(notes) if note}
    for alike in ranks_by((rank, (split.group, split.times)) for rank, split in splits.items()).values():
        versions = ranks_by((rank, splits[rank].digest) for rank in alike)
        if len(versions) > 1:
            descriptions = [splits[ranks[0]].description for ranks in versions.values()]
            rows = [
                (name_ranks(ranks), text + ", but others, or in another order" * (text in descriptions[:number]))
                for number, (ranks, text) in enumerate(zip(versions.values(), descriptions, strict=True))
            ]
            return table(rows)
    return None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
