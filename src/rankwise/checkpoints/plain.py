"""Reading a step as plain state dicts, with no objects of the program to load them into."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rankwise.checkpoints import folders, pickles, trees
from rankwise.checkpoints.capture import INDEX, own_path
from rankwise.checkpoints.dcp import Chunk, Entry
from rankwise.checkpoints.reader import Reader, verified
from rankwise.checkpoints.trees import TENSOR_KINDS, Node, key_of
from rankwise.collectives import buffers


def read_step(folder: Path, rank: int | None = None) -> dict[str, Any]:
    """The state dicts by name, whole and on the CPU. With `rank`, those of its `per_rank`."""
    if not (folder / folders.METADATA).exists() and (steps := folders.history(folders.scan(folder))):
        raise IsADirectoryError(
            f"{folder} holds several steps. Pass the folder of one, such as {folder / steps[0].name}."
        )
    with verified(folder) as reader:
        index = read_index(reader)
        if rank is not None and rank >= index["world_size"]:
            raise FileNotFoundError(f"{folder} was saved on {index['world_size']} rank(s), and has no rank {rank}.")
        records = index["state"] if rank is None else read_index(reader, rank)["per_rank"]
        return read_trees(reader, {name: each["node"] for name, each in records.items()}, only_held=rank is not None)


def read_index(reader: Reader, rank: int | None = None) -> Any:
    key = INDEX if rank is None else key_of(own_path(rank, "index"))
    return reader.values([key], pickles.loads_with_numpy_keys)[key]


def read_trees(
    reader: Reader, nodes: Mapping[Any, Node], *, only_held: bool = False, on_devices: bool = False
) -> dict[Any, Any]:
    """With `only_held`, a sharded tensor is the part of it that is stored under its key."""
    leaves = [leaf for node in nodes.values() for _, leaf in trees.leaves_of(node, enters_objects=True)]
    chunks = {}
    for kind, key, device_kind in (each for each in leaves if each[0] in TENSOR_KINDS):
        entry = reader.entries[key]
        first, last = (0,) * len(entry.shape), entry.shape
        if only_held and kind == "sharded":
            first = min(each.offsets for each in entry.blocks)
            last = max(tuple(map(sum, zip(each.offsets, each.shape, strict=True))) for each in entry.blocks)
        shape = tuple(stop - start for start, stop in zip(first, last, strict=True))
        device = buffers.own_device(device_kind) if on_devices and device_kind else buffers.CPU
        chunks[key] = Chunk(first, empty(entry._replace(shape=shape), device))
    reader.fill(chunks.items())
    entries = {key: chunk.values for key, chunk in chunks.items()}
    entries |= reader.values(key for kind, key, _ in leaves if kind not in TENSOR_KINDS)
    return {name: trees.rebuild(node, entries) for name, node in nodes.items()}


def empty(entry: Entry, device: torch.device) -> torch.Tensor:
    return torch.empty(entry.shape, dtype=entry.dtype, device=device)
