"""One rank's view of the state, as the entries of a checkpoint.

model.weight, ...                  the user's state
rankwise.parts.NAME...             the hidden parts of its objects
rankwise.index                     the world size; the `Node` and traits of each name and part; the settings; the
                                   parameter groups that were added in the run; the order of DDP's buckets; the
                                   loop's position
rankwise.rank_3.index              that rank's random state, and the same for `per_rank` and its own parts
rankwise.rank_3.per_rank.NAME...   those names' entries
rankwise.rank_3.parts.NAME...      its own parts
rankwise.rank_3.buffers.KEY        its buffers, where they differ from rank 0's
"""

import functools
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from rankwise import seeds, world
from rankwise.checkpoints import dcp, hidden, pickles, state_dicts, trees
from rankwise.checkpoints.dcp import Chunk, Item
from rankwise.checkpoints.state_dicts import OURS, Owner, ParameterNames
from rankwise.checkpoints.trees import Leaf, key_of
from rankwise.checks import complete, digests, finite, settings
from rankwise.collectives.structure import Path
from rankwise.training import models
from rankwise.wrappers import unwrap

INDEX = f"{OURS}.index"

Role = Literal["weight", "moment", "buffer", "other"]
"""A moment is part of an optimizer's state dict. A buffer is whatever may differ between the ranks."""


class Shared(NamedTuple):
    """An entry of the state. Those that are not per rank the ranks should have in common."""

    name: str
    """As messages show it."""
    leaf: Leaf
    role: Role
    items: list[Item]
    """All of it that this rank could write."""


@dataclass
class Position:
    """Where `checkpoints.loop` stands. Only a TrainLoader counts for itself."""

    step: int = 0
    epoch: int = 0
    is_in_epoch: bool = False
    loader: tuple[str, str] | None = None
    """Either "state" or "per_rank", and the loader's name there. None if no loop has run."""


class Capture(NamedTuple):
    """Its tensors are not copies, but still the program's own."""

    shared: Mapping[str, Shared]
    own: list[Shared]
    indices: list[Item]
    contents: Mapping[str, Any]
    """By the name that messages show: each module, and the state dict of each other object."""
    only_weights: frozenset[str]
    """The names of the contents that have nothing but parameters."""
    addresses: frozenset[int]
    """The addresses of all tensors that are saved."""


def own_path(rank: int, *rest: str) -> Path:
    return OURS, f"rank_{rank}", *rest


def own_buffer_key(rank: int, key: str) -> str:
    return key_of(own_path(rank, "buffers", key))


def as_own_buffer(item: Item, rank: int) -> Item:
    return item._replace(key=own_buffer_key(rank, item.key), place=tuple(map(str, own_path(rank, "buffers", item.key))))


def stored_path(owner: Owner, rank: int) -> Path:
    """What the keys of an object's entries begin with."""
    if len(owner.path) > 1:
        return *(own_path(rank) if owner.is_own else [OURS]), "parts", part_name(owner)
    return (*own_path(rank, "per_rank"), *owner.path) if owner.is_own else owner.path


def part_name(part: Owner) -> str:
    return key_of((part.root, *part.path))


def capture(
    state: Mapping[str, Any], per_rank: Mapping[str, Any], first: Mapping[str, settings.Record], position: Position
) -> Capture:
    """It raises for whatever cannot be saved, or could not be loaded. `first` has the settings of both."""
    rank, size = world.rank(), world.world_size()
    # This may communicate, so it comes before whatever can fail on one rank alone.
    orders = {name: order for name in sorted(state, key=str) if (order := models.bucket_order(state[name]))}
    owners = state_dicts.owners_in(state, per_rank)
    names, elsewhere = state_dicts.parameter_names(owners), frozenset(id(each.value) for each in owners)
    index: dict[str, Any] = {"world_size": size, "state": {}, "parts": {}, "bucket_orders": orders}
    own_index: dict[str, Any] = {"random": seeds.capture(), "per_rank": {}, "parts": {}}
    index["settings"], own_index["settings"] = first["state"], first["per_rank"]
    index["loop"] = asdict(position)
    index["added_groups"] = {name: added for name in state if (added := _added_groups(state[name], names))}
    leaves: dict[str, Leaf] = {}
    found: list[tuple[Owner, list[str]]] = []
    contents: dict[str, Any] = {}
    addresses: dict[str, int] = {}

    def add(owner: Owner) -> None:
        before, state_dict = len(leaves), state_dicts.state_dict_of(owner.value, names)
        record = {
            "node": _flatten(owner, state_dict, rank, leaves, elsewhere),
            "traits": state_dicts.traits_of(owner.value),
        }
        section, name = ("parts", part_name(owner)) if len(owner.path) > 1 else (owner.root, owner.path[0])
        (own_index if owner.is_own else index)[section][name] = record
        contents[owner.where()] = unwrap(owner.value) if isinstance(owner.value, Module) else state_dict
        found.append((owner, keys := [*itertools.islice(leaves, before, None)]))
        tensors = (key for key in keys if leaves[key].kind in ("tensor", "sharded"))
        addresses.update((key, complete.address_of(leaves[key].value)) for key in tensors)

    for owner in owners:
        add(owner)
    parts = [*hidden.parts_of(owners, names, frozenset(addresses.values()))]
    for part in parts:
        add(part)

    ignored = {(owner.path, path) for owner, path in state_dicts.ignored_paths([*owners, *parts], names)}
    buffers = {each.path: state_dicts.buffer_names(each.value) for each in owners if isinstance(each.value, Module)}
    shared, own, indices = {}, [], [_index(own_path(rank, "index"), pickles.dumps(own_index, must_load=False))]
    if rank == 0:  # It is large, and nothing changes it. So the writer can pickle it.
        indices.append(_index((OURS, "index"), functools.partial(pickles.dumps, index, must_load=False)))
    frozen, layouts = _frozen_addresses(owners, names), dict[object, Any]()
    for owner, keys in found:
        may_differ = {path for owners_path, path in ignored if owners_path == owner.path}
        depth, usual_role = len(stored_path(owner, rank)), _role_of(owner.value)
        for key in keys:
            leaf = leaves[key]
            path = leaf.path[depth:]
            items = _items(key, leaf, owner, path, layouts, is_frozen=addresses.get(key) in frozen)
            if owner.is_own:
                own.append(Shared(owner.where(*path), leaf, "other", items))
            else:
                is_buffer = path[:1] in may_differ or path[:2] in may_differ or _is_buffer(owner, path, buffers)
                role = "buffer" if is_buffer and leaf.kind == "tensor" else usual_role
                shared[key] = Shared(owner.where(*path), leaf, role, items)
    only_weights = frozenset(each.where() for each in parts if isinstance(each.value, hidden.OwnParameters))
    return Capture(shared, own, indices, contents, only_weights, frozenset(addresses.values()))


