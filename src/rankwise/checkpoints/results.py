"""The files of `map`, and the sequence that reads them.

    rankwise-map.json        the format's version, and which items and seed the results are for
    START-STOP.results ...   the results from the first index up to the second

Such a file has a pickle for each result, and then for each the end of its pickle and its CRC-32, as two numbers of
8 bytes. The pickles name nothing but the functions in `_MAKERS`.
"""

import bisect
import io
import itertools
import operator
import os
import pickle
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from rankwise.checkpoints import files
from rankwise.checkpoints.folders import DamagedError
from rankwise.collectives import buffers

Span = tuple[int, int]
"""The first index in a file, and the one after its last."""

_NAME = re.compile(r"([0-9]+)-([0-9]+)\.results")
_RECORD = struct.Struct("<QQ")
_RECORDS_AT_ONCE = 4096


class Chunk:
    """Consecutive results. Each is pickled at once, so nothing holds on to a GPU's memory or to a view's base."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self._data, self._records = io.BytesIO(), bytearray()
        self._one = io.BytesIO()
        self._pickler = _Pickler(self._one, protocol=4)

    @property
    def nbytes(self) -> int:
        return self._data.tell() + len(self._records)

    def extend(self, results: Iterable[Any]) -> None:
        """If one cannot be stored, none is added."""
        for data in [*map(self._pickled, results)]:
            self._data.write(data)
            self._records += _RECORD.pack(self._data.tell(), zlib.crc32(data))
            self.stop += 1

    def write(self, directory: Path) -> Span:
        target = _path(directory, (self.start, self.stop))
        with files.creating(draft := target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")) as file:
            file.write(self._data.getbuffer())
            file.write(self._records)
        files.move(draft, target)
        return self.start, self.stop

    def _pickled(self, result: Any) -> bytes:
        self._one.seek(0)
        self._one.truncate()
        self._pickler.clear_memo()
        self._pickler.dump(result)
        return self._one.getvalue()


class Results(Sequence[Any]):
    """The results of `map`, in the order of its items. Each is read from the disk when it is asked for."""

    def __init__(self, directory: Path, spans: Iterable[Span]) -> None:
        self._directory, self._spans = directory, list[Span]()
        for span in sorted(spans):  # The ranks of a killed job may have finished some after the next one has begun.
            if span[1] > len(self):
                self._spans.append(span)

    def __len__(self) -> int:
        return self._spans[-1][1] if self._spans else 0

    def __repr__(self) -> str:
        return f"<{len(self)} results in {self._directory}>"

    def __iter__(self) -> Iterator[Any]:
        return self._between(0, len(self))

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self[chosen : chosen + 1][0]
        return [*self._between(chosen.start, chosen.stop)] if chosen.step == 1 else [self[at] for at in chosen]

    def _between(self, start: int, stop: int) -> Iterator[Any]:
        while start < stop:
            span = self._spans[bisect.bisect_right(self._spans, start, key=operator.itemgetter(1))]
            end = min(stop, span[1], start + _RECORDS_AT_ONCE)
            yield from _read(_path(self._directory, span), span, start, end)
            start = end


def spans_in(directory: Path) -> list[Span]:
    return [(int(name[1]), int(name[2])) for name in map(_NAME.fullmatch, os.listdir(directory)) if name]


def gaps(spans: Iterable[Span], length: int) -> list[Span]:
    found, covered = [], 0
    for start, stop in (*sorted(spans), (length, length)):
        found += [(covered, start)] * (start > covered)
        covered = max(covered, stop)
    return found


def remove_drafts(directory: Path) -> None:
    for draft in directory.glob(".*.results.*.part"):
        draft.unlink(missing_ok=True)


def _path(directory: Path, span: Span) -> Path:
    return directory / f"{span[0]:09}-{span[1]:09}.results"


def _read(path: Path, span: Span, start: int, stop: int) -> Iterator[Any]:
    damage = DamagedError(f"{path} is damaged. Delete it, and call map again, which then does only those items.")
    with path.open("rb") as file:
        size, is_first = file.seek(0, os.SEEK_END), start == span[0]
        if (table := size - _RECORD.size * (span[1] - start + (not is_first))) < 0:
            raise damage
        file.seek(table)
        records = [(0, 0)] * is_first + [
            *_RECORD.iter_unpack(file.read(_RECORD.size * (stop - start + (not is_first))))
        ]
        for (begin, _), (end, crc32) in itertools.pairwise(records):
            if not begin < end <= size:
                raise damage
            file.seek(begin)
            if zlib.crc32(data := file.read(end - begin)) != crc32:
                raise damage
            yield _Unpickler(io.BytesIO(data)).load()


# What a result may hold beside Python's own numbers, strings and containers


def block(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    if dtype not in buffers.DTYPES and np.dtype(dtype).hasobject:
        raise pickle.UnpicklingError("a result holds an array of objects")
    return buffers.from_bytes(data, dtype, shape)


def scalar(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return block(data, dtype, shape)[()]


_MAKERS = {each.__name__: each for each in (block, scalar, complex)}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is complex or any(value is each for each in _MAKERS.values()):
            return NotImplemented
        if isinstance(value, torch.Tensor) and not buffers.obstacle(value):
            return block, (buffers.read(buffers.dense(value.cpu())), buffers.dtype_of(value), tuple(value.shape))
        if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
            array = np.asarray(value)  # An empty string's own dtype has no size.
            return block if array is value else scalar, (array.tobytes(), array.dtype.str, array.shape)
        raise TypeError(
            f"its result holds a {type(value).__name__}, and reading that could run code. Return dense tensors, "
            "arrays, numbers and strings, in plain dicts, lists and tuples"
        )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _MAKERS:
            raise pickle.UnpicklingError(f"a result holds {module}.{name}, and loading that could run code")
        return _MAKERS[name]
