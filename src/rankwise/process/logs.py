"""Logging: INFO once per job, warnings from every rank, and a file for each rank."""

import contextlib
import functools
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from rankwise import world
from rankwise.arguments import path_to_write
from rankwise.lifecycle import stop
from rankwise.messages import handlers_of, is_console
from rankwise.timeouts import within

_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S")
_SHOWN_ON = "_rankwise_shown_on"  # An attribute of a record: the ids of the streams that have shown it.


def configure_logging(level: int | str = "INFO", *, directory: str | os.PathLike[str] | None = None) -> None:
    """Show records below WARNING from the main rank alone, and the others from every rank, with rank and host.

    Your own handlers keep working, and those that write to the console now follow the same rules. A second call
    replaces the first. It does not communicate.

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
        self._console, self._file = _StderrHandler(), LogFile()
        self._console.setFormatter(_FORMAT)
        self.launchers_rank = 0
        self._users_level = self._applied_level = logging.root.level

    def apply(self, rank: int, level: int, file: logging.Handler | None) -> None:
        self.launchers_rank = rank
        self._file.replace(file)
        self._console.setLevel(level)
        logging.root.removeHandler(self._console)
        logging.root.addHandler(self._console)  # It comes last, and shows only what no other handler has shown.
        for handler in _console_handlers():
            if not isinstance(handler.formatter, _Labelled):
                handler.setFormatter(_Labelled(handler.formatter or logging.Formatter()))
            if not any(isinstance(each, _Once) for each in handler.filters):
                handler.addFilter(_Once(handler))
        if logging.root.level != self._applied_level:
            self._users_level = logging.root.level
        self._applied_level = min(level, self._users_level)  # The user's handlers may want more than ours.
        logging.root.setLevel(self._applied_level)


_setup = functools.cache(_Setup)


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to whatever sys.stderr is at the time."""

    stream = property(lambda self: sys.stderr, lambda self, stream: None)


class _Labelled(logging.Formatter):
    """Gives each line of a warning its rank, as launchers merge the ranks' output line by line."""

    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        text = self._inner.format(record)
        if record.levelno < logging.WARNING:
            return text
        label = f"[rank {_rank()} {socket.gethostname()}] "
        return label + text.replace("\n", f"\n{label}")


class _Once(logging.Filter):
    """Lets a record below WARNING pass on the main rank only, and any record once for each stream."""

    def __init__(self, handler: "logging.StreamHandler[Any]") -> None:
        super().__init__()
        self._handler = handler

    def filter(self, record: logging.LogRecord) -> bool:
        stream, chain = self._handler.stream, [*handlers_of(logging.getLogger(record.name))]
        if not is_console(stream) or not any(isinstance(each, _StderrHandler) for each in chain):
            return True  # The handler was given another stream since, or also serves a logger that does not propagate.
        if record.levelno < logging.WARNING and _rank() != 0:
            return False
        shown_on = getattr(record, _SHOWN_ON, ())
        setattr(record, _SHOWN_ON, (*shown_on, id(stream)))
        if not isinstance(self._handler, _StderrHandler):
            return id(stream) not in shown_on
        # The user's own handler for stderr may have dropped the record on purpose, as one that holds a secret.
        others = (each for each in chain if each is not self._handler and getattr(each, "stream", None) is stream)
        return not shown_on and all(each.level > record.levelno for each in others)


def _rank() -> int:
    joined = world.joined_world()
    return joined.rank if joined else _setup().launchers_rank


def _console_handlers() -> "Iterator[logging.StreamHandler[Any]]":
    """Those of the root logger, and of the loggers whose records reach it."""
    named = (each for each in [*logging.root.manager.loggerDict.values()] if isinstance(each, logging.Logger))
    for logger in (logging.root, *named):
        if any(isinstance(each, _StderrHandler) for each in handlers_of(logger)):
            yield from (
                each for each in logger.handlers if isinstance(each, logging.StreamHandler) and is_console(each.stream)
            )


# A rank's log file. Beside its records it gets what Python prints by itself: warnings and uncaught exceptions.

_SECONDS_FOR_THE_FILE = 5.0


class LogFile:
    """Its hooks pass each exception on to those that were there, so the console still shows it."""

    def __init__(self) -> None:
        self._handler: logging.Handler | None = None
        self._has_hooks = False

    def replace(self, handler: logging.Handler | None) -> None:
        if self._handler:
            logging.root.removeHandler(self._handler)
            with contextlib.suppress(OSError):  # Its disk may be full, which logging has already reported.
                self._handler.close()
        self._handler = handler
        if handler is None:
            return
        logging.root.addHandler(handler)
        logging.captureWarnings(False)  # A `catch_warnings` block may have undone an earlier call.
        logging.captureWarnings(True)
        if not self._has_hooks:
            self._has_hooks = True
            self._hook_exceptions()

    def _hook_exceptions(self) -> None:
        of_program, of_thread = sys.excepthook, threading.excepthook

        def on_program(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self._write_exception(logging.CRITICAL, "uncaught exception", stop.with_its_cause(error))
            of_program(kind, error, trace)

        def on_thread(raised: threading.ExceptHookArgs) -> None:
            if raised.exc_type is not SystemExit:
                where = f"uncaught exception in thread {threading.current_thread().name}"
                self._write_exception(logging.ERROR, where, raised.exc_value)
            of_thread(raised)

        sys.excepthook, threading.excepthook = on_program, on_thread

    def _write_exception(self, level: int, text: str, error: BaseException | None) -> None:
        """The next hook may end the process, so this comes first. A file server that hangs must not hide the error."""
        with contextlib.suppress(TimeoutError):
            within(_SECONDS_FOR_THE_FILE, lambda: self._write(level, text, error))

    def _write(self, level: int, text: str, error: BaseException | None) -> None:
        handler = self._handler
        if handler and handler in logging.root.handlers and level >= handler.level:
            details = None if error is None else (type(error), error, error.__traceback__)
            with contextlib.suppress(OSError):  # A closed handler opens its file again, which may fail.
                handler.handle(logging.LogRecord("rankwise", level, __file__, 0, text, (), details))
