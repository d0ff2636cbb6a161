"""Each sample exactly once: contiguous shards, which `all_gather` puts back in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, TypeVar, overload

from torch.utils.data import IterableDataset, Sampler, Subset

from rankwise import world
from rankwise.collectives import splits
from rankwise.data import identity
from rankwise.data.streams import IteratorShard, StreamShard
from rankwise.monitor.threads import call_site

Items = TypeVar("Items", bound=Sized)
Item = TypeVar("Item")


@overload
def shard(sequence: Items) -> Items: ...
@overload
def shard(sequence: Iterable[Item]) -> IterableDataset[Item]: ...
def shard(sequence: Any) -> Any:
    """This rank's part of the data. Nothing is padded, and nothing is communicated.

    Args:
        sequence: The same on all ranks, in the same order. If it is not, the next collective gives a RankwiseWarning.

    Returns:
        A contiguous slice, or of a dataset a Subset. Of an IterableDataset, or an iterable with no length, an
        IterableDataset with every N-th item. Inside a loader worker, those items are divided among the workers too.

    Raises:
        TypeError: If it is a dict, a set, or something else that has a length but no indices, or is not iterable.

    >>> shard([0, 1, 2, 3, 4])
    [3, 4]  # on rank 1 of 2
    """
    if _is_stream(sequence):
        kind = IteratorShard if isinstance(sequence, Iterator) else StreamShard
        return kind(sequence, world.rank(), world.world_size())
    if not isinstance(sequence, Sized) or not hasattr(sequence, "__getitem__") or isinstance(sequence, Mapping):
        raise TypeError(
            f"shard needs a sequence, a dataset or a stream, not {type(sequence).__name__}.{_fix(sequence)}"
        )
    own = _own_indices(len(sequence))
    _note_split(f"shard at {call_site()}", sequence)
    items: Any = sequence
    # A dataset may take no slice, or answer one with its columns.
    can_slice = isinstance(items, Sequence) or hasattr(items, "__array__")
    return items[own.start : own.stop] if can_slice else Subset(items, own)


class ShardSampler(Sampler[int]):
    """A sampler for evaluation, with the indices of `shard(dataset)`. Nothing is padded or communicated.

    Ranks may get different numbers of batches, so train with TrainLoader instead.

    Args:
        dataset: Anything with a length. It must be the same on all ranks, in the same order.

    Raises:
        TypeError: If `dataset` has no length.
    """

    def __init__(self, dataset: Sized) -> None:
        if not isinstance(dataset, Sized):
            fix = " For a stream, use shard(stream)." if isinstance(dataset, Iterable) else ""
            raise TypeError(f"ShardSampler needs a dataset with a length, not {type(dataset).__name__}.{fix}")
        self._dataset = dataset
        _note_split(f"ShardSampler at {call_site()}", dataset)

    def __iter__(self) -> Iterator[int]:
        return iter(_own_indices(len(self._dataset)))

    def __len__(self) -> int:
        return len(_own_indices(len(self._dataset)))


def part_of(length: int, rank: int, size: int) -> range:
    """The rank's contiguous part. The first ranks get one more, if the size does not divide the length."""
    each, extra = divmod(length, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _own_indices(length: int) -> range:
    return part_of(length, world.rank(), world.world_size())


def _is_stream(value: object) -> bool:
    if isinstance(value, Sized):
        return isinstance(value, IterableDataset) or (isinstance(value, Iterator) and not hasattr(value, "__getitem__"))
    return isinstance(value, Iterable)


def _note_split(place: str, data: Sized) -> None:
    if world.world_size() > 1:
        splits.note(place, identity.digest_of(data), f"{len(data)} samples")


def _fix(value: object) -> str:
    if isinstance(value, Mapping):
        return " Pass list(value.items()), or shard each of its values."
    if isinstance(value, Set):
        return " Its order may differ between the ranks, so pass sorted(value, key=repr)."
    return " Pass iter(value) to divide it item by item." if isinstance(value, Iterable) else ""
