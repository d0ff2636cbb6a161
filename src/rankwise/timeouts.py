"""Deadlines for calls into torch that do not honour their own, such as those to a frozen host."""

import math
import numbers
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import TypeVar

from rankwise.messages import notify

Result = TypeVar("Result")

NOTICE_AFTER = 10.0
FOREVER = 3e8  # Ten years. Much more overflows the clocks in torch.


def to_seconds(duration: float | timedelta, name: str, *, may_be_zero: bool = False) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be seconds or a timedelta, not {duration!r}.")
    if math.isnan(seconds) or seconds < 0 or (seconds == 0 and not may_be_zero):
        raise ValueError(f"{name} must be {'0 or more' if may_be_zero else 'above 0'} seconds, not {seconds}.")
    return min(float(seconds), FOREVER)


class Deadline:
    """The time that start-up has left, and its one notice that it is still waiting."""

    def __init__(self, seconds: float, *, speaks: bool = True) -> None:
        self.seconds = seconds
        self._start = time.monotonic()
        self._speaks = speaks

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    @property
    def pause(self) -> float:
        """How long to sleep between looks: short at first, so that a prompt start stays prompt."""
        return min(0.5, 0.0005 + self.elapsed / 10)

    def still_waiting(self, for_what: Callable[[], str | None]) -> None:
        if self._speaks and self.elapsed >= NOTICE_AFTER and (text := for_what()):
            self._speaks = False
            notify(f"after {self.elapsed:.0f} s, still waiting for {text}")


def within(seconds: float, call: Callable[[], Result], meanwhile: Callable[[], None] | None = None) -> Result:
    """Run `call` on a thread of its own, and abandon it with a TimeoutError after `seconds`."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="rankwise-start", daemon=True)
    thread.start()
    deadline = Deadline(seconds)
    while not wait([future], timeout=max(0, min(0.25, deadline.left))).done:
        if deadline.left <= 0:
            raise TimeoutError(f"no answer within {seconds:.0f} s")
        if meanwhile:
            meanwhile()
    thread.join()
    return future.result()
