"""The line at which the program has ended. Python has dropped the stack by the time that exit handlers run."""

import functools
import sys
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

        @functools.wraps(sys.exit)
        def noting_exit(*code: object) -> NoReturn:
            try:
                self._original(*code)  # type: ignore[arg-type]
            except SystemExit as error:
                frames = stacks.frames_in(stacks.chain_of(sys._getframe().f_back))
                vars(error)["_rankwise"] = _Witness(self, Exit(frames, error.code not in (None, 0)))
                raise

        self._wrapper = sys.exit = noting_exit

    def read(self) -> Exit:
        return self._exit or Exit(stacks.frames_in(self._script))

    def close(self) -> None:
        if sys.exit is self._wrapper:
            sys.exit = self._original


class _Witness:
    """It dies with its SystemExit. If no Python code runs at that moment, then nothing has caught the exception."""

    def __init__(self, line: ExitLine, own: Exit) -> None:
        self._line, self._exit = line, own

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            self._line._exit = self._exit

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()
