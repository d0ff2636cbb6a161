"""The launchers of a job agree through their store. The ranks get a new store for each attempt, with no old keys.

N/port       where attempt N's store is, on node 0
N/moves      grows whenever any node makes progress
N/alarm      the attempt is to end; the value is the seconds that the ranks have left
N/report/K   how it has ended on node K
N/reports    how many nodes have told that
over, left   node 0 has had the last word; how many have seen that
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.cli.ranks import Launch
from rankwise.cli.restarts.verdict import Report
from rankwise.errors import LaunchError
from rankwise.monitor.protocol import decode, encode
from rankwise.rendezvous import store as stores
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import FOREVER, Deadline, ServiceThread, within

_SECONDS_BETWEEN_LOOKS, _SECONDS_WHILE_ENDING = 0.25, 0.02
_SECONDS_FOR_THE_LAST_WORD, _SECONDS_TO_LEAVE = 150.0, 5.0  # Node 0 may have to wait for Slurm.


class Agreement:
    """About one attempt. Only its thread talks to the store, whose host may be lost. The caller reads the fields."""

    def __init__(self, keys: Any, launch: Launch) -> None:
        self.moves = 0
        self.grace: float | None = None
        """Once any node has raised the alarm."""
        self.reports: list[Report] | None = None
        self.is_cut_off = False
        self._keys, self._launch = keys, launch
        self._has_moved, self._has_news = threading.Event(), threading.Event()
        self._report: Report | None = None
        ServiceThread(self._run, "rankwise-nodes").start()

    def note_progress(self) -> None:
        self._has_moved.set()

    def raise_alarm(self, grace: float) -> None:
        if self.grace is None:
            self.grace = grace
            self._has_news.set()

    def report(self, report: Report) -> None:
        self._report = report
        self._has_news.set()

    def _run(self) -> None:
        keys, nodes, is_alarm_known, has_reported = self._keys, self._launch.nodes, False, False
        try:
            while not (has_reported and keys.add("reports", 0) == nodes):
                self._has_news.wait(
                    _SECONDS_WHILE_ENDING if has_reported and is_alarm_known else _SECONDS_BETWEEN_LOOKS
                )
                self._has_news.clear()
                has_moved, report = self._has_moved.is_set(), self._report
                self._has_moved.clear()
                self.moves = keys.add("moves", int(has_moved))
                if not is_alarm_known and (self.grace is not None or keys.check(["alarm"])):
                    self.grace, is_alarm_known = float(keys.compare_set("alarm", "", str(self.grace))), True
                if report and not has_reported:
                    keys.set(f"report/{self._launch.node}", encode(report))
                    has_reported = bool(keys.add("reports", 1))
            self.reports = [decode(Report, each) for each in keys.multi_get([f"report/{k}" for k in range(nodes)])]
        except dist.DistError:
            self.is_cut_off = True


class Nodes:
    def __init__(self, connection: StoreConnection, launch: Launch, patience: float) -> None:
        connection.store.set_timeout(timedelta(seconds=FOREVER))  # We keep the time, without C++ noise.
        self._connection, self._launch, self._patience = connection, launch, patience
        self._keys = dist.PrefixStore(launch.run_id, connection.store)

    @contextlib.contextmanager
    def attempt(self, number: int, while_waiting: Callable[[], None]) -> Iterator[tuple[StoreConnection, Agreement]]:
        """Gives the address of the ranks' store."""
        keys, own = dist.PrefixStore(f"attempt-{number}", self._keys), self._connection
        with contextlib.ExitStack() as stack:
            if self._launch.node == 0:
                served = stack.enter_context(stores.serving(own.host or "", loopback=own.is_on_loopback))
                keys.set("port", str(served.port))
            try:
                port = int(within(self._patience, lambda: keys.get("port"), while_waiting))
            except (TimeoutError, dist.DistError):
                raise LaunchError(
                    f"The launcher on {own.host} has not begun attempt {number}. It may be lost."
                ) from None
            yield own._replace(port=port), Agreement(keys, self._launch)

    def leave(self) -> None:
        """Slurm may end all launchers once one has exited, and the store ends with node 0."""
        with contextlib.suppress(TimeoutError, dist.DistError):
            if self._launch.node:
                within(_SECONDS_FOR_THE_LAST_WORD, lambda: (self._keys.get("over"), self._keys.add("left", 1)))
                return
            self._keys.set("over", "")
            deadline = Deadline(_SECONDS_TO_LEAVE)
            while self._keys.add("left", 0) < self._launch.nodes - 1 and deadline.left > 0:
                time.sleep(deadline.pause)
