"""Sockets that never block, for one thread.

Heartbeats do not go through torch's store: its client blocks past any timeout when the host is frozen,
logs pages when the host dies, and cannot tell us that a peer's process has ended.
"""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Callable

from rankwise.monitor import times
from rankwise.monitor.protocol import Beat, Command, encode
from rankwise.timeouts import RunningClock

Address = tuple[str, int]

_LONGEST_LINE = 1 << 22
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The program may have made that signal fatal.


class EventLoop:
    def __init__(self) -> None:
        self.clock = RunningClock(longest_gap=1.5)
        self.now = 0.0
        self.unsent: set[Link] = set()
        """The links whose peer has not taken all of a message yet."""
        self._selector = selectors.DefaultSelector()
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.add(self._wakeups, lambda: self._wakeups.recv(4096))

    def add(self, connection: socket.socket, on_ready: Callable[[], object], event: int = selectors.EVENT_READ) -> None:
        connection.setblocking(False)
        self._selector.register(connection, event, on_ready)

    def remove(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)

    def run_once(self, timeout: float) -> int:
        """Serve the sockets that are ready, or the first that become so. Returns their number."""
        ready = self._selector.select(max(0.0, timeout))
        self.now = self.clock.read()
        for key, _ in ready:
            if key.fileobj.fileno() >= 0:  # type: ignore[union-attr]  # An earlier callback may have closed it.
                key.data()
        for link in [*self.unsent]:
            link.flush()
        return len(ready)

    def wake(self) -> None:
        """Any thread may call this."""
        with contextlib.suppress(OSError):
            self._waker.send(b"!", NO_SIGPIPE)

    def close(self) -> None:
        """Close all sockets. It unregisters none, as a forked child shares the kernel's list with its parent."""
        for key in list((self._selector.get_map() or {}).values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._waker.close()
        self._selector.close()


def accept_all(listener: socket.socket, on_connection: Callable[[socket.socket], object]) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            return
        except OSError:  # No file descriptor is free. The listener stays ready, and the loop must not spin.
            time.sleep(0.05)
            return
        on_connection(connection)


class Link:
    """JSON lines in both directions. `on_line` gets each line, and `on_close` is told when the peer's end is lost."""

    def __init__(
        self,
        connection: socket.socket,
        loop: EventLoop,
        on_line: Callable[["Link", bytes], None],
        on_close: Callable[["Link"], None],
    ) -> None:
        with contextlib.suppress(OSError):  # It may have been reset already, which reading will tell.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.is_open = True
        self._loop, self._on_line, self._on_close = loop, on_line, on_close
        self._incoming = self._outgoing = b""
        loop.add(connection, self._read)

    def send(self, message: Beat | Command, *, droppable: bool = False) -> None:
        """A `droppable` message is skipped while the peer is not reading, so nothing piles up."""
        if not (droppable and self._outgoing):
            self._outgoing += encode(message) + b"\n"
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # Reading tells what happened, after what the peer last said.
            self._outgoing = self._outgoing[self.socket.send(self._outgoing, NO_SIGPIPE) :]
        if self._outgoing and self.is_open:
            self._loop.unsent.add(self)
        else:
            self._loop.unsent.discard(self)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove(self.socket)
            with contextlib.suppress(OSError):  # Unread data would turn the close into a reset.
                self.socket.recv(1 << 16)
            self.socket.close()

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or len(self._incoming) > _LONGEST_LINE:
            self._on_close(self)
            self.close()
            return
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        for line in lines:
            if self.is_open:
                self._on_line(self, line)


class Reconnector:
    """Connects to a process again and again, until it accepts. The kernel does that for one that is stopped too."""

    def __init__(self, loop: EventLoop, address: Address, on_connected: Callable[[socket.socket], None]) -> None:
        self.started = loop.now
        self._loop, self._address, self._on_connected = loop, address, on_connected
        self._attempt: socket.socket | None = None
        self._next_attempt = loop.now
        self._first_refusal: float | None = None
        self.refused_for = 0.0
        """The seconds over which every attempt was refused."""

    def tick(self) -> None:
        if self._loop.now < self._next_attempt:
            return
        if self._attempt:
            self._finish(errno.ETIMEDOUT)
            return
        self._next_attempt = self._loop.now + times.ATTEMPT
        host, _ = self._address
        try:
            self._attempt = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError:  # No file descriptor is free.
            return
        attempt = self._attempt

        def on_result() -> None:
            self._finish(attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

        self._loop.add(attempt, on_result, selectors.EVENT_WRITE)
        if (code := attempt.connect_ex(self._address)) not in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
            self._finish(code)

    def cancel(self) -> None:
        if self._attempt:
            self._loop.remove(self._attempt)
            self._attempt.close()
            self._attempt = None

    def _finish(self, code: int) -> None:
        attempt, now = self._attempt, self._loop.now
        assert attempt is not None
        self._next_attempt = now + times.BETWEEN_ATTEMPTS
        if code == 0 and attempt.getsockname()[:2] == self._address:  # TCP lets a socket connect to itself.
            code = errno.ECONNREFUSED
        if code != errno.ECONNREFUSED:
            self._first_refusal = None
        elif self._first_refusal is None:
            self._first_refusal = now
        self.refused_for = 0.0 if self._first_refusal is None else now - self._first_refusal
        if code:
            self.cancel()
        else:
            self._loop.remove(attempt)
            self._attempt = None
            self._on_connected(attempt)
