"""Refusing to go on if the ranks have split different data, with no call of its own.

One rank may call `shard` alone. So each rank only notes what it has split, and the notes ride on the next collective.
"""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankwise.allowed import allowed, way_out
from rankwise.comm.communicator import Communicator
from rankwise.errors import MismatchError, lasting
from rankwise.messages import name_ranks, ranks_by, table

_TOPIC = "split by "
_ADVICE = (
    "So some samples are used twice and others never, and test samples may be in another rank's training set. The "
    "usual cause is random_split or a shuffle with no seed, or with one for each rank. Call rw.init(seed=0), and make "
    "the data before the first batch, from which on each rank draws its own numbers. Sort lists of files, and give "
    "TrainLoader the same seed on all ranks. If each rank has data of its own, do not split it again."
)


class Split(NamedTuple):
    """What one line has split since the last collective."""

    group: int
    """Which ranks should have the same: the lowest of them."""
    times: int
    digest: int
    """The sum of the digests of all those times."""
    description: str
    """What the first of those times has split."""
    is_allowed: bool


pending: dict[str, Split] = {}
"""By call and line. It outlasts `init`, as data is often split before that."""


def note(place: str, digest: int, description: str, group: int = 0) -> None:
    """`place` is a call and its line. Only the main thread's calls keep their order with the collectives."""
    if _is_main_thread():
        _, times, total, first, is_allowed = pending.get(place) or (group, 0, 0, description, False)
        pending[place] = Split(group, times + 1, total + digest, first, is_allowed or "different-data" in allowed())


def send_along(communicator: Communicator) -> None:
    if _is_main_thread() and len(communicator.members) > 1 and isinstance(communicator.members, range):
        while pending:
            place, split = pending.popitem()
            communicator.add_note(_TOPIC + place, tuple(split))


def refuse_differences(notes: Mapping[str, Sequence[Any]]) -> None:
    """After the call that has carried the notes, so the ranks stay in step."""
    for topic, by_rank in notes.items():
        if topic.startswith(_TOPIC) and (shown := _describe_difference(by_rank)):
            lead = f"ranks split different data in {topic.removeprefix(_TOPIC)}."
            raise lasting(
                MismatchError("\n".join([lead, shown, _ADVICE, way_out("different-data", "it differs on purpose")]))
            )


def _describe_difference(notes: Sequence[Any]) -> str | None:
    """Ranks that have come by the line more often than others have also split something alone, and are not compared."""
    splits = {rank: Split(*note) for rank, note in enumerate(notes) if note}
    for alike in ranks_by((rank, (split.group, split.times)) for rank, split in splits.items()).values():
        versions = ranks_by((rank, splits[rank].digest) for rank in alike)
        if len(versions) > 1 and not any(splits[rank].is_allowed for rank in alike):
            descriptions = [splits[ranks[0]].description for ranks in versions.values()]
            rows = [
                (name_ranks(ranks), text + ", but others, or in another order" * (text in descriptions[:number]))
                for number, (ranks, text) in enumerate(zip(versions.values(), descriptions, strict=True))
            ]
            return table(rows)
    return None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
