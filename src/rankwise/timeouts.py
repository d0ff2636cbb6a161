"""Time limits. They count the time in which this process ran, so a job that was suspended does not time out."""

import contextlib
import math
import numbers
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import TypeVar

from rankwise.messages import notify

Result = TypeVar("Result")
Duration = float | timedelta | str

DEFAULT_TIMEOUT = 1800.0
NOTICE_AFTER = 10.0
FOREVER = 3e8  # Ten years. Much more overflows the clocks in torch.
_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]{1,12})?) *([a-z]+) *"
_SECONDS_TO_LOG = 1.0


def to_seconds(duration: Duration, name: str, *, may_be_zero: bool = False) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    seconds = _parse(seconds.strip().lower(), name) if isinstance(seconds, str) else seconds
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f'{name} must be seconds, a timedelta or a text such as "30m", not {duration!r}.')
    if math.isnan(seconds) or seconds < 0 or (seconds == 0 and not may_be_zero):
        raise ValueError(f"{name} must be {'0 or more' if may_be_zero else 'above 0'} seconds, not {seconds}.")
    return min(float(seconds), FOREVER)


def _parse(text: str, name: str) -> float:
    """With a colon or a dash, it is read as Slurm does: 30:00 is minutes and seconds, and 1-12 is days and hours."""
    with contextlib.suppress(ValueError):
        return float(text)
    if clock := re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,6}(?::[0-5][0-9]){0,2})", text):
        parts = [*map(int, clock[2].split(":"))]
        units = (3600, 60, 1) if clock[1] or len(parts) == 3 else (60, 1)
        return 86400 * int(clock[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    amounts = re.findall(_AMOUNT, text[:200])
    if len(text) > 200 or not re.fullmatch(f"(?:{_AMOUNT})+", text) or any(unit not in _UNITS for _, unit in amounts):
        raise ValueError(f"{name} must be seconds, or a duration such as 90s, 30m, 1h30m, 1:30:00 or 1-00:00:00.")
    return sum(float(number) * _UNITS[unit] for number, unit in amounts)


class RunningClock:
    """Seconds since it was made. Read it often: of a gap between two readings, only `longest_gap` counts."""

    def __init__(self, longest_gap: float) -> None:
        self.suspended = 0.0
        """The seconds that did not count."""
        self._longest_gap = longest_gap
        self._start = self._last_read = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        gap, self._last_read = now - self._last_read, now
        self.suspended += max(0.0, gap - self._longest_gap)
        return now - self._start - self.suspended


class Deadline:
    """The time that a wait has left, and its one notice that it is still waiting."""

    def __init__(self, seconds: float, *, gives_notice: bool = True) -> None:
        self.seconds = seconds
        self.clock = RunningClock(longest_gap=2.5)  # An attempt to connect takes up to 2 s.
        self._owes_notice = gives_notice

    @property
    def elapsed(self) -> float:
        return self.clock.read()

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    @property
    def pause(self) -> float:
        """How long to sleep between looks: short at first, so that a prompt start stays prompt."""
        return min(0.5, 0.0005 + self.elapsed / 10)

    def still_waiting(self, for_what: Callable[[], str | None]) -> None:
        if self.elapsed >= NOTICE_AFTER and self._owes_notice and (text := for_what()):
            self._owes_notice = False
            notify(f"after {self.elapsed:.0f} s, still waiting for {text}")


class ServiceThread(threading.Thread):
    """One of ours, which may run for as long as the job does."""

    def __init__(self, run: Callable[[], None], name: str) -> None:
        super().__init__(target=run, name=name, daemon=True)

    def join(self, timeout: float | None = None) -> None:
        """Returns at once, since some programs join all of `threading.enumerate()` before they end."""

    def wait_for_end(self, timeout: float | None = None) -> None:
        super().join(timeout)


class _Helper(ServiceThread):
    """It makes one call for another thread, which may stop waiting for it."""


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Run `call` on a thread that can be abandoned. A pool's threads cannot: Python waits for them at exit."""
    future: Future[Result] = Future()
    _Helper(lambda: run_into(future, call), "rankwise-helper").start()
    return future


def run_into(future: Future[Result], call: Callable[[], Result]) -> None:
    """Give `future` the call's result or its exception."""
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


def wait_for_abandoned_calls(seconds: float) -> None:
    """After ending what they wait for. A thread that returns from torch while Python shuts down aborts the process."""
    deadline = Deadline(seconds)
    for thread in threading.enumerate():
        if isinstance(thread, _Helper):
            thread.wait_for_end(max(0, deadline.left))


def within(seconds: float, call: Callable[[], Result], meanwhile: Callable[[], None] | None = None) -> Result:
    """For a call into torch that may never return, as with a frozen host. After `seconds`, a TimeoutError."""
    try:
        future = in_background(call)
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit.
        return call()
    deadline, is_done = Deadline(seconds), threading.Event()
    future.add_done_callback(lambda _: is_done.set())
    while not is_done.wait(max(0, min(0.25, deadline.left))):  # In `futures.wait`, the monitor would pass us over.
        if deadline.left <= 0:
            raise TimeoutError(f"no answer within {seconds:.0f} s")
        if meanwhile:
            meanwhile()
    return future.result()


def notify_in_time(text: str, ranks: Iterable[int] = ()) -> None:
    """For a thread that must go on, even if a log file is on a dead server."""
    with contextlib.suppress(TimeoutError):
        within(_SECONDS_TO_LOG, lambda: notify(text, ranks))
