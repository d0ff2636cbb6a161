"""A short text for each part of a value, equal in two processes exactly if the parts are.

A pickle will not do: its bytes depend on the order of keys, on hash seeds and on which objects are shared.
"""

import collections
import copyreg
import enum
import hashlib
import types
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from rankwise.collectives import buffers
from rankwise.collectives.structure import Field, Path, name_path
from rankwise.messages import summarize

_BY_REPR = (str, bytes, bytearray, int, float, complex, types.NoneType, range, enum.Enum, PurePath, torch.dtype)
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def fingerprints(value: object) -> dict[str, str]:
    """By path, outermost first."""
    found: dict[str, str] = {}
    repeats: collections.Counter[str] = collections.Counter()
    for path, text in _walk(value, (), ()):
        name = name_path(path)
        repeats[name] += 1  # Keys can look alike: an optimizer's are its parameters.
        found[name if repeats[name] == 1 else f"{name} (number {repeats[name]})"] = text
    return found


def _walk(value: Any, path: Path, owners: tuple[int, ...]) -> Iterator[tuple[Path, str]]:
    if id(value) in owners:
        yield path, f"a reference to level {owners.index(id(value))}"
        return
    text, parts = _take_apart(value, path)
    yield path, text
    for key, part in parts.items():
        yield from _walk(part, (*path, key), (*owners, id(value)))


def _take_apart(value: Any, path: Path) -> tuple[str, Mapping[Any, Any]]:
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        value = item
    if isinstance(value, _BY_REPR):
        text = repr(value)
        return text if len(text) <= 60 else f"{text[:40]}... {_digest(text.encode(errors='replace'))}", {}
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:  # Its name does not say which it is.
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return f"{value.__qualname__} of line {value.__code__.co_firstlineno}", {
            Field(name): cell.cell_contents for name, cell in cells.items()
        }
    if isinstance(value, _BY_NAME):
        return getattr(value, "__qualname__", value.__name__), {}
    if isinstance(value, torch.Tensor):
        return _tensor(value, path), {}
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return f"objects {list(value.shape)}", dict(enumerate(value.flat))
        return f"{value.dtype} {list(value.shape)} {_digest(value.tobytes())}", {}
    if isinstance(value, torch.nn.Module):
        return "a module", value.state_dict()
    if isinstance(value, Mapping):
        return "a dict", value
    if isinstance(value, list | tuple):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}", dict(enumerate(value))
    if isinstance(value, Set):
        items = sorted(repr(sorted(fingerprints(item).items())) for item in value)
        return f"a set of {len(value)} {_digest(repr(items).encode())}", {}
    return type(value).__name__, _state(value, path)


def _tensor(tensor: torch.Tensor, path: Path) -> str:
    if obstacle := buffers.obstacle(tensor):
        raise TypeError(f"{name_path(path)} is {obstacle}.")
    data = buffers.as_bytes(buffers.dense(tensor.detach().cpu())).clone().numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {_digest(data.data)}"


def _state(value: Any, path: Path) -> dict[Field, Any]:
    """What pickle would store of any other object."""
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:
        raise TypeError(f"{name_path(path)} cannot be compared ({summarize(error)}). Leave it out.") from error
    if isinstance(recipe, str):
        return {Field("name"): recipe}
    _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    parts = dict(state) if isinstance(state, dict) else {"<state>": state}
    parts |= {"<arguments>": arguments, "<items>": list(items or ()), "<pairs>": dict(pairs or ())}
    return {Field(name): part for name, part in parts.items()}


def _digest(data: bytes | memoryview) -> str:
    return f"(digest {hashlib.sha256(data).hexdigest()[:16]})"
