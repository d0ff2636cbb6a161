"""What a coordinator says of the job as a whole: its status, a standstill, and a slow rank."""

import functools
import time
from pathlib import Path
from typing import NamedTuple

from rankwise.messages import name_ranks
from rankwise.monitor import diagnosis, overview, policy, times
from rankwise.monitor.coordinator import Coordinator
from rankwise.monitor.overview import Job
from rankwise.monitor.protocol import Beat, Snapshot
from rankwise.monitor.sockets import EventLoop
from rankwise.monitor.status_files import StatusFile, StatusWriter
from rankwise.monitor.stragglers import Finding, Tracker
from rankwise.timeouts import notify_in_time

_MOST_STANDSTILLS = 5


class Settings(NamedTuple):
    status_folder: Path | None
    """None if the job keeps no status."""
    is_interactive: bool
    """A prompt stands still for as long as its user does."""
    is_on_gpus: bool


class Reporter:
    """Only the monitor's thread may use it."""

    def __init__(
        self, loop: EventLoop, coordinator: Coordinator, job: Job, threshold: float, settings: Settings
    ) -> None:
        self._coordinator, self._job, self._threshold, self._settings = coordinator, job, threshold, settings
        self._tracker = Tracker(job.size, threshold)
        coordinator.on_beat = self._on_beat
        self._beat_interval = times.beat(job.size, threshold)
        self._write_interval = max(times.STATUS_WRITE, self._beat_interval)
        self._started = time.monotonic()
        self._next_look = self._next_write = 0.0
        self._alarms_written = coordinator.alarms
        self._request = self._polled_request = self._answered_request = ""
        self._standstills: set[str] = set()
        self._seemed_still = False
        self._wake = loop.wake
        self._writer: StatusWriter | None = None
        if settings.status_folder:
            is_first = coordinator.rank == 0
            self._writer = StatusWriter(settings.status_folder, job.id, is_first=is_first, on_request=self._on_request)

    def tick(self, now: float) -> None:
        if (request := self._request) != self._polled_request:
            self._polled_request = request
            self._coordinator.poll(functools.partial(self._answer, request))
        # The launcher may end all ranks right after the first, so that is written at once.
        if self._writer and (now >= self._next_write or self._coordinator.alarms != self._alarms_written):
            age = time.monotonic() - self._started  # A young job writes more often.
            self._next_write = now + min(self._write_interval, max(age, self._beat_interval))
            self._alarms_written = self._coordinator.alarms
            self._writer.publish(self._entry(self._last_heard()))
        if now >= self._next_look:
            self._next_look = now + self._beat_interval
            self._look(self._last_heard(), now)

    def close(self) -> None:
        if self._writer:
            self._writer.close(self._entry(self._last_heard()))

    def _on_beat(self, beat: Beat) -> None:
        thread = diagnosis.thread_for(beat.state, "")
        line = thread.site + ", waiting for its DataLoader" * (thread.inside == "DataLoader") if thread else ""
        self._tracker.add(beat.state.rank, beat.state.host, beat.steps, line)

    def _on_request(self, request: str) -> None:
        self._request = request
        self._wake()

    def _answer(self, request: str, snapshot: Snapshot) -> None:
        assert self._writer is not None
        self._answered_request = request
        self._writer.publish(self._entry(snapshot))

    def _last_heard(self) -> Snapshot:
        return self._coordinator.roster.snapshot(patience=2 * self._beat_interval + 1)

    def _entry(self, snapshot: Snapshot) -> StatusFile:
        whole = overview.summarize_job(self._job, snapshot, time.monotonic() - self._started, self._tracker.balance())
        return StatusFile(whole, self._answered_request, self._write_interval)

    def _look(self, snapshot: Snapshot, now: float) -> None:
        finding = self._tracker.review(now)  # The second coordinator needs this too, for its status file.
        if finding and self._coordinator.rank == 0:
            notify_in_time(self._describe(finding, snapshot), sorted(self._tracker.ranks_of(finding.slow)))
        if self._coordinator.should_report(snapshot):
            self._report_standstill(snapshot)

    def _report_standstill(self, snapshot: Snapshot) -> None:
        if len(self._standstills) >= _MOST_STANDSTILLS or self._settings.is_interactive:
            return
        notice = policy.notice_of_standstill(snapshot, self._threshold, is_first=not self._standstills)
        # When a long wait ends, one rank's beat says so before the others' do. So it takes two looks.
        seemed_still, self._seemed_still = self._seemed_still, notice is not None
        if notice and seemed_still and notice.topic not in self._standstills:
            self._standstills.add(notice.topic)
            notify_in_time(notice.text)

    def _describe(self, finding: Finding, snapshot: Snapshot) -> str:
        slow, ranks = finding.slow, self._tracker.ranks_of(finding.slow)
        who = f"host {slow.host} ({name_ranks(ranks)})"
        if slow.rank is not None:
            who = f"rank {slow.rank} ({slow.host}, pid {snapshot.states[slow.rank].pid})"
        part = "GPU" if self._settings.is_on_gpus else "host"
        where = f"No single line was seen to take longer there. Its {part} may be slower, or have more to do."
        return (
            f"{who} slows the job down. For {finding.seconds:.0f} s it has been the slowest in "
            f"{slow.share_of_steps:.0%} of steps, which costs {slow.cost:.0%} of the time. "
            + (f"Its extra time goes to {slow.line}." if slow.line else where)
        )
