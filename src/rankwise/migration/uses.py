"""What the rest of the repo does with a pasted file's names, where that could make a swap go wrong."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from rankwise.migration import catalog
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Definition, Source, first_line, last_name
from rankwise.migration.tracing.binding import keyword_only, positional

_JOINS = ("init_distributed_mode", "init_process_group")
_SERIALISERS = ("json.dump", "json.dumps", "yaml.dump", "yaml.safe_dump")


class Site(NamedTuple):
    source: Source
    node: ast.expr | ast.stmt

    def __str__(self) -> str:
        return f"{self.source.path}:{self.node.lineno}"


class Uses:
    """`gone` are the pasted file's definitions that will not run any more: what they do is left out."""

    def __init__(self, repo: Repo, pasted: Source, gone: Sequence[Definition] = ()) -> None:
        self._repo, self._pasted = repo, pasted
        self._gone = [range(first_line(node), (node.end_lineno or 0) + 1) for node in gone]
        path = PurePosixPath(pasted.path)
        self._stem = path.stem
        self._module_names = {path.stem, *path.parent.parts}  # A package may pass the names on.

    def _sites(self, word: str, *nearby: str) -> Iterator[Site]:
        for source in self._repo.mentioning(*nearby, word=word):
            for node in source.nodes_with(word):
                if source is not self._pasted or not any(node.lineno in lines for lines in self._gone):
                    yield Site(source, node)

    def of(self, name: str) -> Iterator[Site]:
        """Where the pasted file's `name` is read, assigned or imported."""
        for site in self._sites(name):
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
        for site in self._sites(name):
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
        for site in self._sites(name):
            is_own = site.source is self._pasted
            if not isinstance(site.node, ast.Name) or (is_own and isinstance(site.node.ctx, ast.Load)):
                yield site

    def misfits(self, name: str, ours: Defined) -> Iterator[Site]:
        """The calls whose arguments ours would refuse."""
        node = ours.node if isinstance(ours.node, ast.FunctionDef) else catalog.members(ours)["__init__"]
        assert isinstance(node, ast.FunctionDef)
        names = positional(node)[node is not ours.node :]
        for site, call in self.calls(name):
            unknown = {keyword.arg for keyword in call.keywords} - {None, *names, *keyword_only(node)}
            if (unknown and not node.args.kwarg) or (len(call.args) > len(names) and not node.args.vararg):
                yield site

    def passing(self, function: str, keyword: str) -> Iterator[Site]:
        """Where that function or method may be given that keyword, through `partial` or `getattr` too."""
        given = rf"{keyword} *="
        by_name = self._repo.mentioning(given, word=function)
        by_getattr = self._repo.mentioning(rf"getattr\([\w.]*{re.escape(self._stem)}\b", given)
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
        """Where some ranks may wait in ours for others that wait in torch's. The two do not meet."""
        for site, call in self.calls(name):
            source, scope = site.source, site.source.scope_of(call)
            torchs = [each for dotted, each in source.calls(scope) if dotted == "torch.distributed.barrier"]
            if _depends_on_the_rank(source, call) and any(_depends_on_the_rank(source, each) for each in torchs):
                yield site

    def noticing_field(self, field: str) -> Iterator[Site]:
        """Where the program may go another way, now that `args.<field>` is set."""
        for site in self._sites(field, rf"args\.{field}"):
            source, node = site
            is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
            if is_read and source.dotted(node).endswith(f"args.{field}") and _notices(source, node, field):
                yield site
        if field == "device" and not any(self._repo.mentioning("--device")):  # A torch.device is no JSON.
            for source in self._repo.mentioning("init_distributed_mode"):
                for dotted, call in source.calls():
                    if dotted in _SERIALISERS and {"vars(args)", "args.__dict__"} & {*map(ast.unparse, call.args)}:
                        yield Site(source, call)


def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "rankwise")


def _depends_on_the_rank(source: Source, node: ast.AST) -> bool:
    tests = (ast.unparse(each.test).lower() for each in source.ancestors(node) if isinstance(each, ast.If))
    return any(word in test for test in tests for word in ("rank", "is_main", "master", "primary"))


def _notices(source: Source, node: ast.AST, field: str) -> bool:
    """`device` gains an index. `gpu` and `local_rank` stop being None or -1. The counts replace the parser's."""
    if field in ("n_gpu", "cpu_cont"):
        return True
    match next(source.ancestors(node)):
        case ast.Compare() as comparison:
            others = ast.unparse(comparison).replace(ast.unparse(node), "")
            if field == "device":
                return "cuda" in others and not (isinstance(comparison.ops[0], ast.In) and comparison.left is not node)
            is_ordered = not isinstance(comparison.ops[0], ast.Eq | ast.NotEq) and field in ("gpu", "local_rank")
            return field in ("gpu", "local_rank", "rank") and ("None" in others or "-1" in others or is_ordered)
        case ast.keyword("device_type") | ast.BinOp() | ast.Subscript():
            return field == "device"
        case ast.FormattedValue() as shown:
            return field == "device" and f"{ast.unparse(node)}}}:" in ast.unparse(next(source.ancestors(shown)))
        case ast.Call(function, [first, *more]) if first is node and field == "device":
            name = last_name(source.dotted(function))
            return name in ("autocast", "GradScaler") or (name == "device" and bool(more))
    return False
