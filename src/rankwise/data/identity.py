"""Telling datasets apart, cheaply.

It must never tell equal data apart. So it leaves out what hosts may see differently: folders, and a float's last bits.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Mapping, Sized
from dataclasses import is_dataclass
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
        for index in _spread(len(items), _ITEMS):
            with contextlib.suppress(Exception):  # Its call will tell.
                first, second = (_loaded(items, index) for _ in range(2))
                digest.update(first * (first == second))  # The dataset may have a generator of its own.
    return digest.hexdigest()


def _loaded(items: Any, index: int) -> bytes:
    seed_streams(0)
    return _as_text(items[index])


def _as_text(value: Any) -> bytes:
    return json.dumps(value, skipkeys=True, default=_plain).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        is_exact = _is_in_memory(value) and re.search("int|bool|[US][0-9]", str(value.dtype))
        if is_exact:
            return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(value).tobytes())
        return value.tolist() if value.dtype == object else (tuple(value.shape), _sample_values(value, _VALUES))
    if isinstance(value, np.generic | PurePath):
        return str(value)
    if isinstance(value, bytes):
        return xxhash.xxh3_64_hexdigest(value)
    if isinstance(value, Mapping):
        return dict(value)
    return vars(value) if is_dataclass(value) and hasattr(value, "__dict__") else type(value).__name__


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
