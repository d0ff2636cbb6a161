"""Logging: INFO once per job, and warnings from every rank."""

import functools
import logging
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwise import world
from rankwise.log import is_console

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
_SHOWN_ON = "_rankwise_shown_on"  # An attribute of a record: the ids of the streams that have shown it.


def configure_logging(level: int | str = "INFO", *, directory: str | os.PathLike[str] | None = None) -> None:
    """Show records below WARNING from the main rank alone, and the others from every rank, with rank and host.

    With `directory`, each rank also appends all its records to rank-N.log there. Your own handlers keep
    working, and those that write to the console follow the same rules. A second call replaces the first.
    """
    number = logging.getLevelName(level.upper()) if isinstance(level, str) else level
    if type(number) is not int:
        raise ValueError(f"level must be a number, or a name such as 'INFO' or 'DEBUG', not {level!r}.")
    rank, file = world.rank(), None
    if directory is not None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(Path(directory, f"rank-{rank}.log"), encoding="utf-8", errors="backslashreplace")
        file.setLevel(number)
        file.setFormatter(_FORMAT)
    _setup().apply(rank, number, file)


class _Stderr(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to whatever sys.stderr is at the time."""

    stream = property(lambda self: sys.stderr, lambda self, stream: None)


class _Setup:
    """What `configure_logging` has added to the logging module."""

    def __init__(self) -> None:
        self._rank = 0
        self._file: logging.Handler | None = None
        self._users_level = self._applied_level = logging.root.level
        self._console = _Stderr()
        self._console.setFormatter(_FORMAT)
        # Libraries add handlers at any time, and making a record is the last step before those run.
        self._make_record = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self._new_record)

    def apply(self, rank: int, level: int, file: logging.Handler | None) -> None:
        root = logging.root
        if self._file:
            root.removeHandler(self._file)
            self._file.close()
        self._rank, self._file = rank, file
        self._console.setLevel(level)
        for handler in filter(None, (file, self._console)):
            root.addHandler(handler)
        if root.level != self._applied_level:
            self._users_level = root.level
        self._applied_level = min(level, self._users_level)  # The user's handlers may want more than ours.
        root.setLevel(self._applied_level)

    def _new_record(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record, root = self._make_record(*args, **kwargs), logging.root
        if self._console in root.handlers:
            if root.handlers[-1] is not self._console:  # It shows only what no other handler has.
                root.handlers = sorted(root.handlers, key=lambda handler: handler is self._console)
            for handler in _console_handlers(record.name):
                if not any(getattr(each, "func", None) == self._admits for each in handler.filters):
                    handler.addFilter(functools.partial(self._admits, handler))
                    vars(handler)["format"] = functools.partial(self._labelled, handler.format)
        return record

    def _admits(self, handler: "logging.StreamHandler[Any]", record: logging.LogRecord) -> bool:
        if not is_console(handler.stream):  # It was given another stream since.
            return True
        if record.levelno < logging.WARNING and self._current_rank() != 0:
            return False
        shown_on = getattr(record, _SHOWN_ON, ())
        setattr(record, _SHOWN_ON, (*shown_on, id(handler.stream)))
        return not shown_on if handler is self._console else id(handler.stream) not in shown_on

    def _labelled(self, format: Callable[[logging.LogRecord], str], record: logging.LogRecord) -> str:
        """Every line of a traceback gets the label, as launchers merge the ranks' output line by line."""
        label = f"[rank {self._current_rank()} {socket.gethostname()}] " if record.levelno >= logging.WARNING else ""
        return label + format(record).replace("\n", f"\n{label}")

    def _current_rank(self) -> int:
        joined = world.joined_world()
        return joined.rank if joined else self._rank


_setup = functools.cache(_Setup)


def _console_handlers(name: str | None) -> "list[logging.StreamHandler[Any]]":
    """Those that a logger's records pass on their way to the root. None, if they do not get there."""
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        if logger.parent and not logger.propagate:
            return []
        handlers += logger.handlers
        logger = logger.parent
    return [each for each in handlers if isinstance(each, logging.StreamHandler) and is_console(each.stream)]
