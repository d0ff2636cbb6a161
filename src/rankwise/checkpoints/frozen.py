"""Frozen weights are written once. Each rank keeps them in a file of their own, to which later steps link."""

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import xxhash

from rankwise.checkpoints import dcp, files
from rankwise.checkpoints.dcp import Chunk, Identity, Item, Part
from rankwise.checkpoints.phases import Phases
from rankwise.checkpoints.reader import Reader, part_in
from rankwise.checks.digests import checksums
from rankwise.collectives.buffers import DTYPE_NAMES

_LEAST_BYTES = 1 << 20  # Less is not worth a file.


class Hashes:
    """Of the weights with no gradient, at the last save. One that has changed, as an EMA does, is not frozen."""

    def __init__(self) -> None:
        self._last: dict[Identity, str] = {}
        self._changed: set[Identity] = set()

    def sort_out(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], str]:
        """From a rank's copies: the other items, the frozen ones, and the hash of those."""
        candidates = {each.identity: each for each in items if each.is_frozen and each.identity not in self._changed}
        now = {identity: xxhash.xxh3_128_hexdigest(each.content) for identity, each in candidates.items()}
        self._changed.update(each for each in now if self._last.get(each, now[each]) != now[each])
        self._last = {identity: now[identity] for identity in sorted(now.keys() - self._changed)}
        frozen = [candidates[identity] for identity in self._last]
        if sum(len(each.content) for each in frozen) < _LEAST_BYTES:
            return [*items], [], ""
        taken = set(map(id, frozen))
        return [each for each in items if id(each) not in taken], frozen, _hash_of(self._last.items())


def link_or_write(
    path: Path, items: Sequence[Item], content: str, earlier: Path | None, advance: Callable[[int], object]
) -> Part:
    """`earlier` is a file with that `content`. All steps that link to it would fail with it, so it is verified."""
    part = (earlier and _link(path, items, earlier, advance)) or dcp.write_part(path, items, advance)
    return part._replace(checksum=part.checksum._replace(content=content))


def _link(path: Path, items: Sequence[Item], earlier: Path, advance: Callable[[int], object]) -> Part | None:
    try:
        os.link(earlier, path)
    except OSError:  # Not every file system can.
        return None
    part = dcp.lay_out(path.name, items, len)
    with contextlib.suppress(OSError), path.open("rb") as file:
        if sys.platform == "linux":  # Or the page cache would answer for the disk.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if files.size_and_crc32(file, advance) == part.checksum[:2]:
            return part
    path.unlink()
    return None


def are_held(phases: Phases, reader: Reader, contents: Mapping[str, str], own: Collection[tuple[str, Chunk]]) -> bool:
    """Whether the ranks' `own` tensors already have the values of these files, which are given with their hashes."""

    def hash_own() -> set[tuple[str, Identity, str]]:
        found = [
            (block.file, (key, block.offsets, block.shape, DTYPE_NAMES[part.values.dtype]), part.values)
            for key, chunk in own
            for block in reader.entries[key].blocks
            if block.file in contents and (part := part_in(chunk, block)) is not None
        ]
        hashes = checksums([values for _, _, values in found])
        return {(file, identity, text) for (file, identity, _), text in zip(found, hashes, strict=True)}

    # A rank that has other values for a block, or only a part of it, adds a second hash for that block.
    hashes = phases.on_all(hash_own)
    of_all = phases.run(lambda call: call.combine(hashes, operator.or_))
    return all(_hash_of(each[1:] for each in of_all if each[0] == file) == contents[file] for file in contents)


def _hash_of(blocks: Iterable[tuple[Identity, str]]) -> str:
    """It is stored in manifests, so it must never change."""
    return xxhash.xxh3_128_hexdigest(ascii(sorted(blocks)).encode())
