"""Why a copy that does the same as its drop-in must still stay: the code around it would notice the swap."""

import ast
import re
from collections.abc import Iterator

from rankwise.migration import drop_ins
from rankwise.migration.hashing import identify, reach
from rankwise.migration.known_copies import Verdict
from rankwise.migration.source import Defined, Source, last_name
from rankwise.migration.uses import Site, Uses

_TENSOR_FROM_A_METER = r"\.(global_avg|total)\.(item|cpu|detach)\("
_VALUES_IN_ORDER = r"(, \w+\)? = |\b(list|tuple|zip|next|enumerate)\(|\*)[^\n]*\.values\(\)"


def objections(uses: Uses, defined: Defined, module: str, verdict: Verdict | None) -> Iterator[str]:
    """Each kind of objection names only the first place."""
    for places, text in _kinds(uses, defined, module, verdict or Verdict(frozenset(), frozenset())):
        if place := next(places, None):
            yield f"{place} {text}"


def _kinds(uses: Uses, defined: Defined, module: str, verdict: Verdict) -> Iterator[tuple[Iterator[object], str]]:
    repo, name = uses.repo, defined.node.name
    for each in reach(repo, defined):
        in_its_file, used = uses.in_file(each.source), each.node.name
        for needed in sorted({used, *identify(repo, each).names}):
            yield in_its_file.assigning(needed), f"replaces {_naming(needed, name)}"
        yield iter(repo.skipped_with(used)), f"could not be read, and mentions {_naming(used, name)}"
    yield _misfits(uses, name, drop_ins.parameters(module, name)), "passes arguments that the drop-in does not take"
    for keyword in drop_ins.renamed_parameters(defined.node, module):
        yield uses.passing(name, keyword), f"may pass {keyword}=, and the drop-in has no parameter of that name"
    for state in sorted(verdict.unshared):
        readers = _field_readers(uses, name, last_name(state)) if "." in state else uses.reading(state)
        yield readers, f"reads {state}, which the copy and the drop-in do not set alike"
    if "before_joining" in verdict.notes:
        yield _before_joining(uses, name), "calls it before there is a group, where the drop-in differs"
    if "sorts" in verdict.notes:
        taking = (site for site, call in uses.calls(name) if re.search(_VALUES_IN_ORDER, _text_around(site, call)))
        yield taking, "may depend on the order of the keys, which the drop-in sorts"
    if name in ("barrier", "synchronize"):
        yield _paired_with_torchs_barrier(uses, name), "may pair it with torch's own barrier"
    if name == "wait_for_the_master":
        given = ((site, each) for site, call in uses.calls(name) for each in (*call.args, *call.keywords))
        others = (site for site, each in given if "local" not in ast.unparse(each).rpartition("=")[2])
        yield others, "may pass another rank than the local one, which the drop-in always takes"
    if name == "SmoothedValue":
        paths = (source.path for source in repo.mentioning(_TENSOR_FROM_A_METER))
        yield paths, "may take a tensor from a meter, and the drop-in holds plain numbers"


def _naming(used: str, name: str) -> str:
    return "it" if used == name else f"{used}, which it uses"


def _misfits(uses: Uses, name: str, ours: ast.arguments) -> Iterator[Site]:
    known = {None, *(each.arg for each in (*ours.args, *ours.kwonlyargs))}
    for site, call in uses.calls(name):
        has_too_many = len(call.args) > len(ours.args) and not ours.vararg
        if has_too_many or ({keyword.arg for keyword in call.keywords} - known and not ours.kwarg):
            yield site


def _field_readers(uses: Uses, function: str, field: str) -> Iterator[Site]:
    """Where that field of the function's argument may be read. If nothing uses the function, nothing can notice."""
    if not any(uses.of(function)):
        return
    owners = {"args", *(last_name(ast.unparse(each)) for _, call in uses.calls(function) for each in call.args)}
    for site in uses.sites(field):
        match site.node, next(site.source.ancestors(site.node)):
            case (ast.Attribute(owner, _, ast.Load()), _) | (_, ast.Call(ast.Name("hasattr" | "getattr"), [owner, *_])):
                if last_name(ast.unparse(owner)) in owners:
                    yield site


def _before_joining(uses: Uses, name: str) -> Iterator[Site]:
    """The calls that are made on import, or above the call that joins."""
    joining = {*drop_ins.JOINS, "init_process_group"} - {"init", "enable"}
    for site, call in uses.calls(name):
        scope = site.source.scope_of(call)
        joins = [each.lineno for dotted, each in site.source.calls(scope) if last_name(dotted) in joining]
        if (call.lineno <= min(joins)) if joins else (scope is site.source.tree):
            yield site


def _paired_with_torchs_barrier(uses: Uses, name: str) -> Iterator[Site]:
    """Where some ranks may wait in ours for others that wait in torch's. The two do not meet.

    A function in which the rank decides between two calls of the same barrier is taken to pair those.
    """
    ours = [site for site, _ in uses.calls(name)]
    torchs = [site for site in uses.sites("barrier") if site.source.dotted(site.node) == "torch.distributed.barrier"]
    for sites in (ours, torchs) if ours and torchs else ():
        by_rank = {site: site.source.scope_of(site.node) for site in sites if _depends_on_the_rank(*site)}
        yield from (site for site, scope in by_rank.items() if [*by_rank.values()].count(scope) == 1)


def _depends_on_the_rank(source: Source, node: ast.AST) -> bool:
    tests = (ast.unparse(each.test).lower() for each in source.ancestors(node) if isinstance(each, ast.If))
    return any(word in test for test in tests for word in ("rank", "is_main", "master", "primary"))


def _text_around(site: Site, node: ast.AST) -> str:
    return ast.unparse(site.source.scope_of(node))
