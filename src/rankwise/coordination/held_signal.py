"""Slurm's warning, kept for a `StopSignal` block that the program has not reached yet."""

import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_REQUEUE_BY_THEMSELVES = ("lightning", "pytorch_lightning")  # They set no handler if they find one.


class HeldSignal:
    has_come = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True


@contextlib.contextmanager
def holding_slurms_warning() -> Iterator[None]:
    """SIGUSR1 would end the process. A handler that someone else has set, or sets later, is left alone."""
    is_wanted = "SLURM_JOB_ID" in os.environ and sys.modules.keys().isdisjoint(_REQUEUE_BY_THEMSELVES)
    if not is_wanted or threading.current_thread() is not threading.main_thread() or _is_handled(signal.SIGUSR1):
        yield
        return
    signal.signal(signal.SIGUSR1, held := HeldSignal())
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGUSR1) is held and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def _is_handled(number: int) -> bool:
    """Python does not know of a handler in C, such as faulthandler's."""
    with contextlib.suppress(OSError):
        caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())
        if caught and int(caught[1], 16) >> (number - 1) & 1:
            return True
    return signal.getsignal(number) != signal.SIG_DFL
