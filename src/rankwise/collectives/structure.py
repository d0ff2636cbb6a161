"""Nested values: taking one apart, matching several against each other, and putting the result together.

A *spec* describes a value, so that the description can travel in a header. It is these three, marshalled:

    layout    a leaf's index, or a container as (tag, keys, the children's layouts)
    forms     the distinct descriptions of leaves; what a form says is up to the collective
    numbers   for each leaf, which of the forms it has

A tag is "dict", "list" or "tuple", or "module:name" for a named tuple or a dataclass. Ranks that send the same spec
are one *variant*.
"""

import collections
import copy
import dataclasses
import functools
import marshal
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from rankwise.comm.headers import DisagreementError

Path = tuple[Hashable, ...]
Layout: TypeAlias = int | tuple[str, Any, list["Layout"]]
Decision = TypeVar("Decision")

MOST_LEVELS = 200

Describe = Callable[[Any, Path], tuple[Any, Any] | None]
"""Gives a leaf's form, and what to keep of it; None for a container."""


class Field(str):
    """A step in a path that is written .name, not ["name"]."""


@dataclass(frozen=True)
class Branch:
    """A container that all variants have. A child that is a number stands for that leaf of the result."""

    tag: str
    children: "dict[Any, Branch | int]"


@dataclass(frozen=True)
class Plan(Generic[Decision]):
    """How the variants' leaves make one result."""

    tree: Branch | int
    outputs: Sequence[Decision]
    """For each leaf of the result, what the collective has decided about it."""
    indices: Sequence[Sequence[Any]]
    """For each variant and each output, the index of the variant's leaf. None if a blank stands for its container."""


class _Column(NamedTuple):
    """The leaves that the variants have at one path."""

    path: Path
    indices: dict[int, int]


def flatten(value: Any, describe: Describe, *, list_tag: str = "list") -> tuple[bytes, list[Any]]:
    """A value's spec and leaves."""
    forms: dict[Any, int] = {}
    numbers: list[int] = []
    leaves: list[Any] = []
    layout = _lay_out(value, (), (), describe, list_tag, (forms, numbers, leaves))
    return marshal.dumps((layout, [*forms], numbers), 2), leaves  # Version 2 has one spelling per value.


def forms_in(spec: bytes) -> list[Any]:
    return list(marshal.loads(spec)[1])


def enter(container: Any, path: Path, owners: tuple[int, ...]) -> tuple[int, ...]:
    """`owners`, the ids of the containers around, with this one's. It refuses what would never end."""
    if id(container) in owners:
        raise ValueError(f"{name_path(path)} contains itself. Take it out, or use all_gather_object.")
    require_shallow(path)
    return *owners, id(container)


def require_shallow(path: Path) -> None:
    if len(path) >= MOST_LEVELS:
        raise ValueError(f"{name_path(path[:4])}... is nested more than {MOST_LEVELS} levels deep. Make it flatter.")


def is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def children_of(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, Mapping):
        return container
    fields = _fields(type(container))
    if fields is None:
        return dict(enumerate(container))
    if isinstance(container, tuple | list):
        return dict(zip(map(Field, fields), container, strict=True))
    return {Field(name): getattr(container, name, None) for name in fields}


def match(
    specs: Sequence[bytes], name_form: Callable[[Any], Any], join: Callable[[Path, dict[int, Any]], Decision]
) -> Plan[Decision]:
    """Raises DisagreementError if the variants do not fit together.

    `name_form` turns a form into a record with a `kind` and an `is_blank`. A blank leaf gives way to a container.
    `join` decides about one output, from the forms that the variants have there.
    """
    loaded = [marshal.loads(spec) for spec in specs]
    if len(loaded) == 1:  # Nothing can differ, so the work is done once for each form, however many leaves have it.
        layout, forms, numbers = loaded[0]
        by_form = [join((), {0: name_form(form)}) for form in forms]
        return Plan(_as_tree(layout), [by_form[number] for number in numbers], [range(len(numbers))])

    layouts = {variant: layout for variant, (layout, _, _) in enumerate(loaded)}
    leaf_forms = [[name_form(forms[number]) for number in numbers] for _, forms, numbers in loaded]
    columns: list[_Column] = []
    tree = _match(layouts, leaf_forms, (), columns)
    outputs = [
        join(path, {variant: leaf_forms[variant][index] for variant, index in indices.items()})
        for path, indices in columns
    ]
    return Plan(tree, outputs, [[column.indices.get(variant) for column in columns] for variant in layouts])


