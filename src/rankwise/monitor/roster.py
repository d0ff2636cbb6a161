"""A coordinator's connections to the ranks, and the last that it has heard from each."""

import math
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from rankwise.monitor import times
from rankwise.monitor.connections import Address, EventLoop, Link, Reconnector
from rankwise.monitor.protocol import Beat, Ending, Greeting, Order, RankState, Snapshot, decode


class Roster:
    """`on_beat` gets each new state of a rank, and `on_loss` hears of a lost link."""

    def __init__(
        self,
        loop: EventLoop,
        size: int,
        token: str,
        on_beat: Callable[[Beat], None],
        on_loss: Callable[[], None],
    ) -> None:
        self.states: dict[int, RankState] = {}
        self.links: dict[int, Link] = {}
        self._loop, self._size, self._token = loop, size, token
        self._on_beat, self._on_loss = on_beat, on_loss
        self._ranks: dict[Link, int | None] = {}  # None until it has shown the token
        self._heard: dict[int, float] = {}
        self._listens_at: dict[int, Address] = {}
        self._checks: dict[int, Reconnector] = {}  # of the ranks whose connection is lost
        self._gone: dict[int, None] = {}  # the ranks that have an ending or no connection, earliest first

    @property
    def is_checking(self) -> bool:
        return any(map(self._is_unconfirmed, self._checks))

    def adopt(self, connection: socket.socket) -> None:
        self._ranks[Link(connection, self._loop, self._on_line, self._on_close)] = None

    def snapshot(self, answers: Mapping[int, RankState] | None = None, *, patience: float = math.inf) -> Snapshot:
        """The job by the `answers` to a poll, or as last heard, within `patience` seconds. Other ranks are silent."""
        states = {}
        for rank, last in self.states.items():
            is_recent = self._loop.now - self._heard[rank] < patience
            if last.has_ended:
                states[rank] = last
            elif rank not in self.links:
                states[rank] = self._silent(last)
            elif answers is not None:
                states[rank] = answers.get(rank) or self._silent(last)
            else:
                states[rank] = last if is_recent else self._silent(last)
        endings = [rank for rank in self._gone if states[rank].ending]
        return Snapshot(self._size, states, endings, set(filter(self._is_unconfirmed, self._checks)))

    def tell(self, ranks: Iterable[int], order: Order) -> None:
        for rank in ranks:
            if link := self.links.get(rank):
                link.send(order)

    def record(self, beat: Beat) -> None:
        state = beat.state
        self.states[state.rank], self._heard[state.rank] = state, self._loop.now
        if state.ending:
            self._gone.setdefault(state.rank)
        else:  # It may have counted as vanished, behind a firewall.
            self._gone.pop(state.rank, None)
        self._on_beat(beat)

    def tick(self) -> None:
        """A lost connection proves nothing. A process has ended if its own port then refuses connections."""
        for rank, check in list(self._checks.items()):
            if check.refused_for >= times.REFUSED:
                self._checks.pop(rank).cancel()
                self.record(Beat(_vanished(self.states[rank])))
            else:
                check.tick()

    def close(self, last: Order) -> None:
        for link in self._ranks:
            link.send(last)
            link.close()

    def _silent(self, last: RankState) -> RankState:
        return replace(last, silent=max(0.01, self._loop.now - self._heard[last.rank]))

    def _is_unconfirmed(self, rank: int) -> bool:
        check = self._checks[rank]
        return bool(check.refused_for) or self._loop.now - check.started < times.FIRST_REFUSAL

    def _on_line(self, link: Link, line: bytes) -> None:
        is_known = self._ranks[link] is not None
        try:
            beat = decode(Beat, line)
            if not is_known:
                self._admit(link, beat.state.rank, beat.greeting)
        except (ValueError, OSError):
            if not is_known:  # It is no rank of this job.
                del self._ranks[link]
                link.close()
            return
        self.record(beat)

    def _admit(self, link: Link, rank: int, greeting: Greeting | None) -> None:
        if greeting is None or greeting.token != self._token:
            raise ValueError("wrong token")
        self._listens_at[rank] = greeting.address or link.socket.getpeername()[0], greeting.port
        if earlier := self.links.get(rank):  # Only the rank has noticed that it was lost.
            del self._ranks[earlier]
            earlier.close()
        if check := self._checks.pop(rank, None):
            check.cancel()
        self._ranks[link], self.links[rank] = rank, link

    def _on_close(self, link: Link) -> None:
        rank = self._ranks.pop(link)
        if rank is None:
            return
        del self.links[rank]
        if not self.states[rank].has_ended:
            self._gone.setdefault(rank)
            self._on_loss()
            self._checks[rank] = Reconnector(self._loop, self._listens_at[rank], socket.socket.close)


def _vanished(state: RankState) -> RankState:
    """Its counts are old, so they are dropped. If it had raised before, that is the better explanation."""
    ending = replace(state.ending, has_left="everything") if state.ending else Ending("vanished")
    return replace(state, operations=(), started={}, ending=ending)
