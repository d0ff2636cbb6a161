"""Tensors as bytes.

These go through pointers, not `Tensor.numpy()`, which knows few dtypes and makes its tensor unresizable.
"""

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Array = npt.NDArray[Any]


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values, laid out in order. It copies only if it has to."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def read(tensor: torch.Tensor) -> bytes:
    """The bytes of a dense CPU tensor."""
    return (
        ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes < 2**31 else bytes(view(tensor))
    )


def view(tensor: torch.Tensor) -> memoryview:
    """The memory of a dense CPU tensor, which the view keeps alive."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    memory = _as_bytes(tensor.data_ptr(), tensor.nbytes, _READ_AND_WRITE)
    return memory


def from_buffer(buffer: Any) -> torch.Tensor:
    """A byte tensor over a writable buffer."""
    return torch.frombuffer(buffer, dtype=torch.uint8) if len(buffer) else torch.empty(0, dtype=torch.uint8)
