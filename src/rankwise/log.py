"""Reports and notices. They go to the `rankwise` logger, and reach the console once whatever its set-up."""

import contextlib
import logging
import select
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_LOGGER = logging.getLogger("rankwise")
_SECONDS_FOR_A_FULL_PIPE = 1.0


def notify(text: str, ranks: Iterable[int] = ()) -> None:
    """Log a warning. It never raises, and does not wait for a console that nobody reads.

    `ranks` are those at fault. The record has them under that name.
    The root logger's level does not apply: programs raise it to mute the ranks other than 0, and any rank may be
    the only one left to report. A level on the `rankwise` logger itself does.
    """
    if _LOGGER.level > logging.WARNING:
        return
    record = _LOGGER.makeRecord(_LOGGER.name, logging.WARNING, __file__, 0, text, (), None, extra={"ranks": (*ranks,)})
    if not _LOGGER.filter(record):
        return
    streams = [(each, getattr(each, "stream", None)) for each in handlers_of(_LOGGER) if each.level <= record.levelno]
    is_on_console = False
    for handler, stream in streams:
        if is_console(stream) and not _is_full(stream):
            with contextlib.suppress(Exception):
                is_on_console |= bool(handler.handle(record))
    if not is_on_console and not _is_full(sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None.
            sys.stderr.write(f"rankwise: {text}\n")  # In one piece, so that ranks do not interleave.
            sys.stderr.flush()
    for handler, stream in streams:  # Files come last, as their server may be what the report is about.
        if not is_console(stream):
            with contextlib.suppress(Exception):
                handler.handle(record)


def is_console(stream: object) -> bool:
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def handlers_of(first: logging.Logger) -> Iterator[logging.Handler]:
    """Those that a logger's records go to, in order."""
    logger: logging.Logger | None = first
    while logger:
        yield from list(logger.handlers)
        logger = logger.parent if logger.propagate else None


def _is_full(stream: Any) -> bool:
    """A write that blocks would keep the stream's lock, and Python waits for that lock at exit."""
    try:
        _, writable, _ = select.select([], [stream], [], _SECONDS_FOR_A_FULL_PIPE)
    except (OSError, ValueError, TypeError):  # It is no file, as in a notebook.
        return False
    return not writable
