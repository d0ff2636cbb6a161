"""JSON lines over a socket that never blocks.

Heartbeats do not go through torch's store: its client blocks past any timeout when the host is frozen,
logs pages when the host dies, and cannot tell us that a peer's process has ended.
"""

import contextlib
import json
import selectors
import socket
from collections.abc import Callable
from typing import Any

_LONGEST_LINE = 1 << 22


class Link:
    """`on_line` gets each line. `on_end` is told whether the peer's end closed, or only became unreachable."""

    def __init__(
        self,
        connection: socket.socket,
        selector: selectors.BaseSelector,
        on_line: Callable[["Link", bytes], None],
        on_end: Callable[["Link", bool], None],
    ) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.is_open = True
        self._selector, self._on_line, self._on_end = selector, on_line, on_end
        self._incoming = b""
        self._outgoing = b""
        selector.register(connection, selectors.EVENT_READ, self._read)

    def send(self, message: dict[str, Any], *, droppable: bool = False) -> None:
        """A `droppable` message is skipped while the peer is not reading, so nothing piles up."""
        if not (droppable and self._outgoing):
            self._outgoing += json.dumps(message, separators=(",", ":")).encode() + b"\n"
        with contextlib.suppress(OSError):  # Reading tells what happened, after what the peer last said.
            self._outgoing = self._outgoing[self.socket.send(self._outgoing) :]

    def nudge(self) -> None:
        """Send urgent data, for which the peer's kernel raises SIGURG whatever Python is doing there."""
        if not self._outgoing:
            with contextlib.suppress(OSError):
                self.socket.send(b" ", socket.MSG_OOB)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._selector.unregister(self.socket)
            with contextlib.suppress(OSError):  # Unread data would turn the close into a reset.
                self.socket.recv(_LONGEST_LINE)
            self.socket.close()

    def _read(self) -> None:
        if not self.is_open:
            return
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError as error:
            self._end(closed=isinstance(error, ConnectionError))
            return
        if not data or len(self._incoming) > _LONGEST_LINE:
            self._end(closed=not data)
            return
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        for line in lines:
            if self.is_open:
                self._on_line(self, line.strip())

    def _end(self, *, closed: bool) -> None:
        self.close()
        self._on_end(self, closed)
