"""A state dict as flat entries, under the keys that torch.distributed.checkpoint would give them, and back.

That format forgets what is not a leaf: integer keys, tuples, empty dicts. So each state dict also has a `Node`, which
is stored as a plain tuple.
"""

import random
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.checkpoints import pickles
from rankwise.collectives import buffers
from rankwise.collectives.structure import Path
from rankwise.torch_internals.models import is_dtensor
from rankwise.torch_internals.state import module_versions, set_module_versions

Node = tuple[str, Any, Any]
"""A kind, its content, and more:

    dict, OrderedDict   pairs of a key and a node; a module's versions, or None
    list, tuple, deque  nodes; a deque's greatest length
    tensor, sharded     the entry's key; the kind of device
    array, scalar       the key of a tensor that holds NumPy's values
    value               the key of a `torch.save` of anything else
    generator           the key of a value that is a random generator's state; which kind of generator it is
    object              a name for an object with a state dict of its own; the node of that, or None if the checkpoint
                        has the object elsewhere
"""

Place = tuple[str | int, ...]
"""Where an entry is in the nested dict that torch's tools make of a checkpoint. Only a list's keys are integers."""

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
TENSOR_KINDS = ("tensor", "sharded", "array", "scalar")
_CONTAINERS = {kind.__name__: kind for kind in (dict, OrderedDict, list, tuple, deque)}
_PLAIN = (int, float, str, bool, type(None))
_MOST_VALUES = 100  # A larger container with no tensor in it is one entry.


class Leaf(NamedTuple):
    kind: str
    path: Path
    value: Any
    """A tensor, unless the kind is "value"."""
    place: Place


class UnloadableError(Exception):
    """Its arguments are a key of a dict, or a module's versions, that `torch.load` would refuse, and its path."""


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def flatten(value: Any, path: Path, leaves: dict[str, Leaf], elsewhere: frozenset[int] = frozenset()) -> Node:
    """Add the value's leaves to `leaves`. `elsewhere` has the ids of the objects that are saved under other names."""
    return _flatten(value, path, tuple(map(str, path)), leaves, elsewhere)


def _flatten(value: Any, path: Path, place: Place, leaves: dict[str, Leaf], elsewhere: frozenset[int]) -> Node:
    if _is_taken_apart(value):
        if isinstance(value, dict):
            items = ((_loadable(key.item() if isinstance(key, np.generic) else key, path), value[key]) for key in value)
            pairs = [(key, _flatten(item, (*path, key), (*place, str(key)), leaves, elsewhere)) for key, item in items]
            versions = module_versions(value) or None
            _loadable([each for each in (versions or {}).values() if set(each) - {"version"}] or None, path)
            return type(value).__name__, pairs, versions
        nodes = [_flatten(item, (*path, at), (*place, at), leaves, elsewhere) for at, item in enumerate(value)]
        return type(value).__name__, nodes, getattr(value, "maxlen", None)
    kind, key = _kind_of(value), key_of(path)
    if kind == "object" and id(value) in elsewhere:
        return kind, repr(path), None
    if kind == "object" and not isinstance(value, torch.nn.Module | torch.optim.Optimizer):  # Those need a name.
        return kind, repr(path), _flatten(value.state_dict(), path, place, leaves, elsewhere | {id(value)})
    while key in leaves:  # As with {"a.b": 1, "a": {"b": 2}}.
        key += "'"
    if kind == "generator":
        family, state = generator_state(value)
        leaves[key] = Leaf("value", path, state, place)
        return kind, key, family
    kind = "value" if kind == "object" else kind
    stored = torch.from_numpy(np.array(value, order="C")) if kind in ("array", "scalar") else value
    leaves[key] = Leaf(kind, path, stored, place)
    return kind, key, value.device.type if kind in ("tensor", "sharded") else None


def leaves_of(node: Node, path: Path = (), *, enters_objects: bool = False) -> Iterator[tuple[Path, Node]]:
    kind, content, more = node
    if kind in _CONTAINERS:
        for key, child in content if kind in ("dict", "OrderedDict") else enumerate(content):
            yield from leaves_of(child, (*path, key), enters_objects=enters_objects)
    elif kind != "object" or not enters_objects:
        yield path, node
    elif more:
        yield from leaves_of(more, path, enters_objects=True)


def rebuild(node: Node, entries: Mapping[str, Any]) -> Any:
    """A tensor that `entries` lacks becomes None, and an object its state dict."""
    kind, content, more = node
    if kind == "deque":
        return deque((rebuild(child, entries) for child in content), more)
    if kind in ("list", "tuple"):
        return _CONTAINERS[kind](rebuild(child, entries) for child in content)
    if kind in _CONTAINERS:
        rebuilt = _CONTAINERS[kind]((key, rebuild(child, entries)) for key, child in content)
        if more:
            set_module_versions(rebuilt, more)
        return rebuilt
    value = entries.get(content)
    if kind in ("array", "scalar") and isinstance(value, torch.Tensor):
        return value.numpy()[()] if kind == "scalar" else value.numpy()
    if kind == "object" and value is None and more:
        return rebuild(more, entries)
    return _new_generator(more, value) if kind == "generator" else value


def has_state_dict(value: Any) -> bool:
    """By its class, since a config may answer for any attribute."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def generator_state(generator: Any) -> tuple[str, Any]:
    """Which kind of generator it is, and its state as plain data. For torch's, the kind is that of its device."""
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state()
    if isinstance(generator, random.Random):
        return "Random", generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return "RandomState", _with_lists(generator.get_state(legacy=False))
    return "Generator", _with_lists(generator.bit_generator.state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _new_generator(family: str, state: Any) -> Any:
    """Only its state, if this rank has no such device."""
    generator: Any
    if family == "Random":
        generator = random.Random()
    elif family in ("RandomState", "Generator"):
        bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]
        generator = getattr(np.random, family)(bits())
    elif (device := buffers.own_device(family)).type == family:
        generator = torch.Generator(device)
    else:
        return state
    set_generator_state(generator, state)
    return generator


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _loadable(part: Any, path: Path) -> Any:
    """This serves values that are stored in the node itself."""
    if type(part) not in _PLAIN:
        try:
            pickles.dumps(part, must_load=True)
        except Exception as error:
            raise UnloadableError(part, path) from error
    return part


def _kind_of(value: Any) -> str:
    if type(value) in _PLAIN:
        return "value"
    if type(value) in (torch.Tensor, torch.nn.Parameter) and not buffers.obstacle(value):
        return "tensor"
    if is_dtensor(value):
        return "sharded"
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.char in "?bBhHiIlLefdFD":
        return "array" if isinstance(value, np.ndarray) else "scalar"
    return "generator" if type(value) in GENERATORS else "object" if has_state_dict(value) else "value"


def _is_taken_apart(value: Any) -> bool:
    if type(value) not in _CONTAINERS.values():
        return False
    if len(value) <= _MOST_VALUES:
        types = set(map(type, value))  # Of a dict, those of its keys.
        is_plain_nesting = types <= {str, int} if isinstance(value, dict) else dict in types
        if is_plain_nesting:
            return True
    return _needs_entries(value)


def _needs_entries(value: Any) -> bool:
    """Whether it holds something that one `torch.save` would not bring back as it should."""
    if type(value) in _CONTAINERS.values():
        has_numpy_keys = isinstance(value, dict) and any(isinstance(key, np.generic) for key in value)
        return (
            isinstance(value, deque)
            or has_numpy_keys
            or any(map(_needs_entries, value.values() if isinstance(value, dict) else value))
        )
    return _kind_of(value) != "value" or isinstance(value, torch.Tensor)
