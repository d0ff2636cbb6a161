"""A coordinator's thread for the status folder. No other thread touches it, so a dead file server stops only this."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rankwise.monitor.status import folder
from rankwise.monitor.status.folder import Entry
from rankwise.timeouts import ServiceThread

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_FOR_THE_FIRST = 1.0  # The second coordinator answers only if the first has not by then.
_SECONDS_AT_EXIT = 0.25


class StatusWriter:
    """`on_request` is called from its thread, with the word that an answer must repeat."""

    def __init__(self, root: str | None, job_id: str, *, is_first: bool, on_request: Callable[[str], None]) -> None:
        self._root, self._job_id, self._is_first, self._on_request = root, job_id, is_first, on_request
        self._newest: Entry | None = None
        self._has_news = threading.Event()
        self._busy_since: float | None = None
        self._request = ""
        self._requested_at: float | None = None  # until the request is dealt with
        self._thread = ServiceThread(self._run, "rankwise-status")
        self._thread.start()

    def publish(self, entry: Entry) -> None:
        self._newest = entry
        self._has_news.set()

    def close(self, entry: Entry) -> None:
        """Write the last entry. That gets a moment, unless the folder has already shown that it is slow."""
        busy_since = self._busy_since
        self.publish(dataclasses.replace(entry, interval=0))
        self._thread.wait_for_end(max(0, _SECONDS_AT_EXIT - (time.monotonic() - busy_since if busy_since else 0)))

    def _run(self) -> None:
        if self._is_first:
            self._busy_since = time.monotonic()
            with contextlib.suppress(OSError, RuntimeError):
                folder.remove_old_jobs(folder.status_folder(self._root))
            self._busy_since = None
        written: Entry | None = None
        while written is None or written.interval:
            self._has_news.wait(_SECONDS_BETWEEN_LOOKS)
            self._has_news.clear()
            self._busy_since = time.monotonic()
            before, written = written, self._newest
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # Full, read-only or missing, maybe briefly.
                own = folder.job_folder(folder.status_folder(self._root), self._job_id)
                if written and written is not before:
                    folder.write_entry(own / (folder.FIRST if self._is_first else folder.SECOND), written)
                self._look_for_request(own)
            self._busy_since = None

    def _look_for_request(self, own: Path) -> None:
        if (word := folder.read_request(own)) not in ("", self._request):
            self._request, self._requested_at = word, time.monotonic()
        if self._requested_at is None:
            return
        if self._is_first or time.monotonic() >= self._requested_at + _SECONDS_FOR_THE_FIRST:
            self._requested_at = None
            if self._is_first or not _first_has_answered(own, self._request):
                self._on_request(self._request)


def _first_has_answered(own: Path, request: str) -> bool:
    try:
        return folder.read_entry(own / folder.FIRST).request == request
    except (OSError, ValueError):
        return False
