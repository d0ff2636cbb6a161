"""The end of the process: leaving the job after the user's own clean-up, and showing why torch lost a connection."""

import multiprocessing.util
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import TracebackType

from rankwise import runtime
from rankwise.errors import Cause, PeerError
from rankwise.monitor.service import Monitor
from rankwise.runtime import Runtime
from rankwise.stacks import uncaught_exception
from rankwise.torch_internals.connections import is_bare_connection_error

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_HEAD_START = 1.0
is_exiting = False
"""Whether the program has ended, so that no exception can reach it any more."""


def close_at_exit(joined: Runtime) -> Callable[[], None]:
    """Returns the call that cancels it.

    `atexit` would run us before the handlers that the user registered before `init`, which may still communicate.
    Finalizers run from one handler, which importing torch has registered, so after all of those.
    """
    noted: list[BaseException | None] = []

    def close() -> None:
        global is_exiting
        if runtime.current() is joined:  # Not in a forked child.
            is_exiting = True
            joined.close(noted[0] if noted else uncaught_exception())

    def end_of_multiprocessing_child() -> None:
        noted.append(sys.exc_info()[1])  # multiprocessing catches it, and exits with 1.
        if multiprocessing.get_start_method(allow_none=True) != "spawn":  # A forked one runs no finalizer.
            _after_other_threads(close)

    last = weakref.finalize(joined, close)
    in_child = multiprocessing.parent_process() and multiprocessing.util.Finalize(
        None, end_of_multiprocessing_child, exitpriority=0
    )

    def cancel() -> None:
        last.detach()
        if in_child:
            in_child.cancel()

    return cancel


def _after_other_threads(call: Callable[[], None]) -> None:
    """Python waits for the threads only later. Waiting here would hang on a pool, which is ended in between."""

    def others() -> list[threading.Thread]:
        own = threading.current_thread()
        return [
            thread for thread in threading.enumerate() if thread is not own and thread.is_alive() and not thread.daemon
        ]

    def wait_and_call() -> None:
        while running := others():
            running[0].join()
        call()

    if others():
        threading.Thread(target=wait_and_call, name="rankwise-exit").start()
    else:
        call()


def install_excepthook(monitor: Monitor | None, *, restores: ExceptHook) -> Callable[[], None]:
    """Show the first cause in place of torch's "Connection closed by peer". Returns the call that undoes it.

    It only changes what is shown. Programs and C extensions also call the hook for errors that they survive.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if monitor and (cause := _cause_of(error)):
            monitor.is_news(cause)
            kind, error = PeerError, with_its_cause(error)
        previous(kind, error, trace)

    def uninstall() -> None:
        nonlocal previous
        previous = restores  # If another hook has wrapped ours, that must no longer lead to torch's.
        if sys.excepthook is hook:
            sys.excepthook = restores

    sys.excepthook = hook
    return uninstall


def with_its_cause(error: BaseException) -> BaseException:
    """A PeerError in place of torch's "Connection closed by peer", if the cause is known."""
    cause = _cause_of(error)
    if cause is None:
        return error
    clearer = cause.as_error().with_traceback(error.__traceback__)
    clearer.__context__ = error.__context__
    return clearer


def _cause_of(error: BaseException) -> Cause | None:
    monitor = runtime.current().activity.monitor
    return monitor.explain_torch_error(error) if monitor and is_bare_connection_error(error) else None


def let_culprit_exit_first() -> None:
    """Launchers take the first process that fails for the cause, and pass on its exit code."""
    if is_exiting:
        time.sleep(_HEAD_START)
    else:
        weakref.finalize(sys, time.sleep, _HEAD_START)
