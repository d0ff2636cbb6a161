"""Messages between the members of one group. Ranks count within the group, and wrap around."""

import marshal
from collections.abc import Sequence
from typing import Any

import torch

from rankwise.comm.transport import Backend, steps

Pieces = Sequence[torch.Tensor]
Pending = list[tuple[int, Any]]
"""Sends and receives that have been posted, each with its peer."""

_INBOX_BYTES = 256 << 10
_OUTBOX_BYTES, _OUTBOX_STEP = 2048, 64


class LostPeerError(Exception):
    """A message did not get through. `peer` is only the nearest link: it may be waiting for another."""

    def __init__(self, peer: int | None) -> None:
        self.peer = peer


class Peers:
    """For one thread at a time. `addresses` are the members' ranks in the backend, if it serves others too."""

    backend: Backend

    def __init__(self, rank: int, size: int, *, addresses: Sequence[int] | None = None, tag: int = 0) -> None:
        self.rank, self.size, self.steps = rank, size, steps(size)
        self.waiting_for: int | None = None
        self.completed = 0
        """The number of messages sent and received."""
        self.addresses, self._tag = addresses or range(size), tag
        self._inbox = bytearray(_INBOX_BYTES if self.steps else 1)
        self._inbox_tensor = torch.frombuffer(self._inbox, dtype=torch.uint8)
        # Making a tensor takes as long as the rest of a small call, and marshal ignores what follows its data.
        self._outbox = bytearray(_OUTBOX_BYTES)
        stops = range(_OUTBOX_STEP, _OUTBOX_BYTES + 1, _OUTBOX_STEP) if self.steps else ()
        self._outbox_starts = [torch.frombuffer(self._outbox, dtype=torch.uint8, count=stop) for stop in stops]

    def trade(self, value: Any, to: int, source: int) -> Any:
        """Send one value and receive one. It is anything that `marshal` takes, but no bare int.

        One that does not fit the inbox is announced by its length.
        """
        message = marshal.dumps(value)
        if len(message) <= _OUTBOX_BYTES:
            self._outbox[: len(message)] = message
            outgoing = [self._outbox_starts[(len(message) - 1) // _OUTBOX_STEP]]
        else:
            parts = (message,) if len(message) <= _INBOX_BYTES else (marshal.dumps(len(message)), message)
            outgoing = [torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in parts]
        pending = self.post(outgoing, to, (self._inbox_tensor,), source)
        self.wait(pending[:2])
        arrived = marshal.loads(self._inbox)
        if type(arrived) is int:
            room = bytearray(arrived)
            self.wait(self.post((), to, (torch.frombuffer(room, dtype=torch.uint8),), source))
            arrived = marshal.loads(room)
        if pending[2:]:
            self.wait(pending[2:])
        return arrived

    def post(self, outgoing: Pieces, to: int, incoming: Pieces, source: int) -> Pending:
        backend, pending = self.backend, []
        try:
            peer = self.waiting_for = source % self.size  # Posting waits if the connection is made on demand.
            for piece in incoming:
                pending.append((peer, backend.recv([piece], self.addresses[peer], self._tag)))
            peer = self.waiting_for = to % self.size
            for piece in outgoing:
                pending.append((peer, backend.send([piece], self.addresses[peer], self._tag)))
        except RuntimeError as error:
            raise _lost(peer, error) from error
        return pending

    def wait(self, pending: Pending) -> None:
        for peer, work in pending:
            self.waiting_for = peer
            try:
                work.wait()
            except RuntimeError as error:
                raise _lost(peer, error) from error
            self.completed += 1
        self.waiting_for = None


def _lost(peer: int, error: RuntimeError) -> LostPeerError:
    """gloo's errors come from C++. One with Python frames of its own is the user's, from a signal handler."""
    if error.__traceback__ and error.__traceback__.tb_next:
        raise error
    return LostPeerError(peer)
