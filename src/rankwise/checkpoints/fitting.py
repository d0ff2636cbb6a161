"""Whether a checkpoint fits the program's objects. It is checked before anything is loaded."""

from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from rankwise.checkpoints import stateful, trees
from rankwise.checkpoints.dcp import Reader, fits
from rankwise.checkpoints.trees import Node
from rankwise.collectives.structure import Path, name_path
from rankwise.errors import RankwiseError


class Saved(NamedTuple):
    """One name of `state` or `per_rank`: the program's object, and what the checkpoint has for it."""

    name: str
    root: str
    owner: Any
    node: Node
    traits: Sequence[str]

    def where(self, *path: Any) -> str:
        return name_path((self.name, *path), self.root)


def misfit(reader: Reader, what: str) -> RankwiseError:
    return RankwiseError(
        f"{reader.folder} does not fit this program: {what}. To take only a part of it, use load_checkpoint."
    )


def pair_by_name(reader: Reader, owners: Mapping[str, Any], records: Mapping[str, Any], root: str) -> list[Saved]:
    _require_same_keys(reader, owners, records, (), root)
    return [Saved(name, root, owners[name], **records[name]) for name in sorted(records)]


def require_fit(reader: Reader, saved: Saved, own: Any, outline: Any) -> None:
    """`own` is the object's state dict. `outline` is the saved one, with None in the place of each tensor."""
    if isinstance(saved.owner, Module):
        _require_same_keys(reader, own, outline if isinstance(outline, dict) else (), (saved.name,), saved.root)
        _require_same_shapes(reader, saved, own)
    elif isinstance(saved.owner, Optimizer):
        _require_same_parameters(reader, saved, own, outline)
    for trait in stateful.traits_of(saved.owner):
        if trait not in saved.traits:
            raise misfit(reader, f"{saved.where()} {trait}, which was not so when it was saved")


def _require_same_keys(reader: Reader, own: Collection[Any], saved: Collection[Any], path: Path, root: str) -> None:
    missing, extra = [key for key in own if key not in saved], [key for key in saved if key not in own]
    if missing or extra:
        first, *others = missing or extra
        more = f", and {len(others)} more" if others else ""
        raise misfit(reader, f"it {'lacks' if missing else 'also has'} {name_path((*path, first), root)}{more}")


def _require_same_shapes(reader: Reader, saved: Saved, own: Mapping[Any, Any]) -> None:
    may_grow = stateful.buffer_names(saved.owner)  # Some modules resize their buffers when they load.
    for path, (kind, key, _) in trees.leaves_of(saved.node, ()):
        if len(path) != 1 or kind == "value":
            continue
        (name,) = path
        tensor, entry = own[name], reader.entries[key]
        has_fixed_shape = name not in may_grow and not torch.nn.parameter.is_lazy(tensor)
        if isinstance(tensor, torch.Tensor) and has_fixed_shape and not fits(tensor, entry):
            raise misfit(
                reader,
                f"its {saved.where(name)} is {entry.properties.dtype} {list(entry.size)}, and not "
                f"{tensor.dtype} {list(tensor.shape)}",
            )


def _require_same_parameters(reader: Reader, saved: Saved, own: Any, outline: Any) -> None:
    own_groups, saved_groups = (stateful.listed_parameters(state) or [] for state in (own, outline))
    for number, (own_names, saved_names) in enumerate(zip_longest(own_groups, saved_groups, fillvalue=())):
        for name, earlier in zip_longest(own_names, saved_names, fillvalue="nothing"):
            if name != earlier:
                raise misfit(reader, f"in group {number}, its {saved.where()} has {earlier} in the place of {name}")
