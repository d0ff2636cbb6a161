"""Reading one step's folder: into the program's own objects, or as plain state dicts."""

import hashlib
from collections.abc import Mapping
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import Module
from torch.optim import Optimizer

from rankwise.checkpoints import fitting, folders, stateful, trees
from rankwise.checkpoints.capture import INDEX, key_of, own_buffer_path, own_path
from rankwise.checkpoints.dcp import Reader, fits
from rankwise.checkpoints.fitting import Saved
from rankwise.checkpoints.in_place import MemoryInUse, tensors_to_reuse
from rankwise.checkpoints.trees import Node
from rankwise.collectives import buffers
from rankwise.collectives.structure import Path, name_path
from rankwise.errors import RankwiseError
from rankwise.training import models, seeds


class _Target(NamedTuple):
    source: str
    """The key to read from."""
    tensor: torch.Tensor


def read_plain(folder: FilePath) -> dict[str, Any]:
    """The state dicts by name, whole and on the CPU."""
    if not (folder / folders.METADATA).exists() and (steps := folders.find(folder)):
        raise IsADirectoryError(f"{folder} holds several steps. Pass the folder of one, such as {steps[0].path}.")
    if damage := folders.first_damage(folder, folders.read_manifest(folder)):
        raise folders.DamagedError(damage)
    reader = Reader(folder)
    nodes = {name: saved["node"] for name, saved in reader.value(INDEX)["state"].items()}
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
        self._index = self._reader.value(INDEX)
        saved_size = self._index["world_size"]
        self._is_same_size, self._has_own_part = saved_size == size, rank < saved_size
        self._own_index = self._reader.value(key_of(own_path(rank if self._has_own_part else 0, "index")))
        if not self._is_same_size and (names := per_rank or self._own_index["per_rank"]):
            raise RankwiseError(
                f"{folder} was saved on {saved_size} rank(s), and this job has {size}, so "
                f"{name_path((min(names),), 'per_rank')} cannot be restored. Use {saved_size} rank(s) again."
            )
        self._saved = [
            *fitting.pair_by_name(self._reader, state, self._index["state"], "state"),
            *fitting.pair_by_name(self._reader, per_rank, self._own_index["per_rank"], "per_rank"),
        ]
        self._saved.sort(key=lambda saved: not isinstance(saved.owner, Module))  # Modules first.
        self._names = stateful.parameter_names({**per_rank, **state})
        if not self._is_same_size:
            self._refuse_ignored_parameters_that_differed(state, saved_size)
        self._values: dict[str, Any] = {}
        self._targets: dict[str, _Target] = {}
        self._memory = MemoryInUse()
        for saved in self._saved:
            self._prepare(saved)

    def apply(self, step: int) -> None:
        self._reader.fill(self._targets.values())
        entries = self._values | {key: target.tensor for key, target in self._targets.items()}
        for saved in self._saved:
            try:
                stateful.load_into(saved.owner, trees.rebuild(saved.node, entries.__getitem__))
            except Exception as error:
                raise RankwiseError(
                    f"{saved.where()} cannot be restored from {self._reader.folder}: {error}"
                ) from error
        if self._has_own_part:
            seeds.restore(self._own_index["random"])
        else:  # A new rank. Its streams depend on the checkpoint, so that the resumed run can be repeated.
            rank_0 = bytes(self._own_index["random"]["torch"].tolist())
            seeds.seed(int.from_bytes(hashlib.sha256(rank_0).digest()[:8], "big") + step)

    def restore_buckets(self) -> None:
        """It communicates on the models' groups."""
        orders = self._index["bucket_orders"] if self._is_same_size else {}
        for saved in self._saved:
            if saved.root == "state" and saved.name in orders:
                models.restore_bucket_order(saved.owner, orders[saved.name])

    def _refuse_ignored_parameters_that_differed(self, state: Mapping[str, Any], saved_size: int) -> None:
        for path in stateful.ignored_paths(state, self._names):
            own_keys = (key_of(own_buffer_path(rank, key_of(path))) for rank in range(saved_size))
            if any(key in self._reader.entries for key in own_keys):
                what = f"each of its {saved_size} ranks had its own {name_path(path, 'state')}"
                raise fitting.misfit(self._reader, what)

    def _prepare(self, saved: Saved) -> None:
        """Read what is no tensor, check that it all fits, and choose the memory for each tensor."""
        own = stateful.state_dict_of(saved.owner, self._names)
        leaves = list(trees.leaves_of(saved.node, ()))
        self._values |= self._reader.values(key for _, (kind, key, _) in leaves if kind == "value")
        fitting.require_fit(self._reader, saved, own, trees.rebuild(saved.node, self._values.get))

        current = tensors_to_reuse(saved.owner, own)
        parameters = stateful.named_parameters(saved.owner, self._names) if isinstance(saved.owner, Optimizer) else {}
        for path, node in leaves:
            kind, key, _ = node
            if kind != "value":
                source, parameter = self._source_of(key), _parameter_at(path, parameters)
                tensor = self._memory_for(saved, path, node, source, current.get(path), parameter)
                self._targets[key] = _Target(source, tensor)

    def _source_of(self, key: str) -> str:
        own_buffer = key_of(own_buffer_path(self._rank, key))
        return own_buffer if self._is_same_size and own_buffer in self._reader.entries else key

    def _memory_for(
        self, saved: Saved, path: Path, node: Node, source: str, current: Any, parameter: torch.Tensor | None
    ) -> torch.Tensor:
        """`current` is the program's tensor at `path`. `parameter` is the one whose optimizer state it is."""
        (kind, _, device_kind), entry = node, self._reader.entries[source]
        if kind in ("array", "scalar"):
            return _empty(entry, buffers.CPU)
        if current is not None and fits(current, entry):
            return current if self._memory.may_overwrite(saved.owner, current) else torch.empty_like(current)
        if parameter is not None and parameter.shape == entry.size and path[-1] != "step":
            return torch.empty_like(parameter, dtype=entry.properties.dtype)
        whole = _empty(entry, buffers.own_device(device_kind))
        if kind == "sharded" and isinstance(parameter, DTensor):  # Such as Adafactor's sums over rows.
            mesh = parameter.device_mesh
            return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if kind == "sharded" and parameter is None:
            what = f"its {saved.where(*path)} is sharded, and there is no tensor of its shape to load it into"
            raise fitting.misfit(self._reader, what)
        return whole


def _parameter_at(path: Path, parameters: Mapping[Any, torch.Tensor]) -> torch.Tensor | None:
    """In an optimizer's state dict, the parameter that a value such as `exp_avg` belongs to."""
    match path:
        case ("state", name, _, *_):
            return parameters.get(name)
    return None


def _empty(entry: Any, device: torch.device) -> torch.Tensor:
    return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)
