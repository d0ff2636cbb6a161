"""This node's ranks, as one run of torchrun starts them. None of them outlives this process."""

import argparse
import contextlib
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import NamedTuple

import psutil
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from rankwise.monitor.overview import Exit
from rankwise.rendezvous.store import StoreConnection
from rankwise.spawning.reaper import Reaper, kill_group
from rankwise.timeouts import in_background

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SECONDS_BETWEEN_LOOKS = 0.05


class Launch(NamedTuple):
    """What this node is to start."""

    command: Sequence[str]
    is_module: bool
    nprocs: int
    node: int
    nodes: int
    run_id: str

    def arguments(self, store: StoreConnection) -> argparse.Namespace:
        settings = {
            "nnodes": self.nodes,
            "node-rank": self.node,
            "nproc-per-node": self.nprocs,
            "max-restarts": 0,  # torchrun's own do not reach the other nodes, and PET_MAX_RESTARTS may ask for them.
            # The static rendezvous shares the store that is already open, so no port is chosen twice.
            "rdzv-backend": "static",
            "rdzv-endpoint": "",
            "rdzv-id": self.run_id,
            "master-addr": f"[{store.host}]" if ":" in (store.host or "") else store.host,
            "master-port": store.port,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        parsed: argparse.Namespace = torchrun.parse_args([*flags, *["--module"] * self.is_module, "script"])
        # Set afterwards, as torchrun's parser would take some words for its own. It reads $$ as $, and expands ${name}.
        parsed.training_script, *parsed.training_script_args = (word.replace("$", "$$") for word in self.command)
        return parsed


class FailedRank(NamedTuple):
    rank: int
    pid: int
    code: int
    """Negative for a signal."""

    @property
    def name(self) -> str:
        return f"rank {self.rank} ({socket.gethostname()}, pid {self.pid})"

    @property
    def exit(self) -> Exit:
        if self.code > 0:
            return Exit(self.code, f"{self.name} exited with code {self.code}.")
        names = {each.value: each.name for each in signal.Signals}
        return Exit(128 - self.code, f"{self.name} was killed by {names.get(-self.code, f'signal {-self.code}')}.")


class Signal(NamedTuple):
    number: int
    time: float


@contextlib.contextmanager
def catching_signals(before_ending: Callable[[], None]) -> Iterator[list[Signal]]:
    """Gives the list to which each signal is added, for `Ranks` to pass on."""
    received: list[Signal] = []

    def note(number: int, frame: object) -> None:
        if number in (signal.SIGINT, signal.SIGTERM):
            before_ending()
        received.append(Signal(number, time.time()))

    with contextlib.ExitStack() as undo:
        for number in signal.Signals:
            if number.name in _FORWARDED and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                undo.callback(signal.signal, number, signal.signal(number, note))
        yield received


def leave_on_ctrl_c(signals: Sequence[Signal]) -> None:
    """For a launcher that has no rank to pass it to."""
    if any(each.number == signal.SIGINT for each in signals):
        raise SystemExit(128 + signal.SIGINT)


class Ranks:
    """torchrun runs on another thread, where it installs no handlers: its own kill the ranks after 30 s.

    Each rank leads a process group, which also has its loader workers.
    """

    def __init__(self, launch: Launch, store: StoreConnection, reaper: Reaper, signals: Sequence[Signal]) -> None:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("torch.distributed"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
        self._count, self._reaper, self._signals = launch.nprocs, reaper, signals
        self._passed_on = 0
        self.has_spare_signal = False
        """Whether the last signal has come when all ranks were gone."""
        self._signals_sent: dict[psutil.Process, int] = {}
        self._groups: set[int] = set()
        self._other_children = set(psutil.Process().children())  # the reaper, and any of a shell that has used exec
        arguments = launch.arguments(store)
        self._torchrun = in_background(lambda: torchrun.run(arguments))

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.kill()

    @property
    def have_ended(self) -> bool:
        return self._torchrun.done()

    @property
    def running(self) -> list[psutil.Process]:
        return [each for each in self._signals_sent if _is_alive(each)]

    def tend(self) -> None:
        """Wait a moment, and pass on the signals that have come. Call it until the ranks have ended."""
        wait([self._torchrun], timeout=_SECONDS_BETWEEN_LOOKS)
        groups = set(filter(_has_members, self._groups))  # The id of an empty group may be used again.
        if len(self._signals_sent) < self._count:
            for rank in set(self._find_ranks()) - self._signals_sent.keys():
                self._signals_sent[rank] = 0
                groups.add(rank.pid)
        if groups != self._groups:
            self._groups = groups
            self._reaper.watch(groups)
        signals = [each.number for each in self._signals]
        if signals[self._passed_on :]:
            self.has_spare_signal, self._passed_on = self._are_gone(), len(signals)
        for rank, sent in self._signals_sent.items():
            self._signals_sent[rank] = len(signals)
            for index, number in enumerate(signals[sent:], sent):
                with contextlib.suppress(psutil.Error):
                    # A rank that waits inside torch does not see Ctrl-C, so a second one kills.
                    is_second = number == signal.SIGINT and number in signals[:index]
                    rank.kill() if is_second else rank.send_signal(number)

    def kill(self) -> None:
        """The ranks, and the workers that they have left."""
        for group in self._groups:
            kill_group(group)

    def failures(self) -> list[FailedRank]:
        try:
            self._torchrun.result()
        except ChildFailedError as error:
            return [FailedRank(rank, each.pid, each.exitcode) for rank, each in sorted(error.failures.items())]
        return []

    def _are_gone(self) -> bool:
        return len(self._signals_sent) >= self._count and not self.running

    def _find_ranks(self) -> Iterator[psutil.Process]:
        for child in set(psutil.Process().children()) - self._other_children:
            with contextlib.suppress(OSError):  # scontrol is a child too.
                if sys.platform == "win32" or os.getpgid(child.pid) == child.pid:
                    yield child


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _has_members(group: int) -> bool:
    if sys.platform == "win32":
        return psutil.pid_exists(group)
    with contextlib.suppress(OSError):
        os.killpg(group, 0)
        return True
    return False
