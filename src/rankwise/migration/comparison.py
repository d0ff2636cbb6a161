"""Whether a repo's function or class does what a drop-in does: on each of its paths, a reference must do the same."""

import ast
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rankwise.migration import catalog, joins
from rankwise.migration.catalog import Variant
from rankwise.migration.differences import Difference, first_difference, is_a_users_check
from rankwise.migration.source import Defined, Source
from rankwise.migration.tracing import job
from rankwise.migration.tracing.binding import defaults, keyword_only, positional
from rankwise.migration.tracing.paths import Path, Unsure, all_paths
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


def compare(theirs: Defined, ours: Defined) -> Evidence:
    """Raises Unsure, with the reason, unless they do the same."""
    evidence = Evidence()
    try:
        match theirs.node, ours.node:
            case ast.FunctionDef() as function, ast.FunctionDef():
                _compare_function(theirs.source, function, catalog.variants(ours), evidence, function.name)
            case ast.ClassDef() as their_class, ast.ClassDef():
                _compare_class(theirs.source, their_class, ours, evidence)
            case _:
                raise Unsure("one of it and ours is a class, and the other is a function")
    except RecursionError:
        raise Unsure("it is nested too deeply to follow") from None
    return evidence


def _compare_class(source: Source, node: ast.ClassDef, ours: Defined, evidence: Evidence) -> None:
    if node.decorator_list or node.keywords or any(source.dotted(base) != "object" for base in node.bases):
        raise Unsure(f"line {node.lineno} gives it a base class or a decorator")
    our_methods = {name: each for name, each in catalog.members(ours).items() if not catalog.mark(each, "variant_of")}
    for member in node.body:
        if isinstance(member, ast.Expr) and isinstance(member.value, ast.Constant):
            continue
        if not isinstance(member, ast.FunctionDef) or member.name not in our_methods:
            raise Unsure(f"line {member.lineno} gives it a member that ours does not have")
        our_decorators = [*map(ast.unparse, our_methods[member.name].decorator_list)]
        if [*map(ast.unparse, member.decorator_list)] != our_decorators:
            raise Unsure(f"line {member.lineno} has other decorators than ours")
        called_as = node.name if member.name == "__init__" else member.name
        _compare_function(source, member, catalog.variants(ours, member.name), evidence, called_as)
    if not any(getattr(member, "name", None) == "__init__" for member in node.body):
        raise Unsure("it has no __init__, and ours has")


def _compare_function(
    source: Source, node: ast.FunctionDef, variants: Sequence[Variant], evidence: Evidence, called_as: str
) -> None:
    ours = variants[0].node
    evidence.renamed |= {(called_as, name) for name in _compare_parameters(node, ours)}
    is_join = catalog.mark(ours, "joins") is not None
    trace = functools.partial(_trace, node, joins.preparation(ours) if is_join else None)
    # Unless the copy asks, an argument is None only by default. Ours may take a None that would crash the copy.
    not_none: dict[Term, object] = {
        ("is none", ("arg", index)): False for index, name in enumerate(positional(node)) if name not in defaults(node)
    }
    known = [path for variant in variants for path in _paths_of(variant, trace, not_none)] if is_join else []
    compared = 0
    for path in trace(source, node, {}):
        evidence.names |= path.names
        evidence.private_state |= joins.private_state(path)
        is_complete = not path.error and (not is_join or joins.is_complete(path))
        if is_complete or is_a_users_check(path):
            path.choices = not_none | path.choices
            _compare_path(path, variants, trace, evidence, is_join=is_join)
        if is_complete:
            compared += path.has_joined or not is_join
        elif is_join and (difference := joins.anything_unknown(path, known)):
            raise Unsure(difference.reason(path))
    if not compared:
        raise Unsure("we see no case in which it " + ("joins a launcher's job" if is_join else "returns"))


def _compare_path(path: Path, variants: Sequence[Variant], trace: Trace, evidence: Evidence, *, is_join: bool) -> None:
    """Ours may have conditions that the copy has not asked. Then it must agree whichever way they go."""
    found: list[Difference] = []
    for variant in variants:
        our_paths = _paths_of(variant, trace, path.choices)
        differ = joins.first_difference if is_join and not path.error else first_difference
        differences = [difference for each in our_paths if (difference := differ(path, each))]
        if our_paths and not differences:
            break
        found += differences[:1]
    else:
        raise Unsure(max(found, key=lambda each: each.agreed).reason(path) if found else "its parameters differ")
    if variant.difference:
        evidence.differences.add(variant.difference)
        evidence.differs_before_joining |= path.choices.get(job.HAS_GROUP) is False and not is_join
    for each in our_paths if is_join and not path.error else ():
        evidence.differences.update(joins.remarks(path, each))
        evidence.extra_fields |= joins.fields(each) - joins.fields(path)


def _paths_of(variant: Variant, trace: Trace, given: Mapping[Term, object]) -> list[Path]:
    try:
        return list(trace(variant.source, variant.node, given))
    except Unsure:  # It has other parameters.
        return []


def _trace(
    caller: ast.FunctionDef,
    prepare: Callable[[Path], None] | None,
    source: Source,
    node: ast.FunctionDef,
    given: Mapping[Term, object],
) -> Iterator[Path]:
    """`node` is called with a symbol for each of the parameters of `caller`."""
    arguments: list[Term] = [("arg", index) for index in range(len(positional(caller)))]
    arguments += [("star", ARGS)] if caller.args.vararg else []
    keywords: dict[str, Term] = {name: ("arg", name) for name in keyword_only(caller)}
    keywords |= {"**": KWARGS} if caller.args.kwarg else {}

    def follow(path: Path) -> None:
        if prepare:
            prepare(path)
        Tracer(path, catalog.find).trace(source, node, arguments, keywords)

    return all_paths(follow, given)


def _compare_parameters(theirs: ast.FunctionDef, ours: ast.FunctionDef) -> list[str]:
    """The names that ours does not have in that position."""
    pairs = list(itertools.zip_longest(positional(theirs), positional(ours)))[: len(positional(theirs))]
    pairs += [
        (name, name if name in (*positional(ours), *keyword_only(ours)) else None) for name in keyword_only(theirs)
    ]
    their_defaults, our_defaults = defaults(theirs), defaults(ours)
    for name, our_name in pairs:
        if our_name is None and (not ours.args.vararg or name in their_defaults):
            raise Unsure(f"it has the parameter {name}, and ours does not")
        if name in their_defaults:
            default, our_default = ast.unparse(their_defaults[name]), our_defaults.get(our_name)
            if our_default is None or default != ast.unparse(our_default):
                raise Unsure(f"its parameter {name} has the default {default}, and ours does not")
    if (theirs.args.vararg and not ours.args.vararg) or (theirs.args.kwarg and not ours.args.kwarg):
        raise Unsure("it takes any arguments, and ours does not")
    if extra := [name for name in positional(ours)[len(positional(theirs)) :] if name not in our_defaults]:
        raise Unsure(f"ours needs the argument {extra[0]}, and it does not")
    return [name for name, our_name in pairs if name != our_name]
