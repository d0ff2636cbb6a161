"""How a process ends: telling the job of an exception, and not hanging afterwards."""

import atexit
import contextlib
import faulthandler
import multiprocessing.util
import os
import re
import sys
import time
from collections.abc import Callable
from types import TracebackType

from rankwise.errors import PeerError, is_echo
from rankwise.messages import summarize
from rankwise.watch import control, stacks
from rankwise.watch.state import Cause, Ending, Wait

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_SECONDS_TO_EXIT = 10
_HEAD_START = 1.0
_TIMED_OUT = re.compile(r"Timed out waiting (\d+)ms|timeout caused pair closure")


def at_exit(call: Callable[[], None]) -> None:
    atexit.unregister(call)
    atexit.register(call)  # Last, so that it runs before the handlers of what it still needs.
    if multiprocessing.parent_process() is not None:  # Such a process may end without running atexit.
        multiprocessing.util.Finalize(None, call, exitpriority=0)


def current_failure(*, exiting: bool) -> BaseException | None:
    """The exception that is on its way out of the program, if there is one."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):  # torch.multiprocessing, for one, turns an exception into exit(1).
        error = error.__context__ if error.code else None
    elif error is None and exiting and not _is_at_prompt():  # The program may have replaced our hook.
        error = getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit | GeneratorExit) else error


def announce(error: BaseException) -> Cause | None:
    """Tell the job that this rank ends with `error`. If torch only echoes another rank, return the cause."""
    frames = stacks.frames_of_error(error)
    cause = None
    if is_echo(error) and not isinstance(error, PeerError):
        call, timed_out = stacks.torch_call(frames) or "a torch.distributed call", _TIMED_OUT.search(str(error))
        wait = Wait("raw", call, stacks.site(frames), seconds=int(timed_out[1] or 0) / 1000 if timed_out else 0)
        cause = control.explain(timed_out=bool(timed_out), wait=wait)
    if cause:
        control.give_up(cause)
    else:
        control.end(Ending("raised", summarize(error)), stacks.condense(frames))
    return cause


def reporting_hook(previous: ExceptHook, on_failure: Callable[[BaseException], Cause | None]) -> ExceptHook:
    """An excepthook that shows the first cause in place of "Connection closed by peer", and bounds the exit."""
    pid = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        ends_rank = os.getpid() == pid and not _is_at_prompt()
        if ends_rank and (cause := on_failure(error)):
            kind, error = PeerError, PeerError(cause.text, cause.ranks).with_traceback(trace)
        previous(kind, error, trace)
        if ends_rank:  # Now, since Python waits for the program's threads before it runs atexit.
            exit_soon()

    return hook


def _is_at_prompt() -> bool:
    """There an exception ends nothing."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def let_culprit_exit_first() -> None:
    """Launchers take the first process that fails for the cause, and pass on its exit code."""
    time.sleep(_HEAD_START)


def exit_soon() -> None:
    """After a failure, torch's destructors may wait for ranks that will never answer."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, broken or closed.
            stream.flush()
    # faulthandler's timer needs neither the GIL nor a running interpreter.
    faulthandler.dump_traceback_later(_SECONDS_TO_EXIT, exit=True, file=os.open(os.devnull, os.O_WRONLY))
