"""Opening a job's TCPStore, or finding the one that another rank opened."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.rendezvous.address import endpoint, is_loopback
from rankwise.rendezvous.network import listen
from rankwise.timeouts import NOTICE_AFTER, Deadline, within
from rankwise.torch_internals.connections import (
    LIBUV_TAKES_A_SOCKET,
    STORE_HAS_TLS,
    STORE_PING,
    STORE_PING_REPLY,
    STORE_TLS_KEY,
)

_OWNER = "rankwise/job"
# How long something else may hold our only port. It could be the previous job, on its way out.
_SECONDS_FOR_A_BUSY_PORT = 3.0
GIVE_AN_ADDRESS = "Set MASTER_ADDR to the IP address of rank 0's host, for every rank."


class StoreConnection(NamedTuple):
    """A connection to the store where the job meets."""

    store: dist.Store
    host: str | None = None
    port: int | None = None
    is_ours: bool = False
    """Whether rankwise opened it for this job, so that it cannot have seen an earlier attempt."""
    served_here: bool = False
    is_on_loopback: bool = False
    """Whether it is served here, and only to this host."""


class Miss(NamedTuple):
    """Why an address did not lead to our store."""

    reason: str
    occupied: bool = False
    is_unknown_name: bool = False


_OTHER_PROGRAM = Miss(
    "a program that is not torch's store" + f", or a store that wants {STORE_TLS_KEY}" * STORE_HAS_TLS, occupied=True
)
_SILENT_PROGRAM = Miss("a program that does not answer", occupied=True)


# A store is kept for the life of the process: after a shutdown, faster ranks come back to it.
_served: dict[tuple[int, str, int], StoreConnection] = {}


def serve(host: str, ports: Sequence[int], job: str, *, loopback: bool) -> StoreConnection | None:
    """Open the store on the first free port. None if another process of this job already has."""
    local = host if loopback else "127.0.0.1"
    for port in ports:
        if kept := _served.get((os.getpid(), job, port)):
            return kept
    misses = {}
    for port in _attempts(ports):
        try:
            listener = listen(_numeric(host) if loopback else None, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise LaunchError(
                    f"Cannot listen on {endpoint(host, port)}: {error.strerror}. Check MASTER_ADDR and MASTER_PORT."
                ) from None
            found = try_address(local, port, job)
            if isinstance(found, StoreConnection):
                return None
            misses[port] = f"port {port} is held by {found.reason if found.occupied else 'something else'}"
            continue
        store = _start_server(listener, local)
        store.set(_OWNER, job)
        connection = _served[os.getpid(), job, store.port] = StoreConnection(
            store, host, store.port, is_ours=True, served_here=True, is_on_loopback=loopback
        )
        return connection
    raise LaunchError(
        f"Cannot open the job's store on {socket.gethostname()}: {'; '.join(misses.values())}. "
        "Set MASTER_PORT to a free port for every rank."
    )


@contextlib.contextmanager
def serving(host: str, *, loopback: bool) -> Iterator[StoreConnection]:
    """A store on any free port, which is not kept after the block."""
    served = serve(host, (0,), "", loopback=loopback)
    assert served is not None
    try:
        yield served
    finally:
        del _served[os.getpid(), "", served.port or 0]


def _attempts(ports: Sequence[int]) -> Iterator[int]:
    patience = Deadline(_SECONDS_FOR_A_BUSY_PORT)
    yield from ports
    while len(ports) == 1 and patience.left > 0:
        time.sleep(patience.pause)
        yield ports[0]


def find(
    candidates: Callable[[], list[tuple[str, int]]],
    job: str | None,
    deadline: Deadline,
    advice: str,
    *,
    names_are_fixed: bool = False,
    why_it_cannot_succeed: Callable[[], str | None] = lambda: None,
) -> StoreConnection:
    """Try each candidate until one is this job's store. A `job` of None accepts any store."""
    occupied_since: float | None = None
    while True:
        misses, listed = {}, candidates()
        for host, port in listed:
            found = try_address(host, port, job)
            if isinstance(found, StoreConnection):
                return found
            misses[endpoint(host, port)] = found
            deadline.clock.read()  # Or several slow attempts in a row would look like a suspension.
        place, first = next(iter(misses.items()), ("", Miss("")))

        if first.is_unknown_name:
            first_host, _ = listed[0]
            advice = f"The name {first_host} does not resolve on {socket.gethostname()}. {GIVE_AN_ADDRESS}"
            never_resolves = names_are_fixed and all(each.is_unknown_name for each in misses.values())
            if never_resolves and deadline.elapsed >= NOTICE_AFTER:
                raise LaunchError(advice)
        if deadline.elapsed >= NOTICE_AFTER and not first.occupied and (reason := why_it_cannot_succeed()):
            raise LaunchError(reason)

        only_port_is_held = len({port for _, port in listed}) == 1 and all(each.occupied for each in misses.values())
        # Silence could also be our own store, on a host that is very busy.
        if only_port_is_held and (first is not _SILENT_PROGRAM or deadline.left <= 0):
            occupied_since = occupied_since or deadline.elapsed
            if deadline.left <= 0 or deadline.elapsed - occupied_since >= _SECONDS_FOR_A_BUSY_PORT:
                raise LaunchError(f"{place} is held by {first.reason}. Set MASTER_PORT to a free port for every rank.")
        else:
            occupied_since = None

        status = f"rank 0 to open the store at {place} ({first.reason})" if place else "rank 0's address"
        if deadline.left <= 0:
            raise LaunchError(f"Waited {deadline.seconds:g} s (startup_timeout) for {status}. {advice}")
        deadline.still_waiting(functools.partial("{}. {}".format, status, advice))
        time.sleep(deadline.pause)


