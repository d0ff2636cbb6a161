"""The names, parameters and summaries of the drop-ins. They are read from the source, as importing it loads torch."""

import ast
import copy
import functools
import itertools
from pathlib import Path

from rankwise.migration.source import Defined, Definition, Source

# Of two modules that fit a file equally, the earlier wins.
_FAMILIES = ("", "detr", "mae", "dino", "comm", "mmcv", "open_clip", "timm", "guided_diffusion", "dinov2", "edm")
MODULES = tuple(f"rankwise.compat.{family}".rstrip(".") for family in _FAMILIES)
JOINS = {"enable", "init", "init_dist", "init_dist_pytorch", "init_dist_slurm", "init_distributed_device"}
JOINS |= {"init_distributed_mode", "setup_dist", "setup_distributed", "setup_slurm"}
_ONLY_BY_HAND = ("nodename_to_ip", "parse_nodelist", "setup_multi_processes")  # Each repo has fitted them to its site.


@functools.cache
def names_of(module: str) -> frozenset[str]:
    return frozenset(ast.literal_eval(_source(module).assigned["__all__"])).difference(_ONLY_BY_HAND)


@functools.cache
def all_names() -> frozenset[str]:
    return frozenset().union(*map(names_of, MODULES))


def describe(module: str, name: str) -> str:
    """The drop-in's parameters, and the first paragraph of its docstring."""
    summary = (ast.get_docstring(_definition(f"{module}.{name}").node) or "").partition("\n\n")[0]
    listed = copy.deepcopy(parameters(module, name))
    for each in ast.walk(listed):
        if isinstance(each, ast.arg):
            each.annotation = None
    return f"{name}({ast.unparse(listed)}): {' '.join(summary.split())}"


def parameters(module: str, name: str) -> ast.arguments:
    source, node = _definition(f"{module}.{name}")
    if isinstance(node, ast.ClassDef) and node.bases:
        node = _definition(source.dotted(node.bases[0])).node
    return _parameters_of(node)


def renamed_parameters(node: Definition, module: str) -> list[str]:
    """The copy's parameters that the drop-in does not have in that place."""
    theirs, ours = _parameters_of(node), parameters(module, node.name)
    pairs = itertools.zip_longest([each.arg for each in theirs.args], [each.arg for each in ours.args])
    return [name for name, our_name in pairs if name not in (None, our_name)]


def _parameters_of(node: Definition) -> ast.arguments:
    """Those of a function, or those of a class's `__init__` without `self`."""
    if isinstance(node, ast.FunctionDef):
        return node.args
    for member in ast.iter_child_nodes(node):
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            found = copy.copy(member.args)
            found.args = found.args[1:]
            return found
    return ast.arguments([], [], None, [], [], None, [])


def _definition(dotted: str) -> Defined:
    """It follows imports, and aliases such as `synchronize = barrier`."""
    module, _, name = dotted.rpartition(".")
    source = _source(module)
    if name in source.definitions:
        return Defined(source, source.definitions[name])
    return _definition(source.dotted(source.assigned[name]) if name in source.assigned else source.imports[name])


@functools.cache
def _source(module: str) -> Source:
    file = Path(__file__).parents[1] / "compat" / f"{''.join(module.split('.')[2:]) or '__init__'}.py"
    return Source(file.name, file.read_bytes())
