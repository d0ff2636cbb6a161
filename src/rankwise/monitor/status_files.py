"""The files through which a job and `rankwise status` talk. Only their user can read them.

<status folder>/job-<id>/first.json    what rank 0's coordinator last knew
                         second.json   the same of the other coordinator
                         request       the command writes a new word here to ask for fresh facts
                         failed.json   how the job has exited, from `rankwise run`; or finished.json
                         attempts.json the attempts that have failed, from `rankwise run --restarts`
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.arguments import local_path
from rankwise.launchers.variables import Variables
from rankwise.monitor import times
from rankwise.monitor.overview import Exit, Overview, PastAttempt
from rankwise.monitor.protocol import decode, encode
from rankwise.timeouts import ServiceThread

FIRST, SECOND, REQUEST = "first.json", "second.json", "request"
_FAILED, _FINISHED, _ATTEMPTS = "failed.json", "finished.json", "attempts.json"
_VERSION = 2
_JOB_FOLDER = re.compile(r"job-[0-9a-f]{8}")
_OWN_FILES = (FIRST, SECOND, REQUEST, "first.draft", "second.draft", _FAILED, _FINISHED, _ATTEMPTS)
_LARGEST_FILE = 1 << 22
_SECONDS_TO_KEEP = 7 * 24 * 3600
_JOBS_TO_KEEP = 100  # And all that have written in the last ten minutes.
_SECONDS_TO_COUNT_AS_RUNNING = 600


@dataclass(frozen=True)
class StatusFile:
    """One coordinator's file."""

    overview: Overview
    request: str
    """The last request that the coordinator has answered."""
    interval: float
    """The most seconds until it writes again. 0 if it has left the job."""
    written: float = 0
    """When the file was written, by the file server's clock."""
    version: int = 0


def status_folder() -> Path:
    return Variables(os.environ).parse("RANKWISE_STATUS_DIR", local_path) or Path(
        os.path.expanduser("~/.cache/rankwise/status")
    )


def name_run(job_id: str) -> str:
    """The id that `rankwise run` gives to torchrun. By it, the launcher and its ranks use the same folder."""
    return f"rankwise-{job_id}"


def id_of_run(env: Mapping[str, str]) -> str | None:
    found = re.fullmatch(name_run("([0-9a-f]{8})"), env.get("TORCHELASTIC_RUN_ID", ""))
    return found[1] if found else None


def job_folder(root: Path, job_id: str) -> Path:
    return root / f"job-{job_id}"


def job_folders(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if _JOB_FOLDER.fullmatch(path.name) and not path.is_symlink()]


def write_entry(path: Path, entry: StatusFile) -> None:
    _make(path.parent)
    draft = path.with_suffix(".draft")
    _write(draft, encode(dataclasses.replace(entry, version=_VERSION)), os.O_TRUNC)
    draft.replace(path)


def read_entry(path: Path) -> StatusFile:
    """Raises a ValueError that says what is wrong with the file, or an OSError."""
    with open(path, "rb", opener=_without_waiting) as file:
        written, data = os.fstat(file.fileno()).st_mtime, file.read(_LARGEST_FILE)
    try:
        if (version := json.loads(data)["version"]) == _VERSION:
            return dataclasses.replace(decode(StatusFile, data), written=written)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("it is damaged") from None
    raise ValueError(f"it has version {version!r} of the format, which needs another release of rankwise")


def write_exit(folder: Path, seen: Exit) -> None:
    """Of several nodes, the first that fails counts. Raises an OSError for the others, and if the job has no folder."""
    _write(folder / (_FAILED if seen.code else _FINISHED), encode(seen), os.O_EXCL)


def read_exit(folder: Path) -> Exit | None:
    for name in _FAILED, _FINISHED:
        with contextlib.suppress(OSError, ValueError), open(folder / name, "rb", opener=_without_waiting) as file:
            return decode(Exit, file.read(_LARGEST_FILE))
    return None


def write_attempts(folder: Path, attempts: Sequence[PastAttempt]) -> None:
    _write(folder / _ATTEMPTS, encode(attempts), os.O_TRUNC)


