"""The gloo connections that carry headers and host data, apart from DDP's traffic and the user's."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.messages import summarize
from rankwise.timeouts import within
from rankwise.watch.state import Cause
from rankwise.watch.torch_groups import break_gloo

# Up to here, connecting all pairs at once is cheaper than connecting on demand.
_MOST_CONNECTED_EAGERLY = 8
_GREETING_TAG = 2**31 - 2


class Transport(Protocol):
    """What we use of a gloo group. Both return a handle with `wait(timeout)`.

    Messages with one sender, receiver and tag arrive in order, and may be shorter than their buffer.
    """

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Any: ...
    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int, /) -> Any: ...


@dataclass
class Wire:
    transport: Transport
    connected: Sequence[int]
    """Peers whose connection is known to exist."""
    timeout: float
    failure: Cause | None = None
    """Once set, the ranks are out of step for good."""

    def cut(self) -> None:
        """Close the connections. Whoever waits on them, here or on another rank, gets an error."""
        break_gloo(self.transport, self.connected)


def steps(size: int) -> list[tuple[int, int]]:
    """Bruck's schedule. In each step a rank passes `count` ranks' data to the rank `distance` below it."""
    distances = (1 << power for power in range((size - 1).bit_length()))
    return [(distance, min(distance, size - distance)) for distance in distances]


def connect(store: dist.Store, rank: int, size: int, timeout: float, patience: float) -> Wire:
    """Every rank must call this at about the same time. `patience` is how long connecting may take."""
    neighbours = [((rank - distance) % size, (rank + distance) % size) for distance, _ in steps(size)]
    lazily = size > _MOST_CONNECTED_EAGERLY

    def open_connections() -> Any:
        _let_new_threads_yield()
        with _variable("TORCH_GLOO_LAZY_INIT", "1" if lazily else "0"):
            gloo: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
        heard, said = torch.empty(2, 1, device="cpu")
        for below, above in neighbours:
            for work in gloo.recv([heard], above, _GREETING_TAG), gloo.send([said], below, _GREETING_TAG):
                work.wait()
        return gloo

    try:
        transport = within(patience, open_connections)
    except (RuntimeError, TimeoutError) as error:
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        raise LaunchError(
            f"The ranks have met, but gloo cannot connect rank {rank} ({socket.gethostname()}) to the others "
            f"over {interface or 'the address of its host name'}: {summarize(error)}\n"
            "Set GLOO_SOCKET_IFNAME to an interface over which the hosts reach each other."
        ) from None
    peers = {peer for pair in neighbours for peer in pair} if lazily else set(range(size)) - {rank}
    return Wire(transport, sorted(peers), timeout)


def _let_new_threads_yield() -> None:
    """gloo's socket thread inherits this policy, so it no longer preempts the thread that woke it.

    When it does, it spins on a lock that the preempted thread holds, for a whole time slice of 4 ms.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def _variable(name: str, default: str) -> Iterator[None]:
    """Set a variable for a moment, unless the user has."""
    is_ours = name not in os.environ
    os.environ.setdefault(name, default)
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]
