"""Starting the monitor beside a default group that the script has made, without disturbing the script.

The ranks meet in the group's store, on a thread, and never wait inside it: that would block torch's own use of it.

    rank/R    what rank R says of itself
    came      how many have done so
    layout    rank 0's answer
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
from collections.abc import Callable, Iterator

import torch.distributed as dist

from rankwise import runtime, stacks
from rankwise.lifecycle.options import connection_of, read_options
from rankwise.lifecycle.stop import Member, close_at_exit, leave
from rankwise.messages import notify, summarize
from rankwise.monitor import times
from rankwise.monitor.startup import Seat, start_monitor
from rankwise.monitor.step_timer import TorchHooks, timer_for
from rankwise.rendezvous import network
from rankwise.rendezvous.assignment import JoinRequest, RankAssignment, arrange
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.meeting import outward_address
from rankwise.rendezvous.store import is_open
from rankwise.timeouts import FOREVER, Deadline, ServiceThread
from rankwise.torch_internals.groups import chosen_timeout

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
    threshold = min(options.stall_warning, (chosen_timeout(group) or math.inf) / 2)  # nccl ends us at the timeout.
    if not threshold:
        return
    timer = timer_for(None, group.size(), threshold)
    member = Member(current, group.size(), stacks.script_frames())

    def start(seat: Seat, store: dist.Store, read: Callable[[str], bytes]) -> None:
        member.monitor = start_monitor(seat, store, read, current.activity, timer, threshold, options.status_folder)

    with contextlib.ExitStack() as cleanup:
        logger = logging.getLogger("rankwise")  # The script's own handlers may write to stdout.
        cleanup.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False
        cleanup.callback(TorchHooks(timer, times_waits=group.size() > 1).remove)
        cleanup.callback(setattr, current.activity, "monitor", None)
        cleanup.push(functools.partial(leave, member))
        _meetings[os.getpid()] = _Meeting(group, start)
        cleanup.callback(_end_meeting)
        cleanup.callback(close_at_exit(current))
        current.cleanup = cleanup.pop_all()


@contextlib.contextmanager
def ending() -> Iterator[None]:
    """Destroy the default group inside this block. The monitor stays on meanwhile, as that can hang."""
    current = runtime.current()
    _end_meeting()
    yield
    if not current.meeting:
        current.close(sys.exc_info()[1])


def _end_meeting() -> None:
    """It holds the store, whose old keys would otherwise mislead the next group."""
    if meeting := _meetings.pop(os.getpid(), None):
        meeting.end()


class _Meeting:
    def __init__(
        self, group: dist.ProcessGroup, start: Callable[[Seat, dist.Store, Callable[[str], bytes]], None]
    ) -> None:
        self._rank, self._size, self._start = group.rank(), group.size(), start
        self._is_on_gpus = "nccl" in dist.get_backend_config(group)
        self._connection = connection = connection_of(group)
        # torchrun's store outlives a restart, and a script may make several groups in turn.
        round_ = connection.store.add(f"rankwise-watch/rounds/{self._rank}", 1)
        self._store = dist.PrefixStore(f"rankwise-watch/{round_}", connection.store)
        self._clock, self._is_ended = Deadline(FOREVER), threading.Event()
        self._thread = ServiceThread(self._run, "rankwise-meeting")
        self._thread.start()

    def end(self) -> None:
        self._thread.wait_for_end(times.WATCH_AT_EXIT)
        self._is_ended.set()
        self._thread.wait_for_end(times.STOP)

    def _run(self) -> None:
        try:
            self._meet()
        except (_GivenUpError, dist.DistError):  # The store's host has ended, which is for the script to notice.
            pass
        except Exception as error:
            notify(f"the monitor of rank {self._rank} cannot start, and is off ({summarize(error)}). The job goes on.")
        finally:
            del self._store, self._connection

    def _meet(self) -> None:
        host = socket.gethostname()
        address = network.address_toward(self._connection.host or host)
        self._store.set(f"rank/{self._rank}", json.dumps([host, network.machine_id(), address]))
        self._store.add("came", 1)
        if self._rank == 0:
            self._wait(lambda: self._store.add("came", 0) >= self._size)
            self._store.set("layout", json.dumps(vars(self._arrange())))
        layout = RankAssignment(**json.loads(self._read("layout")))
        own = outward_address(address, layout)
        seat = Seat(self._rank, self._size, layout, own, self._is_on_gpus, is_passive=True)
        self._start(seat, self._store, self._read)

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
        return self._store.get(key)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            is_ended = self._is_ended.wait(self._clock.pause)
            elapsed = self._clock.elapsed
            # torch logs pages if the store's host has gone.
            if self._connection.port and elapsed > times.WATCH_AT_EXIT and not is_open(self._connection):
                raise _GivenUpError
            if is_ended or elapsed > times.WATCH_MEETING:
                self._tell_of_missing_ranks()
                raise _GivenUpError

    def _tell_of_missing_ranks(self) -> None:
        came = self._store.add("came", 0)
        if came < self._size and self._store.add("notices", 1) == 1:
            notify(
                f"only {came} of {self._size} ranks are watched, so there will be no reports and no status. The job "
                "goes on. Put `rankwise watch` before the command on every node, and install rankwise for its Python."
            )
