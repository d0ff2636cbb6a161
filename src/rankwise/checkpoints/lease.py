"""The right to write to a checkpoint directory, which one job has at a time.

The owner is whoever has created the lease file with the highest number, and it rewrites that file as long as it lives.
A newcomer judges by the content alone, since the hosts' clocks differ and NFS caches a file's times. It takes over by
creating the next number, which only one of several newcomers can.
"""

import contextlib
import json
import os
import re
import socket
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from rankwise.errors import RankwiseError
from rankwise.launchers.schedulers import attempt_of, follows
from rankwise.messages import printable
from rankwise.timeouts import Deadline, ServiceThread

SECONDS_TO_RENEW = 2.0
SECONDS_TO_EXPIRE = 90.0  # NFS may show a file as it was a minute ago.
_PREFIX = ".rankwise-lease-"
_NAME = re.compile(rf"{re.escape(_PREFIX)}([0-9]+)")


class _File(NamedTuple):
    number: int
    content: bytes

    @property
    def owner(self) -> dict[str, Any]:
        """Empty if it is being written, or if the disk had no room for it."""
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(self.content))
        return {}


class Lease:
    """The main rank uses it, from one thread at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._number, self._owner = 0, dict[str, Any]()
        self._released = threading.Event()
        self._watched: tuple[_File | None, float] = None, 0.0

    def watch(self) -> None:
        """Look at the lease without writing. If it is the same at the first save, the time between counts as waited."""
        with contextlib.suppress(OSError):
            if (found := self._newest()) != self._watched[0]:
                self._watched = found, time.monotonic()

    def is_held(self) -> bool:
        """Only a lease that is gone, or that is seen to be another's, counts as lost."""
        if self._owner.get("pid") != os.getpid():
            return False
        try:
            found = self._newest()
        except OSError:
            return True
        return found is not None and found.number == self._number and _is_of(self._owner, found)

    def take(self) -> None:
        """Wait until the lease is free or has expired. Raise if another job renews it."""
        self.release()
        self._directory.mkdir(parents=True, exist_ok=True)
        while True:
            first = found = self._newest()
            watched, since = self._watched
            waiting = Deadline(SECONDS_TO_EXPIRE - (time.monotonic() - since if first == watched else 0))
            while found and not self._is_abandoned(found):
                if found != first and found.owner:
                    raise RankwiseError(
                        f"{self._directory} is in use by another job ({_describe(found)}), which is still running. Two "
                        "jobs would mix and delete each other's steps. Stop that job, or use another directory."
                    )
                if waiting.left <= 0:
                    break
                waiting.still_waiting(lambda: f"the last owner of {self._directory} to show whether it still runs.")
                time.sleep(waiting.pause)
                found = self._newest()
            if self._create(found.number + 1 if found else 1):
                return
            time.sleep(SECONDS_TO_RENEW / 10)

    def keep(self) -> None:
        """Call it for a lease that is no longer held. It is made again if it has only been deleted."""
        if (other := self._newest()) or not self._create(self._number):
            raise RankwiseError(
                f"Another job{f' ({_describe(other)})' if other else ''} has taken over {self._directory}, so this one "
                "writes no more there. Stop one of the two, or use another directory."
            )

    def release(self) -> None:
        owner, self._owner, path = self._owner, {}, self._path(self._number)
        if owner.get("pid") == os.getpid():  # A forked child leaves it to its parent.
            self._released.set()
            with contextlib.suppress(OSError):
                if _is_of(owner, _File(self._number, path.read_bytes())):
                    path.unlink()

    def _create(self, number: int) -> bool:
        self.release()
        path, owner = self._path(number), {"token": os.urandom(8).hex(), **self._identity()}
        try:
            file = path.open("xb")
        except FileExistsError:
            return False
        with contextlib.suppress(OSError), file:  # The disk may be full until unfinished steps are deleted.
            file.write(json.dumps(owner).encode())
        self._number, self._owner, self._released = number, owner, (released := threading.Event())
        if not self.is_held():
            self.release()
            return False
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
            ServiceThread(lambda: _renew(path, owner, released), "rankwise-lease").start()
        with contextlib.suppress(OSError):
            for earlier in (each for each in self._numbers() if each < number):
                self._path(earlier).unlink()
        return True

    def _is_abandoned(self, found: _File) -> bool:
        """Whether there is proof that its owner writes no more."""
        owner, own = found.owner, self._identity()
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            if follows(own["attempt"], owner["attempt"]):
                return True
            if (owner["host"], owner["processes"]) == (own["host"], own["processes"]):
                is_a_copy = owner["directory"] != own["directory"] and owner["inode"] != own["inode"]
                return is_a_copy or owner["pid"] == own["pid"] or _is_gone(owner["pid"])
        return False

    def _identity(self) -> dict[str, Any]:
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "job": os.environ.get("SLURM_JOB_ID"),
            "attempt": attempt_of(os.environ),
            "processes": _process_namespace(),
            "directory": os.path.realpath(self._directory),
            "inode": self._directory.stat().st_ino,
        }

    def _newest(self) -> _File | None:
        for number in sorted(self._numbers(), reverse=True):
            with contextlib.suppress(FileNotFoundError):
                return _File(number, self._path(number).read_bytes())
        return None

    def _numbers(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return [int(name[1]) for name in map(_NAME.fullmatch, os.listdir(self._directory)) if name]
        return []

    def _path(self, number: int) -> Path:
        return self._directory / f"{_PREFIX}{number}"


def _renew(path: Path, owner: dict[str, Any], released: threading.Event) -> None:
    renewals = 0
    while not released.wait(SECONDS_TO_RENEW):
        renewals += 1
        with contextlib.suppress(OSError), path.open("r+b") as file:  # It never creates a file that has been deleted.
            if _is_of(owner, _File(0, file.read())):
                file.seek(0)
                file.write(json.dumps(owner | {"renewals": renewals}).encode())


def _is_of(owner: dict[str, Any], found: _File) -> bool:
    return bool(found.owner.get("token", owner["token"]) == owner["token"])


def _describe(found: _File) -> str:
    owner = found.owner
    job = f", Slurm job {owner['job']}" if owner.get("job") else ""
    return printable(f"pid {owner.get('pid', 'unknown')} on {owner.get('host', 'an unknown host')}{job}")


def _process_namespace() -> str:
    """Containers, and machines too, can share a host name and not their process ids."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return ""


def _is_gone(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return not psutil.pid_exists(pid)
