"""Starting the monitor beside a default group that the script has made, without disturbing the script.

The ranks meet in the group's store, on a thread, and never wait inside it: that would block torch's own use of it.

    rank/R    what rank R says of itself
    came      how many have done so
    layout    rank 0's answer
    done      how many no longer need the store, which may end with rank 0
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from rankwise import runtime, stacks
from rankwise.keys import NO_KEY
from rankwise.lifecycle.options import connection_of, read_options
from rankwise.lifecycle.stop import Member, close_at_exit, leave
from rankwise.messages import notify, summarize
from rankwise.monitor import times
from rankwise.monitor.agent import Monitor
from rankwise.monitor.protocol import Ending
from rankwise.monitor.startup import Seat, start_monitor
from rankwise.monitor.step_timer import TorchHooks, timer_for
from rankwise.rendezvous import network
from rankwise.rendezvous.assignment import JoinRequest, RankAssignment, arrange
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.meeting import outward_address
from rankwise.rendezvous.store import lookout
from rankwise.timeouts import Deadline, ServiceThread
from rankwise.torch_internals.groups import chosen_timeout

Start = Callable[[Seat, dist.Store, Callable[[str], bytes]], Monitor | None]

_meetings: dict[int, _Meeting] = {}  # By pid, as a forked child has no part in its parent's.


class _GivenUpError(Exception):
    """The meeting ends without a monitor."""


def adopt() -> None:
    """Call this when a default group has been made. It returns at once."""
    current, group = runtime.current(), dist.group.WORLD
    if current.meeting or group is None or dist.get_backend() == "fake":  # `init` starts a monitor of its own.
        return
    current.close(None)
    options = read_options(None, None)
    timeout = chosen_timeout(group)
    threshold = min(options.stall_warning, (timeout or math.inf) / 2)  # nccl ends us at the timeout.
    if not threshold:
        return
    timer = timer_for(None, group.size(), threshold)
    member = Member(current, group.size(), stacks.script_frames())

    def start(seat: Seat, store: dist.Store, read: Callable[[str], bytes]) -> Monitor | None:
        return start_monitor(seat, store, read, current.activity, timer, threshold, options.status_folder)

    with contextlib.ExitStack() as cleanup:
        logger = logging.getLogger("rankwise")  # The script's own handlers may write to stdout.
        cleanup.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False
        cleanup.callback(TorchHooks(timer, times_waits=group.size() > 1).remove)
        cleanup.callback(setattr, current.activity, "monitor", None)
        cleanup.push(functools.partial(leave, member))
        _meetings[os.getpid()] = _Meeting(group, member, start, max(options.timeout, timeout or 0))
        cleanup.callback(_end_meeting)
        cleanup.callback(close_at_exit(current))
        current.cleanup = cleanup.pop_all()


@contextlib.contextmanager
def ending() -> Iterator[None]:
    """Destroy the default group inside this block. The monitor stays on meanwhile, as that can hang."""
    current = runtime.current()
    _end_meeting()
    yield
    try:
        if not current.meeting:
            current.close(sys.exc_info()[1])
    except Exception as error:
        notify(f"the monitor has failed while it was stopped ({summarize(error)}). The job goes on.")


def _end_meeting() -> None:
    """It holds the store, whose old keys would otherwise mislead the next group."""
    if meeting := _meetings.pop(os.getpid(), None):
        meeting.end()


class _Meeting:
    def __init__(self, group: dist.ProcessGroup, member: Member, start: Start, timeout: float) -> None:
        self._timeout = timeout
        self._rank, self._size, self._member, self._start = group.rank(), group.size(), member, start
        self._is_on_gpus = "nccl" in dist.get_backend_config(group)
        self._connection = connection = connection_of(group)
        # torchrun's store outlives a restart, and a script may make several groups in turn.
        prefix = f"rankwise-watch/{self._size}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        uses = connection.store.add(f"{prefix}/uses/{self._rank}", 1)
        self._store: Any = dist.PrefixStore(f"{prefix}/{uses}", connection.store)
        # This comes before the script's next collective. So after that, a rank that has not come is not watched.
        self._address = network.address_toward(connection.host or socket.gethostname())
        self._store.set(f"rank/{self._rank}", json.dumps([socket.gethostname(), network.machine_id(), self._address]))
        self._store.add("came", 1)
        self._deadline, self._is_ending = Deadline(times.WATCH_MEETING), threading.Event()
        self._began = time.monotonic()
        self._has_left, self._lock = False, threading.Lock()
        self._thread = ServiceThread(self._run, "rankwise-meeting")
        self._thread.start()

    def end(self) -> None:
        self._deadline = Deadline(times.WATCH_AT_EXIT)
        self._is_ending.set()
        self._thread.wait_for_end(times.WATCH_IN_STORE)
        with self._lock:
            self._has_left = True

    def _run(self) -> None:
        try:
            with (
                lookout(self._connection)
                if self._connection.port
                else contextlib.nullcontext(lambda: True) as self._is_open
            ):
                self._meet()
        except (_GivenUpError, dist.DistError):  # The store's host has ended, which is for the script to notice.
            pass
        except Exception as error:
            notify(f"the monitor of rank {self._rank} cannot start, and is off ({summarize(error)}). The job goes on.")
        finally:
            del self._store, self._connection

    def _meet(self) -> None:
        if self._connection.port and hasattr(self._store, "clone"):  # nccl's first call waits in the script's client.
            self._store = self._store.clone()
        if self._rank == 0:
            self._wait(lambda: self._store.add("came", 0) >= self._size)
            self._store.set("layout", json.dumps(vars(self._arrange())))
        layout = RankAssignment(**json.loads(self._read("layout")))
        address = outward_address(self._address, layout)
        seat = Seat(self._rank, self._size, layout, address, self._is_on_gpus, self._timeout, NO_KEY, is_passive=True)
        monitor = self._start(seat, self._store, self._read)
        with self._lock:
            if monitor and self._has_left:  # Connecting has taken longer than the job.
                monitor.stop(Ending("left", has_left="rankwise"), lingers=False)
                return
            self._member.monitor = monitor
        self._store.add("done", 1)
        if self._rank == 0:
            self._wait(lambda: self._store.add("done", 0) >= self._size)

    def _arrange(self) -> RankAssignment:
        """Rank 0's assignment, of which only the parts that all ranks have in common count."""
        told = map(json.loads, self._store.multi_get([f"rank/{rank}" for rank in range(self._size)]))
        requests = [
            JoinRequest(rank, self._size, host, 0, DeviceRequest("cpu", "gloo"), machine, address=address)
            for rank, (host, machine, address) in enumerate(told)
        ]
        return arrange(requests).assignments[0]

    def _read(self, key: str) -> bytes:
        self._wait(lambda: self._store.check([key]))
        return bytes(self._store.get(key))

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            time.sleep(self._deadline.pause)
            if not self._is_open():
                raise _GivenUpError
            is_overdue = self._deadline.left <= 0
            if (is_overdue or self._is_ending.is_set()) and (came := self._store.add("came", 0)) < self._size:
                self._tell_of_missing_ranks(came)
                raise _GivenUpError
            if is_overdue:
                raise _GivenUpError

    def _tell_of_missing_ranks(self, came: int) -> None:
        """In a job that has only just begun, they may be on their way."""
        if time.monotonic() - self._began >= times.WATCH_AT_EXIT and self._store.add("notices", 1) == 1:
            notify(
                f"only {came} of {self._size} ranks are watched, so there will be no reports and no status. The job "
                "goes on. Put `rankwise watch` before the command on every node, and install rankwise for its Python."
            )
