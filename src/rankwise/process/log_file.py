"""A rank's log file. Beside its records it gets what Python prints by itself: warnings and uncaught exceptions."""

import contextlib
import logging
import sys
import threading
from types import TracebackType

from rankwise.lifecycle import exits
from rankwise.timeouts import within

_SECONDS_FOR_THE_FILE = 5.0


class LogFile:
    """Its hooks pass everything on to those that were there, so the console shows what it did."""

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
            self._write_exception(logging.CRITICAL, "uncaught exception", exits.with_its_cause(error))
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
