"""One group's messages on a wire, and the patterns in which they travel.

Every pattern but `collect` follows Bruck's schedule: log N steps, always with the same 2 log N neighbours.
"""

import marshal
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from rankwise.collectives.wire import Wire, steps

Pieces = Sequence[torch.Tensor]
Memory = Callable[[int, int], Pieces]
"""From a range of ranks, as first and stop, to the memory for their data."""
Entry = tuple[Any, Any]
"""A heading, which most ranks have in common, and a detail. Both are made of what `marshal` takes."""

_INBOX_BYTES = 256 << 10
_OUTBOX_BYTES, _OUTBOX_STEP = 2048, 64


class LostPeerError(Exception):
    """A message did not get through. `peer` is only the nearest link: it may be waiting for another."""

    def __init__(self, peer: int, error: Exception) -> None:
        self.peer = peer
        self.timed_out = "Timed out" in str(error)


class Channel:
    """`peers` are the members' ranks on the wire, and `members` their ranks in the job."""

    def __init__(self, wire: Wire | None, name: str, rank: int, peers: Sequence[int], members: Sequence[int]) -> None:
        self.wire, self.name, self.rank, self.size, self.members = wire, name, rank, len(peers), members
        self.inline_limit = max(4 << 10, min(64 << 10, (4 << 20) // self.size))
        """The bytes that may ride in a header. Every rank receives every header, so it falls with size."""
        self.calls = 0
        self.busy = threading.Lock()
        self.deadline: float | None = None
        """When the current call gives up, if not after the wire's own timeout."""
        self._peers = peers
        self._steps = steps(self.size)
        self._tag = zlib.crc32(name.encode()) >> 2
        self._inbox = bytearray(_INBOX_BYTES if self._steps else 1)
        self._inbox_tensor = torch.frombuffer(self._inbox, dtype=torch.uint8)
        # Making a tensor takes as long as the rest of a small call, and marshal ignores what follows its data.
        self._outbox = bytearray(_OUTBOX_BYTES)
        stops = range(_OUTBOX_STEP, _OUTBOX_BYTES + 1, _OUTBOX_STEP) if self._steps else ()
        self._outbox_starts = [torch.frombuffer(self._outbox, dtype=torch.uint8, count=stop) for stop in stops]

    def share(self, own: Entry) -> list[Entry]:
        """Every rank's entry, by rank."""
        entries = [own]
        headings = {own[0]: own[0]}
        for distance, count in self._steps:
            arrived = self._trade(marshal.dumps(entries[:count]), self.rank - distance, self.rank + distance)
            # Equal headings become one object, which marshal writes once.
            entries += [(headings.setdefault(heading, heading), detail) for heading, detail in arrived]
        return entries[-self.rank :] + entries[: -self.rank]

    def spread(self, pieces: Memory, own: Pieces, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Fill every rank's pieces on every rank, in place.

        `own` is sent in place of this rank's, which `meanwhile` has time to fill.
        """
        for distance, count in self._steps:
            outgoing = own if distance == 1 else self._around(pieces, self.rank, count)
            incoming = self._around(pieces, self.rank + distance, count)
            pending = self._post(outgoing, self.rank - distance, incoming, self.rank + distance)
            if distance == 1:
                meanwhile()
            self._wait(pending)
        if not self._steps:
            meanwhile()

    def fold(self, values: Memory, totals: Memory, combine: Callable[..., object]) -> None:
        """`spread` in reverse: each rank's own part of `totals` becomes the combination of all ranks' `values`."""
        held = values
        for distance, count in reversed(self._steps):
            kept = self._around(totals, self.rank, count)
            incoming = kept if held is values else [torch.empty_like(piece) for piece in kept]
            outgoing = self._around(held, self.rank + distance, count)
            pending = self._post(outgoing, self.rank + distance, incoming, self.rank - distance)
            if held is values and count < distance:  # Nothing arrives for these ranks in the first step.
                idle = (self._around(memory, self.rank + count, distance - count) for memory in (totals, values))
                for total, value in zip(*idle, strict=True):
                    total.copy_(value)
            self._wait(pending)
            others = self._around(values, self.rank, count) if held is values else incoming
            for total, other in zip(kept, others, strict=True):
                combine(total, other, out=total)
            held = totals

    def collect(self, pieces: Memory, destination: int) -> None:
        """Fill every rank's pieces on one rank."""
        if self.rank != destination:
            self._wait(self._post(pieces(self.rank, self.rank + 1), destination, (), destination))
            return
        senders = (rank for rank in range(self.size) if rank != destination)
        self._wait([work for rank in senders for work in self._post((), rank, pieces(rank, rank + 1), rank)])

    def _around(self, pieces: Memory, first: int, count: int) -> Pieces:
        """The pieces of `count` ranks, going on from the last rank to rank 0."""
        first %= self.size
        beyond = first + count - self.size
        return [*pieces(first, self.size), *pieces(0, beyond)] if beyond > 0 else pieces(first, first + count)

    def _trade(self, message: bytes, to: int, source: int) -> Any:
        """Send one message and receive one. One that does not fit the inbox is announced by its length."""
        if len(message) <= _OUTBOX_BYTES:
            self._outbox[: len(message)] = message
            outgoing = [self._outbox_starts[(len(message) - 1) // _OUTBOX_STEP]]
        else:
            parts = (message,) if len(message) <= _INBOX_BYTES else (marshal.dumps(len(message)), message)
            outgoing = [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in parts]
        pending = self._post(outgoing, to, (self._inbox_tensor,), source)
        self._wait(pending[:2])
        arrived = marshal.loads(self._inbox)
        if type(arrived) is int:
            room = bytearray(arrived)
            self._wait(self._post((), to, (torch.frombuffer(room, dtype=torch.uint8),), source))
            arrived = marshal.loads(room)
        if pending[2:]:
            self._wait(pending[2:])
        return arrived

    def _post(self, outgoing: Pieces, to: int, incoming: Pieces, source: int) -> list[tuple[int, Any]]:
        assert self.wire is not None
        transport, pending = self.wire.transport, []
        try:
            rank = source % self.size
            for piece in incoming:
                pending.append((rank, transport.recv([piece], self._peers[rank], self._tag)))
            rank = to % self.size
            for piece in outgoing:
                pending.append((rank, transport.send([piece], self._peers[rank], self._tag)))
        except RuntimeError as error:
            raise LostPeerError(self.members[rank], error) from None
        return pending

    def _wait(self, pending: Sequence[tuple[int, Any]]) -> None:
        for rank, work in pending:
            try:
                if self.deadline is None:
                    work.wait()
                else:  # To gloo, a timeout of zero means the default.
                    work.wait(timedelta(seconds=max(0.002, self.deadline - time.monotonic())))
            except RuntimeError as error:
                raise LostPeerError(self.members[rank], error) from None
