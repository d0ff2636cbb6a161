"""The line at which the program has ended. Python has dropped the stack by the time that exit handlers run."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from rankwise.monitor import stacks


class Exit(NamedTuple):
    frames: list[stacks.Frame]
    has_error_code: bool = False


class ExitLine:
    """It wraps `sys.exit`. For any other end it knows the script's last line, such as the one that calls `main`."""

    def __init__(self) -> None:
        self._exit: Exit | None = None
        # A function's frame would keep its variables alive. A module's has none of its own.
        modules = (frame for frame in stacks.chain_of(sys._getframe()) if frame.f_code.co_name == "<module>")
        self._script = [frame for frame in modules if frame.f_globals.get("__name__") == "__main__"]
        self._original = sys.exit
        self._wrapper = sys.exit = _NotingExit(self, sys.exit)

    def read(self) -> Exit:
        return self._exit or Exit(stacks.frames_in(self._script))

    def close(self) -> None:
        if sys.exit is self._wrapper:
            sys.exit = self._original


class _NotingExit:
    """It is no function, since that would become a method in a class, and the builtin does not."""

    def __init__(self, line: ExitLine, original: Callable[..., NoReturn]) -> None:
        functools.update_wrapper(self, original)
        self._line, self._original = line, original

    def __call__(self, *code: object) -> NoReturn:
        try:
            self._original(*code)
        except SystemExit as error:
            frames = stacks.frames_in(stacks.chain_of(sys._getframe().f_back))
            vars(error)["_rankwise"] = _UncaughtExitDetector(self._line, Exit(frames, error.code not in (None, 0)))
            raise

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, ("sys:exit",)


class _UncaughtExitDetector:
    """It is freed with its SystemExit. If no Python code runs at that moment, then nothing has caught the exception."""

    def __init__(self, line: ExitLine, own: Exit) -> None:
        self._line, self._exit = line, own

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            self._line._exit = self._exit

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()
