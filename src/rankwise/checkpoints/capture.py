"""One rank's view of the state, as the entries of a checkpoint.

model.weight, ...                  the user's state
rankwise.index                     the world size; each name's `Node` and traits; the order of DDP's buckets
rankwise.rank_3.index              that rank's random state, and the same for each name in `per_rank`
rankwise.rank_3.per_rank.NAME...   those names' entries
rankwise.rank_3.buffers.KEY        its buffers, where they differ from rank 0's
"""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.checkpoints import dcp, pickles, stateful, trees
from rankwise.checkpoints.dcp import Chunk, Item
from rankwise.checkpoints.stateful import OURS
from rankwise.checkpoints.trees import Leaf
from rankwise.collectives.checksums import pieces
from rankwise.collectives.structure import Path, name_path
from rankwise.training import models, seeds

INDEX = f"{OURS}.index"


class Capture(NamedTuple):
    """Its tensors are still the program's own."""

    shared: Mapping[str, Leaf]
    buffers: frozenset[str]
    """The keys of those that may differ between ranks: plain buffers, and what DDP ignores."""
    items: Mapping[str, list[Item]]
    """For each shared key, all that this rank could write."""
    own_items: list[Item]


def own_path(rank: int, *rest: str) -> Path:
    return OURS, f"rank_{rank}", *rest


def own_buffer_path(rank: int, key: str) -> Path:
    return own_path(rank, "buffers", key)


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def capture(state: Mapping[str, Any], per_rank: Mapping[str, Any], rank: int, size: int) -> Capture:
    """It raises for whatever cannot be saved, or could not be loaded."""
    # This may communicate, so it comes before whatever can fail on one rank alone.
    orders = {name: order for name in sorted(state, key=str) if (order := models.bucket_order(state[name]))}
    stateful.check_kinds(state, "state")
    stateful.check_kinds(per_rank, "per_rank")
    names = stateful.parameter_names({**per_rank, **state})
    shared: dict[str, Leaf] = {}
    own: dict[str, Leaf] = {}

    def describe(owner: Any, path: Path, leaves: dict[str, Leaf]) -> dict[str, Any]:
        node = trees.flatten(stateful.state_dict_of(owner, names), path, leaves)
        return {"node": node, "traits": stateful.traits_of(owner)}

    nodes = {name: describe(owner, (name,), shared) for name, owner in state.items()}
    own_nodes = {name: describe(owner, own_path(rank, "per_rank", name), own) for name, owner in per_rank.items()}

    items = {key: [*_items(key, leaf, "state", leaf.path)] for key, leaf in shared.items()}
    hidden = len(own_path(rank, "per_rank"))  # Messages show only the user's part of a path.
    own_items = [item for key, leaf in own.items() for item in _items(key, leaf, "per_rank", leaf.path[hidden:])]
    own_items.append(_index(own_path(rank, "index"), {"random": seeds.capture(), "per_rank": own_nodes}))
    if rank == 0:
        own_items.append(_index((OURS, "index"), {"world_size": size, "state": nodes, "bucket_orders": orders}))
    return Capture(shared, _keys_that_may_differ(state, names, shared), items, own_items)


def as_own_buffer(item: Item, rank: int) -> Item:
    path = own_buffer_path(rank, item.key)
    return item._replace(key=key_of(path), place=tuple(map(str, path)))


def _keys_that_may_differ(
    state: Mapping[str, Any], names: stateful.ParameterNames, leaves: Mapping[str, Leaf]
) -> frozenset[str]:
    buffers = {(name, key) for name, owner in state.items() for key in stateful.buffer_names(owner)}
    paths = buffers | stateful.ignored_paths(state, names)
    # An optimizer's tensors lie below (name, "state", parameter), so only three parts of a path are compared.
    return frozenset(key for key, leaf in leaves.items() if leaf.kind == "tensor" and leaf.path[:3] in paths)


def _index(path: Path, content: Any) -> Item:
    return Item(key_of(path), tuple(map(str, path)), pickles.dumps(content, must_load=False))


def _items(key: str, leaf: Leaf, root: str, shown: Path) -> Iterator[Item]:
    if leaf.kind == "value":
        yield Item(key, leaf.place, _dumped(leaf.value, root, shown))
        return
    if leaf.kind == "sharded" and any(placement.is_partial() for placement in leaf.value.placements):
        raise TypeError(
            f"{name_path(shown, root)} is a DTensor that is not yet summed: its placement is Partial. "
            "Call .full_tensor()."
        )
    for chunk in dcp.local_chunks(leaf.value):
        for piece in _split(chunk):
            yield Item(key, leaf.place, piece, tuple(leaf.value.shape))


def _dumped(value: Any, root: str, path: Path) -> bytes:
    try:
        return pickles.dumps(value, must_load=True)
    except Exception as error:
        advice = "allow it with torch.serialization.add_safe_globals."
        if isinstance(value, torch.nn.Module):
            advice = f"give the module a name of its own in {root}."
        elif torch.nn.parameter.is_lazy(value):
            advice = "run one forward pass first, so that the lazy module gets its weights."
        clearer = pickles.explain(error, value, path, root, must_load=True, advice=advice)
        raise clearer from error.__context__ if isinstance(error, pickle.UnpicklingError) else error


def _split(chunk: Chunk) -> Iterator[Chunk]:
    """Ranks can then share the writing of one tensor, and reading needs little room."""
    if not chunk.values.numel():
        yield chunk
        return
    passed = 0  # The pieces follow each other in row-major order.
    for piece in pieces(chunk.values):
        within = np.unravel_index(passed, chunk.values.shape)
        yield Chunk(tuple(start + int(index) for start, index in zip(chunk.offsets, within, strict=True)), piece)
        passed += piece.numel()
