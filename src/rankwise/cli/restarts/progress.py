"""Whether an attempt still makes progress, and how much of its work is kept."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from rankwise import attempt
from rankwise.cli.restarts.nodes import Agreement
from rankwise.messages import duration
from rankwise.timeouts import RunningClock

_SECONDS_BETWEEN_LOOKS = 0.5
# Proof only shortens the limit, and not for good. So a job that goes on after all is left alone.
_LIMIT_WITH_PROOF, _SECONDS_THAT_PROOF_HOLDS = 3.0, 30.0


class Progress:
    """`limit` is the user's. Without one, the job's timeout counts, which is `timeout` until a rank has told it."""

    def __init__(self, folder: Path, limit: float | None, timeout: float) -> None:
        self.moved_at = 0.0
        """By `time.time`."""
        self.optimizer_steps = 0
        self.training_began: float | None = None
        self._folder, self._limit, self._timeout = folder, limit, timeout
        self._clock = RunningClock(longest_gap=2.0)  # The time in which the job is suspended does not count.
        self._next_look = self._last_move = 0.0
        self._marks: dict[object, object] = {}
        self._proof: tuple[attempt.Stuck, float] | None = None

    def why_stuck(self, ranks: Sequence[psutil.Process], nodes: Agreement) -> str | None:
        """Call it several times a second."""
        if (now := self._clock.read()) < self._next_look:
            return None
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        has_moved = self._has_moved(ranks)
        if has_moved:
            nodes.note_progress()
        if self._has_changed("nodes", nodes.moves) or has_moved:
            self._last_move, self.moved_at = now, time.time()
        newest = max(attempt.read(self._folder, attempt.Stuck).values(), key=lambda each: each.time, default=None)
        if newest and self._has_changed("proof", newest):
            self._proof = newest, now
        quiet = now - self._last_move
        if self._proof and quiet >= _LIMIT_WITH_PROOF and now < self._proof[1] + _SECONDS_THAT_PROOF_HOLDS:
            return f"the job is stuck: {self._proof[0].why}"
        if quiet >= (limit := self._limit or self._timeout):
            return f"no rank has made progress for {duration(limit)} (--stall-limit)."
        return None

    def _has_moved(self, ranks: Sequence[psutil.Process]) -> bool:
        notes = attempt.read(self._folder, attempt.Moved)
        if notes:
            self._timeout = max(note.timeout for note in notes.values())
            self.optimizer_steps = max(self.optimizer_steps, *(note.optimizer_steps for note in notes.values()))
            if self.optimizer_steps and self.training_began is None:
                self.training_began = time.time()
        return self._has_changed("notes", notes) or any(self._works_unseen(rank, notes) for rank in ranks)

    def _works_unseen(self, rank: psutil.Process, notes: dict[int, attempt.Moved]) -> bool:
        """A rank has no monitor before it joins, for one. Using the CPU then counts, and so does having a terminal."""
        with contextlib.suppress(psutil.Error):
            if rank.status() == psutil.STATUS_TRACING_STOP:  # as under gdb
                return True
            family = [rank] if rank.pid in notes else [rank, *rank.children(recursive=True)]
            if any(each.pid in notes for each in family):
                return False
            return self._has_changed(rank.pid, [each.cpu_times()[:4] for each in family]) or os.isatty(0)
        return True  # A process has just ended.

    def _has_changed(self, what: object, mark: object) -> bool:
        before, self._marks[what] = self._marks.get(what), mark
        return before != mark
