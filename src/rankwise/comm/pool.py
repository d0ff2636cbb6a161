"""A process's communicators: which one serves which group, and how its members find each other."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence

import torch.distributed as dist

from rankwise.activity import Activity, name_group
from rankwise.comm import algorithms, transport
from rankwise.comm.communicator import Call, Communicator
from rankwise.comm.transport import Backend, LostPeerError, Peers, Transport
from rankwise.keys import Key, find_key
from rankwise.timeouts import DEFAULT_TIMEOUT, FOREVER, Deadline, RunningClock, ServiceThread, in_background
from rankwise.torch_internals.connections import HAS_HASH_STORE, break_gloo
from rankwise.torch_internals.groups import (
    backends_of,
    chosen_timeout,
    keep_forever,
    nccl_counter,
    never_destroy,
    store_of,
)

SECONDS_TO_CONNECT = 60.0


class Communicators:
    def __init__(self, activity: Activity) -> None:
        self.job: Communicator | None = None
        """The communicator of all ranks, once `init` has connected them."""
        self.timeout = DEFAULT_TIMEOUT
        """For the groups that were given none of their own."""
        self._key: Key | None = None
        self._activity = activity
        self._by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, Communicator] = weakref.WeakKeyDictionary()
        self._separate: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Communicator]]
        self._separate = weakref.WeakKeyDictionary()
        self._times_named: collections.Counter[str] = collections.Counter()
        self._directory: Backend | None = None
        self._watchdog: Watchdog | None = None
        self._meetings: dict[Peers, threading.Event] = {}  # Those over the directory, each with its end.
        self._closed = threading.Event()
        self._has_forked = False
        self._lock = threading.RLock()

    def connect_job(self, store: dist.Store, rank: int, size: int, key: Key, timeout: float, patience: float) -> None:
        """Every rank must call this at about the same time."""
        self.timeout, self._key = timeout, key
        connect = functools.partial(transport.connect_through_store, store, rank, size, key, patience)
        job = self._add("job", rank, range(size), connect, lambda: max(timeout, _chosen_timeout(dist.group.WORLD) or 0))
        if size > 1:
            job.use(connect())
        self.job = job

    def open_directory(self, call: Call) -> None:
        """A backend that knows every rank's address, and connects on demand. A group's members meet over it.

        With two ranks, no group lacks the one that holds the store.
        """
        if call.size > 2 and HAS_HASH_STORE:
            self._directory = transport.exchange_addresses(
                lambda own: call.agree(detail=own).details, call.rank, call.size, lazy=True
            )
        else:
            call.meet()

    def of(self, group: dist.ProcessGroup) -> Communicator:
        if communicator := self._by_group.get(group):
            return communicator
        with self._lock:
            if group not in self._by_group:
                communicator = self._for_group(group, "")
                communicator.count_nccl_calls = nccl_counter(group)
                self._by_group[group] = communicator
            return self._by_group[group]

    def separate(self, group: dist.ProcessGroup, purpose: str) -> Communicator:
        """One more for the group's members, for a background thread and for values on the host."""
        with self._lock:
            by_purpose = self._separate.setdefault(group, {})
            if purpose not in by_purpose:
                by_purpose[purpose] = self._for_group(group, purpose)
            return by_purpose[purpose]

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.stop()
        self._end_meetings()
        if self._has_forked and self.job and self.job.transport and transport.is_lazy(self.job.peers.size):
            self.job.transport.close()  # It is not destroyed, and ranks that wait for this one should know.
        self.job = self._directory = self._watchdog = None
        self._by_group.clear()
        self._separate.clear()

    def before_fork(self) -> None:
        """Keep the backends that connect on demand for good.

        While gloo destroys one, it closes a socket without taking it out of epoll. If a child still has that socket,
        and the peer closes its end in that moment, the process aborts.
        """
        with self._lock:
            self._has_forked = True
            keep_forever(self._directory)
            separate = [each for by_purpose in self._separate.values() for each in by_purpose.values()]
            for each in filter(None, [self.job, *self._by_group.values(), *separate]):
                if each.transport and transport.is_lazy(each.peers.size):
                    keep_forever(each.transport.backend)

    def leave_to_parent(self) -> None:
        """Keeps a forked child from closing its parent's connections."""
        if dist.is_available():
            never_destroy((self, [*self._by_group.values(), *self._separate.values()]))

    def _end_meetings(self) -> None:
        """Of first calls that were given up. A thread that wakes inside torch while Python exits aborts the process."""
        self._closed.set()
        self._closed = threading.Event()
        for peers, ended in self._meetings.copy().items():
            if (peer := peers.waiting_for) is not None:
                in_background(functools.partial(break_gloo, peers.backend, [peers.addresses[peer]]))
                ended.wait(1)

    def _meet_over_directory(self, peers: Peers, key: Key) -> Transport:
        ended = self._meetings[peers] = threading.Event()
        try:
            return _connect_over(peers, key)
        finally:
            del self._meetings[peers]
            ended.set()

    def _for_group(self, group: dist.ProcessGroup, purpose: str) -> Communicator:
        members, reference, timeout = dist.get_process_group_ranks(group), weakref.ref(group), self.timeout
        name = f"{name_group(group.group_name, members)}/{purpose}"
        self._times_named[name] += 1  # torch gives a name again once its group is destroyed.
        name += str(self._times_named[name])
        connect = self._way_to_connect(group, members, name)
        return self._add(name, group.rank(), members, connect, lambda: _chosen_timeout(reference()) or timeout)

    def _way_to_connect(self, group: dist.ProcessGroup, members: Sequence[int], name: str) -> Callable[[], Transport]:
        """The store is the last choice, as it ends with the rank that holds it."""
        rank, size, tag = group.rank(), group.size(), zlib.crc32(name.encode()) >> 2
        key = self._key or find_key(dist.get_world_size() if size > 1 else 1)
        if self._directory:
            return functools.partial(self._meet_over_directory, _peers_on(self._directory, rank, members, tag), key)
        is_partial = size < dist.get_world_size()
        if is_partial and HAS_HASH_STORE and (backend := backends_of(group).get("gloo")):
            return functools.partial(_connect_over, _peers_on(backend, rank, range(size), tag), key)
        return functools.partial(_connect_through_store, store_of(group), name, rank, size, key, self._closed)

    def _add(
        self,
        name: str,
        rank: int,
        members: Sequence[int],
        connect: Callable[[], Transport],
        timeout: Callable[[], float],
    ) -> Communicator:
        if len(members) > 1:
            self._watchdog = self._watchdog or Watchdog(self._activity)
        return Communicator(f"rankwise/{name}", rank, members, self._activity, connect, timeout)


