"""The timings that a rank sends with its heartbeats."""

import contextlib

from rankwise.monitor.activity import Activity
from rankwise.monitor.timing.lines import LineSampler

_LINE_SAMPLES = 1500  # in `stall_warning`
_LEAST_SECONDS_BETWEEN_LINES = 0.005


class TimingOutbox:
    """For the monitor's thread."""

    def __init__(self, activity: Activity, threshold: float) -> None:
        self._activity = activity
        self._seconds_between_lines = max(_LEAST_SECONDS_BETWEEN_LINES, threshold / _LINE_SAMPLES)
        self._line_sampler: LineSampler | None = None

    def take(self) -> dict[str, object]:
        """The steps that were timed since the last call, and the lines if they are being sampled."""
        timer = self._activity.timer
        timings: dict[str, object] = {}
        if timer and timer.times:
            timings["times"] = [timer.times.popleft() for _ in range(len(timer.times))]
        if self._line_sampler:
            timings["lines"] = self._line_sampler.counts()
        return timings

    def sample_lines(self, is_wanted: bool) -> None:
        """Start afresh, or stop."""
        if sampler := self._line_sampler:
            self._line_sampler = None
            sampler.stop()
        if is_wanted and self._activity.timer:
            with contextlib.suppress(RuntimeError):  # No thread is free.
                self._line_sampler = LineSampler(self._activity.timer, self._seconds_between_lines)

    def leave_to_parent(self) -> None:
        """In a forked child."""
        if self._line_sampler:
            self._line_sampler.leave_to_parent()
