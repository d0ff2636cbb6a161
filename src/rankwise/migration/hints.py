"""Faults that the drop-ins do not fix. Each rule is narrow, so that it is nearly always right."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankwise.migration import drop_ins
from rankwise.migration.plan import Swap
from rankwise.migration.repo import Repo
from rankwise.migration.source import Source, last_name
from rankwise.migration.uses import Uses

ADVICE = {
    "padding_sampler": "This evaluation counts some samples twice, because its sampler repeats samples to give all "
    "ranks the same number. rankwise.ShardSampler gives each sample once.",
    "device_ids": "DDP with device_ids fails on the CPU. To run there, leave device_ids out, or use rankwise.ddp.",
    "partial_gradient": "In this gather only the rank's own part carries gradient, so under DDP the model gets 1/N of "
    "the gradient. rankwise.all_gather gives all of it. Check the learning rate when you change.",
    "own_join": "The job is not joined by a drop-in here, so it gets no reports of hangs or dead ranks. To get them "
    "with no edit, put `rankwise watch` before your command.",
    "old_version": "This asks for a torch below 2.6 or a Python below 3.10, and rankwise needs at least those.",
}
_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|test|eval|evaluate|evaluation)(set|loader|data)?(?![a-z])")
_DEPENDENCY = re.compile(r"(?:(?<![\w.-])|requires-)(python|pytorch|torch)(?:_requires)?([ \"'\d.*,<>=~!]+)")
_UPPER_LIMIT = re.compile(r"(?<![>!])(==|~=|<=|=|<) *(\d{1,4})(?:\.(\d{1,4}))?(\.\d)?")
_OLDEST = {"python": (3, 10), "pytorch": (2, 6), "torch": (2, 6)}
_GATHER = "torch.distributed.all_gather"


class Hint(NamedTuple):
    rule: str
    file: str
    line: int


def find_hints(repo: Repo, swaps: Sequence[Swap]) -> list[Hint]:
    rules = (
        ("padding_sampler", "DistributedSampler", _padded_evaluation),
        ("device_ids", "device_ids", _device_ids),
        ("partial_gradient", r"all_gather\b", _partial_gradients),
    )
    in_the_code = [
        Hint(rule, source.path, line)
        for rule, word, find in rules
        for source in repo.mentioning(word)
        for line in sorted(set(find(source)))
    ]
    return [*in_the_code, *_own_joins(repo, swaps), *_old_versions(repo)]


def _own_joins(repo: Repo, swaps: Sequence[Swap]) -> list[Hint]:
    """If neither a drop-in nor the repo itself joins, a library does, and the pasted file stands for that place."""
    if not swaps:
        return []
    gone = [each for swap in swaps for each in swap.definitions([*swap.going, *swap.unused])]
    sites = Uses(repo, swaps[0].source, gone).sites("init_process_group")
    own = [
        Hint("own_join", source.path, node.lineno)
        for source, node in sites
        if isinstance(node, ast.Attribute | ast.Name)
    ]
    for swap in swaps:
        imported = [name for name, dotted in swap.source.imports.items() if dotted.startswith("rankwise.compat.")]
        uses = Uses(repo, swap.source, gone)
        if any(any(uses.calls(name)) for name in drop_ins.JOINS.intersection([*swap.going, *imported])):
            return own
    return own or [Hint("own_join", swaps[0].source.path, 1)]


def _old_versions(repo: Repo) -> Iterator[Hint]:
    for path, text in repo.requirements.items():
        for number, line in enumerate(text.splitlines(), 1):
            for name, limits in _DEPENDENCY.findall(line.partition("#")[0].lower()):
                if any(_excludes(_OLDEST[name], *limit) for limit in _UPPER_LIMIT.findall(limits)):
                    yield Hint("old_version", path, number)


def _excludes(oldest: tuple[int, int], operator: str, major: str, minor: str, patch: str) -> bool:
    if operator == "<":
        return (int(major), int(minor or 0), bool(patch.strip(".0"))) <= (*oldest, False)
    is_any_minor = not minor or (operator == "~=" and not patch)
    return int(major) < oldest[0] if is_any_minor else (int(major), int(minor)) < oldest


def _padded_evaluation(source: Source) -> Iterator[int]:
    """The nearest name that says what the sampler is for decides: the dataset's, the target's, the function's."""
    for dotted, call in source.calls():
        if last_name(dotted) not in ("DistributedSampler", "OrderedDistributedSampler"):
            continue
        keywords = {each.arg: ast.unparse(each.value) for each in call.keywords}
        if keywords.get("drop_last", "False") != "False" or keywords.get("num_replicas") == "1":
            continue
        statement = next(each for each in source.ancestors(call) if isinstance(each, ast.stmt))
        names = [*map(ast.unparse, [*call.args[:1], *getattr(statement, "targets", ())]), keywords.get("dataset", "")]
        names.append(getattr(source.scope_of(call), "name", "").removeprefix("test_"))  # Not a unit test's.
        purpose = next((name for name in map(str.lower, names) if "train" in name or _EVALUATION.search(name)), "")
        is_in_order = keywords.get("shuffle") == "False" or last_name(dotted).startswith("Ordered")
        is_evaluation = "train" not in purpose if purpose else is_in_order and _is_in_else_of_training(source, call)
        if is_evaluation:
            yield call.lineno