def read_attempts(folder: Path) -> Sequence[PastAttempt]:
    with contextlib.suppress(OSError, ValueError), open(folder / _ATTEMPTS, "rb", opener=_without_waiting) as file:
        return decode(Sequence[PastAttempt], file.read(_LARGEST_FILE))  # type: ignore[type-abstract]
    return ()


def server_time(root: Path) -> float:
    """By the clock that dates the files. In a read-only folder, by this host's."""
    try:
        os.utime(root)
        return root.stat().st_mtime
    except OSError:
        return time.time()


def write_request(folder: Path, word: str) -> None:
    _write(folder / REQUEST, word.encode(), os.O_TRUNC)


def read_request(folder: Path) -> str:
    """It makes the file if there is none: NFS remembers that a file is missing, but opens one that exists afresh."""
    _make(folder)
    with open(folder / REQUEST, "rb", opener=lambda path, flags: _without_waiting(path, flags | os.O_CREAT)) as file:
        return (file.read(16) or b"").hex()


def remove_old_jobs(root: Path) -> None:
    """Only our own files. Other jobs may be doing the same."""
    ages = {}
    now = server_time(root)
    for folder in job_folders(root):
        with contextlib.suppress(OSError):
            ages[folder] = now - folder.stat().st_mtime
    for newer, folder in enumerate(sorted(ages, key=ages.__getitem__)):
        if ages[folder] > (_SECONDS_TO_KEEP if newer < _JOBS_TO_KEEP else _SECONDS_TO_COUNT_AS_RUNNING):
            with contextlib.suppress(OSError):
                for name in _OWN_FILES:
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()


def _make(folder: Path) -> None:
    if not folder.is_dir():
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)


def _write(path: Path, text: bytes, how: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | how, 0o600), "wb") as file:
        file.write(text)


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o600)  # It could be a pipe.


# A coordinator's thread for the status folder. No other thread touches it, so a dead file server stops only this.


class StatusWriter:
    """`on_request` is called from its thread, with the word that an answer must repeat."""

    def __init__(self, root: Path, job_id: str, *, is_first: bool, on_request: Callable[[str], None]) -> None:
        self._folder, self._is_first, self._on_request = job_folder(root, job_id), is_first, on_request
        self._newest: StatusFile | None = None
        self._has_news = threading.Event()
        self._busy_since: float | None = None
        self._seen_request = self._handled_request = ""
        self._thread = ServiceThread(self._run, "rankwise-status")
        self._thread.start()

    def publish(self, entry: StatusFile) -> None:
        self._newest = entry
        self._has_news.set()

    def close(self, entry: StatusFile) -> None:
        """Write the last entry. That gets a moment, unless the folder has already shown that it is slow."""
        busy_since = self._busy_since
        self.publish(dataclasses.replace(entry, interval=0))
        self._thread.wait_for_end(max(0, times.STATUS_AT_EXIT - (time.monotonic() - busy_since if busy_since else 0)))

    def _run(self) -> None:
        if self._is_first:
            self._attempt(lambda: remove_old_jobs(self._folder.parent))
        written: StatusFile | None = None
        next_look = time.monotonic()
        while written is None or written.interval:
            self._has_news.wait(next_look - time.monotonic())
            self._has_news.clear()
            if (newest := self._newest) and newest is not written:
                path = self._folder / (FIRST if self._is_first else SECOND)
                self._attempt(functools.partial(write_entry, path, written := newest))
            if time.monotonic() >= next_look:
                self._attempt(self._look_for_request)
                next_look = time.monotonic() + times.STATUS_LOOK

    def _attempt(self, work: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        with contextlib.suppress(OSError, ValueError):  # The folder is full, read-only or missing, maybe briefly.
            work()
        self._busy_since = None

    def _look_for_request(self) -> None:
        """The second coordinator answers only at its next look, and only if the first has not."""
        before, self._seen_request = self._seen_request, read_request(self._folder)
        request = self._seen_request if self._is_first else before
        if request not in ("", self._handled_request):
            self._handled_request = request
            if self._is_first or not self._first_has_answered():
                self._on_request(self._seen_request)

    def _first_has_answered(self) -> bool:
        try:
            return read_entry(self._folder / FIRST).request in (self._handled_request, self._seen_request)
        except (OSError, ValueError):
            return False
