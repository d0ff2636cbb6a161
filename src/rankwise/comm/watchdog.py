"""The timeout of our own calls. gloo's would count the time in which the job was suspended."""

import threading
from collections.abc import Hashable

from rankwise.activity import Activity
from rankwise.comm.call import Call
from rankwise.timeouts import RunningClock, ServiceThread

_TICK = 0.2


class Watchdog:
    """It is no part of the monitor, since timeouts hold when that is off."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._stopped = threading.Event()
        self._waiting_since: dict[Hashable, float] = {}
        self._thread = ServiceThread(self._run, "rankwise-timeouts")
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.wait_for_end()

    def _run(self) -> None:
        clock = RunningClock(longest_gap=3 * _TICK)
        while not self._stopped.wait(_TICK):
            self._check(clock.read())

    def _check(self, now: float) -> None:
        before, self._waiting_since = self._waiting_since, {}
        for call in self._activity.running.copy().values():
            if not isinstance(call, Call) or not _waits_with_a_limit(call):
                continue
            communicator = call.communicator
            wait = communicator.name, call.number, 0 if call.wait.timeout else call.peers.completed
            since = self._waiting_since[wait] = before.get(wait, now)
            if now > since and now - since >= (limit := call.wait.timeout or communicator.timeout()):
                call.timed_out_after = limit
                communicator.interrupt()


def _waits_with_a_limit(call: Call) -> bool:
    is_connecting = call.communicator.transport is None and call.size > 1
    return bool(call.number) and not call.wait.on_purpose and (is_connecting or call.peers.waiting_for is not None)
