"""A definition's hash. It covers the helpers and imports that the definition uses, and ignores how it is laid out.

It ignores comments, docstrings, annotations, the names of local variables and imports, and what a join prints.
It is the same in every version of Python. A change here changes every row of known_copies.csv.
"""

import ast
import copy
import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from rankwise.migration import drop_ins
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Source, imported_names, last_name, walk_scope

_IGNORED_FIELDS = ("annotation", "ctx", "kind", "returns", "type_comment")

Locals = Mapping[str, str | tuple[ast.AST, str]]
"""For a parameter, an import or a function, what its name stands for. A variable is known by its scope and name."""


class Copy(NamedTuple):
    hash: str
    calls: tuple[Defined, ...]
    """The helpers that have a drop-in's name. The hash has only their names, so they need rows of their own."""
    names: frozenset[str]
    """The top-level names of its file that it uses."""


@functools.cache
def identify(repo: Repo, defined: Defined) -> Copy:
    reader = _Reader(repo, defined.source, skips_prints=defined.node.name in drop_ins.JOINS)
    try:
        shape = ascii(reader.of_helper(defined))
    except (RecursionError, ValueError):  # No copy is nested so deeply, or has a number with thousands of digits.
        shape = ""
    calls = tuple(each for each in reader.calls if each != defined)
    return Copy(hashlib.sha256(shape.encode()).hexdigest()[:16], calls, frozenset(reader.names))


def reach(repo: Repo, defined: Defined) -> list[Defined]:
    """The definition, and then all that it calls by a drop-in's name, directly or not."""
    found = [defined]
    for each in found:
        found += [call for call in identify(repo, each).calls if call not in found]
    return found


class _Reader:
    """Each method returns a shape: nested lists of strings and numbers."""

    def __init__(self, repo: Repo, own: Source, *, skips_prints: bool) -> None:
        self._repo, self._own, self._skips_prints = repo, own, skips_prints
        self._numbers: dict[object, int] = {}  # Variables and helpers, in the order in which they appear.
        self.calls: dict[Defined, None] = {}
        self.names: set[str] = set()

    def of_helper(self, defined: Defined | tuple[Source, ast.stmt]) -> object:
        is_new = defined not in self._numbers
        number = self._numbers.setdefault(defined, len(self._numbers))
        return [number, self._of(defined[1], defined[0], {})] if is_new else number

    def _of(self, node: object, source: Source, known: Locals) -> object:
        match node:
            case list():
                return [self._of(each, source, known) for each in node if not self._is_idle(each)]
            case ast.Constant(value):
                return ascii(value)
            case ast.Name() | ast.Attribute() if "?" not in (dotted := _as_written(node)):
                return self._of_name(dotted, source, known)
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self._of(ast.Assign([target], value), source, known)
            case ast.JoinedStr(parts):  # Some Pythons add empty parts.
                node = ast.JoinedStr([part for part in parts if getattr(part, "value", None) != ""])
            case ast.FunctionDef() | ast.Lambda():
                known = {**known, **_locals_of(node)}
                if imports := _imported_for_effect(node):
                    return [imports, self._of_fields(node, source, known)]
            case ast.Assert(test):
                node = ast.Assert(test)
            case ast.ClassDef(bases=[ast.Name("object")]):
                node = copy.copy(node)
                node.bases = []
        return self._of_fields(node, source, known) if isinstance(node, ast.AST) else str(node)

    def _of_fields(self, node: ast.AST, source: Source, known: Locals) -> object:
        fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
        return [type(node).__name__, [(name, self._of(value, source, known)) for name, value in fields if value]]

    def _is_idle(self, node: object) -> bool:
        """An import counts where its names are used."""
        match node:
            case ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
                return True
            case ast.Expr(ast.Call(ast.Name("print")) as call) if self._skips_prints:
                inner = (each.func for each in ast.walk(call) if isinstance(each, ast.Call) and each is not call)
                has_file = any(each.arg not in ("flush", "force") for each in call.keywords)
                return not has_file and all(_as_written(each) == "?.format" for each in inner)
        return False

    def _of_name(self, dotted: str, source: Source, known: Locals) -> object:
        first, dot, rest = dotted.partition(".")
        if first in known:
            if isinstance(meaning := known[first], str):
                return self._of_import(meaning + dot + rest, source)
            return [self._numbers.setdefault(meaning, len(self._numbers)), rest]
        if source is self._own and first in source.bindings:
            self.names.add(first)
        shapes = [
            self._of_import(each + dot + rest, source) if isinstance(each, str) else self._of_own(source, each, rest)
            for each in source.bindings.get(first, ())
        ]
        return shapes[0] if len(shapes) == 1 else shapes or dotted

    def _of_import(self, dotted: str, source: Source) -> object:
        found = self._repo.resolve(dotted, source) or dotted
        if isinstance(found, Defined):
            return self._of_own(*found, "")
        return ["drop-in", last_name(found), ""] if found.startswith("rankwise.compat.") else found

    def _of_own(self, source: Source, node: ast.AST, attributes: str) -> object:
        """`node` gives a top-level name its value."""
        statement = [node, *source.ancestors(node)][-2]
        assert isinstance(statement, ast.stmt)
        if node is statement and isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in drop_ins.all_names():
            self.calls[Defined(source, node)] = None
            return ["drop-in", node.name, attributes]
        return [self.of_helper((source, statement)), attributes]


def _locals_of(function: ast.FunctionDef | ast.Lambda) -> Locals:
    nodes = list(walk_scope(function.body if isinstance(function.body, list) else [function.body]))
    found: dict[str, str | tuple[ast.AST, str]] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found[node.id] = (function, node.id)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found.update(imported_names(node))
    named = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    named += [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
    outer = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    return {name: meaning for name, meaning in found.items() if name not in outer} | {
        name: f"<{name}>" for name in named
    }


def _imported_for_effect(function: ast.AST) -> list[str]:
    """What a function imports, and never names."""
    nodes = list(ast.walk(function))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    imports = (imported_names(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return sorted(dotted for pairs in imports for name, dotted in pairs if name not in used)


def _as_written(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_as_written(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"
