"""The notes that a rank leaves for `rankwise run --restarts`. Without that launcher, nothing is written.

Each is a file in a folder of the launcher's, on this node: `<pid>.<kind>`. A later note replaces the earlier one.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple, TypeVar

FOLDER, RESTART_COUNT = "RANKWISE_ATTEMPT_FOLDER", "RANKWISE_RESTART_COUNT"


class Moved(NamedTuple):
    """It is there while the process has a monitor, and changes as long as the process makes progress."""

    moves: int
    optimizer_steps: int
    timeout: float
    """The job's."""


class Saved(NamedTuple):
    """A step is whole on disk. The other two fields are from the moment at which the state was copied."""

    step: int
    optimizer_steps: int
    time: float


class Stuck(NamedTuple):
    """The monitor has proof that a wait can never end."""

    why: str
    time: float


class Raised(NamedTuple):
    """An exception has ended the program. The process may yet take long to exit."""

    summary: str
    traceback: str
    time: float
    follows_another: bool
    would_repeat: bool
    is_interrupt: bool


Note = TypeVar("Note", Moved, Saved, Stuck, Raised)


def number() -> int:
    """Which attempt this is, from 1."""
    return 1 + int(count) if (count := os.environ.get(RESTART_COUNT, "")).isdecimal() else 1


def tell(note: Note) -> None:
    if folder := os.environ.get(FOLDER):
        name = f"{os.getpid()}.{type(note).__name__}"
        try:
            Path(folder, f"{name}.draft").write_text(json.dumps(note))
            Path(folder, f"{name}.draft").replace(Path(folder, name))
        except OSError:  # The folder may be full. An old note would then mislead.
            take_back(type(note))


def take_back(kind: type[Note]) -> None:
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError):
            Path(folder, f"{os.getpid()}.{kind.__name__}").unlink()


def read(folder: Path, kind: type[Note]) -> dict[int, Note]:
    """By pid."""
    notes = {}
    for file in folder.glob(f"*.{kind.__name__}"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            notes[int(file.stem)] = kind(*json.loads(file.read_bytes()))
    return notes
