"""What the rest of the repo does with a pasted file's names, where that could make a swap go wrong."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from rankwise.migration import catalog
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Source, first_line, last_name
from rankwise.migration.tracing.binding import keyword_only, positional

_JOINS = ("init_distributed_mode", "init_process_group")
_TORCHS_BARRIER = "torch.distributed.barrier"
_VALUES_IN_ORDER = r"(, \w+\)? = |\b(list|tuple|zip|next|enumerate)\(|\*)[^\n]*\.values\(\)"


class Site(NamedTuple):
    source: Source
    node: ast.expr | ast.stmt

    def __str__(self) -> str:
        return f"{self.source.path}:{self.node.lineno}"


class Uses:
    """`gone` are the definitions that will not run any more, in any file: what they do is left out."""

    def __init__(self, repo: Repo, pasted: Source, gone: Iterable[Defined] = ()) -> None:
        self.repo, self._pasted = repo, pasted
        self._gone = [(source, range(first_line(node), (node.end_lineno or 0) + 1)) for source, node in gone]
        path = PurePosixPath(pasted.path)
        self._stem = path.stem
        self._module_names = {path.stem, *path.parent.parts}  # A package may pass the names on.

    def sites(self, word: str, *nearby: str) -> Iterator[Site]:
        """Each name, attribute or string that is `word`, in the files in which the patterns `nearby` match."""
        for source in self.repo.mentioning(*nearby, word=word):
            gone = [lines for each, lines in self._gone if each is source]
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
        """Where it gets a new value while the program runs: by assignment, `global`, `setattr` or `mock.patch`."""
        for site in self.of(name):
            if isinstance(site.node, ast.Attribute) and not isinstance(site.node.ctx, ast.Load):
                yield site
        for site in self.sites(name):
            source, node = site
            parent = next(source.ancestors(node))
            if isinstance(node, ast.Global) and source is self._pasted:
                yield site
            elif isinstance(node, ast.Constant) and isinstance(parent, ast.Call):
                is_patch = last_name(source.dotted(parent.func)) in ("setattr", "patch", "object")
                if is_patch and any(each in ast.unparse(parent) for each in self._module_names):
                    yield site

    def reading(self, name: str) -> Iterator[Site]:
        """Where a variable of the file, an environment variable or a field of that name may be read."""
        for site in self.sites(name):
            is_own = site.source is self._pasted
            if not isinstance(site.node, ast.Name) or (is_own and isinstance(site.node.ctx, ast.Load)):
                yield site

    def misfits(self, name: str, ours: Defined) -> Iterator[Site]:
        """The calls whose arguments ours would refuse."""
        node = ours.node if isinstance(ours.node, ast.FunctionDef) else catalog.members(ours)["__init__"]
        assert isinstance(node, ast.FunctionDef)
        names = positional(node) if node is ours.node else positional(node)[1:]  # Without `self`.
        for site, call in self.calls(name):
            unknown = {keyword.arg for keyword in call.keywords} - {None, *names, *keyword_only(node)}
            has_too_many = len(call.args) > len(names) and not node.args.vararg
            if has_too_many or (unknown and not node.args.kwarg):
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

    def before_joining(self, name: str) -> Iterator[Site]:
        """The calls that are made on import, or above the call that joins."""
        for site, call in self.calls(name):
            scope = site.source.scope_of(call)
            joins = [each.lineno for dotted, each in site.source.calls(scope) if last_name(dotted) in _JOINS]
            if (call.lineno <= min(joins)) if joins else (scope is site.source.tree):
                yield site

    def paired_with_torchs_barrier(self, name: str) -> Iterator[Site]:
        """Where some ranks may wait in ours for others that wait in torch's. The two do not meet.

        A function in which the rank decides between two calls of the same barrier is taken to pair those.
        """
        ours = [site for site, _ in self.calls(name)]
        torchs = [site for site in self.sites("barrier") if site.source.dotted(site.node) == _TORCHS_BARRIER]
        for sites in (ours, torchs) if ours and torchs else ():
            by_rank = {site: site.source.scope_of(site.node) for site in sites if _depends_on_the_rank(*site)}
            yield from (site for site, scope in by_rank.items() if [*by_rank.values()].count(scope) == 1)

    def taking_values_in_order(self, name: str) -> Iterator[Site]:
        """Where a function that calls it unpacks or lists some dict's values."""
        for site, call in self.calls(name):
            if re.search(_VALUES_IN_ORDER, ast.unparse(site.source.scope_of(call))):
                yield site


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "rankwise")


def _depends_on_the_rank(source: Source, node: ast.AST) -> bool:
    tests = (ast.unparse(each.test).lower() for each in source.ancestors(node) if isinstance(each, ast.If))
    return any(word in test for test in tests for word in ("rank", "is_main", "master", "primary"))
