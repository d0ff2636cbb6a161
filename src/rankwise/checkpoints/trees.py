"""A state dict as flat entries, under the keys that torch.distributed.checkpoint would give them, and back.

That format forgets what is not a leaf: integer keys, tuples, empty dicts. So each state dict also has a `Node`, which
is stored as a plain tuple.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from rankwise import torch_internals
from rankwise.collectives import buffers
from rankwise.collectives.structure import Path

Node = tuple[str, Any, Any]
"""A kind, its content, and more:

    dict, OrderedDict   pairs of a key and a node; a module's versions, or None
    list, tuple         nodes
    tensor, sharded     the entry's key; the kind of device
    array, scalar       the key of a tensor that holds NumPy's values
    value               the key of a `torch.save` of anything else
"""

Place = tuple[str | int, ...]
"""Where an entry is in the nested dict that torch's tools make of a checkpoint. Only a list's keys are integers."""

_CONTAINERS = {kind.__name__: kind for kind in (dict, OrderedDict, list, tuple)}
_MOST_VALUES = 100  # A larger container with no tensor in it is one entry.


class Leaf(NamedTuple):
    kind: str
    path: Path
    value: Any
    """A tensor, unless the kind is "value"."""
    place: Place


def flatten(value: Any, path: Path, leaves: dict[str, Leaf]) -> Node:
    """Add the value's leaves to `leaves`."""
    return _flatten(value, path, tuple(map(str, path)), leaves)


def _flatten(value: Any, path: Path, place: Place, leaves: dict[str, Leaf]) -> Node:
    if _is_taken_apart(value):
        if isinstance(value, dict):
            pairs = [(key, _flatten(item, (*path, key), (*place, str(key)), leaves)) for key, item in value.items()]
            return type(value).__name__, pairs, torch_internals.module_versions(value) or None
        nodes = [_flatten(item, (*path, index), (*place, index), leaves) for index, item in enumerate(value)]
        return type(value).__name__, nodes, None
    kind, key = _kind_of(value), ".".join(map(str, path))
    while key in leaves:  # As with {"a.b": 1, "a": {"b": 2}}.
        key += "'"
    stored = torch.from_numpy(np.array(value, order="C")) if kind in ("array", "scalar") else value
    leaves[key] = Leaf(kind, path, stored, place)
    return kind, key, value.device.type if kind in ("tensor", "sharded") else None


def leaves_of(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    kind, content, _ = node
    if kind not in _CONTAINERS:
        yield path, node
        return
    for key, child in enumerate(content) if kind in ("list", "tuple") else content:
        yield from leaves_of(child, (*path, key))


def rebuild(node: Node, entry: Callable[[str], Any]) -> Any:
    kind, content, versions = node
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](rebuild(child, entry) for child in content)
    if kind in _CONTAINERS:
        rebuilt = _CONTAINERS[kind]((key, rebuild(child, entry)) for key, child in content)
        if versions:
            torch_internals.set_module_versions(rebuilt, versions)
        return rebuilt
    value = entry(content)
    if kind in ("array", "scalar") and value is not None:
        return value.numpy()[()] if kind == "scalar" else value.numpy()
    return value


def _kind_of(value: Any) -> str:
    if isinstance(value, DTensor):
        return "sharded"
    if type(value) in (torch.Tensor, torch.nn.Parameter) and not buffers.obstacle(value):
        return "tensor"
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.char in "?bBhHiIlLefdFD":
        return "array" if isinstance(value, np.ndarray) else "scalar"
    return "value"


def _is_taken_apart(value: Any) -> bool:
    if type(value) not in _CONTAINERS.values():
        return False
    if len(value) <= _MOST_VALUES:
        types = set(map(type, value))  # Of a dict, those of its keys.
        is_plain_nesting = types <= {str, int} if isinstance(value, dict) else dict in types
        if is_plain_nesting:
            return True
    return _holds_a_tensor(value)


def _holds_a_tensor(value: Any) -> bool:
    if type(value) in _CONTAINERS.values():
        return any(map(_holds_a_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor) or _kind_of(value) != "value"
