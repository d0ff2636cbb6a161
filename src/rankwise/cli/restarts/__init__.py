"""`rankwise run --restarts`: one attempt after another in the same allocation, on every node."""

import os
import shutil
import threading
import time
from typing import NamedTuple

from rankwise import attempt
from rankwise.cli.ranks import Launch, Ranks, Signal, leave_on_ctrl_c
from rankwise.cli.restarts import verdict as verdicts
from rankwise.cli.restarts.attempts import Attempt
from rankwise.cli.restarts.nodes import Agreement, Nodes
from rankwise.cli.restarts.progress import Progress
from rankwise.cli.restarts.verdict import STUCK, Report, Tally, Verdict
from rankwise.cli.status import OwnStatus
from rankwise.coordination import slurm_job
from rankwise.launchers.schedulers import attempt_of
from rankwise.lifecycle.options import Options
from rankwise.messages import notify, printable
from rankwise.monitor.overview import Exit, PastAttempt
from rankwise.spawning.reaper import Reaper
from rankwise.timeouts import Deadline, ServiceThread
from rankwise.torch_internals.agent import leave_the_end_to_us

_SECONDS_TO_HEED_A_SIGNAL = 1200.0  # A script that still makes progress by then has used it for something else.
_SECONDS_FOR_NODES_AFTER_A_SIGNAL = 35.0
_SECONDS_BEFORE_THE_LIMIT = 20.0


class Limits(NamedTuple):
    restarts: int
    stall: float | None


class Restarter:
    """Only node 0 speaks and requeues."""

    def __init__(
        self,
        launch: Launch,
        limits: Limits,
        options: Options,
        nodes: Nodes,
        reaper: Reaper,
        signals: list[Signal],
        status: OwnStatus,
    ) -> None:
        self._launch, self._limits, self._options, self._nodes = launch, limits, options, nodes
        self._reaper, self._signals, self._status = reaper, signals, status
        self._past: list[PastAttempt] = []
        self._tally = Tally()
        self._began, self._useful = time.time(), 0.0
        self._folder = reaper.folder / "attempt"
        self._requeuing, self._is_over = threading.Lock(), False

    def run(self) -> Exit:
        if self._launch.node == 0 and slurm_job.job_id(os.environ):
            ServiceThread(self._requeue_before_the_limit, "rankwise-time-limit").start()
        while (verdict := self._attempt()).action == "restart":
            pass
        if self._launch.node == 0:
            self._conclude(verdict)
        self._nodes.leave()
        return Exit(verdict.cause.code, verdict.cause.text) if verdict.cause else Exit(0)

    def _attempt(self) -> Verdict:
        number, began, first_exit = len(self._past) + 1, time.time(), threading.Event()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True, exist_ok=True)
        os.environ.update({attempt.FOLDER: str(self._folder), attempt.RESTART_COUNT: str(number - 1)})
        leave_the_end_to_us(first_exit.set)
        progress = Progress(self._folder, self._limits.stall, self._options.timeout)
        with (
            self._nodes.attempt(number, lambda: leave_on_ctrl_c(self._signals)) as (store, nodes),
            Ranks(self._launch, store, self._reaper, self._signals) as ranks,
        ):
            current = Attempt(ranks, nodes, progress, self._folder, first_exit, self._signals, self._status)
            failures, saved = current.run(), self._last_save()
            self._signals[:] = [
                each for each in self._signals if progress.moved_at < each.time + _SECONDS_TO_HEED_A_SIGNAL
            ]
            own = Report([*filter(None, [current.stuck]), *failures], bool(self._signals), saved.step if saved else -1)
            nodes.report(own)
            reports = self._wait_for_reports(nodes, current)
            if nodes.grace is not None:
                ranks.kill()
        if reports is None:
            verdict = verdicts.decide_without_a_node(own, has_failed=nodes.grace is not None)
        else:
            verdict, self._tally = verdicts.decide(reports, self._tally, self._limits.restarts)
        kept_until = time.time() if verdict.action == "finish" else saved.time if saved else 0
        self._useful += max(0, kept_until - (progress.training_began or began))
        if verdict.cause:
            lost = max(0, progress.optimizer_steps - (saved.optimizer_steps if saved else 0))
            step = self._tally.saved_step if self._tally.saved_step >= 0 else None
            self._past.append(PastAttempt(number, time.time() - began, printable(verdict.cause.text), lost, step))
            if self._launch.node == 0 or reports is None:
                notify(verdicts.describe_ending(self._past[-1], verdict))
                self._status.write_attempts(self._past)
        return verdict

    def _last_save(self) -> attempt.Saved | None:
        return max(attempt.read(self._folder, attempt.Saved).values(), default=None)

    def _wait_for_reports(self, nodes: Agreement, current: Attempt) -> list[Report] | None:
        """None if a node is lost. Slurm takes minutes to notice that, and requeues only a job that has not ended."""
        patience, passed_on = Deadline(self._options.startup_timeout), len(self._signals)
        while nodes.reports is None and not nodes.is_cut_off:
            leave_on_ctrl_c(self._signals[passed_on:])
            if nodes.grace is None:  # Other nodes still work.
                patience = Deadline(patience.seconds)
            if patience.left <= 0 or (self._signals and patience.elapsed > _SECONDS_FOR_NODES_AFTER_A_SIGNAL):
                break
            patience.still_waiting(lambda: None if self._signals else "another node to end its ranks. It may be lost.")
            current.tend()
            time.sleep(0.01)
        return nodes.reports

    def _conclude(self, verdict: Verdict) -> None:
        if verdict.action == "requeue" and slurm_job.job_id(os.environ):
            self._requeue("the signal has ended the job")
        with self._requeuing:
            self._is_over = True
        attempts = len(self._past) + (verdict.action == "finish")
        is_known = self._tally.saved_step >= 0 or not self._past
        notify(verdicts.describe_use(time.time() - self._began, self._useful, attempts, is_known=is_known))
        if verdict.action == "give up" and verdict.cause and verdict.cause.code != STUCK:
            notify("\n".join(map(printable, [verdict.cause.text, *verdict.cause.details.splitlines()])))

    def _requeue_before_the_limit(self) -> None:
        """The ranks may hang, or may not know Slurm's warning."""
        while not self._is_over:
            left = slurm_job.ask_seconds_left() if self._signals else None
            if left is not None and left <= _SECONDS_BEFORE_THE_LIMIT:
                self._requeue(f"the job still runs {left:.0f} s before Slurm ends it")
                return
            time.sleep(min(30, left - _SECONDS_BEFORE_THE_LIMIT) if left else 5 if self._signals else 0.5)

    def _requeue(self, why: str) -> None:
        """Slurm's requeues count as restarts, so that a job that never saves does not come back for ever."""
        with self._requeuing:
            if self._is_over or (reason := slurm_job.ask_reason(patiently=True)) not in ("time limit", "preempted"):
                return
            self._is_over = True
            has_saved = self._tally.saved_step >= 0 or self._last_save()
            _, requeues = attempt_of(os.environ)["slurm"]
            if has_saved or reason == "preempted" or requeues < self._limits.restarts:
                notify(f"{why} ({reason}), and {slurm_job.requeue()}")
            else:
                notify(f"{why}. It is not requeued, as it has saved no step, and has used its restarts.")
