"""The folders of a checkpoint directory: what each holds, and how one is begun, committed, set aside and deleted.

    step-00000500/
        __0_0.distcp ...      each rank's part,
        __0_1.distcp ...      its frozen weights, if it has any, often as a link to an earlier step's file, and
        .metadata             their index, both in the format of torch.distributed.checkpoint
        rankwise.json         the manifest, which is written last and deleted first. It alone makes a step whole.
        rankwise.unfinished   says that a folder with no manifest is being written or deleted, and is not damaged
    refused-step-00000600/    the newest state that a check has refused
    set-aside-1/step-.../     the steps that the first rollback has left

Nothing depends on renaming, which some mounts lack. A step that is saved again goes to `step-00000500.again-1`, and
takes the plain name once the earlier folder is gone.
"""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise.checkpoints.files import creating, sync_folder
from rankwise.errors import RankwiseError
from rankwise.launchers.schedulers import Attempt

METADATA = ".metadata"
MANIFEST = "rankwise.json"
REFUSED = "refused-"
NAME = re.compile(rf"({REFUSED})?step-([0-9]+)(?:\.again-([0-9]+))?")
_UNFINISHED = "rankwise.unfinished"
_FORMAT, _VERSION = "rankwise_checkpoints", 2  # A step with no file of frozen weights is written as version 1.
_DATA = re.compile(r"__[0-9]+_[01]\.distcp|\.metadata")


class DamagedError(RankwiseError):
    """A step's folder is not whole. The text names the file."""


class Checksum(NamedTuple):
    size: int
    crc32: int
    content: str | None = None
    """Of a file of frozen weights, the hash of what it holds."""


class Score(NamedTuple):
    kind: str
    """Either "score", of which the highest is best, or "loss"."""
    value: float


class Manifest(NamedTuple):
    files: Mapping[str, Checksum]
    rollbacks: tuple[int, ...]
    """For each rollback in the directory before this step, the last step that stayed in the history."""
    attempt: Attempt
    """The attempt that has written it."""
    started_from: int | None
    """The step that this attempt had passed to `restore` before it saved."""
    writers: tuple[str, ...]
    """A random name for each start of the job that the step goes back to."""
    score: Score | None
    nonce: str
    """By it, a reader notices that the step was replaced, even by one with the same bytes."""


class StepFolder(NamedTuple):
    step: int
    generation: int
    name: str
    manifest: Manifest | None = None
    damage: str | None = None
    """Why it has no manifest. None if it is only unfinished."""

    @property
    def is_unfinished(self) -> bool:
        return self.manifest is None and self.damage is None


def scan(directory: Path) -> list[StepFolder]:
    """All steps, newest first. Beside a writer that prunes, one pass can miss every whole step, so it may take more."""
    found, earlier = _scan(directory), None
    while found != earlier and (any(each.damage for each in found) or not any(each.manifest for each in found)):
        found, earlier = _scan(directory), found
    return found


def history(found: Sequence[StepFolder]) -> list[StepFolder]:
    """The finished steps that no rollback has left. A step is left once a step from after the rollback is whole."""
    rollbacks = rollbacks_in(found)
    return [
        each
        for each in found
        if each.damage
        or (each.manifest and all(each.step <= kept for kept in rollbacks[len(each.manifest.rollbacks) :]))
    ]


def scores(found: Sequence[StepFolder]) -> dict[int, Score]:
    return {each.step: each.manifest.score for each in found if each.manifest and each.manifest.score}


def best_first(scored: Mapping[int, Score]) -> list[int]:
    """The steps whose score is of the newest one's kind. Among equals, the earlier step is the better."""
    alike = [step for step in sorted(scored) if scored[step].kind == scored[max(scored)].kind]
    return sorted(alike, key=lambda step: scored[step].value * (1 if scored[step].kind == "loss" else -1))


def rollbacks_in(found: Sequence[StepFolder]) -> tuple[int, ...]:
    return max((each.manifest.rollbacks for each in found if each.manifest), key=len, default=())


def data_file(rank: int, *, is_frozen: bool = False) -> str:
    return f"__{rank}_{is_frozen:d}.distcp"


def writer_of(file: str) -> int:
    return 0 if file == METADATA else int(file.split("_")[2])


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields[_FORMAT] > _VERSION:
            raise newer_format(folder, fields[_FORMAT], _VERSION)
        files = {name: Checksum(**checksum) for name, checksum in fields["files"].items()}
        if METADATA not in files or not all(map(_DATA.fullmatch, files)):
            raise ValueError
        attempt = {kind: (str(name), int(count)) for kind, (name, count) in fields.get("attempt", {}).items()}
        return Manifest(
            files,
            tuple(map(int, fields.get("rollbacks", ()))),
            attempt,
            fields.get("started_from"),
            tuple(map(str, fields.get("writers", ()))),
            Score(str(fields["score"][0]), float(fields["score"][1])) if fields.get("score") else None,
            str(fields.get("nonce", "")),
        )
    except FileNotFoundError as error:
        raise DamagedError(f"{error.filename} is missing") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedError(f"{folder / MANIFEST} is damaged") from None


