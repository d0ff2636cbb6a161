"""Files in the format of torch.distributed.checkpoint: each entry is a `torch.save`, and `.metadata` says where.

torch's own `save` and `load` communicate on its groups, unpickle whatever the files hold, and verify nothing.
"""

import contextlib
import importlib
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from rankwise.checkpoints import folders, pickles
from rankwise.checkpoints.files import creating
from rankwise.checkpoints.folders import Checksum, DamagedError, Manifest
from rankwise.checkpoints.trees import Place
from rankwise.errors import RankwiseError
from rankwise.torch_internals.models import is_dtensor
from rankwise.torch_internals.state import PORTABLE_TENSOR_PROPERTIES, dtensor_chunks, storage_info

_MOST_OPEN_FILES = 64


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

    @property
    def identity(self) -> tuple[object, ...]:
        """Which block it is, as plain data."""
        if isinstance(self.content, bytes):
            return (self.key,)
        return (
            self.key,
            tuple(map(int, self.content.offsets)),
            tuple(self.content.values.shape),
            str(self.content.values.dtype),
        )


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

    def fits(self, tensor: torch.Tensor) -> bool:
        return (tuple(tensor.shape), tensor.dtype) == (self.shape, self.dtype)


class Part(NamedTuple):
    """What a rank has written."""

    file: str
    checksum: Checksum
    entries: Mapping[str, Entry]
    places: Mapping[str, Place]


def local_chunks(tensor: torch.Tensor) -> list[Chunk]:
    """This rank's blocks of the tensor, over the same memory."""
    tensor = tensor.detach()
    if not tensor.numel():  # It needs an entry all the same.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if not is_dtensor(tensor):
        return [Chunk((0,) * tensor.dim(), tensor)]
    return [Chunk(offsets, values) for offsets, values in dtensor_chunks(tensor) if values.numel()]


# Writing


def torchs_metadata() -> Any:
    """The module takes a second to import, and a build of torch may lack it. So it is loaded only when it is needed."""
    return importlib.import_module("torch.distributed.checkpoint.metadata")


def write_part(folder: Path, rank: int, items: Sequence[Item]) -> Part:
    """Each tensor must be on the CPU, and fill its storage."""
    name, entries = f"__{rank}_0.distcp", dict[str, Entry]()
    with creating(folder / name) as file, pickles.raising_the_os_error():
        stream: Any = _Summing(file)
        for key, _, content, whole_shape in items:
            start = stream.size
            if isinstance(content, bytes):
                stream.write(content)
                entries[key] = Entry(None, (), [Block(name, start, len(content))])
            else:
                torch.save(content.values, stream)
                block = Block(name, start, stream.size - start, content.offsets, tuple(content.values.shape))
                entries.setdefault(key, Entry(content.values.dtype, whole_shape, [])).blocks.append(block)
    return Part(name, Checksum(stream.size, stream.crc32), entries, {item.key: item.place for item in items})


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
    with creating(folder / folders.METADATA) as file:
        _MetadataPickler(stream := _Summing(file), protocol=4).dump(metadata.Metadata(entries, places, stored))
    return {part.file: part.checksum for part in parts} | {folders.METADATA: Checksum(stream.size, stream.crc32)}


