"""Why Slurm has signalled, and what is done about it. tests/cluster/test_resume.py has the real thing."""

import sys

import pytest
from monitor.matrix import script

from rankwise.coordination.slurm_job import JobStatus, job_id, reason_in

NOW = 1_000_000


def shown(state, reason="None", end=NOW + 7200, preempt="None", restarts=0):
    return (
        "JobId=7 JobName=a JobState=PENDING Reason=TimeLimit\n"
        f"   JobState={state} Reason={reason} Dependency=(null)\n"
        f"   Requeue=1 Restarts={restarts} BatchFlag=1\n"
        f"   StartTime=5 EndTime={end} Deadline=N/A\n"
        f"   PreemptEligibleTime=5 PreemptTime={preempt}\n"
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (shown("RUNNING"), "signal"),
        (shown("RUNNING", end="Unknown"), "signal"),
        (shown("RUNNING", end=NOW + 170), "time limit"),
        (shown("RUNNING", end=NOW + 40, preempt=NOW), "preempted"),
        (shown("COMPLETING", "TimeLimit", end=NOW), "time limit"),
        (shown("COMPLETING", end=NOW, preempt=NOW), "preempted"),
        (shown("COMPLETING", end=NOW, restarts=1), "preempted"),
        (shown("COMPLETING", end=NOW), "cancelled"),
        (shown("COMPLETING", end=NOW, preempt=NOW - 9), "cancelled"),
    ],
    ids=range(9),
)
def test_the_reason(text, reason):
    assert reason_in(JobStatus.parse(text, 0), NOW) == reason


def test_a_job_that_was_requeued_earlier_can_still_be_cancelled():
    assert reason_in(JobStatus.parse(shown("COMPLETING", end=NOW, restarts=2), 2), NOW) == "cancelled"


def test_only_this_task_of_an_array_is_meant():
    assert job_id({"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}) == "7_0"


REQUEUED = "job 7 is requeued"
FAILED_WRITE = (
    "from rankwise.checkpoints import folders; folders.begin = None; rw.Checkpoints('run', {}).__enter__().save(1)"
)
# The block's last line, the job's state in Slurm, and the notice.
ENDS = {
    "stops": ("stop.requested()", "RUNNING", REQUEUED),
    "stops by its own flag": ("stop.signalled", "RUNNING", REQUEUED),
    "exits with 0": ("stop.requested() and sys.exit()", "RUNNING", REQUEUED),
    "is cancelled": ("stop.requested()", "COMPLETING", "job 7 was cancelled, so it is not requeued"),
    "has finished anyway": ("pass", "RUNNING", None),
    "raises": ("stop.requested() and 1 / 0", "RUNNING", None),
    "cannot write": (f"stop.requested(); {FAILED_WRITE}", "RUNNING", "not requeued, as its last checkpoint has failed"),
}


@pytest.mark.slow
@pytest.mark.parametrize("end", ENDS)
def test_only_a_block_that_was_stopped_and_ends_well_is_requeued(jobs, end):
    body, state, notice = ENDS[end]
    scontrol, asked = jobs.folder / "scontrol", jobs.folder / "asked"
    scontrol.write_text(f"#!/bin/sh\necho \"$*\" >>asked\necho '{shown(state)}'\n")
    scontrol.chmod(0o755)
    asked.touch()
    source = script(f"""
        rw.init()
        os.environ.update(SLURM_JOB_ID="7", PATH=".")
        with rw.StopSignal(requeue=True) as stop:
            rw.rank() and signal.raise_signal(signal.SIGTERM)
            print("signalled")
            {body}
    """)
    first, second = jobs.run_ranks(source, 2)
    assert (first.stdout, second.stdout) == ("signalled\n", "signalled\n"), (first, second)
    assert asked.read_text().count("requeue 7") == (notice == REQUEUED), (first, second)
    assert (notice in first.stderr) if notice else ("requeued" not in first.stderr), first


def test_scontrol_survives_the_signal_that_its_requeue_causes(jobs):
    program = f"#!{sys.executable}\nimport signal\nsignal.raise_signal(signal.SIGTERM)\nprint({shown('RUNNING')!r})"
    jobs.script(program, "scontrol").chmod(0o755)
    source = script("""
        import atexit
        os.environ.update(SLURM_JOB_ID="7", PATH=".")
        with rw.StopSignal(requeue=True) as stop:
            signal.raise_signal(signal.SIGUSR1)
            stop.requested()
            atexit.register(lambda: print(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    """)
    job = jobs.start(source).wait()
    assert (job.stdout, job.stderr) == ("set()\n", "rankwise: job 7 is requeued.\n")


@pytest.mark.parametrize(("job", "why"), [("", "it does not run under Slurm"), ("7", "scontrol cannot be run")])
def test_without_slurm_it_says_so_and_exits(jobs, job, why):
    source = script(f"""
        rw.init()
        os.environ.update(SLURM_JOB_ID={job!r}, PATH=".")
        with rw.StopSignal(requeue=True) as stop:
            rw.rank() and signal.raise_signal(signal.SIGUSR1)
            print(stop.reason, stop.signalled, stop.requested(), stop.reason)
    """)
    first, second = jobs.run_ranks(source, 2)
    assert [rank.stdout for rank in (first, second)] == [f"None {own} True signal\n" for own in (False, True)]
    assert (first.returncode, f"the job is not requeued, as {why}" in first.stderr, second.stderr) == (138, True, "")
