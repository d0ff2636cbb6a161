"""Log records on the console: each shows once, and a warning says which rank it is from."""

import functools
import logging
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rankwise import world
from rankwise.log import handlers_of, is_console

_SHOWN_ON = "_rankwise_shown_on"  # An attribute of a record: the ids of the streams that have shown it.


class Console:
    def __init__(self, formatter: logging.Formatter) -> None:
        self._launchers_rank = 0
        self._handler = _StderrHandler()
        self._handler.setFormatter(formatter)
        # A handler that is added later must follow the rules too, from its first record on. logging announces no new
        # handler, and the record factory is its only hook that runs before them. The record is left as it is.
        self._make_record = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self._notice_new_handlers)

    def start(self, rank: int, level: int) -> None:
        self._launchers_rank = rank
        self._handler.setLevel(level)
        logging.root.addHandler(self._handler)

    def _notice_new_handlers(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record, root = self._make_record(*args, **kwargs), logging.root
        if self._handler in root.handlers:
            if root.handlers[-1] is not self._handler:  # It shows only what no other handler has shown.
                root.handlers = sorted(root.handlers, key=lambda handler: handler is self._handler)
            for handler in _console_handlers(record.name):
                self._apply_rules(handler)
        return record

    def _apply_rules(self, handler: "logging.StreamHandler[Any]") -> None:
        if not any(isinstance(each, _OnceFilter) for each in handler.filters):
            handler.addFilter(_OnceFilter(handler, self._rank))
        # Not through its formatter, which the program may change, or share with a handler for a file.
        if getattr(handler.format, "func", None) != self._labelled:
            vars(handler)["format"] = functools.partial(self._labelled, handler.format)

    def _labelled(self, format: Callable[[logging.LogRecord], str], record: logging.LogRecord) -> str:
        """Every line of a traceback gets the label, as launchers merge the ranks' output line by line."""
        label = f"[rank {self._rank()} {socket.gethostname()}] " if record.levelno >= logging.WARNING else ""
        return label + format(record).replace("\n", f"\n{label}")

    def _rank(self) -> int:
        joined = world.joined_world()
        return joined.rank if joined else self._launchers_rank


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to whatever sys.stderr is at the time."""

    stream = property(lambda self: sys.stderr, lambda self, stream: None)


class _OnceFilter(logging.Filter):
    """Lets a record below WARNING pass on the main rank only, and any record once for each stream."""

    def __init__(self, handler: "logging.StreamHandler[Any]", rank: Callable[[], int]) -> None:
        super().__init__()
        self._handler, self._rank = handler, rank

    def filter(self, record: logging.LogRecord) -> bool:
        stream = self._handler.stream
        if not is_console(stream):  # The handler was given another stream since.
            return True
        if record.levelno < logging.WARNING and self._rank() != 0:
            return False
        shown_on = getattr(record, _SHOWN_ON, ())
        setattr(record, _SHOWN_ON, (*shown_on, id(stream)))
        return not shown_on if isinstance(self._handler, _StderrHandler) else id(stream) not in shown_on


def _console_handlers(name: str | None) -> "Iterator[logging.StreamHandler[Any]]":
    """Those that a logger's records pass on their way to the root. None at all, if they do not get there."""
    handlers = list(handlers_of(logging.getLogger(name)))
    if any(isinstance(each, _StderrHandler) for each in handlers):
        yield from (each for each in handlers if isinstance(each, logging.StreamHandler) and is_console(each.stream))
