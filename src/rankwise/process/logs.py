"""Logging: INFO once per job, warnings from every rank, and a file for each rank."""

import functools
import logging
import os

from rankwise import world
from rankwise.paths import path_to_write
from rankwise.process.console import Console
from rankwise.process.log_file import LogFile

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")


def configure_logging(level: int | str = "INFO", *, directory: str | os.PathLike[str] | None = None) -> None:
    """Show records below WARNING from the main rank alone, and the others from every rank, with rank and host.

    Your own handlers keep working, and those that write to the console follow the same rules. A second call replaces
    the first. It does not communicate.

    Args:
        level: The lowest level to show, as a number or a name.
        directory: Where each rank appends to rank-N.log: all its records, its warnings and its uncaught exceptions.

    Raises:
        ValueError: If `level` is no logging level, or `directory` is a URL or holds a variable.
        OSError: If the file cannot be opened. The earlier set-up then stays.
    """
    number = logging.getLevelName(level.upper()) if isinstance(level, str) else level
    if type(number) is not int:
        raise ValueError(f"level must be a number, or a name such as 'INFO' or 'DEBUG', not {level!r}.")
    rank, file = world.rank(), None
    if directory is not None:
        folder = path_to_write(directory)
        folder.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(folder / f"rank-{rank}.log", encoding="utf-8", errors="backslashreplace")
        file.setLevel(number)
        file.setFormatter(_FORMAT)
    _setup().apply(rank, number, file)


class _Setup:
    """What `configure_logging` has added to the logging module."""

    def __init__(self) -> None:
        self._console, self._file = Console(_FORMAT), LogFile()
        self._users_level = self._applied_level = logging.root.level

    def apply(self, rank: int, level: int, file: logging.Handler | None) -> None:
        self._file.replace(file)
        self._console.start(rank, level)
        if logging.root.level != self._applied_level:
            self._users_level = logging.root.level
        self._applied_level = min(level, self._users_level)  # The user's handlers may want more than ours.
        logging.root.setLevel(self._applied_level)


_setup = functools.cache(_Setup)
