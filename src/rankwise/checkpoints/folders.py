"""The steps in a directory: which are whole, and how one is begun, committed and deleted.

    step-00000500/
        __0_0.distcp ...      each rank's part, and
        .metadata             their index, both as torch.distributed.checkpoint writes them
        rankwise.json         the manifest: the format's version, and each file's size and CRC-32
        rankwise.unfinished   only while the folder is being written or deleted

Nothing depends on renaming, which some mounts lack. A step that is saved again goes to `step-00000500.again-1`, and
takes the plain name once the earlier folder is gone.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from rankwise.checkpoints.atomic import sync_folder, write_and_sync
from rankwise.errors import RankwiseError

METADATA = ".metadata"
MANIFEST = "rankwise.json"
_UNFINISHED = "rankwise.unfinished"
_FORMAT, _VERSION = "rankwise_checkpoints", 1
_STEP = re.compile(r"step-([0-9]+)(?:\.again-([0-9]+))?")
_DATA = re.compile(r"__[0-9]+_0\.distcp|\.metadata")


class DamagedError(RankwiseError):
    """A step's folder is not whole. The text names the file."""


class Checksum(NamedTuple):
    size: int
    crc32: int


class StepFolder(NamedTuple):
    step: int
    generation: int
    path: Path


def find(directory: Path) -> list[StepFolder]:
    """Newest first, whole or not."""
    found = []
    for path in directory.iterdir() if directory.exists() else ():
        if (name := _STEP.fullmatch(path.name)) and path.is_dir() and (_is_ours(path) or _data_files(path)):
            found.append(StepFolder(int(name[1]), int(name[2] or 0), path))
    return sorted(found, reverse=True)


def is_unfinished(folder: Path) -> bool:
    return (folder / _UNFINISHED).exists()


def read_manifest(folder: Path) -> dict[str, Checksum]:
    """It also checks that each file is there, with its size."""
    if is_unfinished(folder):
        raise DamagedError(f"{folder / _UNFINISHED} shows that it was never finished")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest[_FORMAT] > _VERSION:
            raise RankwiseError(
                f"{folder} has checkpoint format {manifest[_FORMAT]}, which is newer than this rankwise reads "
                f"({_VERSION}). Upgrade rankwise."
            )
        files = {name: Checksum(**fields) for name, fields in manifest["files"].items()}
        if METADATA not in files or not all(map(_DATA.fullmatch, files)):
            raise ValueError
        for name, checksum in files.items():
            if (size := (folder / name).stat().st_size) != checksum.size:
                raise DamagedError(f"{folder / name} has {size:,} bytes, and not {checksum.size:,}")
    except FileNotFoundError as error:
        raise DamagedError(f"{error.filename} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedError(f"{folder / MANIFEST} is damaged") from None
    return files


def looks_whole(folder: Path) -> bool:
    """Without reading the data."""
    with contextlib.suppress(RankwiseError):
        return bool(read_manifest(folder))
    return False


def checksum_of(path: Path) -> Checksum:
    size = crc32 = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return Checksum(size, crc32)


def first_damage(folder: Path, files: Mapping[str, Checksum]) -> str | None:
    changed = (name for name, checksum in files.items() if checksum_of(folder / name) != checksum)
    return next((f"{folder / name} does not match its checksum" for name in changed), None)


def begin(directory: Path, step: int, prefix: str = "") -> Path:
    """A new folder for the step. What earlier writes left unfinished goes first, to make room."""
    for folder in find(directory):
        if is_unfinished(folder.path):
            delete(folder.path)
    generation = max((each.generation + 1 for each in find(directory) if each.step == step and not prefix), default=0)
    while os.path.lexists(path := directory / f"{prefix}{_name(step, generation)}"):
        generation += 1
    path.mkdir(parents=True)
    write_and_sync(path / _UNFINISHED, b"")
    return path


def commit(folder: Path, files: Mapping[str, Checksum]) -> None:
    manifest = {_FORMAT: _VERSION, "files": {name: checksum._asdict() for name, checksum in files.items()}}
    write_and_sync(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    sync_folder(folder)
    (folder / _UNFINISHED).unlink()
    sync_folder(folder)
    sync_folder(folder.parent)


def prune(committed: Path, step: int, keep: int | None, damaged: Collection[int]) -> None:
    """Delete what the new step replaces, and the steps before the last `keep`. Later steps are left alone."""
    others = [each for each in find(committed.parent) if each.path != committed and each.step <= step]
    kept = {step}
    for folder in others:
        if folder.step == step or (keep is not None and len(kept) >= keep):
            delete(folder.path)
        elif folder.step not in damaged and looks_whole(folder.path):
            kept.add(folder.step)
    plain = committed.with_name(_name(step, 0))
    if not os.path.lexists(plain) and not any(each.step == step and each.path.exists() for each in others):
        with contextlib.suppress(OSError):
            committed.rename(plain)


def delete(folder: Path) -> None:
    """Only our own files, and only from a folder that we made. A link to a folder is the user's."""
    if folder.is_symlink() or not _is_ours(folder):
        return
    with contextlib.suppress(OSError):  # The disk may be full.
        (folder / _UNFINISHED).touch()
    for path in [*_data_files(folder), folder / MANIFEST, folder / _UNFINISHED]:
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _name(step: int, generation: int) -> str:
    return f"step-{step:08}" + (f".again-{generation}" if generation else "")


def _is_ours(folder: Path) -> bool:
    return is_unfinished(folder) or (folder / MANIFEST).exists()


def _data_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _DATA.fullmatch(path.name)]
