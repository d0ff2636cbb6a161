"""Each sample exactly once: contiguous shards, which `all_gather` puts back in order."""

import functools
import io
import itertools
import os
import traceback
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from pathlib import PurePath
from typing import Any, TypeVar, overload

import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler, Subset, get_worker_info

from rankwise import meshes, seeds, world
from rankwise.collectives import splits
from rankwise.collectives.dispatch import Group
from rankwise.data import identity
from rankwise.stacks import call_site
from rankwise.torch_internals.loaders import hiding_loader_worker, init_function_of_worker, is_worker_loop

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
        IterableDataset with every N-th item. Inside a stream's loader worker, the workers divide the part again.

    Raises:
        TypeError: If it is a dict, a set, or something else that has a length but no indices, or is not iterable.
        RankwiseError: If a model uses tensor parallelism, and there is no `group`.

    >>> shard([0, 1, 2, 3, 4])
    [3, 4]  # on rank 1 of 2
    """
    if group is None and get_worker_info() is None:
        meshes.require_group_under_tensor_parallelism(f"shard at {call_site()}")
    if _is_stream(sequence):
        if (listed := list_behind(sequence)) is not None:
            note_split(f"shard at {call_site()}", listed, group)
        kind = IteratorShard if isinstance(sequence, Iterator) else StreamShard
        return kind(sequence, world.rank(group), world.world_size(group))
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
        lowest = 0 if group is None else min(dist.get_process_group_ranks(world.member_of(group)))
        digest = zlib.crc32(options.encode(), identity.digest_of(data))
        splits.note(place, digest, f"{len(data)} samples{options}", lowest)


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


# A rank's part of an iterable that has no positions, and a loader worker's part of that


class StreamShard(IterableDataset[Any]):
    """Every `size`th item. Inside a loader worker, the workers take turns with those."""

    def __init__(self, stream: Iterable[Any], rank: int, size: int) -> None:
        self.stream, self._rank, self._size = stream, rank, size
        self._pid = os.getpid()

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None:
            return itertools.islice(self.stream, self._rank, None, self._size)
        if worker.num_workers > 1 and isinstance(self.stream, io.IOBase) and self._pid != os.getpid():
            raise TypeError(
                "shard got a file that was opened before the loader's workers started, so they would take lines from "
                "each other. Open it in an IterableDataset's __iter__."
            )
        first, step = self._rank + self._size * worker.id, self._size * worker.num_workers
        listed = list_behind(self.stream)
        if listed is not None and (chosen := chosen_by_value(listed, range(first, len(listed), step))) is not None:
            return iter(chosen)
        return _outside_a_worker(self.stream, first, step)


class IteratorShard(StreamShard):
    """The shard of an iterator is an iterator itself."""

    _items: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._items is None:  # Only now is it known in which worker it runs.
            self._items = super().__iter__()
        return next(self._items)


def list_behind(stream: Any) -> list[Any] | None:
    """Of `iter(files)`, the files that are left. It reads none of them."""
    if type(stream) is not type(iter([])):
        return None
    reduced: Any = stream.__reduce__()
    _, (items,), *position = reduced
    return list(items[position[0] if position else 0 :])


def chosen_by_value(items: list[Any], places: range) -> list[Any] | None:
    """The items that have these places once they are sorted, in their own order. None unless they are plain values.

    Each worker has its own random numbers, so each may have shuffled the list in another way.
    """
    if not all(map(_is_plain, items)):
        return None
    in_order = sorted(range(len(items)), key=lambda at: repr(items[at]))
    return [items[at] for at in sorted(in_order[place] for place in places)]


def _is_plain(item: Any) -> bool:
    """Whether its `repr` is the same in every process."""
    if isinstance(item, tuple | list | dict):
        return all(map(_is_plain, item.items() if isinstance(item, dict) else item))
    return item is None or isinstance(item, str | bytes | int | float | PurePath)


def worker_to_divide_for() -> Any:
    """The worker's info, if this is one of several that run the same stream, and the stream does not divide itself."""
    worker = get_worker_info()
    if worker is None or worker.num_workers == 1 or not isinstance(worker.dataset, IterableDataset):
        return None
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    inside = itertools.takewhile(lambda frame: not is_worker_loop(frame), frames)
    users = [frame for frame in inside if _is_users(frame.f_globals)]
    names = {name for frame in users for name in frame.f_code.co_names}
    near = [worker.dataset, *vars(worker.dataset).values(), init_function_of_worker(frames)]
    near += [frame.f_globals.get(name) for frame in users for name in frame.f_code.co_names]
    near += [vars(each).get(name) for each in near if isinstance(each, types.ModuleType) for name in names]
    kinds = {kind for each in near for kind in (each if isinstance(each, type) else type(each)).__mro__}
    near += [each for kind in kinds for each in vars(kind).values()]
    functions = [each for each in map(_unwrapped, near) if each and _is_users(each.__globals__)]
    names.update(name for each in functions for name in each.__code__.co_names)
    return None if "get_worker_info" in names and names & {"id", "num_workers"} else worker


def _is_users(namespace: dict[str, Any]) -> bool:
    return not namespace.get("__name__", "").startswith(("rankwise.", "torch."))


def _unwrapped(function: Any) -> Any:
    """Of a partial or a method, the function. None for anything that is no function."""
    while isinstance(function, functools.partial | types.MethodType | staticmethod):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return function if isinstance(function, types.FunctionType) else None


def _outside_a_worker(stream: Iterable[Any], first: int, step: int) -> Iterator[Any]:
    """Many streams divide themselves among the workers if they see any. Divided twice, they would lose most items."""
    end, items = object(), None
    while True:
        with hiding_loader_worker():
            items = items or itertools.islice(stream, first, None, step)
            item = next(items, end)
        if item is end:
            return
        yield item
