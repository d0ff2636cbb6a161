"""Finding a repo's pasted files, and deciding for each what goes and what stays."""

import ast
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from rankwise.migration import catalog, objections
from rankwise.migration.comparison import Evidence, compare
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Definition, Source
from rankwise.migration.tracing.paths import Unsure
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
    unused: Sequence[str] = ()
    """The helpers that only what goes has used."""

    def keeping(self, name: str, reason: str) -> "Swap":
        reasons = {**self.staying, name: reason}
        going = {each: evidence for each, evidence in self.going.items() if each != name}
        return replace(self, going=going, staying={n: reasons[n] for n in self.source.definitions if n in reasons})

    def definitions(self, names: Iterable[str]) -> list[Defined]:
        return [Defined(self.source, self.source.definitions[name]) for name in names]


def plan_swaps(repo: Repo, only: str | None = None) -> list[Swap]:
    patterns = (*_MAY_BE_PASTED, _IMPORTS_A_DROP_IN)
    sources = {source.path: source for pattern in patterns for source in repo.mentioning(pattern)}
    chosen = [source for path, source in sorted(sources.items()) if only in (None, path) and not _is_rankwise(path)]
    swaps = [swap for source in chosen if (swap := _by_evidence(repo, source))]
    while True:  # What stays may use, or assign, something else that was to go.
        swaps = [replace(swap, unused=_unused_helpers(repo, swap)) for swap in swaps]
        gone = [each for swap in swaps for each in swap.definitions([*swap.going, *swap.unused])]
        checked = [_after_objections(Uses(repo, swap.source, gone), swap) for swap in swaps]
        if checked == swaps:
            return swaps
        swaps = checked


def _is_rankwise(path: str) -> bool:
    return any(f"/rankwise/{package}/" in f"/{path}" for package in ("compat", "migration"))


def _by_evidence(repo: Repo, source: Source) -> Swap | None:
    names = [
        name
        for name, node in source.definitions.items()
        if name in catalog.ALL_NAMES and not _joins_by_us(source, node)
    ]
    imported = [
        module for module in catalog.MODULES if module in (each.rpartition(".")[0] for each in source.imports.values())
    ]
    may_be_pasted = set(names) - catalog.COMMON_WORDS and b"dist" in source.content
    if not imported and not may_be_pasted:
        return None
    module, verdicts = _best_module(repo, source, names, imported[-1:] or list(catalog.MODULES))
    going = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, Evidence)}
    staying = {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, str)}
    is_pasted = going or imported or b"distributed" in source.content
    return Swap(source, module, going, staying) if is_pasted else None


def _joins_by_us(source: Source, node: Definition) -> bool:
    """Then the user has swapped it by hand, and kept lines of their own around ours."""
    called = [dotted for dotted, _ in source.calls(node) if dotted.startswith("rankwise.")]
    references = filter(None, map(catalog.find, called))
    return "rankwise.init" in called or any(catalog.mark(each.node, "joins") for each in references)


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


def _after_objections(uses: Uses, swap: Swap) -> Swap:
    for name, evidence in swap.going.items():
        reasons = itertools.chain(
            objections.in_the_file(swap.source, name, evidence, swap.going, swap.staying),
            objections.in_the_repo(uses, swap.source, name, evidence, catalog.reference(swap.module, name)),
        )
        if reason := next(reasons, None):
            swap = swap.keeping(name, reason)
    return swap


def _unused_helpers(repo: Repo, swap: Swap) -> list[str]:
    defined = swap.source.definitions
    unused = {name for each in swap.going.values() for name in each.names if name in defined} - catalog.ALL_NAMES
    while True:
        uses = Uses(repo, swap.source, swap.definitions([*swap.going, *unused]))
        used = {name for name in unused if any(uses.of(name))}
        if not used:
            return [name for name in defined if name in unused]
        unused -= used
