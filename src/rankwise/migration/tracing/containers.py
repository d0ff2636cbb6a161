"""Lists, tuples and dicts. A loop that appends gives the same term as a comprehension."""

import functools

from rankwise.migration.tracing import terms
from rankwise.migration.tracing.conditions import is_equal
from rankwise.migration.tracing.paths import Path, Raises, Unsure, Value
from rankwise.migration.tracing.terms import EMPTY_DICT, EMPTY_LIST, Term, head, is_constant

_MOST_ITEMS = 32


def known_items(term: Term) -> list[Term] | None:
    """What a loop over it would get, if we know each item."""
    match term:
        case ("list" | "tuple", *items):
            return items
        case ("dict", *pairs):
            return [key for key, _ in pairs]
        case ("items", ("dict", *pairs)):
            return [("tuple", *pair) for pair in pairs]
        case ("range", int(count)) if count <= _MOST_ITEMS:
            return list(range(count))
        case ("for", ("range", 1), element):
            return [element]
        case ("zip", *columns) if all(known_items(column) is not None for column in columns):
            return [("tuple", *row) for row in zip(*(known_items(column) or () for column in columns), strict=False)]
    return None


def any_element(term: Term) -> tuple[Term, Term]:
    """What a loop over it goes through, and the element that it gets."""
    match term:
        case ("for", source, element):
            return source, element
        case ("stack", tensors):
            return any_element(tensors)
        case ("dict for", source, key, _):
            return source, key
        case ("items" | "values" as kind, mapping):
            source, key = any_element(mapping)
            value = mapping[3] if head(mapping) == "dict for" else ("item", mapping, key)
            return source, ("tuple", key, value) if kind == "items" else value
        case ("sorted", unsorted):
            source, element = any_element(unsorted)
            return ("sorted", source), element
        case ("enumerate", counted):
            source, element = any_element(counted)
            return source, ("tuple", ("index", source), element)
        case ("zip", *columns) if all(head(column) != "star" for column in columns):
            sources, elements = zip(*map(any_element, columns), strict=True)
            if len(set(sources)) == 1:
                return sources[0], ("tuple", *elements)
    return term, ("each", term)


def element_value(path: Path, whole: Value, element: Term) -> Value:
    """A change in place to the element shows in `whole`."""

    def change_whole(new: Term) -> None:
        nonlocal element
        path.change(whole, _with_element(whole.term, element, new))
        element = new

    return path.value(element, change_whole)


def _with_element(whole: Term, old: Term, new: Term) -> Term:
    match whole:
        case ("list" | "tuple" as kind, *items) if items.count(old) == 1:
            return (kind, *(new if item == old else item for item in items))
        case ("for", source, element):
            return ("for", source, new if element == old else _with_element(element, old, new))
        case ("stack", tensors):
            return ("stack", _with_element(tensors, old, new))
    return ("with", whole, old, new)


def append(path: Path, target: Value, item: Term) -> None:
    source = _loops_since(path, target)
    if source is None and head(target.term) == "list":
        path.change(target, (*target.term, item))
    elif target.term == EMPTY_LIST:
        path.change(target, ("for", source, item))
    else:
        path.change(target, ("appended", target.term, source, item))


def extend(path: Path, target: Value, items: Term) -> None:
    if (known := known_items(items)) is not None:
        for item in known:
            append(path, target, item)
    else:
        source, element = any_element(items)
        path.loops.append(source)
        append(path, target, element)
        path.loops.pop()


def set_item(path: Path, target: Value, key: Term, item: Term) -> None:
    source = _loops_since(path, target)
    if source is None and head(target.term) == "dict" and is_constant(key):
        path.change(target, ("dict", *(dict(target.term[1:]) | {key: item}).items()))
    elif source is not None and target.term == EMPTY_DICT:
        path.change(target, ("dict for", source, key, item))
    else:
        path.change(target, ("with", target.term, key, item))


def _loops_since(path: Path, value: Value) -> Term:
    loops = path.loops[value.depth :]
    return functools.reduce(lambda outer, inner: ("nested", outer, inner), loops) if loops else None


def get_item(path: Path, term: Term, key: Term) -> Term:
    match term, key:
        case ("list" | "tuple", *items), int():
            if not -len(items) <= key < len(items):
                raise Raises
            return items[key]
        case ("dict", *pairs), _:
            for known, item in pairs:
                if is_equal(path, key, known):
                    return item
            raise Raises
        case ("tensor", ("list", *_) as numbers), int():
            return ("tensor", get_item(path, numbers, key))
        case ("for", ("range", _), ("theirs", sent, group)), int():
            return ("sent by", key, sent, group)
        case ("for", source, element), ("index", counted) if source == counted:
            return element
        case ("for", ("range", _) as source, element), ("each", counted) if source == counted:
            return element
        case ("stack", ("for", *_) as tensors), ("index" | "each", _):
            return get_item(path, tensors, key)
        case ("split", whole, ("list", length, _)), 0:
            return terms.cut(whole, length)
        case ("attr", tensor, "shape"), 0:
            return ("length", terms.without(tensor, "copy", "detached"))
        case _, ("slice", None | 0, end, None):
            return terms.cut(term, end)
    return ("item", term, key)


def unpack(term: Term, count: int, star_at: int | None) -> list[Term]:
    items = known_items(term)
    if items is None:
        if star_at is not None:
            raise Unsure("unpacks a value of unknown length")
        return [("item", term, index) for index in range(count)]
    if star_at is not None and len(items) >= count - 1:
        end = len(items) - (count - 1 - star_at)
        return [*items[:star_at], ("list", *items[star_at:end]), *items[end:]]
    if len(items) != count:
        raise Raises
    return items
