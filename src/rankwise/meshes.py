"""Which ranks hold parts of one model, and so must get the same data."""

import gc
import sys
from typing import Any

from rankwise import world
from rankwise.errors import RankwiseError
from rankwise.messages import name_ranks
from rankwise.torch_internals.models import fsdp_meshes
from rankwise.torch_internals.state import live_parameters

_checked_calls: set[str] = set()  # Each with its line. Looking through all objects takes 0.1 s.


def tensor_parallel_ranks() -> list[int]:
    """This rank and those that hold other parts of its parameters, if there are any. FSDP2's shards do not count."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if kind is None or world.world_size() == 1:
        return []
    if not _find(kind):
        return []
    gc.collect()  # The model may be one that the program has dropped.
    return _find(kind)


def require_group_under_tensor_parallelism(call: str) -> None:
    """For a call that divides data among all ranks, because it was given no group."""
    if call not in _checked_calls and (peers := tensor_parallel_ranks()):
        raise RankwiseError(
            f"{call} would give different data to {name_ranks(peers)}, but they hold parts of one model, so its "
            'outputs would be wrong. Pass the data-parallel group, as in group=mesh["dp"]. If the mesh has no such '
            "dimension, give it one of size 1. If these ranks should get different data, pass "
            "group=torch.distributed.group.WORLD."
        )
    _checked_calls.add(call)


def _find(kind: type[Any]) -> list[int]:
    parameters = live_parameters(kind)
    if not parameters or (meshes := fsdp_meshes()) is None:
        return []
    of_fsdp = [ranks for mesh in dict.fromkeys(meshes) for ranks in _lines(mesh)]
    for mesh, placements in dict.fromkeys((each.device_mesh, each.placements) for each in parameters):
        for ranks, placement in zip(_lines(mesh), placements, strict=False):
            if len(ranks) > 1 and not placement.is_replicate() and ranks not in of_fsdp:
                return ranks
    return []


def _lines(mesh: Any) -> list[list[int]]:
    """For each dimension, the ranks that differ from this one only along it."""
    place = mesh.get_coordinate() or ()
    return [mesh.mesh[(*place[:dim], slice(None), *place[dim + 1 :])].tolist() for dim in range(len(place))]
