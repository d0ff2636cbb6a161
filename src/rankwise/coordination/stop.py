"""Stopping all ranks at the same step when any of them is told to."""

import functools
import multiprocessing
import multiprocessing.util
import operator
import os
import signal
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from rankwise.collectives.groups import run
from rankwise.comm.call import Call

_USUAL = ("SIGTERM", "SIGUSR1")  # Windows lacks the second.


class StopSignal:
    """Turns SIGTERM and SIGUSR1, or the `signals` given, into a decision that all ranks take together.

    Leaving the block restores the earlier handlers, and calls those whose signal came. So a handler that
    requeues the job, such as submitit's, runs after the checkpoint is safe.

    >>> with StopSignal() as stop:
    ...     for batch in DataLoader(data, num_workers=4, worker_init_fn=stop.worker_init_fn):
    ...         train(batch)
    ...         if stop.requested():
    ...             save_checkpoint(state, "last.pt")
    ...             break
    """

    def __init__(self, *signals: int) -> None:
        usual = [getattr(signal, name) for name in _USUAL if hasattr(signal, name)]
        self._signals = [*dict.fromkeys(map(signal.Signals, signals or usual))]
        if refused := [each.name for each in self._signals if each.name in ("SIGKILL", "SIGSTOP")]:
            raise ValueError(f"{refused[0]} cannot be caught.")
        self._earlier: dict[signal.Signals, Any] = {}
        self._received: set[int] = set()
        self._pid: int | None = None  # of the process that entered it

    def __enter__(self) -> "StopSignal":
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("StopSignal must be entered in the main thread, where Python handles signals.")
        if self._earlier:
            raise RuntimeError("This StopSignal is already in use.")
        self._pid, self._received = os.getpid(), set()
        self._earlier = {each: signal.signal(each, self._note) for each in self._signals}
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        earlier, self._earlier = self._earlier, {}
        for each, handler in earlier.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
        for each, handler in earlier.items():
            if (
                kind is None
                and each in self._received
                and callable(handler)
                and handler is not signal.default_int_handler
            ):
                handler(each, None)

    def requested(self) -> bool:
        """Whether any rank has got a signal. Every rank must call this, and all get the same answer."""

        def vote(call: Call) -> bool:
            if self._pid is None:
                raise RuntimeError("No signal can arrive outside the block. Use `with StopSignal() as stop:`.")
            return call.combine(bool(self._received), operator.or_)

        return run("StopSignal.requested", None, vote)

    @property
    def worker_init_fn(self) -> Callable[[int], None]:
        """For a DataLoader, so that its workers outlive a signal that is sent to every process."""
        _kill_daemons_at_exit(os.getpid())
        return functools.partial(_shield, self._signals)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self._received.add(number)
        elif number == signal.SIGTERM:  # A forked child, such as a pool's, must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _shield(signals: Sequence[int], worker_id: int) -> None:
    for each in signals:
        signal.signal(each, signal.SIG_IGN)


@functools.cache
def _kill_daemons_at_exit(pid: int) -> None:
    """multiprocessing ends its daemons with SIGTERM and then waits, which a shielded worker would make forever."""

    def end_daemons() -> None:
        daemons = [child for child in multiprocessing.active_children() if child.daemon]
        if hasattr(signal, "SIGCHLD"):  # torch's handler would report each as a crash.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for child in daemons:
            child.terminate()
        for child in daemons:
            child.join(1 / len(daemons))
            child.kill()

    multiprocessing.util.Finalize(None, end_daemons, exitpriority=0)
