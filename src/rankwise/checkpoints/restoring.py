"""Reading one step's folder: into the program's own objects, or as plain state dicts."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import Module
from torch.optim import Optimizer

from rankwise.checkpoints import folders, stateful, trees
from rankwise.checkpoints.capture import INDEX, key_of, own_path
from rankwise.checkpoints.dcp import Reader
from rankwise.checkpoints.trees import Leaf, Node
from rankwise.collectives import buffers
from rankwise.collectives.structure import Path, name_path
from rankwise.errors import RankwiseError
from rankwise.training import models, seeds


class _Saved(NamedTuple):
    """One name of `state` or `per_rank`."""

    name: str
    root: str
    owner: Any
    node: Node
    traits: Sequence[str]

    def where(self, *path: Any) -> str:
        return name_path((self.name, *path), self.root)


def read_plain(folder: FilePath) -> dict[str, Any]:
    """The state dicts by name, whole and on the CPU."""
    if not (folder / folders.METADATA).exists() and (steps := folders.find(folder)):
        raise IsADirectoryError(f"{folder} holds several steps. Pass the folder of one, such as {steps[0].path}.")
    if damage := folders.first_damage(folder, folders.read_manifest(folder)):
        raise folders.DamagedError(damage)
    reader = Reader(folder)
    nodes = {name: saved["node"] for name, saved in reader.values([INDEX])[INDEX]["state"].items()}
    leaves = [leaf for node in nodes.values() for _, leaf in trees.leaves_of(node, ())]
    tensors = {key: _empty(reader.entries[key], buffers.CPU) for kind, key, _ in leaves if kind != "value"}
    reader.fill(tensors.items())
    entries = tensors | reader.values(key for kind, key, _ in leaves if kind == "value")
    return {name: trees.rebuild(node, entries.__getitem__) for name, node in nodes.items()}


class Restoration:
    """Making it checks that the checkpoint fits, and changes nothing. `apply` then loads it."""

    def __init__(
        self, folder: FilePath, state: Mapping[str, Any], per_rank: Mapping[str, Any], rank: int, size: int
    ) -> None:
        self._reader, self._rank = Reader(folder), rank
        self._index = self._reader.values([INDEX])[INDEX]
        saved_size = self._index["world_size"]
        self._is_same_size, self._has_own_part = saved_size == size, rank < saved_size
        own_index = key_of(own_path(rank if self._has_own_part else 0, "index"))
        self._own_index = self._reader.values([own_index])[own_index]
        if not self._is_same_size and (names := per_rank or self._own_index["per_rank"]):
            raise RankwiseError(
                f"{folder} was saved on {saved_size} rank(s), and this job has {size}, so "
                f"{name_path((min(names),), 'per_rank')} cannot be restored. Use {saved_size} rank(s) again."
            )
        self._saved = [
            *self._paired(state, self._index["state"], "state"),
            *self._paired(per_rank, self._own_index["per_rank"], "per_rank"),
        ]
        self._saved.sort(key=lambda saved: not isinstance(saved.owner, Module))
        self._names = stateful.parameter_names({**per_rank, **state})
        for path in stateful.ignored_paths(state, self._names) if not self._is_same_size else ():
            if any(
                key_of(own_path(each, "buffers", key_of(path))) in self._reader.entries for each in range(saved_size)
            ):
                raise self._misfit(f"each of its {saved_size} ranks had its own {name_path(path, 'state')}")
        self._values: dict[str, Any] = {}
        self._targets: dict[str, tuple[str, torch.Tensor]] = {}  # by key, each with the key to read it from
        self._memory_in_use: dict[int, list[range]] = {}  # by storage
        for saved in self._saved:
            self._prepare(saved)

    def apply(self, step: int) -> None:
        self._reader.fill(self._targets.values())
        entries = self._values | {key: tensor for key, (_, tensor) in self._targets.items()}
        for saved in self._saved:
            try:
                stateful.load_into(saved.owner, trees.rebuild(saved.node, entries.__getitem__))
            except Exception as error:
                raise RankwiseError(
                    f"{saved.where()} cannot be restored from {self._reader.folder}: {error}"
                ) from error
        if self._has_own_part:
            seeds.restore(self._own_index["random"])
        else:
            rank_0 = bytes(self._own_index["random"]["torch"].tolist())
            seeds.seed(int.from_bytes(hashlib.sha256(rank_0).digest()[:8], "big") + step)

    def restore_buckets(self) -> None:
        """It communicates on the models' groups."""
        orders = self._index["bucket_orders"] if self._is_same_size else {}
        for saved in self._saved:
            if saved.root == "state" and saved.name in orders:
                models.restore_bucket_order(saved.owner, orders[saved.name])

    def _paired(self, owners: Mapping[str, Any], nodes: Mapping[str, Any], root: str) -> list[_Saved]:
        self._require_same_keys(owners, nodes, (), root)
        return [_Saved(name, root, owners[name], **nodes[name]) for name in sorted(nodes)]

    def _require_same_keys(self, own: Iterable[Any], saved: Iterable[Any], path: Path, root: str) -> None:
        own, saved = dict.fromkeys(own), dict.fromkeys(saved)
        for what, keys in (
            ("lacks", [k for k in own if k not in saved]),
            ("also has", [k for k in saved if k not in own]),
        ):
            if keys:
                more = f", and {len(keys) - 1} more" if keys[1:] else ""
                raise self._misfit(f"it {what} {name_path((*path, keys[0]), root)}{more}")

    def _misfit(self, what: str) -> RankwiseError:
        return RankwiseError(
            f"{self._reader.folder} does not fit this program: {what}. To take only a part of it, use load_checkpoint."
        )

    def _prepare(self, saved: _Saved) -> None:
        own = stateful.state_dict_of(saved.owner, self._names)
        flat: dict[str, Leaf] = {}
        trees.flatten(own, (), flat)
        current = {leaf.path: leaf.value for leaf in flat.values() if leaf.kind in ("tensor", "sharded")}
        leaves = list(trees.leaves_of(saved.node, ()))
        self._values |= self._reader.values(key for _, (kind, key, _) in leaves if kind == "value")
        outline = trees.rebuild(saved.node, self._values.get)
        parameters: Mapping[Any, torch.Tensor] = {}
        if isinstance(saved.owner, Module):
            self._check_module(saved, own, outline, leaves)
        elif isinstance(saved.owner, Optimizer):
            self._check_optimizer(saved, own, outline)
            parameters = stateful.named_parameters(saved.owner, self._names)
        elif isinstance(saved.owner, dict):
            current = _without_borrowed(current)
        for trait in stateful.traits_of(saved.owner):
            if trait not in saved.traits:
                raise self._misfit(f"{saved.where()} {trait}, which was not so when it was saved")
        for path, node in leaves:
            kind, key, _ = node
            if kind != "value":
                parameter = parameters.get(path[1]) if path[2:] and path[0] == "state" else None
                source = self._source_of(key)
                self._targets[key] = source, self._target(saved, path, node, source, current.get(path), parameter)

    def _check_module(
        self, saved: _Saved, own: Mapping[str, Any], outline: Any, leaves: Iterable[tuple[Path, Node]]
    ) -> None:
        self._require_same_keys(own, outline if isinstance(outline, dict) else (), (saved.name,), saved.root)
        may_grow = stateful.buffer_names(saved.owner)  # Some modules resize theirs when they load.
        for path, (kind, key, _) in leaves:
            tensor = own[path[0]] if len(path) == 1 and kind != "value" else None  # type: ignore[index]
            if isinstance(tensor, torch.Tensor) and path[0] not in may_grow and not torch.nn.parameter.is_lazy(tensor):
                entry = self._reader.entries[key]
                if not _fits(tensor, entry):
                    raise self._misfit(
                        f"its {saved.where(*path)} is {entry.properties.dtype} {list(entry.size)}, and not "
                        f"{tensor.dtype} {list(tensor.shape)}"
                    )

    def _check_optimizer(self, saved: _Saved, own: Any, outline: Any) -> None:
        groups = (stateful.listed_parameters(state) or [] for state in (own, outline))
        for number, (has, had) in enumerate(zip_longest(*groups, fillvalue=[])):
            for name, earlier in zip_longest(has, had, fillvalue="nothing"):
                if name != earlier:
                    raise self._misfit(f"in group {number}, its {saved.where()} has {earlier} in the place of {name}")

    def _source_of(self, key: str) -> str:
        own_buffer = key_of(own_path(self._rank, "buffers", key))
        return own_buffer if self._is_same_size and own_buffer in self._reader.entries else key

    def _target(
        self, saved: _Saved, path: Path, node: Node, source: str, current: Any, parameter: torch.Tensor | None
    ) -> torch.Tensor:
        """The memory to read a tensor into. `parameter` is the one whose optimizer state it is."""
        (kind, _, device_kind), entry = node, self._reader.entries[source]
        if kind in ("array", "scalar"):
            return _empty(entry, buffers.CPU)
        if current is not None and _fits(current, entry):
            return current if self._may_overwrite(saved.owner, current) else torch.empty_like(current)
        if parameter is not None and parameter.shape == entry.size and path[-1] != "step":
            return torch.empty_like(parameter, dtype=entry.properties.dtype)
        whole = _empty(entry, buffers.own_device(device_kind))
        if kind == "sharded" and isinstance(parameter, DTensor):  # Such as Adafactor's sums over rows.
            mesh = parameter.device_mesh
            return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if kind == "sharded" and parameter is None:
            raise self._misfit(
                f"its {saved.where(*path)} is sharded, and there is no tensor of its shape to load it into"
            )
        return whole

    def _may_overwrite(self, owner: Any, tensor: torch.Tensor) -> bool:
        """Unless it is also another entry's, or an unknown `load_state_dict` would be handed its own memory."""
        local = tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
        span, taken = _span_of(local), self._memory_in_use.setdefault(local.untyped_storage().data_ptr(), [])
        is_shared = any(max(span.start, other.start) < min(span.stop, other.stop) for other in taken)
        taken.append(span)
        is_expanded = any(length > 1 and not stride for length, stride in zip(local.shape, local.stride(), strict=True))
        if isinstance(owner, Module):
            return not is_expanded
        return isinstance(owner, Optimizer | dict) and not (is_shared or is_expanded or local.is_inference())


def _without_borrowed(tensors: Mapping[Path, torch.Tensor]) -> dict[Path, torch.Tensor]:
    """Leave out the views of memory that the others do not fill, such as a row of the dataset."""
    plain = {path: tensor for path, tensor in tensors.items() if not isinstance(tensor, DTensor)}
    held: Counter[int] = Counter()
    for storage, _, nbytes in {
        (each.untyped_storage().data_ptr(), each.data_ptr(), each.nbytes) for each in plain.values()
    }:
        held[storage] += nbytes
    storages = {path: tensor.untyped_storage() for path, tensor in plain.items()}
    borrowed = {path for path, storage in storages.items() if held[storage.data_ptr()] < storage.nbytes()}
    return {path: tensor for path, tensor in tensors.items() if path not in borrowed or tensor.requires_grad}


def _span_of(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize) if tensor.numel() else range(0)


def _fits(tensor: torch.Tensor, entry: Any) -> bool:
    return bool((tensor.shape, tensor.dtype) == (entry.size, entry.properties.dtype))


def _empty(entry: Any, device: torch.device) -> torch.Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)
