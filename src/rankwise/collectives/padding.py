"""The `pad` of `all_gather` and `concat_batches`: which number belongs to a leaf, and filling the leaf with it."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rankwise.collectives import structure
from rankwise.collectives.structure import Path, name_path


def value_for(pad: Any, path: Path, block: Any) -> str | None:
    """As text, which compares well even for a NaN. A number counts for all leaves below it."""
    for key in path:
        if not isinstance(pad, Mapping | list | tuple) and not structure.is_dataclass(pad):
            break
        pad = structure.children_of(pad).get(key)
    if isinstance(pad, torch.Tensor | np.ndarray | np.generic) and not pad.ndim:
        pad = pad.item()
    if pad is None:
        return None
    if not isinstance(pad, numbers.Real):
        raise TypeError(f"pad for {name_path(path)} must be a number, not {type(pad).__name__}.")
    if block.ndim < 2:  # It has no other dimension.
        return None
    if not _fits(pad, block.dtype):
        raise ValueError(
            f"pad={pad!r} does not fit {name_path(path)}, which is {block.dtype}. Use another number, or nest pad like "
            "the value, with one for each part."
        )
    return str(math.trunc(pad)) if _is_exact(block.dtype) else repr(float(pad))


def fill(rows: Any, row_shape: Sequence[int], pad: str) -> Any:
    """A tensor or an array with its rows grown to `row_shape`. The gradient is kept."""
    if tuple(rows.shape[1:]) == tuple(row_shape):
        return rows
    shape, value = (len(rows), *row_shape), int(pad) if _is_exact(rows.dtype) else float(pad)
    filled = np.full(shape, value, rows.dtype) if isinstance(rows, np.ndarray) else rows.new_full(shape, value)
    filled[tuple(map(slice, rows.shape))] = rows
    return filled


def _is_exact(dtype: Any) -> bool:
    return dtype.kind not in "fc" if isinstance(dtype, np.dtype) else not (dtype.is_floating_point or dtype.is_complex)


def _fits(pad: Any, dtype: Any) -> bool:
    """torch would turn -100 into True, or 0.5 into 0, without a word."""
    is_array = isinstance(dtype, np.dtype)
    if dtype is torch.bool or (is_array and dtype.kind == "b"):
        return pad in (0, 1)
    if is_array and dtype.kind not in "iufc":
        return False
    library: Any = np if is_array else torch
    if _is_exact(dtype):
        return pad % 1 == 0 and bool(library.iinfo(dtype).min <= pad <= library.iinfo(dtype).max)
    return not float(library.finfo(dtype).max) < abs(pad) < math.inf
