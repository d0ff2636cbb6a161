"""At which lines a rank spends its time. Only a rank that seems slow is sampled, and one to compare it with."""

import random
import sys
import threading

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
        self._counts: dict[str, int] = {}
        self._stopped = threading.Event()
        ServiceThread(self._run, "rankwise-lines").start()
        timer.is_sampled = True
        _change_switch_interval(_USUAL_SWITCH_INTERVAL, _SHORT_SWITCH_INTERVAL)

    def counts(self) -> LineCounts:
        most_seen = sorted(self._counts.copy().items(), key=lambda item: -item[1])[:_MOST_LINES]
        return LineCounts(self._samples, dict(most_seen))

    def stop(self) -> None:
        _change_switch_interval(_SHORT_SWITCH_INTERVAL, _USUAL_SWITCH_INTERVAL)
        self._timer.is_sampled = False
        self._stopped.set()

    def leave_to_parent(self) -> None:
        """In a forked child."""
        _change_switch_interval(_SHORT_SWITCH_INTERVAL, _USUAL_SWITCH_INTERVAL)

    def _run(self) -> None:
        pauses = random.Random()  # Regular ones could fall in step with the loop.
        while not self._stopped.wait(pauses.uniform(0, 2 * self._interval)):
            self._samples += 1
            if not self._timer.is_waiting:
                line = threads.line_of_main_thread()
                self._counts[line] = self._counts.get(line, 0) + 1


def _change_switch_interval(old: float, new: float) -> None:
    """One that the user has set stays."""
    if round(sys.getswitchinterval(), 6) == old:
        sys.setswitchinterval(new)
