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
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5)
    pickler.storages, pickler.numbers = [], {}
    pickler.dump(value)
    return file.getvalue(), pickler.storages


def put_together(packed: Packed) -> Any:
    unpickler = _Unpickler(io.BytesIO(packed[0]))
    unpickler.storages = packed[1]
    return unpickler.load()


# A class inside a function would keep that call's tensors until the garbage collector's next full pass.
class _Pickler(pickle.Pickler):
    storages: list[torch.Tensor]
    numbers: dict[int, int]

    def reducer_override(self, item: Any) -> Any:
        if not _is_just_a_view(item):
            return NotImplemented
        storage = item.untyped_storage()
        number = self.numbers.setdefault(storage.data_ptr(), len(self.storages))
        if number == len(self.storages):
            self.storages.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        return _view, (number, item.dtype, item.storage_offset(), item.shape, item.stride())


class _Unpickler(pickle.Unpickler):
    storages: list[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self.storages) if found is _view else found


def _view(storages: list[torch.Tensor], number: int, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storages[number].untyped_storage(), *layout)


def _is_just_a_view(item: Any) -> bool:
    """Parameters and sparse tensors pickle themselves as such tensors. Whatever else is left pickles its own way."""
    if type(item) is not torch.Tensor or buffers.obstacle(item):
        return False
    return item.is_cpu and not (item.requires_grad or item.is_conj() or item.is_neg() or item.__dict__)
