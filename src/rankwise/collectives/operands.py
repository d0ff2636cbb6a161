"""What `all_reduce` takes, which operands fit together, and the dtypes in which it computes and answers."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import buffers, structure
from rankwise.collectives.rows import name_dtype
from rankwise.collectives.structure import Path, Plan, name_kind, name_path, require_same

# Backends and kernels lack some dtypes, and short floats would round at every step.
_NATIVE = (torch.float32, torch.float64, torch.int32, torch.int64, torch.complex64, torch.complex128)
_NUMBERS: tuple[Any, ...] = (bool, int, float, complex)
_TYPECODES = "?bBhHiIlLqQefdFD"  # The NumPy dtypes that torch has.
_SIGN_BIT = -(2**63)


class Operand(NamedTuple):
    """What the other ranks learn about a leaf. It travels as a plain tuple."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    needs_grad: bool

    @property
    def is_blank(self) -> bool:
        """Never: every rank must pass every leaf."""
        return False


_Described = tuple[tuple[Any, ...], Any]


def flatten(value: Any, op: str) -> tuple[bytes, list[Any]]:
    """A value's spec, and its leaves as tensors, Python numbers or None."""
    return structure.flatten(value, functools.partial(_describe, op))


@functools.lru_cache(maxsize=64)
def plan(specs: tuple[bytes, ...]) -> Plan[Operand]:
    """What values with these specs have in common. Raises DisagreementError if that is not everything."""
    return structure.match(specs, Operand._make, _join)


def widen(flat: torch.Tensor, op: str) -> torch.Tensor:
    if flat.dtype.is_floating_point or flat.dtype.is_complex:
        return flat if flat.dtype in _NATIVE else flat.to(torch.complex64 if flat.is_complex() else torch.float32)
    if op == "mean":
        return flat.to(torch.float32 if flat.is_mps else torch.float64)
    if flat.dtype is torch.uint64 and op != "sum":
        return flat.view(torch.int64) ^ _SIGN_BIT  # This keeps the order.
    return flat if flat.dtype in _NATIVE else flat.to(torch.int64)


def narrow(total: torch.Tensor, like: torch.Tensor, kind: str, op: str, size: int) -> Any:
    """The result, from the combination of `size` widened operands."""
    dtype = like.dtype
    if op == "mean":
        total = total.div_(size)
        if not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.float64 if kind == "numpy" else torch.get_default_dtype()
    elif dtype is torch.bool and op == "sum":
        dtype = torch.int64
    elif dtype is torch.uint64 and op != "sum":
        total = total ^ _SIGN_BIT
    result = total if total.shape == like.shape else total.view(like.shape)
    result = result if result.dtype is dtype else result.to(dtype)
    return result if kind == "cpu" else result.numpy() if kind == "numpy" else result.to(buffers.own_device(kind))


def _join(path: Path, forms: Mapping[int, Operand]) -> Operand:
    words = {
        "type": {variant: name_kind(form.kind) for variant, form in forms.items()},
        "dtype": {variant: name_dtype(form.dtype) for variant, form in forms.items()},
        "shape": {variant: str(list(form.shape)) for variant, form in forms.items()},
    }
    for what, passed in words.items():
        require_same(path, f"{what}s", passed, f"Give it one {what} on every rank before reducing.")
    return max(forms.values(), key=lambda form: form.needs_grad)


def _describe(op: str, value: Any, path: Path) -> _Described | None:
    if isinstance(value, torch.Tensor):
        return _describe_tensor(op, value, value, path)
    if isinstance(value, Mapping | list | tuple):
        return None
    if value is None:
        return ("None", "", (), False), None
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if type(value) is np.ndarray and value.dtype.char in _TYPECODES:
        return _describe_tensor(op, value, torch.from_numpy(value.astype("=" + value.dtype.str[1:], order="C")), path)
    if op in ("min", "max") and isinstance(value, complex):
        raise TypeError(f"{name_path(path)} is complex, so it has no {op}.")
    for number in _NUMBERS:
        if isinstance(value, number):
            return ("number", "", (), False), number(value)
    if structure.is_dataclass(value):
        return None
    what = f"an array of {value.dtype}" if type(value) is np.ndarray else f"of type {type(value).__name__}"
    raise TypeError(f"{name_path(path)} is {what}, which all_reduce cannot combine. Use all_gather_object.")


def _describe_tensor(op: str, value: Any, tensor: torch.Tensor, path: Path) -> _Described:
    """`value` is the tensor, or the array that it was made from."""
    if op in ("min", "max") and tensor.is_complex():
        raise TypeError(f"{name_path(path)} is complex, so it has no {op}.")
    if obstacle := buffers.obstacle(tensor):
        raise TypeError(f"{name_path(path)} is {obstacle}{buffers.or_as_object(tensor)}.")
    needs_grad = tensor.requires_grad and op in ("sum", "mean") and torch.is_grad_enabled()
    return (buffers.kind_of(value), buffers.dtype_of(value), tuple(tensor.shape), needs_grad), tensor
