"""Combining the ranks' operands. Small ones are combined as they travel in headers, and large ones after that."""

import functools
import sys
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rankwise.collectives import accelerator, buffers
from rankwise.comm import algorithms
from rankwise.comm.communicator import Call

Combine = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

_OF_TENSORS: dict[str, Any] = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}
_OF_ARRAYS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_OVERFLOW = "overflow"  # To raise in the middle of the exchange would leave the other ranks waiting.


def for_header(call: Call, operands: Sequence[Any]) -> list[Any]:
    """What to send of blocks and numbers. A block is sent as its bytes, or as None if it has to follow later."""
    on_host = [each.nbytes for each in operands if isinstance(each, torch.Tensor) and each.is_cpu]
    fits = sum(on_host) <= call.communicator.inline_limit
    return [
        each if not isinstance(each, torch.Tensor) else buffers.read(each) if fits and each.is_cpu else None
        for each in operands
    ]


def combiner(operands: Sequence[Any], op: str) -> Combine:
    """For two lists that `for_header` has made of operands like these."""

    def combine(earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        return [
            _of_bytes(op, own.dtype, first, second) if type(first) is bytes else _of_numbers(op, first, second)
            for own, first, second in zip(operands, earlier, later, strict=True)
        ]

    return combine


def from_header(total: Any, own: Any) -> Any:
    """One item of the combined list, as a tensor if this rank's `own` operand is one."""
    return buffers.from_bytes(total, buffers.dtype_of(own), own.shape) if type(total) is bytes else total


def of_blocks(call: Call, blocks: Sequence[torch.Tensor], op: str, shares: Sequence[int] | None = None) -> torch.Tensor:
    """The total of flat blocks of one dtype, end to end. Each rank computes a part of it, and passes that on.

    With `shares`, the parts have those proportions, and are not passed on: only a rank's own part is right.
    """
    in_place = not blocks[0].is_cpu or call.size == 1
    values = torch.cat(list(blocks)).as_subclass(torch.Tensor) if blocks[1:] or in_place else blocks[0]
    length = values.numel()
    if not length or call.size == 1:
        return values
    if in_place:
        accelerator.reduce(call, values, op, shares)
        return values

    total = buffers.allocate_tensor("cpu", buffers.dtype_of(values), values.shape)
    starts = [*accumulate(shares or [1] * call.size, initial=0)]
    bounds = [length * start // starts[-1] for start in starts]

    def part(flat: torch.Tensor, first: int, stop: int) -> list[torch.Tensor]:
        return [flat[bounds[first] : bounds[stop]]] if bounds[stop] > bounds[first] else []

    total_parts = functools.partial(part, total)
    algorithms.fold(call.peers, functools.partial(part, values), total_parts, _OF_TENSORS[op])
    if not shares:
        algorithms.spread(call.peers, total_parts, total_parts(call.rank, call.rank + 1))
    return total


def finish_number(total: Any, op: str, size: int) -> Any:
    if total == _OVERFLOW:
        raise OverflowError("all_reduce cannot add a float to an int that is too large to convert to float.")
    if total is None or op in ("min", "max"):
        return total
    return +total if op == "sum" else total / size  # The + makes a lone True a 1.


def _of_bytes(op: str, dtype: torch.dtype, first: bytes, second: bytes) -> bytes:
    kind = _numpy_dtype(dtype)
    with np.errstate(all="ignore"):  # torch does not warn of an overflow either.
        total: bytes = _OF_ARRAYS[op](np.frombuffer(first, kind), np.frombuffer(second, kind)).tobytes()
    return total


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def _of_numbers(op: str, first: Any, second: Any) -> Any:
    if first is None:
        return None
    if type(first) is str or type(second) is str:
        return _OVERFLOW
    if op in ("min", "max"):
        extreme = second if second != second and first == first else (min if op == "min" else max)(first, second)
        is_float = float in (type(first), type(second)) and abs(extreme) <= sys.float_info.max
        return float(extreme) if is_float else extreme
    try:
        return first + second
    except OverflowError:
        return _OVERFLOW
