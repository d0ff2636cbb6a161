"""Files in the format of torch.distributed.checkpoint, through its own writer and reader.

Its `save` and `load` are not used: they communicate on torch's groups, and unpickle whatever the files hold.
"""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from rankwise import torch_internals
from rankwise.checkpoints import folders, pickles
from rankwise.checkpoints.atomic import naming, write_and_sync
from rankwise.checkpoints.folders import Checksum
from rankwise.checkpoints.trees import Place
from rankwise.errors import RankwiseError


class Chunk(NamedTuple):
    """A block of a tensor."""

    offsets: tuple[int, ...]
    values: torch.Tensor


class Item(NamedTuple):
    """One thing for one rank to write."""

    key: str
    place: Place
    content: Chunk | bytes
    whole_shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.values.nbytes


class Part(NamedTuple):
    """What a rank has written."""

    items: Sequence[WriteItem]
    results: Sequence[WriteResult]
    places: Mapping[str, Place]
    files: Mapping[str, Checksum]


def local_chunks(tensor: torch.Tensor) -> list[Chunk]:
    """This rank's blocks of the tensor, over the same memory."""
    tensor = tensor.detach()
    if not tensor.numel():  # It needs an entry all the same.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if not isinstance(tensor, DTensor):
        return [Chunk((0,) * tensor.dim(), tensor)]
    return [Chunk(offsets, values) for offsets, values in torch_internals.dtensor_chunks(tensor) if values.numel()]


# Writing


def write_part(folder: Path, rank: int, items: Sequence[Item]) -> Part:
    """The tensors must be on the CPU."""
    contents = {_index_of(item): item.content for item in items}

    class Planner:
        def resolve_data(self, item: WriteItem) -> torch.Tensor | io.BytesIO:
            content = contents[item.index]
            return io.BytesIO(content) if isinstance(content, bytes) else content.values

    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)  # Copying ahead would start CUDA in this thread.
    plans = [planner.SavePlan([])] * rank + [planner.SavePlan([*map(_write_item, items)])]
    plan = writer.prepare_global_plan(plans)[rank]  # It names each plan's file by its place in the list.
    with naming(folder), pickles.raising_the_os_error():
        results = writer.write_data(plan, Planner()).wait()  # type: ignore[arg-type]
    names = {result.storage_data.relative_path for result in results}
    places = {item.key: item.place for item in items}
    return Part(plan.items, results, places, {name: folders.checksum_of(folder / name) for name in names})


def write_metadata(folder: Path, parts: Sequence[Part]) -> dict[str, Checksum]:
    """Returns the checksums of all files. Of a chunk that several ranks have written, the first counts."""
    entries: dict[str, Any] = {}
    stored: dict[MetadataIndex, Any] = {}
    for part in parts:
        results = {result.index: result.storage_data for result in part.results}
        for item in (item for item in part.items if item.index not in stored):
            stored[item.index] = results[item.index]
            if (data := item.tensor_data) is None:
                entries[item.index.fqn] = metadata.BytesStorageMetadata()
            else:
                entry = entries.setdefault(item.index.fqn, TensorStorageMetadata(data.properties, data.size, []))
                entry.chunks.append(data.chunk)
    places = {key: place for part in parts for key, place in part.places.items()}
    write_and_sync(folder / folders.METADATA, pickle.dumps(metadata.Metadata(entries, places, stored), protocol=4))
    files = {name: checksum for part in parts for name, checksum in part.files.items()}
    return files | {folders.METADATA: folders.checksum_of(folder / folders.METADATA)}


def _index_of(item: Item) -> MetadataIndex:
    return MetadataIndex(item.key, None if isinstance(item.content, bytes) else item.content.offsets)


def _write_item(item: Item) -> WriteItem:
    if isinstance(item.content, bytes):
        return WriteItem(_index_of(item), WriteItemType.BYTE_IO)
    properties = metadata.TensorProperties(dtype=item.content.values.dtype)
    data = planner.TensorWriteData(_extent(item.content), properties, torch.Size(item.whole_shape))
    return WriteItem(_index_of(item), WriteItemType.SHARD, tensor_data=data)


def _extent(chunk: Chunk) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.values.shape)


# Reading


def fits(tensor: torch.Tensor, entry: Any) -> bool:
    """`entry` is one of `Reader.entries`."""
    return bool((tensor.shape, tensor.dtype) == (entry.size, entry.properties.dtype))


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in torch_internals.IN_CHECKPOINT_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"it holds {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


class Reader:
    """Of a folder whose checksums have been verified."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with (folder / folders.METADATA).open("rb") as file:
            try:
                index = _MetadataUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise RankwiseError(f"{file.name} cannot be read: {error}.") from None
        self.entries: Mapping[str, Any] = index.state_dict_metadata
        """For a tensor, its `size` and `properties.dtype`."""
        self._reader = FileSystemReader(folder)
        self._reader.set_up_storage_reader(index, False)

    def value(self, key: str) -> Any:
        return self.values([key])[key]

    def values(self, keys: Iterable[str]) -> dict[str, Any]:
        """Entries that are not tensors."""
        found, folder, nowhere = {}, self.folder, torch.Size([0])

        class Planner:
            def load_bytes(self, item: planner.ReadItem, data: io.BytesIO) -> None:
                try:
                    found[item.dest_index.fqn] = pickles.loads(data.getvalue())
                except pickle.UnpicklingError as error:
                    raise RankwiseError(
                        f"{item.dest_index.fqn} in {folder} holds {pickles.refused_in(error)}, and loading that could "
                        "run code. If you trust it, allow it with torch.serialization.add_safe_globals."
                    ) from None

        indices = map(MetadataIndex, keys)
        items = [planner.ReadItem(LoadItemType.BYTE_IO, each, nowhere, each, nowhere, nowhere) for each in indices]
        self._read(items, Planner())
        return found

    def fill(self, targets: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Read this rank's part of each tensor, one chunk at a time."""
        items, memory = [], {}
        for key, tensor in targets:
            for chunk in (chunk for chunk in local_chunks(tensor) if chunk.values.numel()):
                needed = create_read_items_for_chunk_list(key, self.entries[key], [_extent(chunk)])
                if sum(prod(item.lengths) for item in needed) != chunk.values.numel():
                    raise RankwiseError(f"{self.folder} lacks a part of {key}, which no rank held when it was saved.")
                items += needed
                memory[key, chunk.offsets] = chunk.values

        class Planner:
            def resolve_tensor(self, item: planner.ReadItem) -> torch.Tensor:
                whole = memory[item.dest_index.fqn, tuple(item.dest_index.offset or ())]
                spans = zip(item.dest_offsets, item.lengths, strict=True)
                return whole[tuple(slice(start, start + length) for start, length in spans)]

            def commit_tensor(self, item: planner.ReadItem, tensor: torch.Tensor) -> None:
                pass

        self._read(items, Planner())

    def _read(self, items: list[planner.ReadItem], receiver: Any) -> None:
        self._reader.read_data(planner.LoadPlan(items), receiver).wait()