def _chosen_timeout(group: dist.ProcessGroup | None) -> float | None:
    return None if group is None else chosen_timeout(group)


def _peers_on(backend: Backend, rank: int, addresses: Sequence[int], tag: int) -> Peers:
    """The tag keeps their messages apart from the backend's others."""
    peers = Peers(rank, len(addresses), addresses=addresses, tag=tag)
    peers.backend = backend
    return peers


def _connect_over(peers: Peers, key: Key) -> Transport:
    def all_gather(own: bytes) -> list[bytes]:
        return [address for _, address in algorithms.share(peers, (None, own))]

    peers.greet(key)
    return transport.connect_without_store(all_gather, peers.rank, peers.size, key)


def _connect_through_store(
    store: dist.Store, name: str, rank: int, size: int, key: Key, closed: threading.Event
) -> Transport:
    # The store may have served an earlier group of the same name.
    store = dist.PrefixStore(f"rankwise/{name}/{store.add(f'rankwise/{name}/uses/{rank}', 1)}", store)
    store.add("came", 1)
    waiting = Deadline(FOREVER)
    while store.add("came", 0) < size:  # A call that waits in the store would block torch's other threads.
        if closed.wait(waiting.pause):
            raise LostPeerError(None)
    return transport.connect_through_store(store, rank, size, key, SECONDS_TO_CONNECT)


# The timeout of our own calls. gloo's would count the time in which the job was suspended.

_TICK = 0.2


class Watchdog:
    """It is no part of the monitor, since timeouts hold when that is off."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._stopped = threading.Event()
        self._waiting_since: dict[Hashable, float] = {}
        self._thread = ServiceThread(self._run, "rankwise-timeouts")
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.wait_for_end()

    def _run(self) -> None:
        clock = RunningClock(longest_gap=3 * _TICK)
        while not self._stopped.wait(_TICK):
            self._check(clock.read())

    def _check(self, now: float) -> None:
        before, self._waiting_since = self._waiting_since, {}
        for call in self._activity.running.copy().values():
            if not isinstance(call, Call) or not _waits_with_a_limit(call):
                continue
            communicator = call.communicator
            wait = communicator.name, call.number, 0 if call.wait.timeout else call.peers.completed
            since = self._waiting_since[wait] = before.get(wait, now)
            if now > since and now - since >= (limit := call.wait.timeout or communicator.timeout()):
                call.timed_out_after = limit
                communicator.interrupt()


def _waits_with_a_limit(call: Call) -> bool:
    is_connecting = call.communicator.transport is None and call.size > 1
    return bool(call.number) and not call.wait.on_purpose and (is_connecting or call.peers.waiting_for is not None)
