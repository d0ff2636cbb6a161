"""Asking Slurm why it has signalled this job, and putting the job back in the queue."""

import os
import re
import time
from collections.abc import Mapping
from typing import Literal, NamedTuple

from rankwise.errors import RankwiseError
from rankwise.launchers import slurm
from rankwise.launchers.schedulers import attempt_of
from rankwise.launchers.slurm import scontrol
from rankwise.launchers.variables import Variables

Reason = Literal["preempted", "time limit", "cancelled", "signal"]

_SECONDS_OF_WARNING = 15 * 60  # Slurm does not show what --signal asked for.
_SECONDS_FOR_A_REASON = 3.0  # The checkpoint waits meanwhile.
_SECONDS_TO_REQUEUE = 60.0


class JobStatus(NamedTuple):
    state: str
    reason: str
    end_time: int | None
    """When it has ended, or will at the latest."""
    preempt_time: int | None
    is_requeued: bool
    """Whether Slurm has counted a restart that this process is not. Nothing else shows that while the process lives."""

    @classmethod
    def parse(cls, text: str, own_restarts: int) -> "JobStatus":
        """From `scontrol show job`. Only its indented lines count, since the first holds the job's name."""

        def field(name: str) -> str:
            found = re.search(rf"^ +(?:\w+=\S* )*{name}=(\S+)", text, re.MULTILINE)
            return found[1] if found else ""

        numbers = map(field, ("EndTime", "PreemptTime", "Restarts"))
        end, preempt, restarts = (int(value) if value.isdecimal() else None for value in numbers)
        return cls(field("JobState"), field("Reason"), end, preempt, (restarts or 0) > own_restarts)


def reason_in(status: JobStatus, now: float) -> Reason:
    """Pure. While its processes run, a job that Slurm has ended shows as COMPLETING, whatever has ended it."""
    if status.state == "RUNNING":
        if status.preempt_time:
            return "preempted"
        return "time limit" if status.end_time and status.end_time - now <= _SECONDS_OF_WARNING else "signal"
    if status.reason == "TimeLimit":
        return "time limit"
    has_had_no_grace = status.preempt_time is not None and status.preempt_time == status.end_time
    return "preempted" if has_had_no_grace or status.is_requeued else "cancelled"


def job_id(env: Mapping[str, str]) -> str | None:
    """One task of an array has the array's own id, which would stand for all its tasks."""
    array, task = env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else env.get("SLURM_JOB_ID") or None


def why_unsignalled(env: Mapping[str, str], pid: int) -> str | None:
    """Slurm signals the tasks of a step, or on request the batch script itself, and never a child of that script."""
    is_in_batch_script = (
        env.get("ENVIRONMENT") == "BATCH" and "SLURM_JOB_ID" in env and slurm.step_of(Variables(env)) is None
    )
    if not is_in_batch_script or env.get("SLURM_TASK_PID") == str(pid):
        return None
    return (
        "StopSignal will not hear Slurm's warning of a time limit or a preemption, as Slurm sends that only to what "
        "srun has started. In the batch script, put `srun` before the command, as in `srun python train.py`."
    )


def ask_reason(*, patiently: bool = False) -> Reason:
    try:
        return reason_in(_status(_own_job(), _SECONDS_TO_REQUEUE if patiently else _SECONDS_FOR_A_REASON), time.time())
    except RankwiseError:
        return "signal"


def ask_seconds_left() -> float | None:
    """Until Slurm ends the job. None if it has no limit, is ending already, or Slurm does not answer."""
    try:
        status = _status(_own_job(), _SECONDS_FOR_A_REASON)
    except RankwiseError:
        return None
    return status.end_time - time.time() if status.state == "RUNNING" and status.end_time else None


def requeue() -> str:
    """Returns what to tell the user. It asks again first, as the job may have been cancelled since the signal."""
    try:
        job = _own_job()
        status = _status(job, _SECONDS_TO_REQUEUE)
        if status.is_requeued:
            return f"Slurm has requeued job {job} itself."
        if reason_in(status, time.time()) == "cancelled":
            return f"job {job} was cancelled, so it is not requeued."
        scontrol("requeue", job, limit=_SECONDS_TO_REQUEUE)
    except RankwiseError as error:
        return f"the job is not requeued, as {error}. Start it again to go on."
    return f"job {job} is requeued."


def _own_job() -> str:
    if job := job_id(os.environ):
        return job
    raise RankwiseError("it does not run under Slurm")


def _status(job: str, limit: float) -> JobStatus:
    return JobStatus.parse(scontrol("show", "job", job, limit=limit), attempt_of(os.environ)["slurm"][1])
