"""Deciding a condition: from what is known, or else by taking both ways."""

import ast

from rankwise.migration.tracing.paths import Path
from rankwise.migration.tracing.terms import LEAST, Term, has, head, is_constant

_NEVER_NONE = (
    *LEAST,
    "list",
    "tuple",
    "dict",
    "for",
    "text",
    "tensor",
    "stack",
    "pickled",
    "function",
    "object",
    "world",
)


def is_true(path: Path, term: Term) -> bool:
    match term:
        case ("list" | "tuple" | "dict" | "text", *items):
            return bool(items)
        case ("for", ("range", ("size" | "size of", *_)), _):
            return True
        case (kind, *_) if kind in LEAST:
            return not is_equal(path, term, 0)
    return bool(term if is_constant(term) else path.choose(("true", term)))


def is_none(path: Path, term: Term) -> bool:
    if is_constant(term) or head(term) in _NEVER_NONE:
        return term is None
    return bool(path.choose(("is none", term)))


def is_equal(path: Path, left: Term, right: Term) -> bool:
    if left == right or (is_constant(left) and is_constant(right)):
        return bool(left == right)
    left, right = sorted((left, right), key=lambda term: (is_constant(term), repr(term)))
    if right is None:
        return is_none(path, left)
    if head(left) in LEAST and isinstance(right, int) and right < LEAST[left[0]]:
        return False
    if head(left) == "text" and right == "":
        return False
    if is_constant(right) and any(
        answer and question[:2] == ("==", left) and is_constant(question[2]) and question[2] != right
        for question, answer in path.choices.items()
    ):
        return False
    return bool(path.choose(("==", left, right)))


def is_less(path: Path, left: Term, right: Term) -> bool:
    if has(left, "torch version") or has(right, "torch version"):  # The copies ask whether it is older than 1.0.
        return has(right, "torch version") if {left, right} & {"1.0", "1.0.0"} else path.choose(("<", left, right))
    if isinstance(left, int | float) and isinstance(right, int | float):
        return left < right
    if head(left) in LEAST and isinstance(right, int):
        return not is_less(path, right - 1, left)
    if head(right) in LEAST and isinstance(left, int) and left <= LEAST[right[0]]:
        return left < LEAST[right[0]] or not is_equal(path, right, left)
    return bool(path.choose(("<", left, right)))


def contains(path: Path, container: Term, member: Term) -> bool:
    match container:
        case ("list" | "tuple", *items):
            return any(is_equal(path, member, item) for item in items)
        case ("dict", *pairs):
            return any(is_equal(path, member, key) for key, _ in pairs)
        case str() if isinstance(member, str):
            return member in container
    return bool(path.choose(("in", member, container)))


def compare(path: Path, operator: ast.cmpop, left: Term, right: Term) -> bool:
    if left == right and has(left, "arg", "args", "kwargs"):  # `x != x` asks whether it is NaN.
        return bool(path.choose(("is nan", left))) == isinstance(operator, ast.NotEq | ast.IsNot)
    match operator:
        case ast.Eq() | ast.Is():
            return is_equal(path, left, right)
        case ast.NotEq() | ast.IsNot():
            return not is_equal(path, left, right)
        case ast.Lt():
            return is_less(path, left, right)
        case ast.Gt():
            return is_less(path, right, left)
        case ast.GtE():
            return not is_less(path, left, right)
        case ast.LtE():
            return not is_less(path, right, left)
    return contains(path, right, left) == isinstance(operator, ast.In)
