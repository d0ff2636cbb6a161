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

import torch

from rankwise.checkpoints import dcp, pickles, stateful, trees
from rankwise.checkpoints.dcp import Chunk, Item
from rankwise.checkpoints.stateful import OURS
from rankwise.checkpoints.trees import Leaf
from rankwise.collectives.structure import Path, name_path
from rankwise.training import models, seeds

INDEX = f"{OURS}.index"
_MOST_BYTES_IN_A_CHUNK = 16 << 20  # Ranks can then share the writing of one tensor, and reading needs little room.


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
    own_items = [item for key, leaf in own.items() for item in _items(key, leaf, "per_rank", leaf.path[3:])]
    own_items.append(_index(own_path(rank, "index"), {"random": seeds.capture(), "per_rank": own_nodes}))
    if rank == 0:
        own_items.append(_index((OURS, "index"), {"world_size": size, "state": nodes, "bucket_orders": orders}))
    buffers = {(name, key) for name, owner in state.items() for key in stateful.buffer_names(owner)}
    may_differ = buffers | stateful.ignored_paths(state, names)
    is_buffer = (key for key, leaf in shared.items() if leaf.path[:3] in may_differ and leaf.kind == "tensor")
    return Capture(shared, frozenset(is_buffer), items, own_items)


def as_own_buffer(item: Item, rank: int) -> Item:
    path = own_path(rank, "buffers", item.key)
    return item._replace(key=key_of(path), place=tuple(map(str, path)))


def _index(path: Path, content: Any) -> Item:
    return Item(key_of(path), tuple(map(str, path)), pickles.dumps(content, must_load=False))


def _items(key: str, leaf: Leaf, root: str, shown: Path) -> Iterator[Item]:
    if leaf.kind == "value":
        yield Item(key, leaf.place, _dumped(leaf.value, root, shown))
        return
    if leaf.kind == "sharded" and any(placement.is_partial() for placement in leaf.value.placements):
        raise TypeError(f"{name_path(shown, root)} is a DTensor that is not yet summed. Call .full_tensor().")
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
    offsets, values = chunk
    if values.nbytes <= _MOST_BYTES_IN_A_CHUNK:
        yield chunk
        return
    dim = next(dim for dim, length in enumerate(values.shape) if length > 1)
    step = max(1, values.shape[dim] * _MOST_BYTES_IN_A_CHUNK // values.nbytes)
    for number, piece in enumerate(values.split(step, dim)):
        yield from _split(Chunk((*offsets[:dim], offsets[dim] + number * step, *offsets[dim + 1 :]), piece))
