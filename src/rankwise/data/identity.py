"""Telling datasets apart, cheaply, and without loading an item.

It must never tell equal data apart. So it leaves out what hosts may see differently: folders, and a float's last bits.
"""

import re
import zlib
from collections.abc import Sized
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from rankwise.collectives import buffers

_MOST_INDICES = 100_000
_ITEMS, _FIELDS, _VALUES = 16, 8, 32  # How many are read of a sequence, of one of its items, and of an array.
_DEPTH = 4
_PATH = re.compile(r"/.{,4096}|[^\s<]{,4096}")


def digest_of(data: Sized) -> int:
    """Of its length, the indices of the Subsets in it, and a sample of it if it is a plain sequence."""
    return zlib.crc32(ascii((len(data), _sample(data, _DEPTH))).encode())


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
