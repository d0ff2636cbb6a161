"""What a name stands for: a local variable, a definition or a constant of the file, or something imported."""

from __future__ import annotations

import ast
import contextlib
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.migration.source import Defined, Source
from rankwise.migration.tracing import distributed
from rankwise.migration.tracing.paths import Path, Unsure, Value
from rankwise.migration.tracing.terms import Term

Find = Callable[[str, Source], Defined | None]
"""Gives the definition behind a dotted name that a file imports, if it is to be followed."""

_SYNONYMS = {"builtins.": "", "__builtin__.": "", "torch.multiprocessing.": "multiprocessing."}


@dataclass
class Scope:
    source: Source
    variables: ChainMap[str, Value] = field(default_factory=ChainMap)
    globals: set[str] = field(default_factory=set)


class Closure(NamedTuple):
    node: ast.FunctionDef
    scope: Scope


class Names:
    """A term refers to a function by its number here, and to a class by its name."""

    def __init__(self, path: Path, find: Find) -> None:
        self._path, self._find = path, find
        self.closures: list[Closure] = []
        self._classes: dict[str, Defined] = {}

    def top_level(self, name: str, source: Source) -> Value:
        match source.bindings.get(name, [name]):
            case [str(dotted)]:
                return self.imported(dotted, source)
            case [ast.FunctionDef() | ast.ClassDef() as node] if name not in source.declared_global:
                self._path.names.add(name)
                return self._defined(Defined(source, node))
        self._path.names.add(name)
        with contextlib.suppress(KeyError, ValueError, TypeError):
            return Value(_constant(ast.literal_eval(source.assigned[name])))
        return self._path.value(("global", name))

    def imported(self, dotted: str, source: Source) -> Value:
        if found := self._find(dotted, source):
            return self._defined(found)
        return Value(
            distributed.ATTRIBUTES[dotted](self._path) if dotted in distributed.ATTRIBUTES else name_term(dotted)
        )

    def _defined(self, found: Defined) -> Value:
        if isinstance(found.node, ast.FunctionDef):
            return self.function(Closure(found.node, Scope(found.source)))
        self._classes[found.node.name] = found
        return Value(("class", found.node.name))

    def function(self, closure: Closure) -> Value:
        self.closures.append(closure)
        return Value(("function", len(self.closures) - 1))

    def method(self, class_name: str, name: str) -> Closure:
        source, node = self._classes[class_name]
        for member in reversed(node.body):
            if isinstance(member, ast.FunctionDef) and member.name == name:
                return Closure(member, Scope(source))
        raise Unsure(f"needs {class_name}.{name}, which is not in the file")


def name_term(dotted: str) -> Term:
    for prefix, usual in _SYNONYMS.items():
        if dotted.startswith(prefix):
            return ("name", usual + dotted.removeprefix(prefix))
    return ("name", dotted)


def _constant(value: object) -> Term:
    """None, a list and a dict are what a variable starts as, so they raise a TypeError."""
    if isinstance(value, tuple):
        return ("tuple", *map(_constant, value))
    if not isinstance(value, str | int | float) or (isinstance(value, int) and value.bit_length() > 64):
        raise TypeError
    return value
