"""Sending a loaded checkpoint so that each rank gets what `torch.load` would give it.

The collectives send each tensor dense and on its own. That would untie tied weights, and give a fused
optimizer a state whose layout is not its channels_last parameters'. So the storages travel instead.
"""

import functools
import io
import pickle
from typing import Any

import torch

from rankwise.collectives import buffers

Packed = tuple[bytes, list[torch.Tensor]]
"""A pickle, and the bytes of each storage that it refers to."""


def take_apart(value: Any) -> Packed:
    storages: list[torch.Tensor] = []
    numbers: dict[int, int] = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if not _is_just_a_view(item):
                return NotImplemented
            storage = item.untyped_storage()
            number = numbers.setdefault(storage.data_ptr(), len(storages))
            if number == len(storages):
                storages.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
            return _view, (number, item.dtype, item.storage_offset(), item.shape, item.stride())

    file = io.BytesIO()
    Pickler(file, protocol=5).dump(value)
    return file.getvalue(), storages


def put_together(packed: Packed) -> Any:
    stream, storages = packed

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return functools.partial(found, storages) if found is _view else found

    return Unpickler(io.BytesIO(stream)).load()


def _view(storages: list[torch.Tensor], number: int, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storages[number].untyped_storage(), *layout)


def _is_just_a_view(item: Any) -> bool:
    """Parameters and sparse tensors pickle themselves as such tensors. Whatever else is left pickles its own way."""
    if type(item) is not torch.Tensor or buffers.obstacle(item):
        return False
    return item.is_cpu and not (item.requires_grad or item.is_conj() or item.is_neg() or item.__dict__)