def read_step(folder: Path) -> StepFolder:
    """One that the user has named, and may have renamed."""
    name = NAME.fullmatch(folder.name)
    step = StepFolder(int(name[2]) if name else 0, 0, folder.name)
    try:
        return step._replace(manifest=read_manifest(folder))
    except DamagedError as error:
        return step._replace(damage=str(error))


def still_has(folder: Path, manifest: Manifest) -> bool:
    """False once a writer has begun to delete the step, or has replaced it."""
    with contextlib.suppress(OSError, DamagedError):
        return read_manifest(folder) == manifest
    return False


def looks_whole(directory: Path, folder: StepFolder) -> bool:
    """Judges a step by the sizes of its files alone."""
    files = folder.manifest.files if folder.manifest else {}
    with contextlib.suppress(OSError):
        return bool(files) and all(
            (directory / folder.name / name).stat().st_size == files[name].size for name in files
        )
    return False


def refused(directory: Path) -> list[StepFolder]:
    return [_read(directory, name) for name in _names(directory) if name[1]]


def begin(directory: Path, step: int, taken: Sequence[StepFolder], prefix: str = "") -> StepFolder:
    """A new folder, with another name than those in `taken`: the ranks of a killed job may still write to one."""
    generation = max((each.generation + 1 for each in taken if each.step == step), default=0)
    while os.path.lexists(path := directory / (prefix + _name(step, generation))):
        generation += 1
    path.mkdir()
    with creating(path / _UNFINISHED):
        pass
    return StepFolder(step, generation, path.name)


def is_begun(folder: Path) -> bool:
    return (folder / _UNFINISHED).exists()


def commit(folder: Path, manifest: Manifest) -> None:
    files = {
        name: {field: value for field, value in checksum._asdict().items() if value is not None}
        for name, checksum in manifest.files.items()
    }
    version = _VERSION if any(each.content for each in manifest.files.values()) else 1
    sync_folder(folder)
    with creating(folder / MANIFEST) as file:
        file.write(json.dumps({_FORMAT: version, **manifest._asdict(), "files": files}, indent=1).encode())
    with contextlib.suppress(OSError):  # Some mounts cannot delete.
        (folder / _UNFINISHED).unlink()
    sync_folder(folder)
    sync_folder(folder.parent)


def take_plain_name(directory: Path, folder: StepFolder) -> StepFolder:
    plain = folder.name.partition(".")[0]
    if not os.path.lexists(directory / plain):
        with contextlib.suppress(OSError):
            (directory / folder.name).rename(directory / plain)
            return folder._replace(generation=0, name=plain)
    return folder


def set_aside(directory: Path, folder: StepFolder, rollback: int) -> None:
    """This only tidies up, as the manifests say which steps have been left. A link to a folder is the user's."""
    source, target = directory / folder.name, directory / f"set-aside-{rollback}" / folder.name
    if not source.is_symlink() and _is_ours(source) and not os.path.lexists(target):
        with contextlib.suppress(OSError):
            target.parent.mkdir(exist_ok=True)
            source.rename(target)


def delete(folder: Path) -> None:
    """Only our own files, and only from a folder that we made. A link to a folder is the user's."""
    if folder.is_symlink() or not _is_ours(folder):
        return
    with contextlib.suppress(OSError):  # The disk may be full.
        (folder / _UNFINISHED).touch()
    for name in (MANIFEST, *filter(_DATA.fullmatch, os.listdir(folder)), _UNFINISHED):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _scan(directory: Path) -> list[StepFolder]:
    found = (_read(directory, name) for name in _names(directory) if not name[1])
    return sorted(found, key=lambda each: (each.step, each.generation), reverse=True)


def _names(directory: Path) -> list[re.Match[str]]:
    with contextlib.suppress(FileNotFoundError):
        return [*filter(None, map(NAME.fullmatch, os.listdir(directory)))]
    return []


def _read(directory: Path, name: re.Match[str]) -> StepFolder:
    folder, path = StepFolder(int(name[2]), int(name[3] or 0), name[0]), directory / name[0]
    try:
        return folder._replace(manifest=read_manifest(path))
    except (DamagedError, OSError) as error:
        try:
            names = os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return folder
        # A mount may remember that a file was missing. If the listing has the manifest, the step is not ours to delete.
        is_hidden = MANIFEST in names and not os.path.exists(path / MANIFEST)
        if (_UNFINISHED in names and not is_hidden) or not any(
            each == MANIFEST or _DATA.fullmatch(each) for each in names
        ):
            return folder
        if isinstance(error, OSError):
            raise
        return folder._replace(damage=str(error))


def _name(step: int, generation: int) -> str:
    return f"step-{step:08}" + (f".again-{generation}" if generation else "")


def _is_ours(folder: Path) -> bool:
    return os.path.exists(folder / _UNFINISHED) or os.path.exists(folder / MANIFEST)


def newer_format(path: Path, found: object, known: int) -> RankwiseError:
    return RankwiseError(
        f"{path} has checkpoint format {found!r}, which is newer than this rankwise reads ({known}). Upgrade rankwise."
    )