def _role_of(owner: Any) -> Role:
    is_model = isinstance(owner, Module | hidden.OwnParameters)
    return "weight" if is_model else "moment" if isinstance(owner, Optimizer) else "other"


def _is_buffer(owner: Owner, path: Path, buffers: Mapping[Path, set[str]]) -> bool:
    """A class that keeps an average of a model's state dict has copies of the buffers, under the same names."""
    if owner.path in buffers:
        return len(path) == 1 and path[0] in buffers[owner.path]
    name = str(path[-1]).removeprefix("module.") if path else ""
    return name.endswith(finite.STATISTICS) and any(name in names for names in buffers.values())


def _flatten(
    owner: Owner, state_dict: Any, rank: int, leaves: dict[str, Leaf], elsewhere: frozenset[int]
) -> trees.Node:
    prefix = stored_path(owner, rank)
    if isinstance(owner.value, Module) and {each.is_meta for each in owner.value.parameters()} == {True}:
        raise TypeError(f"{owner.where()} {state_dicts.ON_META}")
    try:
        return trees.flatten(state_dict, prefix, leaves, elsewhere)
    except trees.UnloadableError as error:
        part, path = error.args
        raise TypeError(
            f"{owner.where(*path[len(prefix) :])} has the key {part!r}, which torch.load(weights_only=True) refuses. "
            "Use strings or numbers as keys."
        ) from None


def _frozen_addresses(owners: Sequence[Owner], names: ParameterNames) -> set[int]:
    """Of the parameters that nothing seems to train. Only their hashes show whether they change."""
    optimizers = [each.value for each in owners if isinstance(each.value, Optimizer)]
    stepped = {id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}
    return {
        complete.address_of(each) for each in names if not each.requires_grad or (stepped and id(each) not in stepped)
    }


def _added_groups(optimizer: Any, names: ParameterNames) -> dict[int, list[tuple[str, str, bool]]]:
    """By number, each group that was added in the run: its parameters' modules and names, and which are trained."""
    if not isinstance(optimizer, Optimizer):
        return {}
    added = [*enumerate(optimizer.param_groups)][settings.groups_at_start(optimizer) :]
    known = (each for each in added if all(parameter in names for parameter in each[1]["params"]))
    return {number: [(*names[each], each.requires_grad) for each in group["params"]] for number, group in known}


def _index(path: Path, content: Any) -> Item:
    return Item(key_of(path), tuple(map(str, path)), content)


def _items(
    key: str, leaf: Leaf, owner: Owner, path: Path, layouts: dict[object, Any], *, is_frozen: bool
) -> list[Item]:
    if leaf.kind == "value":
        return [Item(key, leaf.place, _dumped(leaf.value, owner.root, (*owner.path, *path)))]
    if leaf.kind == "sharded" and any(placement.is_partial() for placement in leaf.value.placements):
        raise TypeError(
            f"{owner.where(*path)} is a DTensor that is not yet summed: its placement is Partial. Call .full_tensor()."
        )
    whole_shape = tuple(leaf.value.shape)
    return [
        Item(key, leaf.place, values, values.dtype, offsets, tuple(values.shape), whole_shape, is_frozen)
        for chunk in dcp.local_chunks(leaf.value, layouts)
        for offsets, values in _split(chunk)
    ]


def _dumped(value: Any, root: str, path: Path) -> bytes:
    try:
        return pickles.dumps(value, must_load=True)
    except Exception as error:
        advice = "allow it with torch.serialization.add_safe_globals."
        if isinstance(value, Module | Optimizer):
            advice = f"give the {'module' if isinstance(value, Module) else 'optimizer'} a name of its own in {root}."
        elif torch.nn.parameter.is_lazy(value):
            advice = "run one forward pass first, so that the lazy module gets its weights."
        clearer = pickles.explain(error, value, path, root, must_load=True, advice=advice)
        raise clearer from error.__context__ if isinstance(error, pickle.UnpicklingError) else error


def _split(chunk: Chunk) -> Iterator[Chunk]:
    """Ranks can then share the writing of one tensor, and reading needs little room."""
    if chunk.values.nbytes <= digests.BYTES_IN_A_PIECE:
        yield chunk
        return
    passed = 0  # The pieces follow each other in row-major order.
    for piece in digests.pieces(chunk.values):
        within = np.unravel_index(passed, chunk.values.shape)
        yield Chunk(tuple(start + int(index) for start, index in zip(chunk.offsets, within, strict=True)), piece)
        passed += piece.numel()
