"""A rank is late: one report for the job, and an error only at the timeout."""

import re
import signal
import socket

import pytest
from monitor.matrix import RECORDS_GLOO, at, folder_of, last_words, script, side_by_side, thorough_except
from support.processes import eventually

pytestmark = pytest.mark.slow

SOURCE = script("""
    import ctypes
    fault, culprit, call = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    limit = float(os.environ["LIMIT"]) or None
    fault == "sleep" and patient_polls()
    rw.init(stall_warning=2, timeout=None if call == "ours" else limit)
    pair = dist.new_group([0, 1])
    model = rw.ddp(torch.nn.Linear(2, 2))

    def load(step):
        if step == 2 and rw.rank() == culprit:
            if fault == "sleep":
                until("go")
            elif fault == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                ctypes.PyDLL(None).system(b"until [ -e go ]; do sleep 0.1; done")  # It keeps the GIL.

    for step in range(3 if call == "subgroup" else 4):  # Or the third rank would wait too.
        rw.all_reduce(0)
        load(step)
        if call == "ours":
            rw.barrier("epoch", timeout=limit if step == 2 else None)
        elif call == "reduce":
            rw.any_rank(False)
        elif call == "ddp":
            model(torch.ones(2)).sum().backward()
        elif call == "raw":
            dist.all_reduce(torch.ones(1))
        elif rw.rank() < 2:
            rw.all_gather([1], group=pair)
""")
CALLS = {
    "ours": f'barrier("epoch") at {at(SOURCE, "rw.barrier")}',
    "reduce": f"any_rank at {at(SOURCE, 'any_rank')}",
    "ddp": f"backward at {at(SOURCE, 'backward')}",
    "raw": f"torch.distributed.all_reduce at {at(SOURCE, 'dist.all_reduce')}",
    "subgroup": f"all_gather at {at(SOURCE, 'rw.all_gather')}",
}
SILENT = "which has not answered for N s (stopped, cut off, or holding the GIL)"
CALLER = f"\n  {at(SOURCE, 'load(step)')} in <module>"
FAULTS = {
    "sleep": f"which is at{CALLER}\n  {at(SOURCE, 'until(')} in load",
    "stop": SILENT,
    "gil": SILENT,
}
CASES = [(fault, culprit, call) for fault in ("sleep", "stop") for culprit in (0, 1) for call in ("ours", "ddp")]


def start(jobs, fault, culprit, call, limit=0):
    return jobs.start_ranks(SOURCE, 3, fault, culprit, call, env={"LIMIT": limit})


started, job = side_by_side(start)


def facts(job, fault, culprit, call):
    waiters = "rank 0 has" if call == "subgroup" else f"ranks {['1-2', '0, 2', '0-1'][culprit]} have"
    if call == "ddp" and not RECORDS_GLOO:
        waiters = waiters.replace("have", "may have")
    late = f"rank {culprit} ({socket.gethostname()}, pid {job[culprit].pid})"
    return f"{waiters} waited N s in {CALLS[call]} for {late}, {FAULTS[fault]}"


def timeless(text):
    return re.sub(r"\b[1-9]\d* s\b", "N s", text)


@pytest.mark.parametrize(
    ("fault", "culprit", "call"),
    thorough_except(
        [("sleep", 1, "ddp"), ("stop", 2, "raw"), ("gil", 0, "ours"), ("sleep", 1, "subgroup")],
        [
            *CASES,
            ("gil", 0, "ours"),
            ("gil", 1, "ddp"),
            ("sleep", 2, "raw"),
            ("stop", 2, "raw"),
            ("sleep", 1, "subgroup"),
        ],
    ),
)
def test_one_rank_reports_and_the_job_goes_on(job, fault, culprit, call):
    speaker = job[2 if culprit == 0 and fault != "sleep" else 0]
    eventually(lambda: facts(job, fault, culprit, call) in timeless(speaker.stderr), 30)
    assert facts(job, fault, culprit, call) in timeless(speaker.stderr), job
    assert [rank.stderr for rank in job if rank is not speaker] == ["", ""]
    assert (f"py-spy dump --pid {job[culprit].pid}" in speaker.stderr) == (fault != "sleep")
    (folder_of(job) / "go").touch()
    job[culprit].signal(signal.SIGCONT)
    assert [rank.wait().returncode for rank in job] == [0, 0, 0], job
    assert timeless(speaker.stderr).endswith("rankwise: the job moves again, after N s.\n"), job
    assert [rank.stderr for rank in job if rank is not speaker] == ["", ""]


@pytest.mark.parametrize("limit", [5])
@pytest.mark.parametrize(
    ("fault", "culprit", "call"),
    thorough_except(
        [("sleep", 1, "ours"), ("stop", 0, "ddp"), ("sleep", 1, "reduce")],
        [*CASES, ("sleep", 1, "reduce"), ("sleep", 2, "raw")],
    ),
)
def test_a_timeout_is_a_peer_error_with_the_same_facts(job, fault, culprit, call, limit):
    for waiter in (rank for rank in job if rank is not job[culprit]):
        assert waiter.wait().returncode == 1, job
        assert last_words(waiter).startswith("PeerError: "), job
        assert facts(job, fault, culprit, call) in timeless(last_words(waiter)), job
        assert "moves again" not in waiter.stderr
        assert "gloo" not in waiter.stderr
