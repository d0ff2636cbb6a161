"""Terms, which describe values, and the rules that give different spellings of a value one term.

A term is a constant, or a tuple whose first item says what it is:

    ("arg", 0)  ("args",)  ("kwargs",)         a parameter, by position
    ("name", "torch.cat")  ("global", "x")     something imported; a variable of the file
    ("attr", x, "grad")  ("item", x, key)  ("call", function, arguments, keywords)  ("op", "Div", x, y)
    ("list", *items)  ("tuple", *items)  ("dict", *pairs)  ("text", *parts)
    ("each", source)                           any one element, inside a loop over `source`
    ("for", source, element)                   a list with one element for each of `source`
    ("tensor", numbers)  ("stack", tensors)  ("pickled", x)  ("padded", x)  ("length", x)  ("number", x)
    ("copy", x)  ("detached", x)
    ("sum", x, group)  ("theirs", x, group)    summed over the ranks; as any one rank has it
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Term: TypeAlias = Any

ANY = ...  # In a reference, it matches every term.
RANK, SIZE, LOCAL_RANK, LOCAL_SIZE, GPUS = ("rank",), ("size",), ("local rank",), ("local size",), ("gpus",)
ARGS, KWARGS = ("args",), ("kwargs",)
WORLD = ("world",)  # The group of all ranks.
BLANK = ("blank",)  # A new tensor whose values do not matter.
FILLED = ("filled",)  # A list that was handed to a call that we cannot see into.
EMPTY_LIST, EMPTY_DICT = ("list",), ("dict",)
LEAST = {"rank": 1, "size": 2, "local rank": 0, "local size": 1, "gpus": 1, "size of": 2, "rank in": 0, "length": 0}
"""The whole numbers, and the least that each can be. On rank 0, or alone, the rank and the size are constants."""


def head(term: Term) -> Any:
    return term[0] if isinstance(term, tuple) and term else None


def is_constant(term: Term) -> bool:
    return not isinstance(term, tuple)


def walk(term: Term, *, skip: tuple[str, ...] = ()) -> Iterator[Term]:
    waiting = [term]
    while waiting:
        term = waiting.pop()
        if head(term) not in skip:
            yield term
            waiting.extend(term if isinstance(term, tuple) else ())


def has(term: Term, *heads: str, skip: tuple[str, ...] = ()) -> bool:
    return any(head(part) in heads for part in walk(term, skip=skip))


def without(term: Term, *wrappers: str) -> Term:
    if is_constant(term):
        return term
    if head(term) in wrappers and len(term) == 2:
        return without(term[1], *wrappers)
    return tuple(without(part, *wrappers) for part in term)


def matches(term: Term, pattern: Term) -> bool:
    if pattern is ANY:
        return True
    if is_constant(term) or is_constant(pattern):
        return bool(term == pattern)
    return len(term) == len(pattern) and all(map(matches, term, pattern))


def is_place(term: Term) -> bool:
    """Whether it names something that outlives the expression, so that writing to it shows elsewhere."""
    if head(term) in ("attr", "item", "each", "buffers"):
        return is_place(term[1])
    return head(term) in ("arg", "args", "global", "name", "object")


def is_bytes(term: Term) -> bool:
    return is_bytes(term[1]) if head(term) in ("theirs", "each") else head(term) == "pickled"


def call(function: Term, arguments: list[Term], keywords: dict[str, Term]) -> Term:
    return ("call", function, ("list", *arguments), ("dict", *sorted(keywords.items(), key=lambda pair: pair[0])))


def text(*parts: Term) -> Term:
    """One term for an f-string, `format`, `%s`, `+` and `str`."""
    joined: list[Term] = []
    for part in parts:
        for piece in part[1:] if head(part) == "text" else [str(part) if is_constant(part) else part]:
            if isinstance(piece, str) and joined and isinstance(joined[-1], str):
                joined[-1] += piece
            elif piece != "":
                joined.append(piece)
    return "".join(joined) if all(map(is_constant, joined)) else ("text", *joined)


def elementwise(change: Callable[[Term], Term], term: Term) -> Term:
    """Stacking tensors and then summing them is the same as summing each."""

    def inside(contents: Term) -> Term:
        match contents:
            case ("list" | "tuple", *items):
                return ("list", *map(inside, items))
            case ("for", source, element):
                return ("for", source, inside(element))
        return elementwise(change, contents)

    return (term[0], inside(term[1])) if head(term) in ("tensor", "stack") else change(term)


def copied(term: Term) -> Term:
    return elementwise(lambda each: ("copy", each) if is_place(each) else each, term)


def detached(term: Term) -> Term:
    match term:
        case ("stack", _):
            return elementwise(detached, term)
        case ("sum" | "unreduced" as kind, operand, group):
            return (kind, detached(operand), group)
        case ("op", operator, left, right):
            return ("op", operator, detached(left), right)
        case ("tensor" | "detached" | "theirs" | "pickled" | "blank", *_):
            return term
    return term if is_constant(term) else ("detached", term)


def number(term: Term) -> Term:
    """`x.item()` and `float(x)`."""
    match term:
        case ("tensor", ("list", only)) | ("tensor", only):
            return only
    return term if is_constant(term) or is_whole(term) else ("number", without(term, "detached", "copy"))


def is_whole(term: Term) -> bool:
    return is_whole(term[1]) if head(term) == "theirs" else head(term) in LEAST


def operate(operator: str, left: Term, right: Term) -> Term:
    match operator, left, right:
        case ("Div" | "Mult", _, 1):
            return left
        case ("Div", _, ("number", divisor)) | ("Mult", _, ("op", "Div", 1, divisor)):
            return operate("Div", left, divisor)
        case ("Div", ("tensor" | "stack", _), _):
            return elementwise(lambda each: operate("Div", each, right), left)
        case ("Mult", int() | float(), int() | float()) if abs(left) < 1e9 and abs(right) < 1e9:
            return left * right
        case ("Mult", ("list", element), _):
            return ("for", ("range", right), element)
        case ("Add", str() | ("text", *_), _) | ("Add", _, str() | ("text", *_)):
            return text(left, right)
        case ("Mod", 0, _) | ("Mod", _, 1):
            return 0
        case ("Mod", ("rank",) | ("local rank",) | ("arg", _), ("gpus",)):  # How the copies guess the local rank.
            return LOCAL_RANK
    return ("op", operator, left, right)


def cut(term: Term, end: Term) -> Term:
    """`term[:end]`. Cutting at the sender's length takes the padding off."""
    match term, number(end) if head(end) == "tensor" else end:
        case ("theirs", ("padded", sent) | sent, group), ("theirs", ("length", measured), _) if sent == measured:
            return ("theirs", sent, group)
        case ((("detached", ("padded", sent) | sent) | sent), ("length", measured)) if sent == measured:
            return without(term, "padded")
    return ("item", term, ("slice", None, end, None))
