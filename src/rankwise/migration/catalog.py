"""Which names each drop-in module has, and the reference that says what each does."""

import ast
import functools
from pathlib import Path
from typing import NamedTuple

from rankwise.migration.source import Defined, Definition, Source, last_name

_REFERENCES = "rankwise.migration.references"
_GROUP = "get_rank get_world_size"
_USUAL = f"{_GROUP} barrier is_main_process is_dist_avail_and_initialized=is_initialized"
_UNIDEPTH = "get_dist_info is_rank_zero setup_slurm sync_string_across_gpus sync_tensor_across_gpus"
_RELEASED = f"""
    {_USUAL} {_UNIDEPTH} setup_for_distributed load_state_dict=load_leniently
    get_local_rank=launchers_local_rank get_local_size=launchers_local_size
"""
_DETR = (
    f"{_USUAL} setup_for_distributed all_gather all_reduce_mean reduce_dict save_on_master SmoothedValue MetricLogger"
)
_NODE = "get_local_rank=local_rank get_local_size=local_size"
_STYLEGAN = "all_gather=all_gather_in_group gather_grad reduce_loss_dict reduce_sum"
_LAUNCHER = "is_distributed_env world_info_from_env"
# A name stands alone if its reference has that name too. Of two modules that fit a file equally, the earlier wins.
_NAMES = {
    "": f"{_RELEASED} all_gather=stack_tensors init_distributed_mode",
    ".detr": f"""
        {_DETR} init_distributed_mode=init_for_detr main_process=master_only load_state_dict=load_leniently
        get_local_rank=launchers_local_rank get_local_size=launchers_local_size
        reduce_across_processes scaled_all_reduce all_gather_batch all_gather_batch_with_grad
    """,
    ".mae": f"{_DETR} init_distributed_mode=init_for_mae setup_for_distributed=setup_with_time",
    ".dino": f"{_DETR} init_distributed_mode=init_for_dino SmoothedValue=SixDecimals",
    ".comm": f"""
        {_USUAL} {_UNIDEPTH} {_NODE} {_STYLEGAN} synchronize=barrier gather reduce_dict shared_random_seed
        create_local_process_group get_local_process_group wait_for_the_master
    """,
    ".mmcv": f"""
        {_GROUP} {_STYLEGAN} get_dist_info=get_dist_info_with_gpus master_only merge_results_dist
        init_dist init_dist_pytorch init_dist_slurm setup_distributed
    """,
    ".open_clip": f"""
        {_LAUNCHER} init_distributed_device=init_for_open_clip is_using_distributed=is_distributed_env all_gather_object
        broadcast_object is_master=is_primary is_global_master=is_rank_zero is_local_master=is_local_primary
    """,
    ".timm": f"""
        {_LAUNCHER} init_distributed_device=init_for_timm reduce_tensor distribute_bn
        is_primary is_global_primary=is_rank_zero is_local_primary
    """,
    ".guided_diffusion": "dev load_state_dict=load_checkpoint setup_dist sync_params",
    ".dinov2": f"{_NODE} enable is_enabled=is_initialized is_main_process get_global_rank=get_rank "
    "get_global_size=get_world_size",
    ".edm": f"{_GROUP} init print0 should_stop update_progress",
}
MODULES: dict[str, dict[str, str]] = {
    f"rankwise.compat{module}": {word.partition("=")[0]: word.rpartition("=")[2] for word in words.split()}
    for module, words in _NAMES.items()
}
ALL_NAMES = frozenset(name for names in MODULES.values() for name in names)
COMMON_WORDS = frozenset(
    {"dev", "enable", "gather", "init", "is_enabled", "load_state_dict", "reduce_sum", "should_stop", "update_progress"}
)
"""A file is no pasted one just because it defines one of these."""


class Variant(NamedTuple):
    source: Source
    node: ast.FunctionDef
    differences: tuple[str, ...] = ()


@functools.cache
def _definitions() -> dict[str, Defined]:
    files = sorted((Path(__file__).parent / "references").glob("*.py"))
    sources = [Source(file.stem, file.read_bytes()) for file in files if file.stem != "marks"]
    return {name: Defined(source, node) for source in sources for name, node in source.definitions.items()}


def reference(module: str, name: str) -> Defined:
    return _definitions()[MODULES[module][name]]


def find(dotted: str) -> Defined | None:
    """The reference for a name that a repo imports from a drop-in module, or one reference from another."""
    module, _, name = dotted.rpartition(".")
    if name in MODULES.get(module, ()):
        return reference(module, name)
    return _definitions().get(name) if module.startswith(_REFERENCES) else None


def members(found: Defined) -> dict[str, Definition]:
    """A class's methods, with those that it inherits; for a function, its neighbours in the file."""
    source, node = found
    if isinstance(node, ast.FunctionDef):
        return source.definitions
    bases = [source.definitions[source.dotted(base)] for base in node.bases]
    bodies = [each.body for each in (*bases, node)]
    return {member.name: member for body in bodies for member in body if isinstance(member, ast.FunctionDef)}


def variants(found: Defined, method: str | None = None) -> list[Variant]:
    """Ours comes first, and then what else a copy may do."""
    name, neighbours = method or found.node.name, members(found)
    ours = neighbours[name]
    assert isinstance(ours, ast.FunctionDef)
    listed = [Variant(found.source, ours)]
    for node in neighbours.values():
        if isinstance(node, ast.FunctionDef) and (call := mark(node, "variant_of")):
            of, *differences = (_text(each, found.source) for each in call.args)
            listed += [Variant(found.source, node, tuple(differences))] if name in of.split() else []
    return listed


def mark(node: Definition, name: str) -> ast.Call | None:
    calls = (each for each in node.decorator_list if isinstance(each, ast.Call))
    return next((call for call in calls if last_name(ast.unparse(call.func)) == name), None)


def _text(node: ast.expr, source: Source) -> str:
    return str(ast.literal_eval(source.assigned[node.id] if isinstance(node, ast.Name) else node))
