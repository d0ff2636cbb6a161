"""The gloo connections that carry headers and host data, apart from DDP's traffic and the user's.

Each communicator has its own, so that one that fails takes no other with it.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.keys import FRAME, HOW_TO_SHARE, Key, Stream, nonce
from rankwise.messages import summarize
from rankwise.timeouts import in_background, within
from rankwise.torch_internals.connections import GLOO_CONNECTS_LAZILY, break_gloo, gloo_address_key, prepare_gloo

AllGather = Callable[[bytes], Sequence[bytes]]
"""It takes this rank's bytes, and returns every rank's."""

# Up to here, connecting all pairs at once is cheaper than connecting on demand.
_MOST_CONNECTED_EAGERLY = 8
_GREETING_TAG = 2**31 - 2


class Backend(Protocol):
    """What we use of gloo. Both return a handle with `wait()`, which has no timeout.

    Messages with one sender, receiver and tag arrive in order, and may be shorter than their buffer.
    """

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Any: ...
    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Any: ...


class Streams(NamedTuple):
    """By peer, for those with whom this rank trades headers."""

    outgoing: Mapping[int, Stream]
    incoming: Mapping[int, Stream]


class Transport(NamedTuple):
    backend: Backend
    streams: Streams
    connected: Sequence[int] = ()
    """The peers whose connection is known to exist."""

    def close(self, peers: Iterable[int] | None = None) -> bool:
        """Make whoever waits here, or for this rank, raise. It takes an open connection, to one of `peers` if given."""
        return break_gloo(self.backend, self.connected if peers is None else peers)


def is_lazy(size: int) -> bool:
    """Whether a transport for this many ranks connects on demand."""
    return GLOO_CONNECTS_LAZILY and size > _MOST_CONNECTED_EAGERLY


def steps(size: int) -> list[tuple[int, int]]:
    """Bruck's schedule. In each step a rank passes `count` ranks' data to the rank `distance` below it."""
    distances = (1 << power for power in range((size - 1).bit_length()))
    return [(distance, min(distance, size - distance)) for distance in distances]


def connect_through_store(store: dist.Store, rank: int, size: int, key: Key, patience: float) -> Transport:
    """Every rank must call this at about the same time. `patience` is how long connecting may take."""

    def connect() -> Transport:
        _let_new_threads_yield()
        make = prepare_gloo(store, rank, size, lazy=is_lazy(size))
        return _greet_neighbours(make(), rank, size, key)

    try:
        return within(patience, connect)
    except (RuntimeError, TimeoutError) as error:
        raise _cannot_connect(rank, error) from error.__context__


def connect_without_store(all_gather: AllGather, rank: int, size: int, key: Key) -> Transport:
    """On a thread of its own. The store lives in one rank, which need not be a member and may have finished."""
    _let_new_threads_yield()
    backend = exchange_addresses(all_gather, rank, size, lazy=is_lazy(size))
    try:
        return _greet_neighbours(backend, rank, size, key)
    except RuntimeError as error:
        raise _cannot_connect(rank, error) from error.__context__


def exchange_addresses(all_gather: AllGather, rank: int, size: int, *, lazy: bool) -> Backend:
    """A backend that finds every rank's address in this process's own memory."""
    addresses = dist.HashStore()
    keys = [gloo_address_key(peer) for peer in range(size)]
    try:
        making = in_background(prepare_gloo(addresses, rank, size, lazy=lazy))
        for key, address in zip(keys, all_gather(addresses.get(keys[rank])), strict=True):
            addresses.set(key, address)  # type: ignore[arg-type]
        backend: Backend = making.result()
    except RuntimeError as error:
        raise _cannot_connect(rank, error) from error.__context__
    return backend


def _greet_neighbours(backend: Backend, rank: int, size: int, key: Key) -> Transport:
    """So that the connections that every call uses exist, and are known to work."""
    peers = Peers(rank, size, tag=_GREETING_TAG)
    peers.backend = backend
    try:
        peers.greet(key)
    except LostPeerError as lost:
        raise RuntimeError(lost.__cause__) from None
    return Transport(backend, peers.streams, sorted({*peers.streams.outgoing, *peers.streams.incoming}))


def _cannot_connect(rank: int, error: Exception) -> LaunchError:
    if isinstance(error, LaunchError):
        return error
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    clearer = LaunchError(
        f"The ranks have met, but gloo cannot connect rank {rank} ({socket.gethostname()}) to the others "
        f"over {interface or 'the address of its host name'}: {summarize(error)}\n"
        "Set GLOO_SOCKET_IFNAME to an interface over which the hosts reach each other."
    )
    clearer.would_repeat = False  # A rank may have died meanwhile.
    return clearer


def _let_new_threads_yield() -> None:
    """gloo's socket thread inherits this policy, so it no longer preempts the thread that woke it.

    When it does, it spins on a lock that the preempted thread holds, for a whole time slice of 4 ms.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


