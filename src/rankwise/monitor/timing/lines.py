"""At which lines a rank spends its time. Only a rank that seems slow is sampled, and one to compare it with."""

import collections
import random
import sys
import threading
import time

from rankwise.monitor import threads
from rankwise.monitor.records import LineCounts
from rankwise.monitor.timing.timer import StepTimer
from rankwise.timeouts import ServiceThread

_MOST_LINES = 30
_USUAL_SWITCH_INTERVAL = 0.005
# Otherwise a sample waits for the GIL until the next call into torch, and a few milliseconds of Python go to that line.
_SHORT_SWITCH_INTERVAL = 0.0005


class LineSampler:
    """Looks at the main thread about once in `interval` seconds, until it is stopped."""

    def __init__(self, timer: StepTimer, interval: float) -> None:
        self._timer, self._interval = timer, interval
        self._samples = 0
        self._seconds = 0.0
        self._seconds_at: dict[str, float] = {}
        self._stopped = threading.Event()
        ServiceThread(self._run, "rankwise-lines").start()
        timer.is_sampled = True
        _change_switch_interval(_USUAL_SWITCH_INTERVAL, _SHORT_SWITCH_INTERVAL)

    def counts(self) -> LineCounts:
        most_seen = collections.Counter(self._seconds_at.copy()).most_common(_MOST_LINES)
        samples, total = self._samples, self._seconds
        return LineCounts(samples, {line: round(samples * seconds / total) for line, seconds in most_seen})

    def stop(self) -> None:
        _change_switch_interval(_SHORT_SWITCH_INTERVAL, _USUAL_SWITCH_INTERVAL)
        self._timer.is_sampled = False
        self._stopped.set()

    def leave_to_parent(self) -> None:
        """In a forked child."""
        _change_switch_interval(_SHORT_SWITCH_INTERVAL, _USUAL_SWITCH_INTERVAL)

    def _run(self) -> None:
        pauses = random.Random()  # Regular ones could fall in step with the loop.
        while True:
            pause = pauses.uniform(0, 2 * self._interval)
            due = time.monotonic() + pause
            if self._stopped.wait(pause):
                return
            # A line that keeps the GIL or the core holds this thread up, and is seen too seldom. So the delay counts.
            seconds = self._interval + max(0, time.monotonic() - due)
            self._samples += 1
            self._seconds += seconds
            if not self._timer.is_waiting:
                line = threads.line_of_main_thread()
                self._seconds_at[line] = self._seconds_at.get(line, 0) + seconds


def _change_switch_interval(old: float, new: float) -> None:
    """One that the user has set stays."""
    if round(sys.getswitchinterval(), 6) == old:
        sys.setswitchinterval(new)
