"""A rank's part of an iterable that has no positions, and a loader worker's part of that."""

import functools
import io
import itertools
import os
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from rankwise.torch_internals.loaders import hiding_loader_worker, init_function_of_worker, is_worker_loop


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
    """Of an iterator, and so an iterator itself."""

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
