"""The copies' replacement for the builtin `print`."""

import builtins
import sys
from datetime import datetime
from types import FrameType
from typing import Any

from rankwise.process.output import note_muted

_original = builtins.print
_muted = False
_shows_time = False


def setup_for_distributed(is_master: bool) -> None:
    """Replace the builtin `print` by one that keeps off the console unless `is_master`, or `force=True` is passed."""
    replace_print(muted=not is_master)


def replace_print(*, muted: bool, shows_time: bool = False) -> None:
    global _muted, _shows_time
    _muted, _shows_time = muted, shows_time
    builtins.print = print


# At module level, and one object for all calls: pickle and numba look a function up by its module and name.
def print(*values: object, force: bool = False, **options: Any) -> None:
    to_console = options.get("file") in (None, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    # Python itself shows tracebacks and the debugger's answers through the builtin.
    caller = sys._getframe().f_back
    is_typed = _module_of(caller and caller.f_back) == "pdb"
    is_pythons = is_typed or _module_of(caller) in ("traceback", "threading", "pdb")
    if force or is_pythons or not (_muted and to_console):
        if _shows_time and to_console and not is_pythons:
            _original(f"[{datetime.now().time()}] ", end="", file=options.get("file"))
        _original(*values, **options)
    else:
        note_muted(values, caller)


def _module_of(frame: FrameType | None) -> str | None:
    return frame.f_globals.get("__name__") if frame else None
