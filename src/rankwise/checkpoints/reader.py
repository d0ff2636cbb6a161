"""Reading one step's files, with no code from them run."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from rankwise.checkpoints import files, folders, pickles
from rankwise.checkpoints.dcp import Block, Chunk, Entry
from rankwise.checkpoints.folders import DamagedError, Manifest
from rankwise.collectives import buffers
from rankwise.errors import RankwiseError
from rankwise.process.output import counting_bytes
from rankwise.torch_internals.state import envelope

_MOST_OPEN_FILES = 64


class Reader:
    """One step. Its files stay open, so that it can be read to the end while a writer prunes it."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._manifest = folder, manifest
        self.skipped: Collection[str] = ()
        """The files that `fill` leaves out, as the targets already hold their values."""
        self._files: dict[str, IO[bytes]] = {}
        self._entries: dict[str, Entry] | None = None

    def open(self) -> None:
        for name in sorted(self._manifest.files)[:_MOST_OPEN_FILES]:
            with contextlib.suppress(DamagedError):  # `verify` says so.
                self._files[name] = self._open(name)
        self._require_same_step()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def verify(self, names: Collection[str]) -> dict[str, str]:
        """What is wrong with each of these files that is damaged."""
        found = {}
        with counting_bytes("verifying", sum(self._manifest.files[name].size for name in names)) as advance:
            for name in names:
                try:
                    with self._file(name) as file:
                        (size, crc32), expected = files.size_and_crc32(file, advance), self._manifest.files[name]
                    if size != expected.size:
                        raise DamagedError(f"{self.folder / name} has {size:,} bytes, and not {expected.size:,}")
                    if crc32 != expected.crc32:
                        raise DamagedError(f"{self.folder / name} does not match its checksum")
                except DamagedError as error:
                    found[name] = str(error)
        return found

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
        for key, block, file in self._in_order((key, self.entries[key].blocks[0]) for key in keys):
            try:
                found[key] = loads(file.read(block.length))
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
            dtype, _, blocks = self.entries[key]
            pairs = [(block, part) for block in blocks if (part := part_in(chunk, block)) is not None]
            if sum(part.values.numel() for _, part in pairs) != chunk.values.numel():
                raise RankwiseError(f"{self.folder} lacks a part of {key}, which no rank held when it was saved.")
            needed += [((dtype, part), block) for block, part in pairs if block.file not in self.skipped]
        with counting_bytes("loading", sum(block.length for _, block in needed)) as advance:
            for (dtype, part), block, file in self._in_order(needed):
                _read_into(part, block, dtype, file)
                advance(block.length)
        torch.autograd.graph.increment_version([part.values for (_, part), _ in needed])

    def _in_order(self, needed: Iterable[tuple[Any, Block]]) -> Iterator[tuple[Any, Block, IO[bytes]]]:
        """Each with its file, which stands at the block's start."""
        in_order = sorted(needed, key=lambda each: each[1])
        for name, blocks in itertools.groupby(in_order, key=lambda each: each[1].file):
            with self._file(name) as file:
                for purpose, block in blocks:
                    file.seek(block.start)
                    yield purpose, block, file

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


@contextlib.contextmanager
def verified(folder: Path) -> Iterator[Reader]:
    """For one process."""
    manifest = folders.read_manifest(folder)
    with contextlib.closing(Reader(folder, manifest)) as reader:
        reader.open()
        if damage := reader.verify(manifest.files):
            raise DamagedError(next(iter(damage.values())))
        yield reader


def part_in(chunk: Chunk, block: Block) -> Chunk | None:
    """The part of the chunk that lies in the block, over the same memory."""
    shape = chunk.values.shape
    if chunk.offsets == block.offsets and shape == block.shape:
        return chunk
    extents = zip(chunk.offsets, shape, block.offsets, block.shape, strict=True)
    spans = [range(max(own, other), min(own + length, other + size)) for own, length, other, size in extents]
    if not all(spans):
        return None
    slices = (slice(span.start - offset, span.stop - offset) for span, offset in zip(spans, chunk.offsets, strict=True))
    return Chunk(tuple(span.start for span in spans), chunk.values[tuple(slices)])


def _read_into(part: Chunk, block: Block, dtype: torch.dtype, file: Any) -> None:
    """Straight into the target, where that is possible."""
    target, (before, _) = part.values, envelope(dtype, block.shape)
    if file.read(len(before)) == before:
        fits = target.is_cpu and target.dtype == dtype and target.shape == block.shape and buffers.is_dense(target)
        stored = target if fits else torch.empty(block.shape, dtype=dtype, device=buffers.CPU)
        if file.readinto(buffers.memory_of(stored)) != stored.nbytes:
            raise DamagedError(f"{file.name} was cut short while it was read")
    else:  # Another version of torch has written it.
        file.seek(block.start)
        stored = pickles.loads(file.read(block.length))
    if stored is not target:
        target.copy_(cut(stored, block.offsets, part))


def cut(stored: torch.Tensor, offsets: Sequence[int], part: Chunk) -> torch.Tensor:
    """From a block at `offsets`, the values for a part that lies in it."""
    extents = zip(part.offsets, part.values.shape, offsets, strict=True)
    return stored[tuple(slice(start - offset, start - offset + length) for start, length, offset in extents)]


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
