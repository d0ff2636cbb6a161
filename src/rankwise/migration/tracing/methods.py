"""What the methods of tensors, lists, dicts and strings mean. Any other call of a method is an effect."""

import string

from rankwise.migration.tracing import containers, terms
from rankwise.migration.tracing.conditions import contains
from rankwise.migration.tracing.library import Arguments, Keywords, refuse_change, unknown_call
from rankwise.migration.tracing.paths import MESSAGE, Path, Value
from rankwise.migration.tracing.terms import BLANK, Term, has, head, is_bytes

_PURE_METHODS = frozenset(
    "copy decode dim format get isoformat item join lower max mean median read size split splitlines startswith "  # noqa: SIM905
    "strftime strip sum time tolist upper".split()
)


def call_method(path: Path, owner: Value, name: str, arguments: Arguments, keywords: Keywords) -> Value:
    given, named = [each.term for each in arguments], {key: each.term for key, each in keywords.items()}
    if name == "detach":
        return view_of(path, owner)
    if _keeps_the_value(owner.term, name, [*given, *named.values()]):
        return owner
    if _changes_in_place(path, owner, name, given):
        for argument in arguments:
            argument.is_stored |= name == "append"
        return owner
    if name == "pop" and has(owner.term, "kwargs") and len(given) == 2:
        return Value(take_keyword(owner, *given))
    if not named and (term := _method(path, owner.term, name, given)) is not NotImplemented:
        return path.value(term, refuse_change if name in ("items", "values") else None)
    if name == "format" and isinstance(owner.term, str):
        return Value(_formatted(owner.term, given, named))
    if name == "split" and isinstance(owner.term, str) and given[:1] == [":"]:
        return Value(("list", *owner.term.split(":")))
    if name == "named_buffers" and named.get("recurse", True) and not given:
        return path.value(("buffers", _unwrapped(owner.term)))
    called = terms.call(("attr", owner.term, name), given, named)
    if _root(owner.term) == "local" or (name in _PURE_METHODS and _root(owner.term) != "global"):
        return Value(called)
    if name == "warning" and "log" in repr(owner.term).lower():
        path.cause(MESSAGE)
        return Value(None)
    return unknown_call(path, called, [*arguments, *keywords.values()])


def view_of(path: Path, tensor: Value) -> Value:
    """`.detach()` and `.data`."""
    return Value(terms.detached(tensor.term), on_change=lambda new: path.change(tensor, terms.without(new, "detached")))


def take_keyword(keywords: Value, name: Term, default: Term) -> Term:
    keywords.term = ("without", keywords.term, name)
    return ("keyword", name, default)


def _keeps_the_value(term: Term, name: str, given: list[Term]) -> bool:
    """A move between devices matters only for a tensor that came from the caller."""
    if name == "contiguous" or (name, term) == ("wait", ("work",)):
        return True
    if is_bytes(term) and name in ("clone", "numpy", "tobytes", "tolist", "getbuffer", "getvalue"):
        return True
    is_move = name in ("cpu", "cuda") or (name == "to" and (is_bytes(term) or all(map(_is_device, given))))
    return is_move and (is_bytes(term) or head(term) in ("tensor", "blank"))


def _is_device(term: Term) -> bool:
    """A constant is such as "cuda" or `non_blocking`'s True: a dtype never is one."""
    return terms.is_constant(term) or head(term) in ("device", "text", "local rank") or "device" in repr(term[:3])


def _changes_in_place(path: Path, owner: Value, name: str, given: list[Term]) -> bool:
    match name, given:
        case "div_" | "mul_", [operand]:
            path.change(owner, terms.operate("Div" if name == "div_" else "Mult", owner.term, operand))
        case "copy_", [new]:
            path.change(owner, new)
        case "append", [item] if owner.place is None:
            containers.append(path, owner, item)
        case "extend", [items] if owner.place is None:
            containers.extend(path, owner, items)
        case _:
            return False
    return True


def _method(path: Path, term: Term, name: str, given: list[Term]) -> Term:
    match name, term, given:
        case "clone", _, []:
            return terms.copied(term) if path.tracks_gradients else terms.detached(terms.copied(term))
        case "item", _, []:
            return terms.number(term)
        case "tolist", ("tensor", numbers), []:
            return numbers
        case ("numel", _, []) | ("size", _, [_]):
            return ("length", terms.without(term, "copy", "detached"))
        case "new_empty" | "new_zeros", _, _:
            return BLANK
        case "keys", _, []:
            return term
        case "items" | "values", _, []:
            return (name, term)
        case "get", ("dict", *_), [key, *default]:
            is_there = contains(path, term, key)
            return containers.get_item(path, term, key) if is_there else next(iter(default), None)
        case "startswith", str(start) | ("text", str(start), *_), [str(prefix)]:
            return start.startswith(prefix) if isinstance(term, str) or len(prefix) <= len(start) else NotImplemented
    return NotImplemented


def _formatted(template: str, given: list[Term], named: dict[str, Term]) -> Term:
    parts: list[Term] = []
    following = iter(given)
    try:
        for literal, field, style, conversion in string.Formatter().parse(template):
            parts.append(literal)
            if field is not None:
                shown = next(following) if not field else given[int(field)] if field.isdecimal() else named[field]
                parts.append(("styled", shown, style, conversion) if style or conversion else shown)
    except (LookupError, StopIteration, ValueError):
        return terms.call(("attr", template, "format"), given, named)
    return terms.text(*parts)


def _unwrapped(model: Term) -> Term:
    """A wrapper's buffers are those of the model inside it."""
    match model:
        case ("attr", wrapper, "module" | "_orig_mod"):
            return _unwrapped(wrapper)
    return model


def _root(term: Term) -> Term:
    """The kind of object that it comes from. A "local" one, such as a socket, is this function's alone."""
    while head(term) in ("attr", "item", "each", "call"):
        term = term[1]
    return head(term)
