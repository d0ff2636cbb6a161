"""`torch.save` of what `torch.load(weights_only=True)` takes, with errors that name the value at fault."""

import contextlib
import io
import pickle
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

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
