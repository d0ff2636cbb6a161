"""`torch.save` of what `torch.load(weights_only=True)` takes, with errors that name the value at fault."""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

from rankwise.collectives import buffers
from rankwise.collectives.payloads import culprit
from rankwise.collectives.structure import Path, name_path
from rankwise.messages import summarize
from rankwise.torch_internals.state import refused_global


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and type(value).__name__ in ("DTensor", "ShardedTensor"):
            raise TypeError(
                f"it is a {type(value).__name__}, of which the main rank holds only its own part. Sharded state "
                "belongs to torch.distributed.checkpoint. rankwise.Checkpoints saves DTensors in dicts and lists"
            )
        return NotImplemented


def write(content: Any, file: IO[bytes]) -> None:
    with raising_the_os_error():
        torch.save(content, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))


def dumps(value: Any, *, must_load: bool) -> bytes:
    file = io.BytesIO()
    write(value, file)
    if must_load and type(value) not in (bool, float, str, type(None)):
        loads(file.getvalue())
    return file.getvalue()


def loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def loads_with_numpy_keys(data: bytes) -> Any:
    """In a folder of version 1, the index may have NumPy's numbers among the keys of dicts."""
    try:
        return loads(data)
    except pickle.UnpicklingError:
        needed = {np.int64(0).__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "?bBhHiIlLefdU")}
        new: Any = needed.difference(torch.serialization.get_safe_globals())
        with torch.serialization.safe_globals([*new]):
            return loads(data)


@contextlib.contextmanager
def raising_the_os_error() -> Iterator[None]:
    """When a write fails, as on a full disk, torch raises a RuntimeError that does not say why."""
    handled = sys.exc_info()[1]
    try:
        yield
    except RuntimeError as error:
        hidden = error.__context__
        if isinstance(hidden, OSError) and hidden is not handled:
            raise hidden from handled
        raise


def explain(error: Exception, value: Any, path: Path, root: str, *, must_load: bool, advice: str) -> TypeError:
    """Why `value`, which is at `path`, could not be saved or loaded."""
    where = name_path(culprit(value, lambda part: dumps(part, must_load=must_load), path), root)
    if isinstance(error, pickle.UnpicklingError):
        return TypeError(
            f"{where} holds {refused_in(error)}, which torch.load(weights_only=True) refuses. Store tensors, "
            f"numbers, strings, lists and dicts, or {advice}"
        )
    return TypeError(f"{where} cannot be saved ({summarize(error)}).")


def refused_in(error: pickle.UnpicklingError) -> str:
    return refused_global(error) or "a value"


# Sending a loaded checkpoint so that each rank gets what `torch.load` would give it.
#
# The collectives send each tensor dense and on its own. That would untie tied weights, and give a fused
# optimizer a state whose layout is not its channels_last parameters'. So the storages travel instead.

Packed = tuple[bytes, list[torch.Tensor]]
"""A pickle, and the bytes of each storage that it refers to."""


def take_apart(value: Any) -> Packed:
    file = io.BytesIO()
    pickler = _StoragePickler(file, protocol=5)
    pickler.storages, pickler.numbers = [], {}
    pickler.dump(value)
    return file.getvalue(), pickler.storages


def put_together(packed: Packed) -> Any:
    unpickler = _Unpickler(io.BytesIO(packed[0]))
    unpickler.storages = packed[1]
    return unpickler.load()


# A class inside a function would keep that call's tensors until the garbage collector's next full pass.
class _StoragePickler(pickle.Pickler):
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
