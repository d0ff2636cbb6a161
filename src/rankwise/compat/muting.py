"""The copies' replacement for the builtin `print`."""

import builtins
import sys
from typing import Any

_original = builtins.print
_muted = False


def setup_for_distributed(is_master: bool) -> None:
    """Replace the builtin `print` by one that keeps off the console unless `is_master`, or `force=True` is passed."""
    global _muted
    _muted = not is_master
    builtins.print = print


# At module level, and one object for all calls: pickle and numba look a function up by its module and name.
def print(*values: object, force: bool = False, **options: Any) -> None:
    to_console = options.get("file") in (None, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    # Python itself shows tracebacks through the builtin.
    is_traceback = sys._getframe(1).f_globals.get("__name__") in ("traceback", "threading")
    if force or is_traceback or not (_muted and to_console):
        _original(*values, **options)
