"""The gloo connections that carry headers and host data, apart from DDP's traffic and the user's.

Each communicator has its own, so that one that fails takes no other with it.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.messages import summarize
from rankwise.timeouts import in_background, within
from rankwise.torch_internals.connections import GLOO_CONNECTS_LAZILY, break_gloo, gloo_address_key, prepare_gloo

AllGather = Callable[[bytes], Sequence[bytes]]
"""From this rank's bytes to every rank's."""

# Up to here, connecting all pairs at once is cheaper than connecting on demand.
_MOST_CONNECTED_EAGERLY = 8
_GREETING_TAG = 2**31 - 2


class Backend(Protocol):
    """What we use of gloo. Both return a handle with `wait()`, which has no timeout.

    Messages with one sender, receiver and tag arrive in order, and may be shorter than their buffer.
    """

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Any: ...
    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Any: ...


class Transport(NamedTuple):
    backend: Backend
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


def connect_through_store(store: dist.Store, rank: int, size: int, patience: float) -> Transport:
    """Every rank must call this at about the same time. `patience` is how long connecting may take."""

    def connect() -> Transport:
        _let_new_threads_yield()
        make = prepare_gloo(store, rank, size, lazy=is_lazy(size))
        return _greet_neighbours(make(), rank, size)

    try:
        return within(patience, connect)
    except (RuntimeError, TimeoutError) as error:
        raise _cannot_connect(rank, error) from error.__context__


def connect_without_store(all_gather: AllGather, rank: int, size: int) -> Transport:
    """On a thread of its own. The store lives in one rank, which need not be a member and may have finished."""
    _let_new_threads_yield()
    backend = exchange_addresses(all_gather, rank, size, lazy=is_lazy(size))
    try:
        return _greet_neighbours(backend, rank, size)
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


def _greet_neighbours(backend: Backend, rank: int, size: int) -> Transport:
    """So that the connections that every call uses exist, and are known to work."""
    neighbours = [((rank - distance) % size, (rank + distance) % size) for distance, _ in steps(size)]
    heard, said = torch.empty(2, 1, device="cpu")
    for below, above in neighbours:
        for work in backend.recv([heard], above, _GREETING_TAG), backend.send([said], below, _GREETING_TAG):
            work.wait()
    return Transport(backend, sorted({peer for pair in neighbours for peer in pair}))


def _cannot_connect(rank: int, error: Exception) -> LaunchError:
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    return LaunchError(
        f"The ranks have met, but gloo cannot connect rank {rank} ({socket.gethostname()}) to the others "
        f"over {interface or 'the address of its host name'}: {summarize(error)}\n"
        "Set GLOO_SOCKET_IFNAME to an interface over which the hosts reach each other."
    )


def _let_new_threads_yield() -> None:
    """gloo's socket thread inherits this policy, so it no longer preempts the thread that woke it.

    When it does, it spins on a lock that the preempted thread holds, for a whole time slice of 4 ms.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