def rebuild(node: Branch | int, results: Sequence[Any], like: Any) -> Any:
    """One result for each output, nested in containers of the types and key order that `like` has, if it has them."""
    if isinstance(node, int):
        return results[node]
    if node.tag == "dict":
        own = like if isinstance(like, Mapping) else {}
        items = {key: rebuild(node.children[key], results, own.get(key)) for key in own or node.children}
        # The copy of another mapping may share its items with the original.
        is_plain = type(own) is dict or not isinstance(own, dict | collections.UserDict)
        return items if is_plain else _copy_with(own, items)
    own_parts = [*children_of(like).values()] if isinstance(like, tuple | list) or is_dataclass(like) else []
    has_own = like is not None and len(own_parts) == len(node.children) and not isinstance(like, Mapping)
    parts = [
        rebuild(child, results, own_parts[i] if has_own else None) for i, child in enumerate(node.children.values())
    ]
    if node.tag in ("list", "tuple"):
        return type(like)(parts) if has_own and isinstance(like, list) == (node.tag == "list") else tuple(parts)
    fields = tuple(map(str, node.children))
    return _make_record(type(like) if _fields(type(like)) == fields else _record_class(node.tag, fields), fields, parts)


def require_same(path: Path, what: str, passed: Mapping[int, str], advice: str) -> None:
    if len(set(passed.values())) > 1:
        raise DisagreementError(f"{name_path(path)} has different {what}", passed, advice, kind=what)


def name_path(path: Path, root: str = "value") -> str:
    """Writes a path as in value["boxes"][0].scores."""
    return root + "".join(f".{key}" if isinstance(key, Field) else f"[{_name_key(key)}]" for key in path)


def encode_key(key: Hashable) -> Any:
    return key if type(key) is str or type(key) is int else pickle.dumps(key)


def decode_key(key: Any) -> Any:
    return pickle.loads(key) if type(key) is bytes else key


def _fields(kind: Any) -> tuple[str, ...] | None:
    """Of a dataclass, of a named tuple, or of one of torch's, such as `max` returns."""
    if kind is tuple or kind is list:
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None) or None


def _copy_with(mapping: Any, items: Mapping[Any, Any]) -> Any:
    """Many such classes also have their items as attributes, which a plain copy would leave at this rank's part."""
    result = copy.copy(mapping)
    for key, item in items.items():
        result[key] = item
    if getattr(mapping, "__dict__", None) is mapping:
        object.__setattr__(result, "__dict__", result)
        return result
    # Python shares numbers and None between unrelated names, so those count only under the item's own.
    by_id = {
        id(old): items[key] for key, old in mapping.items() if hasattr(old, "__getitem__") and not isinstance(old, str)
    }
    attributes = getattr(result, "__dict__", {})
    for name, old in [*attributes.items()]:
        if name in items and old is mapping[name]:
            attributes[name] = items[name]
        elif id(old) in by_id:
            attributes[name] = by_id[id(old)]
    return result


def _make_record(kind: Any, fields: Sequence[str], parts: Sequence[Any]) -> Any:
    if not dataclasses.is_dataclass(kind):
        return getattr(kind, "_make", kind)(parts)
    record = object.__new__(kind)  # type: ignore[arg-type]  # Its `__post_init__` has already worked on each part.
    for name, part in zip(fields, parts, strict=True):
        object.__setattr__(record, name, part)
    return record


def _name_key(key: Hashable) -> str:
    return f'"{key}"' if isinstance(key, str) else repr(key)


