"""Restoring into the program's own tensors, arrays and containers, to which it may have other references."""

import bisect
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from rankwise.checkpoints import trees
from rankwise.collectives import buffers
from rankwise.collectives.structure import Path
from rankwise.torch_internals.models import is_dtensor
from rankwise.torch_internals.state import local_part


class _Memory(NamedTuple):
    """The addresses of a tensor or an array."""

    start: int
    stop: int
    storage: int
    storage_bytes: int


def parts_of(state_dict: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that is in its nested dicts and lists, but for numbers and strings."""
    if isinstance(state_dict, dict | list | tuple):
        for key, child in state_dict.items() if isinstance(state_dict, dict) else enumerate(state_dict):
            if not isinstance(child, int | float | str):
                yield from parts_of(child, (*path, key))
    else:
        yield path, state_dict


def blocks_to_reuse(owner: Any, parts: Mapping[Path, Any]) -> dict[Path, Any]:
    """An owner's tensors. Of a dict, also the arrays, but no view of something else, such as a row of the dataset."""
    blocks = {path: each for path, each in parts.items() if _is_block(each)}
    if not isinstance(owner, dict):
        return {path: each for path, each in blocks.items() if isinstance(each, torch.Tensor)}
    memory = {path: _memory_of(each) for path, each in blocks.items() if not is_dtensor(each)}
    filled: Counter[int] = Counter()
    for storage, _, nbytes in {(each.storage, each.start, blocks[path].nbytes) for path, each in memory.items()}:
        filled[storage] += nbytes
    partial = {path for path, each in memory.items() if filled[each.storage] < each.storage_bytes}
    return {path: each for path, each in blocks.items() if path not in partial or getattr(each, "requires_grad", False)}


class MemoryInUse:
    """The memory that one restore has decided to overwrite so far."""

    def __init__(self) -> None:
        self._spans: dict[str, list[tuple[int, int]]] = {}  # By kind of device; in order, and they do not overlap.

    def may_overwrite(self, owner: Any, block: Any) -> bool:
        """Not if it overlaps an earlier block, or if an unknown `load_state_dict` would be handed its own memory."""
        local: Any = local_part(block) if is_dtensor(block) else block
        is_array = isinstance(local, np.ndarray)
        is_shared = not self._take("cpu" if is_array else local.device.type, *_memory_of(local)[:2])
        strides = local.strides if is_array else local.stride()
        if any(length > 1 and not stride for length, stride in zip(local.shape, strides, strict=True)):
            return False  # It is expanded.
        if isinstance(owner, Module):  # Its tied weights must stay tied.
            return True
        is_writable = local.flags.writeable if is_array else not local.is_inference()
        return isinstance(owner, Optimizer | dict) and not is_shared and is_writable

    def _take(self, kind: str, start: int, stop: int) -> bool:
        spans = self._spans.setdefault(kind, [])
        at = bisect.bisect_left(spans, (stop, 0))
        is_free = start == stop or not at or spans[at - 1][1] <= start
        if is_free and start < stop:
            spans.insert(at, (start, stop))
        return is_free


def update(own: Any, saved: Any, seen: set[int]) -> Any:
    """`saved`, but in the objects of `own`. One that the program has twice, as after `dict.fromkeys`, is used once."""
    if own is saved or isinstance(own, int | float | str | None | torch.Tensor | np.ndarray):
        return saved
    if type(own) is type(saved) and type(own) in trees.GENERATORS:
        (family, state), (own_family, _) = trees.generator_state(saved), trees.generator_state(own)
        if family == own_family:
            trees.set_generator_state(own, state)
        return own if family == own_family else saved
    if id(own) in seen:
        return saved
    seen.add(id(own))
    if isinstance(own, dict) and isinstance(saved, dict):
        entries = {key: update(own.get(key), value, seen) for key, value in saved.items()}
        own.clear()
        for key, value in entries.items():
            own[key] = value
    elif type(own) is not type(saved):
        return saved
    elif isinstance(own, list | tuple):
        items = [*(update(mine, item, seen) for mine, item in zip(own, saved, strict=False)), *saved[len(own) :]]
        if isinstance(own, tuple):
            return tuple(items) if type(own) is tuple else saved
        own[:] = items
    elif isinstance(own, set | deque):
        own.clear()
        (own.update if isinstance(own, set) else own.extend)(saved)
    elif trees.has_state_dict(own):  # It was pickled whole, as `add_safe_globals` allows.
        own.load_state_dict(saved.state_dict())
    else:
        return saved
    return own


def _is_block(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not buffers.obstacle(value)
    return is_plain or type(value) is np.ndarray or is_dtensor(value)


def _memory_of(block: Any) -> _Memory:
    if isinstance(block, np.ndarray):
        base = block.base if isinstance(block.base, np.ndarray) else block
        first, strides, storage, nbytes = block.ctypes.data, block.strides, base.ctypes.data, base.nbytes
    else:
        first, strides = block.data_ptr(), tuple(stride * block.itemsize for stride in block.stride())
        storage, nbytes = block.untyped_storage().data_ptr(), block.untyped_storage().nbytes()
    reaches = [(length - 1) * stride for length, stride in zip(block.shape, strides, strict=True)]
    start = first + sum(each for each in reaches if each < 0)
    return _Memory(start, start + (sum(map(abs, reaches)) + block.itemsize) * all(block.shape), storage, nbytes)
