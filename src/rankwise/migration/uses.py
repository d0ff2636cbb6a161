"""Finding the places in a repo that use a pasted file's names."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Source, first_line, last_name


class Site(NamedTuple):
    source: Source
    node: ast.expr | ast.stmt | ast.keyword

    def __str__(self) -> str:
        return f"{self.source.path}:{self.node.lineno}"


class Uses:
    """`gone` are the definitions that will not run any more, in any file: what they do is left out."""

    def __init__(self, repo: Repo, pasted: Source, gone: Sequence[Defined] = ()) -> None:
        self.repo, self.gone, self._pasted = repo, gone, pasted
        self._lines_gone = [(source, range(first_line(node), (node.end_lineno or 0) + 1)) for source, node in gone]
        path = PurePosixPath(pasted.path)
        self._stem = path.stem
        self._module_names = {path.stem, *path.parent.parts}  # A package may pass the names on.

    def in_file(self, pasted: Source) -> "Uses":
        return Uses(self.repo, pasted, self.gone)

    def sites(self, word: str) -> Iterator[Site]:
        """Each name, attribute or string that is `word`."""
        for source in self.repo.mentioning(word=word):
            gone = [lines for each, lines in self._lines_gone if each is source]
            nodes = source.nodes_with(word)
            yield from (Site(source, node) for node in nodes if not any(node.lineno in lines for lines in gone))

    def of(self, name: str) -> Iterator[Site]:
        """Where the pasted file's `name` is read, assigned or imported."""
        for site in self.sites(name):
            source, node = site
            if isinstance(node, ast.ImportFrom):
                if last_name(node.module or "") in (*self._module_names, "") and not _is_foreign(node.module or ""):
                    yield site
            elif isinstance(node, ast.Name | ast.Attribute) and last_name(source.dotted(node)) == name:
                module = source.dotted(node).rpartition(".")[0]
                is_bare = not module.strip(".") and (source is self._pasted or name not in source.definitions)
                if is_bare or (last_name(module) in self._module_names and not _is_foreign(module)):
                    yield site

    def calls(self, name: str) -> Iterator[tuple[Site, ast.Call]]:
        for site in self.of(name):
            parent = next(site.source.ancestors(site.node))
            if isinstance(parent, ast.Call) and parent.func is site.node:
                yield site, parent

    def assigning(self, name: str) -> Iterator[Site]:
        """Where it gets a new value while the program runs: by assignment, `global`, `setattr`, `vars` or `mock`."""
        for site in self.of(name):
            if isinstance(site.node, ast.Attribute) and not isinstance(site.node.ctx, ast.Load):
                yield site
        for site in self.sites(name):
            source, node = site
            parent = next(source.ancestors(node))
            if isinstance(node, ast.Global) and source is self._pasted:
                yield site
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                if any(self._is_alias(source, each, ast.unparse(node.value)) for each in source.nodes):
                    yield site
            elif isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store):
                if self._is_named_in(parent.value) or (source is self._pasted and "globals" in ast.unparse(parent)):
                    yield site
            elif isinstance(node, ast.Constant | ast.keyword) and isinstance(parent, ast.Call):
                is_patch = last_name(source.dotted(parent.func)) in ("setattr", "patch", "object", "multiple", "update")
                if is_patch and self._is_named_in(parent):
                    yield site

    def _is_named_in(self, node: ast.AST) -> bool:
        return any(each in ast.unparse(node) for each in self._module_names)

    def _is_alias(self, source: Source, node: ast.AST, name: str) -> bool:
        """Whether it gives the pasted module that name."""
        is_named = isinstance(node, ast.Assign) and name in map(ast.unparse, node.targets)
        return is_named and last_name(source.dotted(node.value)) in self._module_names  # type: ignore[attr-defined]

    def reading(self, name: str) -> Iterator[Site]:
        """Where a variable of the file, or an environment variable of that name, may be read."""
        for site in self.sites(name):
            is_own = site.source is self._pasted
            is_variable = is_own and isinstance(getattr(site.node, "ctx", None), ast.Load)
            if is_variable or not isinstance(site.node, ast.Name | ast.keyword):
                yield site

    def passing(self, function: str, keyword: str) -> Iterator[Site]:
        """Where that function or method may be given that keyword, through `partial` or `getattr` too."""
        given = rf"{keyword} *="
        by_name = self.repo.mentioning(given, word=function)
        by_getattr = self.repo.mentioning(rf"getattr\([\w.]*{re.escape(self._stem)}\b", given)
        for source in (*by_name, *by_getattr):
            for dotted, call in source.calls():
                names = {dotted, *map(source.dotted, call.args[:1])}
                may_be_it = dotted == "?" or function in map(last_name, names)
                if may_be_it and any(each.arg == keyword for each in call.keywords):
                    yield Site(source, call)
        yield from (site for site, call in self.calls(function) if any(each.arg is None for each in call.keywords))


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "rankwise")