class _Summing:
    """It sums what this process writes. Reading the file back would vouch for whatever another job has put there."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size = self.crc32 = 0
        self._file, self.flush = file, file.flush

    def write(self, data: Any) -> int:
        written = self._file.write(data)
        self.size, self.crc32 = self.size + written, zlib.crc32(data, self.crc32)
        return written


class _MetadataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "TensorProperties":
            return NotImplemented
        make, arguments, state, *_ = value.__reduce_ex__(4)
        return make, arguments, state[:PORTABLE_TENSOR_PROPERTIES]


# Reading


class Reader:
    """One step. Its files stay open, so that it can be read to the end while a writer prunes it."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._manifest = folder, manifest
        self._files: dict[str, IO[bytes]] = {}
        self._entries: dict[str, Entry] | None = None

    def open(self) -> None:
        for name in sorted(self._manifest.files)[:_MOST_OPEN_FILES]:
            self._files[name] = self._open(name)
        self._require_same_step()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def verify(self, names: Iterable[str]) -> None:
        for name in names:
            size, crc32, expected = 0, 0, self._manifest.files[name]
            with self._file(name) as file:
                while block := file.read(1 << 20):
                    size, crc32 = size + len(block), zlib.crc32(block, crc32)
            if size != expected.size:
                raise DamagedError(f"{self.folder / name} has {size:,} bytes, and not {expected.size:,}")
            if crc32 != expected.crc32:
                raise DamagedError(f"{self.folder / name} does not match its checksum")

    @property
    def entries(self) -> Mapping[str, Entry]:
        if self._entries is None:
            with self._file(folders.METADATA) as file:
                try:
                    self._entries = _entries_in(_MetadataUnpickler(file).load())
                except pickle.UnpicklingError as error:
                    raise RankwiseError(f"{file.name} cannot be read: {error}.") from None
        return self._entries

    def values(self, keys: Iterable[str], loads: Callable[[bytes], Any] = pickles.loads) -> dict[str, Any]:
        """Entries that are not tensors."""
        found = {}
        for key, data in self._read((key, self.entries[key].blocks[0]) for key in keys):
            try:
                found[key] = loads(data)
            except pickle.UnpicklingError as error:
                raise RankwiseError(
                    f"{key} in {self.folder} holds {pickles.refused_in(error)}, and loading that could run code. If "
                    "you trust it, allow it with torch.serialization.add_safe_globals."
                ) from None
        return found

    def fill(self, targets: Iterable[tuple[str, Chunk]]) -> None:
        """Read into each chunk the stored blocks that overlap it, one at a time."""
        needed = []
        for key, chunk in (each for each in targets if each[1].values.numel()):
            overlaps = [
                (block, spans) for block in self.entries[key].blocks if (spans := _overlap(chunk, block)) is not None
            ]
            if sum(prod(map(len, spans)) for _, spans in overlaps) != chunk.values.numel():
                raise RankwiseError(f"{self.folder} lacks a part of {key}, which no rank held when it was saved.")
            needed += [((chunk, block.offsets, spans), block) for block, spans in overlaps]
        for (chunk, offsets, spans), data in self._read(needed):
            _narrowed(chunk, spans).copy_(_narrowed(Chunk(offsets, pickles.loads(data)), spans))

    def _read(self, needed: Iterable[tuple[Any, Block]]) -> Iterator[tuple[Any, bytes]]:
        in_order = sorted(needed, key=lambda each: each[1])
        for name, blocks in itertools.groupby(in_order, key=lambda each: each[1].file):
            with self._file(name) as file:
                for purpose, block in blocks:
                    file.seek(block.start)
                    yield purpose, file.read(block.length)

    @contextlib.contextmanager
    def _file(self, name: str) -> Iterator[IO[bytes]]:
        if name in self._files:
            self._files[name].seek(0)
            yield self._files[name]
            return
        with self._open(name) as file:
            self._require_same_step()
            yield file

    def _open(self, name: str) -> IO[bytes]:
        if name not in self._manifest.files:
            raise DamagedError(f"{self.folder / folders.METADATA} names a file that the manifest lacks")
        try:
            return (self.folder / name).open("rb")
        except FileNotFoundError as error:
            raise DamagedError(f"{error.filename} is missing") from None

    def _require_same_step(self) -> None:
        """The manifest is deleted first. So if it is still there, the files that are open by now are its own."""
        if not folders.still_has(self.folder, self._manifest):
            raise DamagedError(f"{self.folder / folders.MANIFEST} is missing, or has changed")


class _Record:
    """Stands for any of torch's classes in `.metadata`, whose fields differ between its versions."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("torch.distributed.checkpoint.") or module == "torch.serialization":
            return _Record
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        raise pickle.UnpicklingError(f"it holds {module}.{name}, and loading that could run code")


def _entries_in(metadata: _Record) -> dict[str, Entry]:
    stored = {
        (index.state["fqn"], tuple(index.state.get("offset") or ())): [
            info.state[each] for each in ("relative_path", "offset", "length")
        ]
        for index, info in metadata.state["storage_data"].items()
    }
    entries = {}
    for key, record in metadata.state["state_dict_metadata"].items():
        if not record.state:
            entries[key] = Entry(None, (), [Block(*stored[key, ()])])
            continue
        extents = ((tuple(each.state["offsets"]), tuple(each.state["sizes"])) for each in record.state["chunks"])
        blocks = [Block._make([*stored[key, offsets], offsets, shape]) for offsets, shape in extents]
        entries[key] = Entry(record.state["properties"].state[0], tuple(record.state["size"]), blocks)
    return entries


def _overlap(chunk: Chunk, block: Block) -> list[range] | None:
    """For each dimension, the indices in the whole tensor that both have."""
    extents = zip(chunk.offsets, chunk.values.shape, block.offsets, block.shape, strict=True)
    spans = [range(max(own, other), min(own + length, other + size)) for own, length, other, size in extents]
    return spans if all(spans) else None


def _narrowed(chunk: Chunk, spans: Sequence[range]) -> torch.Tensor:
    pairs = zip(spans, chunk.offsets, strict=True)
    return chunk.values[tuple(slice(span.start - offset, span.stop - offset) for span, offset in pairs)]
