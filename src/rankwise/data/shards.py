"""Each sample exactly once: contiguous shards, which `all_gather` puts back in order."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, TypeVar, overload

import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler, Subset, get_worker_info

from rankwise import meshes, seeds, world
from rankwise.collectives import splits
from rankwise.collectives.dispatch import Group
from rankwise.data import hugging_face, identity
from rankwise.data.streams import (
    IteratorShard,
    StreamShard,
    chosen_by_value,
    list_behind,
    worker_to_divide_for,
)
from rankwise.stacks import call_site

Items = TypeVar("Items", bound=Sized)
Item = TypeVar("Item")


@overload
def shard(sequence: Items, *, group: Group | None = None) -> Items: ...
@overload
def shard(sequence: Iterable[Item], *, group: Group | None = None) -> IterableDataset[Item]: ...
def shard(sequence: Any, *, group: Group | None = None) -> Any:
    """This rank's part of the data. Nothing is padded, and nothing is communicated.

    Args:
        sequence: The same on all ranks, in the same order. If it is not, the next collective raises a MismatchError.
        group: The data-parallel group, if that is not the whole job.

    Returns:
        A contiguous slice, or of a dataset a Subset. Of an IterableDataset, or an iterable with no length, an
        IterableDataset with every N-th item, which passes on `set_epoch` and `state_dict`.
        Inside a stream's loader worker, the workers divide the part again.

    Raises:
        TypeError: If it is a dict, a set, or something else that has a length but no indices, or is not iterable.
        RankwiseError: If a model uses tensor parallelism, and there is no `group`.

    >>> shard([0, 1, 2, 3, 4])
    [3, 4]  # on rank 1 of 2
    """
    if group is None and get_worker_info() is None:
        meshes.require_group_under_tensor_parallelism(f"shard at {call_site()}")
    if _is_stream(sequence):
        kind = IteratorShard if isinstance(sequence, Iterator) else StreamShard
        stream = kind(sequence, world.rank(group), world.world_size(group))
        if (listed := list_behind(sequence)) is not None:
            note_split(f"shard at {call_site()}", listed, group)
        elif world.world_size() > 1 and stream.seeds:
            _note(f"shard at {call_site()}", stream.seeds, "a shuffled stream", group)
        if group is None and hugging_face.is_split_by_node(sequence):
            raise ValueError("split_dataset_by_node has divided this stream already. Pass shard the whole one.")
        return stream
    if not isinstance(sequence, Sized) or not hasattr(sequence, "__getitem__") or isinstance(sequence, Mapping):
        raise TypeError(
            f"shard needs a sequence, a dataset or a stream, not {type(sequence).__name__}.{_fix(sequence)}"
        )
    own = _own_indices(len(sequence), group)
    note_split(f"shard at {call_site()}", sequence, group)
    items: Any = sequence
    if worker := worker_to_divide_for():
        part = part_of(len(own), worker.id, worker.num_workers)
        own = own[part.start : part.stop]
        if type(items) is list and (chosen := chosen_by_value(items, own)) is not None:
            return chosen
    # A dataset may take no slice, or answer one with its columns.
    can_slice = isinstance(items, Sequence) or hasattr(items, "__array__")
    return items[own.start : own.stop] if can_slice else Subset(items, own)


class ShardSampler(Sampler[int]):
    """A sampler for evaluation, with the indices of `shard(dataset)`. Nothing is padded or communicated.

    Ranks may get different numbers of batches, so train with TrainLoader instead.

    Args:
        dataset: Anything with a length. It must be the same on all ranks, in the same order.
        group: The data-parallel group, if that is not the whole job.

    Raises:
        TypeError: If `dataset` has no length.
        RankwiseError: On iterating, if a model uses tensor parallelism, and there is no `group`.
    """

    def __init__(self, dataset: Sized, *, group: Group | None = None) -> None:
        if not isinstance(dataset, Sized):
            fix = " For a stream, use shard(stream)." if isinstance(dataset, Iterable) else ""
            raise TypeError(f"ShardSampler needs a dataset with a length, not {type(dataset).__name__}.{fix}")
        self._dataset, self._group = dataset, group
        self._name = f"ShardSampler at {call_site()}"
        note_split(self._name, dataset, group)

    def __iter__(self) -> Iterator[int]:
        if self._group is None:  # Only now, since the model is often made after the data.
            meshes.require_group_under_tensor_parallelism(self._name)
        seeds.note_batch(self._group)
        return iter(_own_indices(len(self._dataset), self._group))

    def __len__(self) -> int:
        return len(_own_indices(len(self._dataset), self._group))


def part_of(length: int, rank: int, size: int) -> range:
    """The rank's contiguous part. The first ranks get one more, if the size does not divide the length."""
    each, extra = divmod(length, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def note_split(place: str, data: Sized, group: Group | None, options: str = "") -> None:
    """The ranks of `group` must have the same data and `options`. The next collective compares them."""
    if world.world_size() > 1:
        _note(place, zlib.crc32(options.encode(), identity.digest_of(data)), f"{len(data)} samples{options}", group)


def _note(place: str, digest: int, description: str, group: Group | None) -> None:
    lowest = 0 if group is None else min(dist.get_process_group_ranks(world.member_of(group)))
    splits.note(place, digest, description, lowest)


def _own_indices(length: int, group: Group | None) -> range:
    return part_of(length, world.rank(group), world.world_size(group))


def _is_stream(value: object) -> bool:
    if isinstance(value, Sized):
        return isinstance(value, IterableDataset) or (isinstance(value, Iterator) and not hasattr(value, "__getitem__"))
    return isinstance(value, Iterable)


def _fix(value: object) -> str:
    if isinstance(value, Mapping):
        return " Pass list(value.items()), or shard each of its values."
    if isinstance(value, Set):
        return " Its order may differ between the ranks, so pass sorted(value, key=repr)."
    return " Pass iter(value) to divide it item by item." if isinstance(value, Iterable) else ""
