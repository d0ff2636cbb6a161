"""A coordinator's thread for the status folder. No other thread touches it, so a dead file server stops only this."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rankwise.monitor import times
from rankwise.monitor.status import folder
from rankwise.monitor.status.folder import Entry
from rankwise.timeouts import ServiceThread


class StatusWriter:
    """`on_request` is called from its thread, with the word that an answer must repeat."""

    def __init__(self, root: Path, job_id: str, *, is_first: bool, on_request: Callable[[str], None]) -> None:
        self._folder, self._is_first, self._on_request = folder.job_folder(root, job_id), is_first, on_request
        self._newest: Entry | None = None
        self._has_news = threading.Event()
        self._busy_since: float | None = None
        self._seen_request = self._handled_request = ""
        self._thread = ServiceThread(self._run, "rankwise-status")
        self._thread.start()

    def publish(self, entry: Entry) -> None:
        self._newest = entry
        self._has_news.set()

    def close(self, entry: Entry) -> None:
        """Write the last entry. That gets a moment, unless the folder has already shown that it is slow."""
        busy_since = self._busy_since
        self.publish(dataclasses.replace(entry, interval=0))
        self._thread.wait_for_end(max(0, times.STATUS_AT_EXIT - (time.monotonic() - busy_since if busy_since else 0)))

    def _run(self) -> None:
        if self._is_first:
            self._attempt(lambda: folder.remove_old_jobs(self._folder.parent))
        written: Entry | None = None
        next_look = time.monotonic()
        while written is None or written.interval:
            self._has_news.wait(next_look - time.monotonic())
            self._has_news.clear()
            if (newest := self._newest) and newest is not written:
                path = self._folder / (folder.FIRST if self._is_first else folder.SECOND)
                self._attempt(functools.partial(folder.write_entry, path, written := newest))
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
        before, self._seen_request = self._seen_request, folder.read_request(self._folder)
        request = self._seen_request if self._is_first else before
        if request not in ("", self._handled_request):
            self._handled_request = request
            if self._is_first or not self._first_has_answered():
                self._on_request(self._seen_request)

    def _first_has_answered(self) -> bool:
        try:
            return folder.read_entry(self._folder / folder.FIRST).request in (self._handled_request, self._seen_request)
        except (OSError, ValueError):
            return False
