"""Finding a repo's pasted files, and deciding for each what goes and what stays."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from rankwise.migration import drop_ins
from rankwise.migration.hashing import identify, reach
from rankwise.migration.known_copies import DIFFERENCES, REASONS, is_vouched_for, look_up
from rankwise.migration.objections import objections
from rankwise.migration.repo import Repo
from rankwise.migration.source import Defined, Source, last_name
from rankwise.migration.uses import Uses

_COMMON_WORDS = {"dev", "enable", "gather", "init", "is_enabled", "load_state_dict", "reduce_sum", "should_stop"}
_COMMON_WORDS |= {"update_progress"}  # A file is no pasted one just because it defines one of these.
_WEIGHT_OF_JOINING = 3  # In choosing a module: the function that joins is the one that gains most.


@dataclass(frozen=True)
class Swap:
    source: Source
    module: str
    going: Mapping[str, Sequence[str]]
    """With the differences that a user can notice."""
    staying: Mapping[str, Sequence[str]]
    """With the reasons."""
    unused: Sequence[str] = ()
    """The helpers that only what goes has used."""

    def definitions(self, names: Iterable[str]) -> list[Defined]:
        return [Defined(self.source, self.source.definitions[name]) for name in names]


def plan_swaps(repo: Repo, only: str | None = None, forced: Collection[str] = ()) -> list[Swap]:
    """`only` is the path of one file. The names in `forced` go on the owner's word."""
    patterns = [rf"{start} +(?:{'|'.join(sorted(drop_ins.all_names()))})\b" for start in ("def", "class")]
    found = {each.path: each for text in (*patterns, r"from rankwise\.compat\b") for each in repo.mentioning(text)}
    sources = [source for path, source in sorted(found.items()) if only in (None, path) and not _is_rankwise(path)]
    swaps = [swap for source in sources if (swap := _by_the_table(repo, source, forced))]
    while True:  # What stays may use, or assign, something else that was to go.
        swaps = [replace(swap, unused=_unused_helpers(repo, swap)) for swap in swaps]
        gone = [each for swap in swaps for each in swap.definitions([*swap.going, *swap.unused])]
        checked = [_after_objections(Uses(repo, swap.source, gone), swap, forced) for swap in swaps]
        if [swap.going for swap in checked] == [swap.going for swap in swaps]:
            return checked
        swaps = checked


def _is_rankwise(path: str) -> bool:
    return any(f"/rankwise/{package}/" in f"/{path}" for package in ("compat", "migration"))


def _by_the_table(repo: Repo, source: Source, forced: Collection[str]) -> Swap | None:
    """Every name that the module has is going, so far."""
    names = [name for name in source.definitions if name in drop_ins.all_names() and not _joins_by_us(source, name)]
    used = {dotted.rpartition(".")[0] for dotted in source.imports.values()}
    imported = [module for module in drop_ins.MODULES if module in used]
    if not imported and not (set(names) - _COMMON_WORDS and b"dist" in source.content):
        return None
    module = max(imported[-1:] or drop_ins.MODULES, key=lambda each: _fit(repo, source, names, each))
    going: dict[str, Sequence[str]] = {}
    for name in names:
        if can_go(source, name, module):
            verdict = look_up(repo, Defined(source, source.definitions[name]), module)
            if verdict or name in forced:
                going[name] = [text for note, text in DIFFERENCES.items() if verdict and note in verdict.notes]
    is_pasted = going or imported or b"distributed" in source.content
    return Swap(source, module, going, {name: () for name in names if name not in going}) if is_pasted else None


def _joins_by_us(source: Source, name: str) -> bool:
    """Then the user has swapped it by hand, and kept lines of their own around ours."""
    called = [dotted for dotted, _ in source.calls(source.definitions[name]) if dotted.startswith("rankwise.")]
    return any(last_name(dotted) in drop_ins.JOINS for dotted in called)


def can_go(source: Source, name: str, module: str) -> bool:
    return name in drop_ins.names_of(module) and len(source.bindings[name]) == 1


def _fit(repo: Repo, source: Source, names: Sequence[str], module: str) -> tuple[int, int, int]:
    """The family is that of the module which knows most. With unknown copies, their names and parameters decide."""
    offered = [Defined(source, source.definitions[name]) for name in names if name in drop_ins.names_of(module)]
    known = [each.node.name for each in offered if look_up(repo, each, module)]
    alike = [node for _, node in offered if not drop_ins.renamed_parameters(node, module)]
    return sum(_WEIGHT_OF_JOINING if name in drop_ins.JOINS else 1 for name in known), len(offered), len(alike)


def _after_objections(uses: Uses, swap: Swap, forced: Collection[str]) -> Swap:
    going, staying = dict(swap.going), {}
    for defined in swap.definitions(name for name in swap.source.definitions if name in (*swap.going, *swap.staying)):
        name = defined.node.name
        reasons = [] if name in forced and name in going else [*dict.fromkeys(_reasons(uses, swap, defined))]
        if reasons or name not in going:
            staying[name] = reasons or swap.staying[name]
            going.pop(name, None)
    return replace(swap, going=going, staying=staying)


def _reasons(uses: Uses, swap: Swap, defined: Defined) -> Iterator[str]:
    repo, module, (source, node) = uses.repo, swap.module, defined
    if node.name not in drop_ins.names_of(module):
        yield f"{module} has no {node.name}"
        return
    if len(source.bindings[node.name]) > 1:
        yield "the file gives this name a value more than once"
    first = min(source.definitions[name].lineno for name in (*swap.going, *swap.staying))
    for star in (each for each in source.nodes if isinstance(each, ast.ImportFrom) and each.names[0].name == "*"):
        if star.lineno > first:
            yield f"line {star.lineno} imports *, which may replace the name"
    if verdict := look_up(repo, defined, module):
        yield from (text for note, text in REASONS.items() if note in verdict.notes)
    else:
        yield f"it is not a known copy (its hash is {identify(repo, defined).hash})"
    for helper in reach(repo, defined)[1:] if verdict else ():
        # A class must go too: the drop-in's MetricLogger makes the drop-in's meters.
        if helper not in uses.gone and (
            isinstance(helper.node, ast.ClassDef) or not is_vouched_for(repo, helper, module)
        ):
            yield f"it uses the repo's own {helper.node.name}, which stays"
    for kept in swap.definitions(swap.staying) if swap.going.get(node.name) else ():
        if defined in identify(repo, kept).calls:
            yield f"{kept.node.name} stays and uses it, and the drop-in is not quite the same"
    yield from objections(uses, defined, module, verdict)


def _unused_helpers(repo: Repo, swap: Swap) -> list[str]:
    defined = swap.source.definitions
    unused = {name for each in swap.definitions(swap.going) for name in identify(repo, each).names if name in defined}
    unused -= drop_ins.all_names()
    while True:
        uses = Uses(repo, swap.source, swap.definitions([*swap.going, *unused]))
        used = {name for name in unused if any(uses.of(name))}
        if not used:
            return [name for name in defined if name in unused]
        unused -= used
