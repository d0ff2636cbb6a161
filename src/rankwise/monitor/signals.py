"""A last report when Ctrl-C or SIGTERM comes during a stall.

A Python handler would not run while the main thread waits in torch. faulthandler's does: it writes to a socket, which
wakes a thread of ours. It is in place only during a stall, and only where the program has no handler of its own.
"""

import faulthandler
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from rankwise.timeouts import ServiceThread, notify_in_time

_PYTHONS_OWN = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_SECONDS_TO_REPORT = 2.0


class SignalWatch:
    """For Linux."""

    def __init__(self) -> None:
        self._describe: Callable[[], str] = str
        self._sockets = {number: socket.socketpair() for number in _PYTHONS_OWN}
        self._armed: set[signal.Signals] = set()
        self._has_reported = False
        self._thread = ServiceThread(self._run, "rankwise-signals")
        self._thread.start()

    def arm(self, describe: Callable[[], str]) -> None:
        self._describe = describe
        for number, (_, writer) in self._sockets.items():
            if number not in self._armed and not self._has_reported and _is_unhandled(number):
                self._armed.add(number)
                writer.setblocking(False)
                # Ctrl-C goes on to Python at once. SIGTERM would end the process, so we send it again afterwards.
                faulthandler.register(number, writer.fileno(), all_threads=False, chain=number == signal.SIGINT)
                signal.siginterrupt(number, True)  # As before. Or Ctrl-C would not end a blocking read.

    def disarm(self) -> None:
        self._has_reported = False
        self._restore()

    def close(self) -> None:
        self._restore()
        for _, writer in self._sockets.values():
            writer.close()
        self._thread.wait_for_end(_SECONDS_TO_REPORT)

    def leave_to_parent(self) -> None:
        """In a forked child."""
        self._restore()
        for pair in self._sockets.values():
            for end in pair:
                end.close()

    def _restore(self) -> None:
        for number in self._armed.copy():
            if signal.getsignal(number) == _PYTHONS_OWN[number]:  # Or the program has just set its own.
                faulthandler.unregister(number)
                self._armed.discard(number)

    def _run(self) -> None:
        waiting = select.poll()
        numbers = {reader.fileno(): number for number, (reader, _) in self._sockets.items()}
        for descriptor in numbers:
            waiting.register(descriptor, select.POLLIN)
        while numbers:
            for descriptor, _ in waiting.poll():
                reader = self._sockets[numbers[descriptor]][0]
                if reader.recv(1 << 16):
                    self._on_signal(numbers[descriptor])
                else:
                    waiting.unregister(descriptor)
                    del numbers[descriptor]
                    reader.close()

    def _on_signal(self, number: signal.Signals) -> None:
        is_news, self._has_reported = not self._has_reported, True
        self._restore()
        name = "Ctrl-C" if number == signal.SIGINT else number.name
        try:
            if is_news:
                notify_in_time(f"{name} came during a stall. {self._describe()}")
        finally:
            if number == signal.SIGTERM:
                os.kill(os.getpid(), number)


def is_supported() -> bool:
    return sys.platform == "linux"


def _is_unhandled(number: signal.Signals) -> bool:
    if signal.getsignal(number) != _PYTHONS_OWN[number]:
        return False
    if number == signal.SIGINT:
        return True
    try:  # Python does not know of a handler that C code has set.
        caught = Path("/proc/self/status").read_bytes().partition(b"SigCgt:")[2].split()[0]
    except (OSError, IndexError):
        return False
    return not int(caught, 16) >> (number - 1) & 1
