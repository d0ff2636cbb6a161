"""One parsed file, and what its top-level names stand for."""

from __future__ import annotations

import ast
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Definition = ast.FunctionDef | ast.ClassDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Source:
    def __init__(self, path: str, content: bytes) -> None:
        self.path, self.content = path, content
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Such as an invalid escape in a string, which is not ours to report.
            self.tree = ast.parse(content)

    @functools.cached_property
    def bindings(self) -> dict[str, list[str | ast.AST]]:
        """Whatever gives each top-level name a value: the dotted name that is imported, or a node."""
        found: dict[str, list[str | ast.AST]] = defaultdict(list)
        for node in walk_scope(self.tree.body):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name, dotted in imported_names(node):
                    if dotted not in found[name]:
                        found[name].append(dotted)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                found[node.name].append(node)
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                found[node.id].append(node)
        return dict(found)

    @functools.cached_property
    def definitions(self) -> dict[str, Definition]:
        """The functions and classes that are under no `if` or `try`."""
        return {node.name: node for node in self.tree.body if isinstance(node, Definition)}

    @functools.cached_property
    def assigned(self) -> dict[str, ast.expr]:
        """The values of the top-level variables that are set in one place only."""
        values = {}
        for node in self.tree.body:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    if len(self.bindings[name]) == 1:
                        values[name] = value
        return values

    @functools.cached_property
    def imports(self) -> dict[str, str]:
        """The dotted name behind each imported one, at any depth."""
        statements = (node for node in self.nodes if isinstance(node, ast.Import | ast.ImportFrom))
        return {name: dotted for node in statements for name, dotted in imported_names(node)}

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    def nodes_with(self, word: str) -> list[ast.expr | ast.stmt | ast.keyword]:
        """The names, attributes, keywords, imports, `global`s and strings that are that word, or end in "." and it."""
        return self._by_word.get(word, [])

    @functools.cached_property
    def _by_word(self) -> dict[str, list[ast.expr | ast.stmt | ast.keyword]]:
        found: dict[str, list[ast.expr | ast.stmt | ast.keyword]] = defaultdict(list)
        for node in self.nodes:
            match node:
                case ast.Name(name):
                    found[last_name(self.imports.get(name, name))].append(node)
                case ast.Attribute(_, name) | ast.Constant(str(name)) | ast.keyword(str(name)):
                    found[last_name(name)].append(node)
                case ast.ImportFrom() | ast.Global():
                    for each in node.names:
                        found[getattr(each, "name", str(each))].append(node)
        return found

    @functools.cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.ancestors(node) if isinstance(each, _SCOPES)), self.tree)

    def dotted(self, node: ast.AST) -> str:
        """As in "torch.distributed.barrier" for `dist.barrier`. What is no name stands as "?"."""
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value)}.{node.attr}"
        return self.imports.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    def calls(self, inside: ast.AST | None = None) -> Iterator[tuple[str, ast.Call]]:
        """Each call with its dotted name."""
        nodes = self.nodes if inside is None else ast.walk(inside)
        return ((self.dotted(node.func), node) for node in nodes if isinstance(node, ast.Call))


class Defined(NamedTuple):
    """A function or class, with the file in which its names are looked up."""

    source: Source
    node: Definition


def imported_names(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            yield alias.asname or alias.name, module + alias.name
        elif alias.asname:
            yield alias.asname, alias.name
        else:
            package = alias.name.partition(".")[0]
            yield package, package


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it does not enter functions and classes."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, _SCOPES):
            waiting.extend(ast.iter_child_nodes(node))


def first_line(node: Definition) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def last_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]
