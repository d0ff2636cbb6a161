"""Where the ranks were, when Ctrl-C or SIGTERM comes during a stall. For Linux.

It sets no signal handler. One in Python would not run while the main thread waits in torch, and any other could keep
SIGTERM from ending a process that waits for a dead file server.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import NoReturn

from rankwise import log
from rankwise.monitor.connections import EventLoop
from rankwise.timeouts import notify_in_time

# It waits for the end of its input. Then it copies the file that is its output to stderr, and to the log files.
_PRINTER = """
trap '' HUP INT TERM USR1 USR2; exec 3>&1 >&2
cat - /dev/fd/3 2>/dev/null
if [ -s /dev/fd/3 ]; then for file; do cat /dev/fd/3 >>"$file"; done; fi
"""


class LastReport:
    """Make it on the main thread, or Ctrl-C is not noticed. After that it is for the monitor's thread."""

    def __init__(self, loop: EventLoop, rank: int) -> None:
        self._rank = rank
        self._text = ""
        self._has_reported = False
        self._printer: _Printer | None = None
        with contextlib.suppress(ValueError, OSError):
            _on_ctrl_c(loop, self._report_ctrl_c)

    def prepare(self, text: str) -> None:
        """An empty `text` says that there is no stall."""
        if text == self._text:
            return
        self._text, self._has_reported = text, self._has_reported and bool(text)
        with contextlib.suppress(OSError):  # No process or descriptor is free, or there is no shell or /dev/shm.
            self._printer = self._printer or _Printer()
            is_due = text and not self._has_reported and not log.is_muted()
            lead = f"rankwise: rank {self._rank} was ended during a stall, for example by SIGTERM."
            self._printer.set_text(f"{lead} {text}\n" if is_due else "")

    def close(self) -> None:
        if self._printer:
            self._printer.close()

    def leave_to_parent(self) -> None:
        """In a forked child."""
        if _signal_sockets.cache_info().currsize:
            reader, writer = _signal_sockets()
            _replace_wakeup(writer.fileno(), -1)
            reader.close()
            writer.close()
            _signal_sockets.cache_clear()
        if self._printer:
            self._printer.leave_to_parent()

    def _report_ctrl_c(self) -> None:
        if self._text and not self._has_reported:
            self._has_reported = True
            if self._printer:
                self._printer.set_text("")
            notify_in_time(f"Ctrl-C came during a stall. {self._text}")


class _Printer:
    """A small process that prints a text if this one dies."""

    def __init__(self) -> None:
        # In memory, since the usual temporary folder may be on the file server that the job waits for.
        self._file, path = tempfile.mkstemp(prefix="rankwise-", dir="/dev/shm")
        os.unlink(path)
        try:
            command = ["/bin/sh", "-c", _PRINTER, "rankwise-last-report", *log.file_names()]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=self._file, bufsize=0, cwd="/", env={"PATH": os.defpath}
            )
        except OSError:
            os.close(self._file)
            raise
        self._lock = threading.RLock()
        self._is_open = True
        self._restore_exit = self._wrap_exit()

    def set_text(self, text: str) -> None:
        with self._lock:
            if self._is_open:
                os.ftruncate(self._file, os.pwrite(self._file, text.encode(errors="replace"), 0))

    def close(self) -> None:
        self._restore_exit()
        with self._lock:
            self.set_text("")
            self._is_open = False
        os.close(self._file)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)

    def leave_to_parent(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.returncode = 0  # It is not this process's child.
        self._lock, self._is_open = threading.RLock(), False

    def _wrap_exit(self) -> Callable[[], None]:
        """A program may call `os._exit` right after a long wait, before the monitor has seen that the wait is over."""
        original = os._exit

        @functools.wraps(original)
        def exit_quietly(status: int) -> NoReturn:
            with self._lock:
                self.set_text("")
                original(status)

        def restore() -> None:
            if os._exit is exit_quietly:
                os._exit = original

        exit_quietly.__module__ = "os"  # where pickle finds it
        os._exit = exit_quietly
        return restore


def _on_ctrl_c(loop: EventLoop, call: Callable[[], None]) -> None:
    """Python writes the number of each signal to a socket as soon as it comes."""
    reader, writer = _signal_sockets()
    _replace_wakeup(-1, writer.fileno())
    own = reader.dup()

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            if signal.SIGINT in own.recv(4096):
                call()

    loop.add(own, read)


@functools.cache
def _signal_sockets() -> tuple[socket.socket, socket.socket]:
    """Never closed, since a library that has borrowed Python's wakeup descriptor may put ours back at any time."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    return reader, writer


def _replace_wakeup(old: int, new: int) -> None:
    """Another library's, such as asyncio's, stays."""
    found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
    if found not in (old, new):
        signal.set_wakeup_fd(found)
