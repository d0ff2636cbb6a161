"""Reports that come by themselves: a standstill, a deadlock, and where a rank has left."""

import os
import re
import time

import pytest
from monitor.matrix import (
    RECORDS_GLOO,
    at,
    ended,
    folder_of,
    last_words,
    script,
    side_by_side,
    started_by,
    with_job,
)
from support.processes import eventually

pytestmark = pytest.mark.slow
started, job = side_by_side(at_once=4)

LONG_WORK = {
    "stuck": ("open('pipe').read()", "no rank has moved for"),
    "busy": (
        "while not os.path.exists('go'): (time.sleep(0.3),\n time.sleep(0.3), time.sleep(0.3))",
        "The ranks are busy",
    ),
}


def start_long_work(jobs, name):
    work, _ = LONG_WORK[name]
    set_up = """
        import logging
        rw.init(stall_warning=3)
        logging.getLogger().addHandler(logging.FileHandler(f"log{rw.rank()}"))
        rw.barrier()
    """
    os.mkfifo(jobs.folder / "pipe")
    return jobs.start_ranks(script(set_up, work), 2)


@pytest.mark.parametrize("name", LONG_WORK)
@started_by(start_long_work)
def test_a_standstill_gets_one_line_also_in_the_log_file(job, name):
    (first, second), (_, words) = job, LONG_WORK[name]
    first.wait_for(words)
    log = folder_of(job) / "log0"
    assert eventually(lambda: words in log.read_text())
    time.sleep(max(0, log.stat().st_mtime + 7 - time.time()))  # Twice as long again, since the report.
    (line,) = first.stderr.splitlines()
    assert ("train.py:" in line, second.stderr) == (True, "")
    assert line == "rankwise: " + log.read_text().strip()


@with_job(
    2,
    """
    import logging
    class Dead(logging.Handler):
        def emit(self, record):
            until("never")
    logging.getLogger().addHandler(Dead())
    rw.init(stall_warning=2)
    until("go") if rw.rank() else rw.barrier()
    """,
)
def test_a_log_file_that_hangs_keeps_nothing_from_stderr(job):
    first, second = job
    first.wait_for("for rank 1", count=2)
    assert second.stderr == ""


@with_job(
    2,
    """
    rw.init(stall_warning=2)
    rw.barrier() if rw.rank() else dist.all_reduce(torch.ones(1))
    """,
)
def test_a_deadlock_is_called_one(job):
    first, _ = job
    first.wait_for("This is a deadlock" if RECORDS_GLOO else "a deadlock")
    assert ("in barrier at" in first.stderr, "in torch.distributed.all_reduce at" in first.stderr) == (True, True)


def leaving(leave, muted):
    return script(f"""
from rankwise.compat import setup_for_distributed
def main():
    world = rw.init()
    setup_for_distributed(rw.is_main())
    if rw.rank() == 1:
        {muted}("no data:", FileNotFoundError("shard 7"), 3, torch.ones(1))
        {leave}  # LEAVE
    rw.barrier()
main()
""")


@pytest.mark.parametrize(
    ("leave", "line", "muted"),
    [
        ("sys.exit(1)", "main()", "rw.print"),
        ("rw.shutdown(); return", "LEAVE", "print"),
        ("with world: sys.exit()", "LEAVE", "rw.print"),
        ("return", "main()", "print"),
    ],
)
@started_by(lambda jobs, leave, line, muted: jobs.start_ranks(leaving(leave, muted), 2))
def test_a_rank_that_leaves_gives_its_line_and_its_last_muted_print(job, leave, line, muted):
    source, (first, _) = leaving(leave, muted), ended(job)
    *_, place, printed = last_words(first).splitlines()
    assert re.search(r"rank 1 \(.*\) has left the job at\n", last_words(first)), first
    assert place.startswith(f"  {at(source, line)} in "), first
    assert (
        printed == f"  Its last muted print, at {at(source, 'no data')}: no data: FileNotFoundError: shard 7 3 <Tensor>"
    )
