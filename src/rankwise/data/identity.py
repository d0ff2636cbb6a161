"""Telling datasets apart, cheaply.

`digest_of` must never tell equal data apart. So it leaves out what hosts may see differently: folders, and a float's
last bits. `hash_of_items` guards stored results, and is stricter.
"""

import contextlib
import functools
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Set, Sized
from dataclasses import is_dataclass
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from rankwise.collectives import buffers
from rankwise.data.seeded import seed_streams

_MOST_INDICES, _ITEMS_AT_ONCE = 100_000, 4096
_ITEMS, _FIELDS, _VALUES = 16, 8, 32  # How many are read of a sequence, of one of its items, and of an array.
_DEPTH = 4
_PATH = re.compile(r"/.{,4096}|[^\s<]{,4096}")


def digest_of(data: Sized) -> int:
    """Of its length, its Subsets' indices, and a sample of it if it is a plain sequence. It loads no item."""
    return zlib.crc32(ascii((len(data), _sample(data, _DEPTH))).encode())


def hash_of_items(items: Any) -> str:
    """For results that are kept. It reads all of a plain sequence, and loads a few items of any other."""
    digest = xxhash.xxh3_128()
    if type(items) in (list, tuple):
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            digest.update(_as_text(items[start : start + _ITEMS_AT_ONCE]))
    elif isinstance(items, np.ndarray | torch.Tensor):
        digest.update(_as_text(items))
    else:
        digest.update(b"%d" % digest_of(items))
        first, second = ([_loaded(items, index) for index in _spread(len(items), _ITEMS)] for _ in range(2))
        digest.update(b"".join(first) * (first == second))  # The dataset may have a generator of its own.
    return digest.hexdigest()


def _loaded(items: Any, index: int) -> bytes:
    seed_streams(0)
    with contextlib.suppress(Exception):  # Its call will tell.
        return _as_text(items[index], is_computed=True)
    return b""


def _as_text(value: Any, *, is_computed: bool = False, is_field: bool = False) -> bytes:
    """The last bits of a computed float may depend on the host. An object's field may lead back to the object."""
    plain = functools.partial(_plain, is_computed=is_computed, is_field=is_field)
    return json.dumps(value, skipkeys=True, default=plain).encode()


def _plain(value: Any, *, is_computed: bool, is_field: bool) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        return _plain_block(value, is_computed=is_computed)
    if isinstance(value, np.generic | PurePath | Enum | Number | date | timedelta | re.Pattern):
        return str(value)
    if isinstance(value, bytes):
        return xxhash.xxh3_64_hexdigest(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(_as_text(each, is_computed=is_computed, is_field=is_field).decode() for each in value)
    if hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):  # As of PIL and pandas.
        return np.asarray(value)
    if is_dataclass(value) and hasattr(value, "__dict__") and not is_field:
        return vars(value)
    if not is_field:
        with contextlib.suppress(Exception):  # What pickle would store, which itself varies with shared objects.
            _, *parts = value.__reduce_ex__(4)
            parts = [[*each] if isinstance(each, Iterator) else each for each in parts]
            return _as_text(parts, is_computed=is_computed, is_field=True).decode()
    return getattr(value, "__qualname__", type(value).__name__)


def _plain_block(block: Any, *, is_computed: bool) -> Any:
    if isinstance(block, torch.Tensor):
        if buffers.obstacle(block):
            return tuple(block.shape)
        block = block.detach().cpu()
    elif isinstance(block, np.memmap) and block.ndim:
        return block.shape, np.asarray(block)[_spread(len(block), _ITEMS)]
    if block.dtype == object:
        return block.tolist()
    if is_computed and re.search("float|complex", str(block.dtype)):
        return tuple(block.shape), _sample_values(block, _VALUES)
    data = block.tobytes() if isinstance(block, np.ndarray) else buffers.memory_of(buffers.dense(block))
    return xxhash.xxh3_64_hexdigest(data)


def _sample(data: Any, depth: int) -> Any:
    if type(data) in (list, tuple, range):  # A subclass may load its items.
        return [_sample_item(data[index], depth=2) for index in _spread(len(data), _ITEMS)]
    if isinstance(data, np.ndarray | torch.Tensor):
        return _sample_values(data, _VALUES)
    if not depth:
        return None
    if isinstance(data, Subset):
        return _digest_indices(data.indices), _sample(data.dataset, depth - 1)
    if isinstance(data, TensorDataset):
        return [_sample(each, depth - 1) for each in data.tensors[:_FIELDS]]
    if isinstance(data, ConcatDataset):
        return [_sample(data.datasets[index], depth - 1) for index in _spread(len(data.datasets), _FIELDS)]
    # A dataset of the user's often holds a Subset, and adds a transform.
    parts = getattr(data, "__dict__", {}).values()
    return sorted(
        ascii(_sample(part, depth - 1)) for part in parts if isinstance(part, Subset | ConcatDataset | TensorDataset)
    )


def _digest_indices(indices: Any) -> int | None:
    if type(indices) not in (list, tuple, range, np.ndarray) and not _is_in_memory(indices):
        return None
    chosen = indices[:: 1 + len(indices) // _MOST_INDICES]
    return zlib.crc32(ascii(chosen.tolist() if hasattr(chosen, "tolist") else [*map(_sample_item, chosen)]).encode())


def _sample_item(item: Any, depth: int = 0) -> Any:
    if isinstance(item, np.generic):
        item = item.item()
    if type(item) is int or type(item) is bool:
        return item
    if isinstance(item, float):
        return f"{item:.3g}"
    if isinstance(item, str | PurePath):
        text = str(item)
        return text[:200] if isinstance(item, str) and not _PATH.fullmatch(text) else text.rpartition("/")[2]
    if isinstance(item, np.ndarray | torch.Tensor):
        return _sample_values(item, _FIELDS)
    if depth and type(item) is dict and len(item) <= 4 * _FIELDS:
        return sorted(ascii(_sample_item(field, depth - 1)) for field in item.values())
    if depth and (type(item) is list or isinstance(item, tuple)):
        return [_sample_item(field, depth - 1) for field in item[:_FIELDS]]
    return None


def _sample_values(block: Any, count: int) -> Any:
    if not _is_in_memory(block):
        return None
    if not block.ndim:
        return _sample_item(block.item())
    if 0 in block.shape:
        return None
    rows = np.array(_spread(len(block), count))
    within_row = [rows % length for length in block.shape[1:]]
    if isinstance(block, torch.Tensor):  # Not every dtype can be indexed by an array.
        values = [block[tuple(place)].item() for place in np.stack([rows, *within_row], 1).tolist()]
    else:
        values = block[(rows, *within_row)].tolist()
    return [*map(_sample_item, values)]


def _is_in_memory(block: Any) -> bool:
    """Reading a mapped file or a GPU's tensor would wait."""
    return type(block) is np.ndarray or (type(block) is torch.Tensor and block.is_cpu and not buffers.obstacle(block))


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` indices, from the first to the last."""
    return sorted({(length - 1) * step // (count - 1) for step in range(count)}) if length else []
