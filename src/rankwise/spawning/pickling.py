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
from typing import IO, Any

import cloudpickle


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


def receive(file: IO[bytes]) -> Any:
    unpickler = pickle.Unpickler(file)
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