def _lay_out(
    value: Any,
    path: Path,
    owners: tuple[int, ...],
    describe: Describe,
    list_tag: str,
    found: tuple[dict[Any, int], list[int], list[Any]],
) -> Layout:
    if described := describe(value, path):
        (form, leaf), (forms, numbers, leaves) = described, found
        numbers.append(forms.setdefault(form, len(forms)))
        leaves.append(leaf)
        return len(leaves) - 1
    owners, parts = enter(value, path, owners), children_of(value)
    children = [_lay_out(part, (*path, key), owners, describe, list_tag, found) for key, part in parts.items()]
    if isinstance(value, Mapping):
        return "dict", [*map(encode_key, value)], children
    if (fields := _fields(type(value))) is not None:
        return f"{type(value).__module__}:{type(value).__qualname__}", fields, children
    return list_tag if isinstance(value, list) else "tuple", None, children


def _as_tree(layout: Layout) -> Branch | int:
    if isinstance(layout, int):
        return layout
    return Branch(layout[0], {key: _as_tree(child) for key, child in _children(layout).items()})


def _match(layouts: dict[int, Any], forms: Sequence[Sequence[Any]], path: Path, columns: list[_Column]) -> Branch | int:
    """`forms` is by variant and leaf."""
    leaves = {variant: forms[variant][layout] for variant, layout in layouts.items() if isinstance(layout, int)}
    if len(leaves) == len(layouts):
        columns.append(_Column(path, layouts))
        return len(columns) - 1

    containers = {variant: layout for variant, layout in layouts.items() if variant not in leaves}
    outlines = {variant: _outline(layout) for variant, layout in containers.items()}
    outlines |= {variant: name_kind(form.kind) for variant, form in leaves.items() if not form.is_blank}
    require_same(path, "structures", outlines, "Pass the same structure on every rank.")

    children = {variant: _children(layout) for variant, layout in containers.items()}
    keys = dict.fromkeys(key for own in children.values() for key in own)
    if disputed := [key for key in keys if any(key not in own for own in children.values())]:
        passed = {variant: _has_and_lacks(own, disputed) for variant, own in children.items()}
        raise DisagreementError(f"{name_path(path)} has different keys", passed, "Pass the same keys on every rank.")

    tag, _, _ = next(iter(containers.values()))
    by_key = {key: {variant: own[key] for variant, own in children.items()} for key in keys}
    return Branch(tag, {key: _match(by_key[key], forms, (*path, key), columns) for key in keys})


def _children(container: tuple[str, Any, list[Layout]]) -> dict[Any, Layout]:
    tag, keys, children = container
    if keys is None:
        return dict(enumerate(children))
    return dict(zip(map(decode_key if tag == "dict" else Field, keys), children, strict=True))


def _outline(container: tuple[str, Any, list[Layout]]) -> str:
    tag, keys, children = container
    if tag in ("list", "tuple"):
        return f"a {tag} of {len(children)}"
    return "a dict" if tag == "dict" else f"{tag.partition(':')[2]}({', '.join(keys)})"


def name_kind(kind: str) -> str:
    """A form's `kind`, in words."""
    words = {"numpy": "a NumPy array", "list": "a list", "strings": "a tuple of strings", "number": "a number"}
    return words.get(kind) or (kind if kind in ("None", "{}") else f"a tensor on {kind}")


def _has_and_lacks(own: Mapping[Any, Any], disputed: Sequence[Any]) -> str:
    parts = []
    for verb, present in (("has", True), ("lacks", False)):
        if names := [_name_key(key) for key in disputed if (key in own) == present]:
            parts.append(f"{verb} {', '.join(names[:4])}" + (f" and {len(names) - 4} more" if names[4:] else ""))
    return "; ".join(parts)


@functools.cache
def _record_class(tag: str, fields: tuple[str, ...]) -> Any:
    """The class that other ranks passed, or one like it if this rank has no name for it."""
    module, _, name = tag.partition(":")
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if _fields(found) == fields:
        return found
    return collections.namedtuple(name.rpartition(".")[2], fields, rename=True)