def _is_in_else_of_training(source: Source, node: ast.AST) -> bool:
    """As in the `else` of `if is_training:`."""
    for above in source.ancestors(node):
        if isinstance(above, ast.If) and "train" in ast.unparse(above.test) and "not " not in ast.unparse(above.test):
            return node in above.orelse
        node = above
    return False


def _device_ids(source: Source) -> Iterator[int]:
    for dotted, call in source.calls():
        ids = next((each.value for each in call.keywords if each.arg == "device_ids"), None)
        if last_name(dotted) == "DistributedDataParallel" and isinstance(ids, ast.List) and ids.elts:
            tests = [ast.unparse(each.test) for each in source.ancestors(call) if isinstance(each, ast.If | ast.IfExp)]
            if not any(word in test.lower() for test in tests for word in ("cuda", "cpu", "gpu")):
                yield call.lineno


def _partial_gradients(source: Source) -> Iterator[int]:
    for node in source.nodes_with("all_gather"):
        if isinstance(node, ast.ImportFrom) and node.module == "rankwise.compat":
            yield node.lineno
    for dotted, call in source.calls():
        if dotted != _GATHER or not call.args:
            continue
        function = source.scope_of(call)
        owner = source.scope_of(function)
        if isinstance(owner, ast.ClassDef) and getattr(function, "name", "") == "forward" and _backward_of(owner):
            yield from (each.lineno for each in _backward_of(owner) if _takes_own_slot(source, each))
        else:
            yield from _own_slot_put_back(function, call)


def _backward_of(owner: ast.ClassDef) -> list[ast.FunctionDef]:
    return [each for each in owner.body if isinstance(each, ast.FunctionDef) and each.name == "backward"]


def _takes_own_slot(source: Source, backward: ast.FunctionDef) -> bool:
    """It neither communicates nor makes up for that by a factor."""
    text = ast.unparse(backward)
    communicates = any("reduce" in dotted or "scatter" in dotted for dotted, _ in source.calls(backward))
    return "rank" in text and not communicates and not re.search(r"\*=? [\w.]*world_size|world_size\S* \*|mul", text)


def _own_slot_put_back(function: ast.AST, gather: ast.Call) -> Iterator[int]:
    """`gathered[rank] = own`, after `dist.all_gather(gathered, own)`."""
    gathered = ast.unparse(gather.args[0])
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Subscript(slots, index)], ast.Name()) if ast.unparse(slots) == gathered:
                if "rank" in ast.unparse(index) and node.lineno > gather.lineno:
                    yield node.lineno
