"""Which parameter each argument of a call goes to."""

import ast
from collections.abc import Callable

from rankwise.migration.tracing.library import Arguments, Keywords
from rankwise.migration.tracing.methods import take_keyword
from rankwise.migration.tracing.paths import Unsure, Value
from rankwise.migration.tracing.terms import head


def positional(node: ast.FunctionDef) -> list[str]:
    return [each.arg for each in (*node.args.posonlyargs, *node.args.args)]


def keyword_only(node: ast.FunctionDef) -> list[str]:
    return [each.arg for each in node.args.kwonlyargs]


def defaults(node: ast.FunctionDef) -> dict[str, ast.expr]:
    by_position = zip(reversed(positional(node)), reversed(node.args.defaults), strict=False)
    by_name = zip(keyword_only(node), node.args.kw_defaults, strict=True)
    return {name: default for name, default in (*by_position, *by_name) if default is not None}


def bind(
    node: ast.FunctionDef, arguments: Arguments, keywords: Keywords, evaluate: Callable[[ast.expr], Value]
) -> dict[str, Value]:
    """An unknown `*args` is a ("star", ...) among the `arguments`. An unknown `**kwargs` is the keyword "**"."""
    names, left = positional(node), dict(keywords)
    bound, extra = dict(zip(names, arguments, strict=False)), [each.term for each in arguments[len(names) :]]
    if any(head(value.term) == "star" for value in bound.values()) or (extra and not node.args.vararg):
        raise Unsure(f"gives {node.name} arguments that migrate cannot match to its parameters")
    unknown = Value(left.pop("**").term) if "**" in left else None
    for name in (*names[len(arguments) :], *keyword_only(node)):
        if name in left:
            bound[name] = left.pop(name)
        elif name not in defaults(node):
            raise Unsure(f"calls {node.name} without {name}")
        else:
            default = evaluate(defaults(node)[name])
            bound[name] = default if unknown is None else Value(take_keyword(unknown, name, default.term))
    if left and (unknown or not node.args.kwarg):
        raise Unsure(f"gives {node.name} keywords that migrate cannot match to its parameters")
    if node.args.vararg:
        is_unknown = len(extra) == 1 and head(extra[0]) == "star"
        bound[node.args.vararg.arg] = Value(extra[0][1] if is_unknown else ("tuple", *extra))
    if node.args.kwarg:
        bound[node.args.kwarg.arg] = unknown or Value(("dict", *((name, value.term) for name, value in left.items())))
    return bound
