"""Combining two ranks' small operands of `all_reduce`, as they travel in headers: numbers, and tensors as bytes."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

_UFUNCS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_OVERFLOW = "overflow"  # To raise in the middle of the exchange would leave the other ranks waiting.


def combiner(op: str, dtypes: Sequence[torch.dtype | None]) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    """For lists with an operand for each of `dtypes`: a tensor's bytes, a number, or None for what is not there."""

    def combine(earlier: Sequence[Any], later: Sequence[Any]) -> list[Any]:
        return [
            _of_bytes(op, dtype, first, second) if type(first) is bytes else _of_numbers(op, first, second)
            for dtype, first, second in zip(dtypes, earlier, later, strict=True)
        ]

    return combine


def finish_number(total: Any, op: str, size: int) -> Any:
    if total == _OVERFLOW:
        raise OverflowError("all_reduce cannot add a float to an int that is too large to convert to float.")
    if total is None or op in ("min", "max"):
        return total
    return +total if op == "sum" else total / size  # The + makes a lone True a 1.


def _of_bytes(op: str, dtype: torch.dtype | None, first: bytes, second: bytes) -> bytes:
    kind = _numpy_dtype(dtype)
    with np.errstate(all="ignore"):  # torch does not warn of an overflow either.
        total: bytes = _UFUNCS[op](np.frombuffer(first, kind), np.frombuffer(second, kind)).tobytes()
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
