"""Watching and ending the ranks of a job that this process has started. They report through files in one folder.

This module must not load torch: the pytest plugin imports it.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from rankwise.launchers import registry, torchrun
from rankwise.launchers.detection import LAUNCHER_VARIABLE
from rankwise.launchers.inherited import PARENT, inherited_variables
from rankwise.spawning.reaper import Reaper, kill_group, reaping

_WAIT_FOR_CAUSE = 5.0


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> int: ...


@dataclass(frozen=True)
class Failure:
    rank: int
    text: str
    is_consequence: bool = False
    """Whether it only says that another rank failed."""
    time: float = 0
    error: str = ""
    """The exception, pickled and in hex, if it could be."""


@dataclass
class Supervisor:
    reaper: Reaper
    ranks: list[Process] = field(default_factory=list)
    running: dict[int, Process] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.reaper.folder

    def add(self, process: Process) -> None:
        """It must lead a process group of its own."""
        self.ranks.append(process)
        self.running[process.pid] = process
        self.reaper.watch(self.running)

    def wait(self, meanwhile: Callable[[], None]) -> Failure | None:
        """The first failure, or None if all ranks end well. After a consequence, it waits briefly for the cause."""
        give_up = float("inf")
        while True:
            codes = [process.poll() for process in self.ranks]
            for process, code in zip(self.ranks, codes, strict=True):
                if code is not None:
                    self.end(process)  # Now, before its id can be someone else's.
            found = filter(None, (self._failure(rank, code) for rank, code in enumerate(codes)))
            first = min(found, key=lambda failure: (failure.is_consequence, failure.time), default=None)
            all_have_ended, has_cause = None not in codes, first and not first.is_consequence
            if all_have_ended or has_cause or time.monotonic() > give_up:
                return first
            if first:
                give_up = min(give_up, time.monotonic() + _WAIT_FOR_CAUSE)
            meanwhile()
            time.sleep(0.01)

    def end(self, process: Process) -> None:
        """Kill a rank, and what it has started."""
        if process.pid in self.running:
            process.kill()
            if sys.platform != "win32":
                kill_group(process.pid)
            del self.running[process.pid]
            self.reaper.watch(self.running)

    def _failure(self, rank: int, code: int | None) -> Failure | None:
        with contextlib.suppress(FileNotFoundError):
            return Failure(**json.loads((self.folder / f"failure-{rank}").read_text()))
        if code is None or (code == 0 and (self.folder / f"result-{rank}").exists()):
            return None
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        return Failure(rank, f"It {how}, with no Python exception.")


@contextlib.contextmanager
def new_job() -> Iterator[Supervisor]:
    """Leaving the block kills the ranks and removes the folder. If this process dies first, the reaper does."""
    with reaping() as reaper:
        job = Supervisor(reaper)
        try:
            yield job
        finally:
            for process in job.ranks:
                job.end(process)
            for process in job.ranks:
                process.wait()


def environment(rank: int, size: int) -> Mapping[str, str]:
    """It lacks what would tell a new rank, or a library in it, of this process's own job."""
    prefixes = tuple(prefix for launcher in registry.LAUNCHERS for prefix in launcher.prefixes)
    stale = {*torchrun.VARIABLES, LAUNCHER_VARIABLE, PARENT, *inherited_variables()}
    kept = {k: v for k, v in os.environ.items() if k not in stale and not k.startswith(prefixes)}
    own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return kept | {name: str(value) for name, value in own.items()}