def try_address(host: str, port: int, job: str | None) -> StoreConnection | Miss:
    """Connect, if this job's store is there.

    A plain socket goes first, because torch's client hangs on a listener that says nothing, and logs
    pages about any other failure.
    """
    try:
        with socket.create_connection((host, port), timeout=2) as probe:
            if probe.getsockname() == probe.getpeername():  # TCP lets a socket connect to itself.
                raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
            address = probe.getpeername()[0]
            answer = _ping(probe)
    except OSError as error:
        is_unknown_name = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
        return Miss(error.strerror or "no answer", is_unknown_name=is_unknown_name)
    if not answer and _ping_is_understood():
        return _SILENT_PROGRAM if answer is None else _OTHER_PROGRAM
    try:
        store, owner = within(30, lambda: _connect(address, port))
    except (RuntimeError, TimeoutError):
        uses_tls = STORE_HAS_TLS and bool(os.environ.get(STORE_TLS_KEY))
        return Miss("the store there stopped answering" + f", or has another {STORE_TLS_KEY}" * uses_tls)
    if job is None or owner == job:
        return StoreConnection(store, host, port, is_ours=job is not None)
    return Miss(f"another job ({owner})" if owner else "another job", occupied=True)


@contextlib.contextmanager
def lookout(connection: StoreConnection) -> Iterator[Callable[[], bool]]:
    """Gives a call that says whether the store is still open, where a call into torch would log pages.

    It connects only once, since the store looks up the name of each new client, and serves nobody meanwhile.
    """

    def is_open() -> bool:
        try:
            return bool(probe.recv(64))
        except OSError as error:
            return not isinstance(error, ConnectionError)

    try:
        probe = socket.create_connection((connection.host, connection.port or 0), timeout=2)
    except OSError as error:
        yield functools.partial(bool, not isinstance(error, ConnectionError))
        return
    with probe:
        _ping(probe)
        probe.setblocking(False)
        yield is_open


def _connect(address: str, port: int) -> tuple[dist.Store, str | None]:
    store = dist.TCPStore(address, port, timeout=timedelta(seconds=30), wait_for_workers=False)
    return store, store.get(_OWNER)[:100].decode(errors="replace") if store.check([_OWNER]) else None


def _start_server(listener: socket.socket, local: str) -> dist.TCPStore:
    """Hand a bound socket to torch, which alone would listen on all interfaces, and race for the port."""
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _numeric(local),
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=LIBUV_TAKES_A_SOCKET and os.name != "nt" and os.environ.get("USE_LIBUV") != "0",
    )


def _numeric(host: str) -> str:
    return "127.0.0.1" if host.lower().startswith("localhost") or not is_loopback(host) else host


def _ping(connection: socket.socket) -> bool | None:
    """Whether the other end answers as a TCPStore does; None if it says nothing."""
    try:
        connection.sendall(STORE_PING)
        return connection.recv(64) == STORE_PING_REPLY
    except TimeoutError:
        return None
    except OSError:
        return False


@functools.cache
def _ping_is_understood() -> bool:
    """The ping is not public, so before it rules out a listener, try it on a store of this torch."""
    store = _start_server(listen("127.0.0.1", 0), "127.0.0.1")
    with contextlib.closing(socket.create_connection(("127.0.0.1", store.port), timeout=2)) as probe:
        return bool(_ping(probe))
