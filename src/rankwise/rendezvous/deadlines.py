"""Deadlines for calls into torch that do not honour their own, such as those to a frozen host."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from rankwise.messages import notify

Result = TypeVar("Result")

NOTICE_AFTER = 10.0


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
