"""A rank's connection to one coordinator. It comes back by itself when it is lost."""

import contextlib
import json
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rankwise.monitor import stack_dump, times
from rankwise.monitor.connections import EventLoop, Link, Reconnector
from rankwise.monitor.records import Ending, RankState, decode_state


class Contact(NamedTuple):
    """A coordinator, as it introduces itself in the store."""

    rank: int
    host: str
    pid: int
    address: str
    port: int
    token: str


class Heartbeat:
    """`listens_at` is where the coordinator can check that this rank lives: an address, if it has one, and a port."""

    def __init__(
        self,
        loop: EventLoop,
        coordinator: Contact,
        connection: socket.socket,
        own: RankState,
        listens_at: tuple[str | None, int],
        on_message: Callable[[dict[str, Any]], None],
    ) -> None:
        self.coordinator = coordinator
        self._loop, self._listens_at, self._on_message = loop, listens_at, on_message
        self._address = connection.getpeername()[:2]
        self._last_state = own
        self._poll = self._answered_poll = 0
        self._final_state: RankState | None = None
        self._link: Link | None = None
        self._reconnector: Reconnector | None = None
        self._has_given_up = False
        self._connected(connection)

    @property
    def is_connected(self) -> bool:
        return self._link is not None

    @property
    def is_polled(self) -> bool:
        return self._poll != self._answered_poll

    @property
    def coordinators_final_state(self) -> RankState | None:
        """None unless the coordinator's rank has ended."""
        if self._final_state:
            return self._final_state
        is_refused = self._reconnector is not None and self._reconnector.refused_for >= times.REFUSED
        if not (is_refused or self._has_given_up):
            return None
        return RankState(self.coordinator.rank, self.coordinator.host, self.coordinator.pid, ending=Ending("vanished"))

    @property
    def is_reconnecting(self) -> bool:
        return self._reconnector is not None and self.coordinators_final_state is None

    def send(self, state: RankState, timings: Mapping[str, object], *, thorough: bool) -> None:
        """Only a thorough state answers a poll."""
        self._last_state = state
        if thorough:
            self._answered_poll = self._poll
        if self._link:
            self._link.send({"state": state, "poll": self._poll if thorough else 0, **timings}, droppable=not thorough)

    def tick(self) -> None:
        if self._link:
            self._link.flush()
        elif self._reconnector and self._reconnector.refused_for >= times.GIVE_UP:
            self._reconnector.cancel()
            self._reconnector, self._has_given_up = None, True
        elif self._reconnector:
            self._reconnector.tick()

    def close(self) -> None:
        if link := self._link:
            self.stop_dumps()
            link.close()

    def stop_dumps(self) -> None:
        if self._link:
            stack_dump.disable(self._link.socket)

    def _connected(self, connection: socket.socket) -> None:
        self._link = Link(connection, self._loop, self._on_line, self._on_close)
        self._reconnector = None
        self._link.send({"token": self.coordinator.token, "listens_at": self._listens_at, "state": self._last_state})
        if self.coordinator.rank != self._last_state.rank:
            stack_dump.enable(connection)

    def _on_line(self, link: Link, line: bytes) -> None:
        message = {}
        with contextlib.suppress(ValueError):  # Another program may have got the port.
            message = json.loads(line)
        if not isinstance(message, dict):
            return
        self._poll = message.get("poll", self._poll)
        if "final_state" in message:
            self._final_state = decode_state(message["final_state"])
        self._on_message(message)

    def _on_close(self, link: Link) -> None:
        self.stop_dumps()
        self._link = None
        if self._final_state is None:
            self._reconnector = Reconnector(self._loop, self._address, self._connected)
