"""Loader workers that outlive a signal which a scheduler sends to every process of the job."""

import contextlib
import functools
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

from rankwise.torch_internals.loaders import LOADER_WORKER_NAME, loader_workers

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")


def shield(signals: Sequence[int]) -> None:
    """In a worker. Unlike `ignore`, it leaves the programs that the worker starts able to be terminated."""
    for each in signals:
        signal.signal(each, do_nothing)
        if _CAN_BLOCK:
            signal.siginterrupt(each, False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [each])


def shield_and_call(signals: Sequence[int], users_own: Callable[[int], None] | None, worker_id: int) -> None:
    shield(signals)
    if users_own:
        users_own(worker_id)


def ignore(signals: Sequence[int], worker_id: int) -> None:
    for each in signals:
        signal.signal(each, signal.SIG_IGN)


def do_nothing(number: int, frame: object) -> None:
    pass


@contextlib.contextmanager
def starting(signals: Sequence[int], start_method: str) -> Iterator[None]:
    """A worker that starts inside holds the signals back until `shield`. Spawned, it needs seconds to get there."""
    if not signals or not _CAN_BLOCK:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        if start_method != "fork":  # Starting the tracker unblocks SIGTERM, so it must not wait for the first queue.
            multiprocessing.resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def end_at_exit(pid: int) -> None:
    """Once in each process. multiprocessing terminates its daemons and waits, which a shield would make forever."""
    multiprocessing.util.Finalize(None, _end_daemons, exitpriority=0)


def _end_daemons() -> None:
    daemons = [child for child in multiprocessing.active_children() if child.daemon]
    if hasattr(signal, "SIGCHLD"):  # torch's handler would report each as a crash.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for child in daemons:
        child.terminate()
    known = loader_workers() if daemons else []  # A worker may have changed its name.
    while daemons := [child for child in daemons if child.is_alive()]:  # The user's own take the time that they need.
        time.sleep(0.02)
        for child in daemons:
            if child in known or _may_be_a_worker(child.pid):
                child.kill()


def _may_be_a_worker(pid: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        return sys.platform != "linux" or psutil.Process(pid).name() == LOADER_WORKER_NAME
    return False
