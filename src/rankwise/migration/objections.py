"""Why a function that does the same as ours must still stay: the code around it would notice the swap."""

import ast
from collections.abc import Collection, Iterator

from rankwise.migration import arguments
from rankwise.migration.comparison import Evidence
from rankwise.migration.source import Defined, Source
from rankwise.migration.tracing.tracer import METER_CLASSES
from rankwise.migration.uses import Uses

_TENSOR_FROM_A_METER = r"\.(global_avg|total)\.(item|cpu|detach)\("


def in_the_file(
    source: Source, name: str, evidence: Evidence, going: Collection[str], staying: Collection[str]
) -> Iterator[str]:
    for needed in METER_CLASSES:
        if needed in evidence.names and needed in source.bindings and needed not in going:
            yield f"it uses this file's {needed}, which stays"
    for kept in staying if evidence.differences else ():
        if any(source.definitions[kept] in source.ancestors(node) for node in source.nodes_with(name)):
            yield f"{kept} stays and uses it, and the drop-in is not quite the same"


def in_the_repo(uses: Uses, source: Source, name: str, evidence: Evidence, ours: Defined) -> Iterator[str]:
    for needed in sorted(evidence.names & {*source.bindings}):
        for site in uses.assigning(needed):
            yield f"it uses {needed}, which {site} replaces"
    for state in sorted(evidence.private_state):
        for site in uses.reading(state):
            yield f"it sets {state}, which {site} uses, and the drop-in does not"
    for site in uses.misfits(name, ours):
        yield f"{site} calls it with arguments that the drop-in does not take"
    for function, keyword in sorted(evidence.renamed):
        for site in uses.passing(function, keyword):
            yield f"{site} may pass {keyword}=, and that parameter has another name in the drop-in"
    for site in uses.before_joining(name) if evidence.differs_before_joining else ():
        yield f"{site} calls it before there is a group, where the drop-in differs"
    sorts_the_keys = "The drop-in sorts the keys." in evidence.differences
    for site in uses.taking_values_in_order(name) if sorts_the_keys else ():
        yield f"{site} may depend on the order of the keys, which the drop-in sorts"
    yield from _for_this_name(uses, name, evidence)


def _for_this_name(uses: Uses, name: str, evidence: Evidence) -> Iterator[str]:
    match name:
        case "init_distributed_mode":
            yield from arguments.objections(uses, evidence)
        case "barrier" | "synchronize":
            for site in uses.paired_with_torchs_barrier(name):
                yield f"{site} may pair it with torch's own barrier"
        case "wait_for_the_master":
            for site, call in uses.calls(name):
                if any("local" not in ast.unparse(each) for each in (*call.args, *(k.value for k in call.keywords))):
                    yield f"{site} may pass another rank than the local one, which the drop-in always takes"
        case "SmoothedValue":
            for source in uses.repo.mentioning(_TENSOR_FROM_A_METER):
                yield f"{source.path} may take a tensor from a meter, and the drop-in holds plain numbers"
