"""Sending what a script or a notebook defines to the ranks, and getting the same things back.

cloudpickle sends a class of `__main__` as a copy. The rank puts each copy into its own `__main__`, so that plain
pickle finds it there, as the collectives need. It sends them back by name, because a copy that came back would
replace the methods of the caller's class.
"""

import io
import marshal
import pickle
import sys
from types import CodeType, FunctionType
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

if TYPE_CHECKING:
    import torch


def send(value: Any, file: IO[bytes]) -> None:
    copied = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, CodeType):  # cloudpickle would drop the file's name, which tracebacks need.
                return marshal.loads, (marshal.dumps(item),)
            if _is_in_main(item):
                copied[item.__qualname__] = item
            return super().reducer_override(item)

    pickler = Pickler(file)
    pickler.dump(value)
    pickler.dump(dict(copied))  # The same pickler, so these are the very objects that `value` holds.


def receive(file: IO[bytes], device: "torch.device") -> Any:
    """A tensor from the caller's GPU lands on `device`, if that is one of its kind."""
    import torch

    from rankwise.torch_internals.state import STORAGE_LOADER

    moves = {f"{device.type}:{index}": str(device) for index in range(torch.get_device_module(device).device_count())}

    def load_storage(saved: bytes) -> Any:
        return torch.load(io.BytesIO(saved), map_location=moves, weights_only=False)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return load_storage if (module, name) == STORAGE_LOADER else super().find_class(module, name)

    unpickler = Unpickler(file)
    value = unpickler.load()
    vars(sys.modules["__main__"]).update(unpickler.load())
    return value


class ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        return NotImplemented if _is_in_main(item) else super().reducer_override(item)


def dumps(reply: Any) -> bytes:
    file = io.BytesIO()
    ReplyPickler(file).dump(reply)
    return file.getvalue()


def _is_in_main(item: Any) -> bool:
    if not isinstance(item, type | FunctionType) or item.__module__ != "__main__":
        return False
    return getattr(sys.modules["__main__"], item.__qualname__, None) is item
