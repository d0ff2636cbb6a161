"""Whether a repo's function or class does what a drop-in does: on each of its paths, a reference must do the same."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rankwise.migration import catalog, joins
from rankwise.migration.catalog import Variant
from rankwise.migration.differences import Difference, first_difference, is_a_users_check
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Source, last_name
from rankwise.migration.tracing import job
from rankwise.migration.tracing.binding import defaults, keyword_only, positional
from rankwise.migration.tracing.names import Find
from rankwise.migration.tracing.paths import NO_OTHER_FIELDS, Path, Unsure, all_paths
from rankwise.migration.tracing.terms import ARGS, KWARGS, Term
from rankwise.migration.tracing.tracer import Tracer

Trace = Callable[[Source, ast.FunctionDef, Mapping[Term, object]], Iterator[Path]]


@dataclass
class Evidence:
    """A function does the same as ours, if its callers allow for these."""

    differences: set[str] = field(default_factory=set)
    """What a user could notice, in a sentence each."""
    differs_before_joining: bool = False
    renamed: set[tuple[str, str]] = field(default_factory=set)
    """Each function or method with a parameter that ours has under another name."""
    names: set[str] = field(default_factory=set)
    """The file's top-level names, and the environment variables, that it depends on."""
    private_state: set[str] = field(default_factory=set)
    """The variables and fields that it sets and ours does not."""
    extra_fields: set[str] = field(default_factory=set)
    """The fields of `args` that ours sets where it does not."""
    makes_a_torch_device: bool = False
    """Whether it sets `args.device` to one."""


def compare(theirs: Defined, ours: Defined, repo: Repo) -> Evidence:
    """Raises Unsure, with the reason, unless they do the same."""
    comparison = _Comparison(theirs.source, functools.partial(_find, repo))
    try:
        match theirs.node, ours.node:
            case ast.FunctionDef() as function, ast.FunctionDef():
                comparison.of_function(function, catalog.variants(ours), called_as=function.name)
            case ast.ClassDef() as their_class, ast.ClassDef():
                comparison.of_class(their_class, ours)
            case _:
                raise Unsure("it is a class where the drop-in is a function, or the other way round")
    except (RecursionError, MemoryError):
        raise Unsure("it is nested too deeply to follow") from None
    return comparison.evidence


def _find(repo: Repo, dotted: str, source: Source) -> Defined | None:
    """Of the repo's other files, only the small questions are followed, such as `get_rank` and `is_enabled`."""
    if dotted.startswith("rankwise."):
        return catalog.find(dotted)
    if dotted.startswith("torch.") or not last_name(dotted).startswith(("get_", "is_")):
        return None
    found = repo.resolve(dotted, source)
    return catalog.find(found) if isinstance(found, str) else found


@dataclass
class _Comparison:
    source: Source
    find: Find
    evidence: Evidence = field(default_factory=Evidence)

    def of_class(self, node: ast.ClassDef, ours: Defined) -> None:
        if node.decorator_list or node.keywords or any(self.source.dotted(base) != "object" for base in node.bases):
            raise Unsure(f"line {node.lineno} gives it a base class or a decorator")
        if not any(getattr(member, "name", None) == "__init__" for member in node.body):
            raise Unsure("it has no __init__, and the drop-in has")
        methods = {name: each for name, each in catalog.members(ours).items() if not catalog.mark(each, "variant_of")}
        for member in node.body:
            if isinstance(member, ast.Expr) and isinstance(member.value, ast.Constant):
                continue
            if not isinstance(member, ast.FunctionDef) or member.name not in methods:
                raise Unsure(f"line {member.lineno} gives it a member that the drop-in does not have")
            if [*map(ast.unparse, member.decorator_list)] != [*map(ast.unparse, methods[member.name].decorator_list)]:
                raise Unsure(f"line {member.lineno} has other decorators than the drop-in")
            called_as = node.name if member.name == "__init__" else member.name
            self.of_function(member, catalog.variants(ours, member.name), called_as)

    def of_function(self, node: ast.FunctionDef, variants: Sequence[Variant], called_as: str) -> None:
        ours = variants[0].node
        renamed = _compare_parameters(node, ours)
        if not called_as.startswith("__"):  # Python passes their arguments by position.
            self.evidence.renamed |= {(called_as, name) for name in renamed}
        paths = self._of_join(node, variants) if catalog.mark(ours, "joins") else self._of_other(node, variants)
        if unseen := _unseen_lines(node, paths):
            raise Unsure(f"line {min(unseen)} is for a case that migrate cannot follow")
        for path in paths:
            self.evidence.names |= path.names
            self.evidence.private_state |= joins.private_state(path)

    def _of_other(self, node: ast.FunctionDef, variants: Sequence[Variant]) -> list[Path]:
        trace, paths = functools.partial(self._trace, node, None), []
        for path in trace(self.source, node, {}):
            paths.append(path)
            if not path.error or is_a_users_check(path, in_join=False):
                variant, _ = _matching(path, variants, trace, first_difference)
                self.evidence.differences.update(variant.differences)
                if variant.differences and path.choices.get(job.HAS_GROUP) is False:
                    self.evidence.differs_before_joining = True
        if all(path.error for path in paths):
            raise Unsure("migrate sees no case in which it returns")
        return paths

    def _of_join(self, node: ast.FunctionDef, variants: Sequence[Variant]) -> list[Path]:
        trace, paths = functools.partial(self._trace, node, joins.preparation(variants[0].node)), []
        all_of_ours = _lazy_paths_of(variants, trace)
        for path in trace(self.source, node, {}):
            paths.append(path)
            if is_a_users_check(path, in_join=True):
                _matching(path, variants, trace, first_difference)
            if joins.is_complete(path):
                variant, our_paths = _matching(path, variants, trace, joins.first_difference)
                self.evidence.differences.update(
                    variant.differences, *(joins.remarks(path, each) for each in our_paths)
                )
                self.evidence.extra_fields.update(*(joins.fields(each) - joins.fields(path) for each in our_paths))
                self.evidence.makes_a_torch_device |= joins.makes_a_torch_device(path)
            else:
                all_of_ours, from_the_start = itertools.tee(all_of_ours)
                if difference := joins.anything_unknown(path, from_the_start):
                    raise Unsure(difference.reason(path))
        if not any(joins.is_complete(path) and path.has_joined for path in paths):
            raise Unsure("migrate sees no case in which it joins a launcher's job")
        return paths

    def _trace(
        self,
        copy: ast.FunctionDef,
        prepare: Callable[[Path], None] | None,
        source: Source,
        node: ast.FunctionDef,
        given: Mapping[Term, object],
    ) -> Iterator[Path]:
        """`node` is the copy or a reference. It is called with a symbol for each of the copy's parameters."""
        arguments: list[Term] = [("arg", index) for index in range(len(positional(copy)))]
        arguments += [("star", ARGS)] if copy.args.vararg else []
        keywords: dict[str, Term] = {name: ("arg", name) for name in keyword_only(copy)}
        keywords |= {"**": KWARGS} if copy.args.kwarg else {}

        if node is not copy:  # Unless the copy has asked, an argument is None only by default. It would crash the copy.
            required = (index for index, name in enumerate(positional(copy)) if name not in defaults(copy))
            given = {**{("is none", ("arg", index)): False for index in required}, **given}

        def follow(path: Path) -> None:
            if prepare:
                prepare(path)
            Tracer(path, source, self.find).trace(node, arguments, keywords)

        return all_paths(follow, given)


