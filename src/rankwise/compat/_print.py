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
    """Replace the builtin `print` by one that is muted unless `is_master`, or it is given `force=True`."""
    replace_print(muted=not is_master)


def replace_print(*, muted: bool, shows_time: bool = False) -> None:
    global _muted, _shows_time
    _muted, _shows_time = muted, shows_time
    builtins.print = print


# At module level, and one object for all calls: pickle and numba look a function up by its module and name.
def print(*values: object, force: bool = False, **options: Any) -> None:
    to_console = options.get("file") in (None, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    caller = sys._getframe().f_back
    if not to_console or _is_traceback_or_debugger(caller):
        _original(*values, **options)
    elif _muted and not force:
        note_muted(values, caller)
    else:
        if _shows_time:
            _original(f"[{datetime.now().time()}] ", end="", file=options.get("file"))
        _original(*values, **options)


def _is_traceback_or_debugger(caller: FrameType | None) -> bool:
    """Python shows these through the builtin too."""
    is_typed_in_debugger = _module_of(caller and caller.f_back) == "pdb"
    return is_typed_in_debugger or _module_of(caller) in ("traceback", "threading", "pdb")


def _module_of(frame: FrameType | None) -> str | None:
    return frame.f_globals.get("__name__") if frame else None
