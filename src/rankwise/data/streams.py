"""A rank's part of an iterable that has no positions."""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from rankwise import torch_internals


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


def _outside_a_worker(stream: Iterable[Any], first: int, step: int) -> Iterator[Any]:
    """Many streams divide themselves among the workers if they see any. Divided twice, they would lose most items."""
    end, items = object(), None
    while True:
        with torch_internals.hiding_loader_worker():
            items = items or itertools.islice(stream, first, None, step)
            item = next(items, end)
        if item is end:
            return
        yield item
