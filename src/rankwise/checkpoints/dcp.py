"""Writing files as torch.distributed.checkpoint does: each entry is a `torch.save`, and `.metadata` says where.

torch's own `save` and `load` communicate on its groups, unpickle whatever the files hold, and verify nothing.
"""

import importlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from zlib_ng import zlib_ng

from rankwise.checkpoints import folders
from rankwise.checkpoints.files import creating
from rankwise.checkpoints.folders import Checksum
from rankwise.checkpoints.trees import Place
from rankwise.collectives.buffers import DTYPE_NAMES
from rankwise.torch_internals.models import is_dtensor
from rankwise.torch_internals.state import PORTABLE_TENSOR_PROPERTIES, dtensor_chunks, envelope, storage_info

Identity = tuple[str, tuple[int, ...], tuple[int, ...], str]
"""Which block it is, as plain data: its key, offsets, shape and dtype."""


class Chunk(NamedTuple):
    """A block of a tensor."""

    offsets: tuple[int, ...]
    values: torch.Tensor


class Item(NamedTuple):
    """One thing for one rank to write."""

    key: str
    place: Place
    content: Any
    """A block of a tensor, and later a memoryview of its copy. Without `dtype`, bytes, or what makes them."""
    dtype: torch.dtype | None = None
    offsets: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    whole_shape: tuple[int, ...] = ()
    is_frozen: bool = False

    @property
    def identity(self) -> Identity:
        return self.key, self.offsets, self.shape, DTYPE_NAMES[self.dtype] if self.dtype else ""


class Block(NamedTuple):
    """Where an item is stored, and which part of its tensor it is."""

    file: str
    start: int
    length: int
    offsets: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()


class Entry(NamedTuple):
    """What is stored under one key."""

    dtype: torch.dtype | None
    """None if it is no tensor."""
    shape: tuple[int, ...]
    blocks: list[Block]


class Part(NamedTuple):
    """A file that a rank has written."""

    file: str
    checksum: Checksum
    entries: Mapping[str, Entry]
    places: Mapping[str, Place]


def local_chunks(tensor: torch.Tensor, layouts: dict[object, Any]) -> list[Chunk]:
    """This rank's blocks of the tensor, over the same memory. Pass the same dict for all tensors of a state."""
    if is_dtensor(tensor) and all(tensor.shape):
        return [Chunk(offsets, values) for offsets, values in dtensor_chunks(tensor, layouts) if values.numel()]
    if not all(tensor.shape):  # It needs an entry all the same.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return [Chunk((0,) * tensor.dim(), tensor.detach() if tensor.requires_grad else tensor)]


def torchs_metadata() -> Any:
    """The module takes a second to import, and a build of torch may lack it. So it is loaded only when it is needed."""
    return importlib.import_module("torch.distributed.checkpoint.metadata")


def write_part(path: Path, items: Sequence[Item], advance: Callable[[int], object]) -> Part:
    with creating(path) as file:
        return lay_out(path.name, items, lambda data: advance(file.write(data)))


def lay_out(name: str, items: Sequence[Item], write: Callable[[Any], object]) -> Part:
    """It sums what it passes to `write`. Reading a file back would vouch for whatever another job has put there."""
    size, crc32, entries = 0, 0, dict[str, Entry]()
    for item in items:
        start = size
        for data in _bytes_of(item):
            write(data)
            size, crc32 = size + len(data), zlib_ng.crc32(data, crc32)
        block = Block(name, start, size - start, item.offsets, item.shape)
        entries.setdefault(item.key, Entry(item.dtype, item.whole_shape, [])).blocks.append(block)
    return Part(name, Checksum(size, crc32), entries, {item.key: item.place for item in items})


def _bytes_of(item: Item) -> Iterator[Any]:
    if item.dtype:
        before, after = envelope(item.dtype, item.shape)
        yield from (before, item.content, after)
    else:
        yield item.content() if callable(item.content) else item.content


def write_metadata(folder: Path, parts: Sequence[Part]) -> dict[str, Checksum]:
    """Returns the checksums of all files. Of a block that several ranks have written, the first counts."""
    metadata = torchs_metadata()
    entries: dict[str, Any] = {}
    stored: dict[object, object] = {}
    for key, (dtype, shape, blocks) in (pair for part in parts for pair in part.entries.items()):
        if key not in entries:
            properties = dtype and metadata.TensorProperties(dtype=dtype)
            tensor = properties and metadata.TensorStorageMetadata(properties, torch.Size(shape), [])
            entries[key] = tensor or metadata.BytesStorageMetadata()
        for block in blocks:
            if (index := metadata.MetadataIndex(key, block.offsets if dtype else None)) not in stored:
                stored[index] = storage_info(block.file, block.start, block.length)
                if dtype:
                    extent = torch.Size(block.offsets), torch.Size(block.shape)
                    entries[key].chunks.append(metadata.ChunkStorageMetadata(*extent))
    places = {key: place for part in parts for key, place in part.places.items()}
    content = io.BytesIO()
    _MetadataPickler(content, protocol=4).dump(metadata.Metadata(entries, places, stored))
    with creating(folder / folders.METADATA) as file:
        own = Checksum(file.write(content.getbuffer()), zlib_ng.crc32(content.getbuffer()))
    return {part.file: part.checksum for part in parts} | {folders.METADATA: own}


class _MetadataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "TensorProperties":
            return NotImplemented
        make, arguments, state, *_ = value.__reduce_ex__(4)
        return make, arguments, state[:PORTABLE_TENSOR_PROPERTIES]
