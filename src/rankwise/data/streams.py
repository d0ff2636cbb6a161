"""A rank's part of an iterable that has no positions, and a loader worker's part of that."""

import functools
import io
import itertools
import os
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from rankwise.allowed import allowed, way_out
from rankwise.data import hugging_face
from rankwise.torch_internals.loaders import hiding_loader_worker, init_function_of_worker, is_worker_loop

POSITION = "items read"
"""Its key in a shard's state."""


def keeps_its_place(loader: Any) -> bool:
    """Whether its stream may go on where the last epoch has left it. Hugging Face's start again."""
    stream = getattr(loader, "dataset", None)
    lives_on = not getattr(loader, "num_workers", 0) or getattr(loader, "persistent_workers", False)
    has_state = isinstance(stream, IterableDataset) and hasattr(stream, "load_state_dict")
    return has_state and lives_on and not hugging_face.is_theirs(stream)


def hides_epoch_from_workers(loader: Any) -> bool:
    """Workers that stay have copies of the dataset, which `set_epoch` does not reach."""
    dataset = getattr(loader, "dataset", None)
    inner = dataset.stream if isinstance(dataset, StreamShard) else dataset
    return getattr(loader, "persistent_workers", False) and hasattr(inner, "set_epoch")


class StreamShard(IterableDataset[Any]):
    """Every `size`th item. Inside a loader worker, the workers take turns with those."""

    def __init__(self, stream: Any, rank: int, size: int) -> None:
        self.stream, self._rank, self._size = stream, rank, size
        self._pid = os.getpid()
        self._has_state = (
            hasattr(stream, "state_dict")
            and hasattr(stream, "load_state_dict")
            and not hugging_face.forgets_its_buffer(stream)
        )
        self._keeps_place = self._has_state or _is_inside_stream_with_state()
        self.seeds = hugging_face.digest_of_seeds(stream)
        self._read = 0
        self._loaded: Mapping[str, Any] | None = None  # Until an item is read. Some streams show it only from then on.
        self._resumes = False

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded:
            return dict(self._loaded)
        return {
            POSITION: self._read,
            "ranks": self._size,
            "seeds": self.seeds,
            "stream": self.stream.state_dict() if self._has_state else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A stream with no state of its own is read up to the saved place again."""
        if state["ranks"] != self._size:
            raise ValueError(f"This stream was divided among {state['ranks']} rank(s), and not {self._size}.")
        if state["seeds"] != self.seeds and "incomplete-state" not in allowed():
            raise ValueError(
                "This stream was shuffled with another seed, or with none, so samples would be missed and repeated. "
                f"Pass the same seed at each start.\n{way_out('incomplete-state', 'that does not matter')}"
            )
        if state["stream"] is not None:
            self.stream.load_state_dict(state["stream"])
        self._loaded, self._resumes = state, True

    def __iter__(self) -> Iterator[Any]:
        self._loaded, self._resumes = self._loaded if self._resumes else None, False
        worker, self._read = get_worker_info(), self._loaded[POSITION] if self._loaded else 0
        if worker is None:
            return self._every(iter(self.stream), self._rank, self._size)
        if worker.num_workers > 1 and isinstance(self.stream, io.IOBase) and self._pid != os.getpid():
            raise TypeError(
                "shard got a file that was opened before the loader's workers started, so they would take lines from "
                "each other. Open it in an IterableDataset's __iter__."
            )
        first, step = self._rank + self._size * worker.id, self._size * worker.num_workers
        listed = list_behind(self.stream)
        if listed is not None and (chosen := chosen_by_value(listed, range(first, len(listed), step))) is not None:
            return self._every(iter(chosen), 0, 1)
        with hiding_loader_worker():
            return _outside_a_worker(self._every(iter(self.stream), first, step))

    def _every(self, items: Iterator[Any], first: int, step: int) -> Iterator[Any]:
        if not self._keeps_place:
            next(itertools.islice(items, self._read, self._read), None)
        elif self._read % step:  # Only the last round is short.
            items = iter(())
        return self._rounds(items, first, step)

    def _rounds(self, items: Iterator[Any], first: int, step: int) -> Iterator[Any]:
        """A stream with a state is read in whole rounds, so that a loop leaves it at one place on all ranks."""
        own = []
        for item in items:
            if self._read % step == first:
                own.append(item)
            self._read, self._loaded = self._read + 1, None
            if own and not (self._keeps_place and self._read % step):
                yield own.pop()
        yield from own
        if self._has_state:  # That may now be the state of its start.
            self._read = 0


class IteratorShard(StreamShard):
    """The shard of an iterator is an iterator itself."""

    _items: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._items = None

    def __next__(self) -> Any:
        if self._items is None:  # Only now is it known in which worker it runs.
            self._items = super().__iter__()
        return next(self._items)


def _is_inside_stream_with_state() -> bool:
    """As in `yield from shard(self.read())`, where the stream saves how far it has read."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__iter__")
    owners = (frame.f_locals.get(name) for frame in frames for name in frame.f_code.co_varnames[:1])
    return any(isinstance(each, IterableDataset) and hasattr(each, "load_state_dict") for each in owners)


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


def _outside_a_worker(items: Iterator[Any]) -> Iterator[Any]:
    """Many streams divide themselves among the workers if they see any. Divided twice, they would lose most items."""
    end = object()
    while True:
        with hiding_loader_worker():
            item = next(items, end)
        if item is end:
            return
        yield item
