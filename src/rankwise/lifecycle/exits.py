"""How a process ends: telling the job of an exception, and not hanging afterwards."""

import atexit
import faulthandler
import multiprocessing.util
import os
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


def at_exit(call: Callable[[], None]) -> None:
    atexit.unregister(call)
    atexit.register(call)  # Last, so that it runs before the handlers of what it still needs.
    if multiprocessing.parent_process() is not None:  # Such a process may end without running atexit.
        multiprocessing.util.Finalize(None, call, exitpriority=0)


def current_failure() -> BaseException | None:
    """The exception that is on its way out of the program, if there is one."""
    error = sys.exc_info()[1]
    return None if isinstance(error, SystemExit | GeneratorExit) else error


def announce(error: BaseException) -> Cause | None:
    """Tell the job that this rank ends with `error`. If torch only echoes another rank, return the cause."""
    frames = stacks.frames_of_error(error)
    cause = None
    if is_echo(error) and not isinstance(error, PeerError):
        wait = Wait("raw", stacks.torch_call(frames) or "a torch.distributed call", stacks.site(frames))
        cause = control.explain(timed_out="Timed out" in str(error), wait=wait)
    if cause:
        control.give_up(cause)
    else:
        control.end(Ending("raised", summarize(error)), stacks.condense(frames))
    return cause


def reporting_hook(previous: ExceptHook, on_failure: Callable[[BaseException], Cause | None]) -> ExceptHook:
    """An excepthook that shows the first cause in place of "Connection closed by peer"."""

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        survives = hasattr(sys, "ps1") or sys.flags.inspect  # At a prompt, an exception ends nothing.
        if not survives and (cause := on_failure(error)):
            kind, error = PeerError, PeerError(cause.text, cause.ranks).with_traceback(trace)
        previous(kind, error, trace)

    return hook


def let_culprit_exit_first() -> None:
    """Launchers take the first process that fails for the cause, and pass on its exit code."""
    time.sleep(_HEAD_START)


def exit_soon() -> None:
    """After a failure, torch's destructors may wait for ranks that will never answer."""
    for stream in (sys.stdout, sys.stderr):
        if stream and not stream.closed:
            stream.flush()
    # faulthandler's timer needs neither the GIL nor a running interpreter.
    faulthandler.dump_traceback_later(_SECONDS_TO_EXIT, exit=True, file=os.open(os.devnull, os.O_WRONLY))