# Messages between the members of one group. Ranks count within the group, and wrap around.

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
    streams: Streams

    def __init__(self, rank: int, size: int, *, addresses: Sequence[int] | None = None, tag: int = 0) -> None:
        self.rank, self.size, self.steps = rank, size, steps(size)
        self.waiting_for: int | None = None
        self.completed = 0
        """The number of messages sent and received."""
        self.addresses, self._tag = addresses or range(size), tag
        self._inbox = memoryview(bytearray(_INBOX_BYTES if self.steps else 1))
        self._inbox_tensors = [_as_tensor(self._inbox)]
        # Making a tensor takes as long as the rest of a small call, and what follows a message is ignored.
        self._outbox = bytearray(_OUTBOX_BYTES)
        stops = range(_OUTBOX_STEP, _OUTBOX_BYTES + 1, _OUTBOX_STEP) if self.steps else ()
        self._outbox_starts = [torch.frombuffer(self._outbox, dtype=torch.uint8, count=stop) for stop in stops]

    def greet(self, key: Key) -> None:
        """Each rank gives a nonce to those that will send to it, so that nothing from another connection verifies."""
        own, outgoing, incoming, strangers = nonce(), {}, {}, []
        said = bytearray(f"{own}{key.tag('greeting', own)}".encode())
        for distance, _ in self.steps:
            above, below, heard = (self.rank + distance) % self.size, (self.rank - distance) % self.size, said.copy()
            self.wait(self.post([_as_tensor(said)], above, [_as_tensor(heard)], below))
            theirs, tag = heard[: len(own)].decode("latin-1"), heard[len(own) :].decode("latin-1")
            strangers += [] if key.has_made(tag, "greeting", theirs) else [below]
            outgoing[below], incoming[above] = Stream(key.derive(self.rank, theirs)), Stream(key.derive(above, own))
        if strangers:
            raise LaunchError(
                f"This process has {key.source}, and member {strangers[0]} of its group has another. {HOW_TO_SHARE}"
            )
        self.streams = Streams(outgoing, incoming)

    def trade(self, value: Any, to: int, source: int) -> Any:
        """Send one value and receive one. It is anything that `marshal` takes, but no bare int.

        One that does not fit the inbox is announced by its length.
        """
        # gloo's sender waits until the receiver says that it is ready. So we say that first, and sign meanwhile.
        pending = self.post((), to, self._inbox_tensors, source)
        signing, verifying = self.streams.outgoing[to % self.size], self.streams.incoming[source % self.size]
        data = marshal.dumps(value)
        if (length := FRAME.size + len(data)) <= _OUTBOX_BYTES:
            self._outbox[:length] = signing.sign(data)
            outgoing = [self._outbox_starts[(length - 1) // _OUTBOX_STEP]]
        else:
            parts = (data,) if length <= _INBOX_BYTES else (marshal.dumps(length), data)
            outgoing = [_as_tensor(bytearray(signing.sign(part))) for part in parts]
        pending += self.post(outgoing, to, (), source)
        self.wait(pending[:2])
        arrived = marshal.loads(verifying.verify(self._inbox))
        if type(arrived) is int:
            room = memoryview(bytearray(arrived))
            self.wait(self.post((), to, (_as_tensor(room),), source))
            arrived = marshal.loads(verifying.verify(room))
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


def _as_tensor(memory: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _lost(peer: int, error: RuntimeError) -> LostPeerError:
    """gloo's errors come from C++. One with Python frames of its own is the user's, from a signal handler."""
    if error.__traceback__ and error.__traceback__.tb_next:
        raise error
    return LostPeerError(peer)