def _matching(
    path: Path, variants: Sequence[Variant], trace: Trace, differ: Callable[[Path, Path], Difference | None]
) -> tuple[Variant, list[Path]]:
    """The first variant that does the same. If it has conditions that the copy has not, it must under each."""
    found: list[Difference] = []
    for variant in variants:
        our_paths = _paths_of(variant, trace, path.choices | {NO_OTHER_FIELDS: True})
        differences = [difference for each in our_paths if (difference := differ(path, each))]
        if our_paths and not differences:
            return variant, our_paths
        found += differences[:1]
    if not found:
        raise Unsure("its parameters differ from those of the drop-in")
    raise Unsure(max(found, key=lambda each: each.agreed).reason(path))


def _paths_of(variant: Variant, trace: Trace, given: Mapping[Term, object]) -> list[Path]:
    try:
        return list(trace(variant.source, variant.node, given))
    except Unsure:  # It has other parameters.
        return []


def _lazy_paths_of(variants: Sequence[Variant], trace: Trace) -> Iterator[Path]:
    """A reference that joins has many paths, and the first few usually answer the question."""
    for variant in variants:
        with contextlib.suppress(Unsure):  # It has other parameters.
            yield from trace(variant.source, variant.node, {})


def _unseen_lines(node: ast.FunctionDef, paths: Sequence[Path]) -> list[int]:
    """A real job may get further than our model of one, so what always crashes here, or never runs, is unknown."""
    reached = {each for path in paths for each in path.statements}
    working = {each for path in paths if not path.error or path.error.on_purpose for each in path.statements}
    acting = {each for each in ast.walk(node) if isinstance(each, ast.Expr | ast.Assign | ast.Return) and _acts(each)}
    return [each.lineno for each in (reached | acting) - working if _acts(each)]


def _acts(statement: ast.stmt) -> bool:
    """Anything but `return 0` and `initialized = False`, which the copies have for a torch without the package."""
    stores = (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    has_call = any(isinstance(each, ast.Call) for each in ast.walk(statement))
    return has_call or any(isinstance(each, ast.Attribute | ast.Subscript) for each in stores)


def _compare_parameters(theirs: ast.FunctionDef, ours: ast.FunctionDef) -> list[str]:
    """The names that ours does not have in that position."""
    pairs = list(itertools.zip_longest(positional(theirs), positional(ours)))[: len(positional(theirs))]
    pairs += [
        (name, name if name in (*positional(ours), *keyword_only(ours)) else None) for name in keyword_only(theirs)
    ]
    their_defaults, our_defaults = defaults(theirs), defaults(ours)
    for name, our_name in pairs:
        if our_name is None and (not ours.args.vararg or name in their_defaults):
            raise Unsure(f"it has the parameter {name}, and the drop-in does not")
        if name in their_defaults:
            default, our_default = ast.unparse(their_defaults[name]), our_defaults.get(our_name)
            if our_default is None or default != ast.unparse(our_default):
                raise Unsure(f"its parameter {name} has the default {default}, and the drop-in does not")
    if (theirs.args.vararg and not ours.args.vararg) or (theirs.args.kwarg and not ours.args.kwarg):
        raise Unsure("it takes *args or **kwargs, and the drop-in does not")
    if extra := [name for name in positional(ours)[len(positional(theirs)) :] if name not in our_defaults]:
        raise Unsure(f"the drop-in needs the argument {extra[0]}, and it does not")
    return [name for name, our_name in pairs if name != our_name]
