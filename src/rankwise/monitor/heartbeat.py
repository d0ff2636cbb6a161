"""A rank's connection to one coordinator. It comes back by itself when it is lost."""

import socket
from collections.abc import Callable, Sequence

from rankwise.monitor import times
from rankwise.monitor.protocol import Beat, Command, Contact, Ending, Greeting, RankState, StepTime, decode
from rankwise.monitor.sockets import EventLoop, Link, Reconnector


class Heartbeat:
    def __init__(
        self,
        loop: EventLoop,
        coordinator: Contact,
        connection: socket.socket,
        own: RankState,
        greeting: Greeting,
        on_command: Callable[[Command], None],
    ) -> None:
        self.coordinator = coordinator
        self._loop, self._greeting, self._on_command = loop, greeting, on_command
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

    def send(self, state: RankState, steps: Sequence[StepTime], *, thorough: bool) -> None:
        """Only a thorough state answers a poll."""
        self._last_state = state
        if thorough:
            self._answered_poll = self._poll
        if self._link:
            self._link.send(Beat(state, self._poll if thorough else 0, steps), droppable=not thorough)

    def tick(self) -> None:
        if self._reconnector and self._reconnector.refused_for >= times.GIVE_UP:
            self._reconnector.cancel()
            self._reconnector, self._has_given_up = None, True
        elif self._reconnector:
            self._reconnector.tick()

    def close(self) -> None:
        if self._link:
            self._link.close()

    def _connected(self, connection: socket.socket) -> None:
        self._link = Link(connection, self._loop, self._on_line, self._on_close)
        self._reconnector = None
        self._link.send(Beat(self._last_state, greeting=self._greeting))

    def _on_line(self, link: Link, line: bytes) -> None:
        try:
            command = decode(Command, line)
        except ValueError:  # Another program may have got the port.
            return
        self._poll = command.poll or self._poll
        self._final_state = command.final_state or self._final_state
        self._on_command(command)

    def _on_close(self, link: Link) -> None:
        self._link = None
        if self._final_state is None:
            self._reconnector = Reconnector(self._loop, self._address, self._connected)
