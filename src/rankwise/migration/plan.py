"""Finding a repo's pasted files, and deciding for each what goes and what stays."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from rankwise.migration import catalog
from rankwise.migration.comparison import Evidence, compare
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Definition, Source
from rankwise.migration.tracing.paths import Unsure
from rankwise.migration.tracing.tracer import METER_CLASSES
from rankwise.migration.uses import Uses

Verdict = Evidence | str  # Or the reason to stay.

_MAY_BE_PASTED = [f"{start} +(?:{'|'.join(sorted(catalog.ALL_NAMES))})\\b" for start in ("def", "class")]
_IMPORTS_A_DROP_IN = r"from rankwise\.compat\b"
_WEIGHT_OF_JOINING = 3  # In choosing a module: the function that joins is the one that gains most.


@dataclass(frozen=True)
class Swap:
    source: Source
    module: str
    going: Mapping[str, Evidence]
    staying: Mapping[str, str]
    """With the reason."""
    unused: list[str]
    """The helpers that only what goes has used."""


def plan_swaps(repo: Repo, only: str | None = None) -> list[Swap]:
    patterns = (*_MAY_BE_PASTED, _IMPORTS_A_DROP_IN)
    sources = {source.path: source for pattern in patterns for source in repo.mentioning(pattern)}
    swaps = (_plan(repo, source) for path, source in sorted(sources.items()) if only in (None, path))
    return [swap for swap in swaps if swap]


def _plan(repo: Repo, source: Source) -> Swap | None:
    names = [name for name in source.definitions if name in catalog.ALL_NAMES]
    imported = [
        module
        for module in catalog.MODULES
        if any(f"{module}.{name}" in source.imports.values() for name in (*catalog.MODULES[module], "*"))
    ]
    if not imported and not (set(names) - catalog.COMMON_WORDS and b"dist" in source.content):
        return None
    module, verdicts = _best_module(repo, source, names, imported[:1] or list(catalog.MODULES))
    going = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, Evidence)}
    if not (going or imported or b"distributed" in source.content):
        return None
    staying = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, str)}
    while objection := next(_objections(repo, source, module, going, staying), None):
        name, staying[name] = objection
        del going[name]
    in_order = {name: staying[name] for name in names if name in staying}
    return Swap(source, module, going, in_order, _unused_helpers(repo, source, going))


def _best_module(repo: Repo, source: Source, names: list[str], modules: list[str]) -> tuple[str, dict[str, Verdict]]:
    """The family is that of the module which can replace most."""
    known: dict[tuple[str, Definition], Verdict] = {}

    def verdict(module: str, name: str) -> Verdict:
        if name not in catalog.MODULES[module]:
            return f"{module} has no {name}"
        ours = catalog.reference(module, name)
        if (name, ours.node) not in known:
            known[name, ours.node] = _verdict(repo, source, name, ours)
        return known[name, ours.node]

    def score(module: str) -> tuple[int, int]:
        offered = [name for name in names if name in catalog.MODULES[module]]
        same = [catalog.reference(module, name).node for name in offered if isinstance(verdict(module, name), Evidence)]
        return sum(_WEIGHT_OF_JOINING if catalog.mark(node, "joins") else 1 for node in same), len(offered)

    best = max(modules, key=score)
    return best, {name: verdict(best, name) for name in names}


def _verdict(repo: Repo, source: Source, name: str, ours: Defined) -> Verdict:
    node = source.definitions[name]
    if len(source.bindings[name]) > 1:
        return "the file gives this name a value more than once"
    later_stars = [each for each in source.nodes if _is_star_import(each) and each.lineno > _first_known(source)]
    if later_stars:
        return f"line {later_stars[0].lineno} imports *, which may replace the name"
    try:
        return compare(Defined(source, node), ours, repo)
    except Unsure as error:
        return str(error)


def _is_star_import(node: ast.AST) -> TypeGuard[ast.ImportFrom]:
    return isinstance(node, ast.ImportFrom) and node.names[0].name == "*"


def _first_known(source: Source) -> int:
    return min(node.lineno for name, node in source.definitions.items() if name in catalog.ALL_NAMES)


def _objections(
    repo: Repo, source: Source, module: str, going: Mapping[str, Evidence], staying: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """A function that does the same as ours must still stay, if the code around it would notice the swap."""
    gone = [source.definitions[name] for name in (*going, *_unused_helpers(repo, source, going))]
    uses = Uses(repo, source, gone)
    for name, evidence in going.items():
        for needed in evidence.names & {*METER_CLASSES} & {*source.bindings} - {*going}:
            yield name, f"it uses this file's {needed}, which stays"
        for kept in staying if evidence.differences else ():
            if any(source.definitions[kept] in source.ancestors(node) for node in source.nodes_with(name)):
                yield name, f"{kept} stays and uses it, and ours is not quite the same"
        for reason in _objections_of_callers(uses, name, evidence, source, catalog.reference(module, name)):
            yield name, reason


def _objections_of_callers(uses: Uses, name: str, evidence: Evidence, source: Source, ours: Defined) -> Iterator[str]:
    for needed in sorted(evidence.names & {*source.bindings}):
        yield from (f"it uses {needed}, which {site} replaces" for site in uses.assigning(needed))
    for state in sorted(evidence.private_state):
        yield from (f"it sets {state}, which {site} uses, and ours does not" for site in uses.reading(state))
    yield from (f"{site} calls it with arguments that ours does not take" for site in uses.misfits(name, ours))
    for function, keyword in sorted(evidence.renamed):
        yield from (
            f"{site} may pass {keyword}=, which ours calls otherwise" for site in uses.passing(function, keyword)
        )
    if evidence.differs_before_joining:
        yield from (
            f"{site} calls it before there is a group, where ours differs" for site in uses.before_joining(name)
        )
    if ours.node.name == "barrier":
        yield from (f"{site} may pair it with torch's own barrier" for site in uses.paired_with_torchs_barrier(name))
    for field in sorted(evidence.extra_fields):
        yield from (f"ours also sets args.{field}, which {site} may notice" for site in uses.noticing_field(field))


def _unused_helpers(repo: Repo, source: Source, going: Mapping[str, Evidence]) -> list[str]:
    unused = {name for each in going.values() for name in each.names if name in source.definitions}
    unused -= catalog.ALL_NAMES
    while True:
        uses = Uses(repo, source, [source.definitions[name] for name in (*going, *unused)])
        used = {name for name in unused if any(uses.of(name))}
        if not used:
            return [name for name in source.definitions if name in unused]
        unused -= used
