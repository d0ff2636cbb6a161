"""Reports that come by themselves: a standstill, a deadlock, a signal, and where a rank has left."""

import os
import pickle
import re
import signal
import sys
import time

import psutil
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
    thorough,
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


STALLED = script("""
    import logging, threading
    if sys.argv[1] == "handler":
        signal.signal(signal.SIGTERM, lambda *_: touch("handled"))
    rw.init()
    logging.getLogger().addHandler(logging.FileHandler(f"log {rw.rank()}; $x"))
    def tell_when_prepared():
        report = rw.runtime.current().monitor._reporter._last_report
        while not (report._printer and os.fstat(report._printer._file).st_size):
            time.sleep(0.05)
        if sys.argv[1] == "fork" and os.fork() == 0:
            until("never")
        print("prepared", flush=True)
    if rw.is_main():
        threading.Thread(target=tell_when_prepared, daemon=True).start()
    if rw.rank() == int(sys.argv[2]):
        open("pipe").read()
    rw.barrier()
    if sys.argv[1] == "os._exit":
        os._exit(0)
""")


def start_stalled(jobs, how, late=1, **_):
    os.mkfifo(jobs.folder / "pipe")
    return jobs.start_ranks(STALLED, 3, how, late)


def helpers_of(ranks):
    """The processes that rank 0 has started for its last report."""
    helpers = psutil.Process(ranks[0].wait_for("prepared").pid).children(recursive=True)
    assert helpers
    return helpers


@pytest.mark.parametrize(
    ("number", "name", "how", "late"),
    [
        (signal.SIGTERM, "SIGTERM", "fork", 1),
        (signal.SIGINT, "Ctrl-C", "plain", 0),
        thorough(signal.SIGTERM, "SIGTERM", "plain", 0),
        thorough(signal.SIGINT, "Ctrl-C", "fork", 1),
    ],
)
@started_by(start_stalled)
def test_a_signal_during_a_stall_leaves_one_report_and_ends_the_job_as_ever(job, number, name, how, late):
    ranks = job
    ranks[0].wait_for("prepared")
    # The signals go out one by one. If the second coordinator ran on after the first, it would rightly take over.
    ranks[2].signal(signal.SIGSTOP)
    assert eventually(lambda: psutil.Process(ranks[2].pid).status() == psutil.STATUS_STOPPED)
    for rank in ranks:
        rank.signal(number)
    ranks[2].signal(signal.SIGCONT)
    assert ranks[late].wait().returncode == -number or "KeyboardInterrupt" in ranks[late].stderr, ranks
    if how == "plain" or number == signal.SIGTERM:  # The child has gloo's sockets.
        assert all(rank.wait().returncode for rank in ranks), ranks
    place = f"pid {ranks[late].pid})  at {at(STALLED, 'pipe')}\n"
    assert eventually(lambda: place in (folder_of(job) / "log 0; $x").read_text()), ranks
    assert [rank.stderr.count("during a stall") for rank in ranks] == [1, 0, 0], ranks
    assert all(text in ranks[0].stderr for text in (name, place, f"in barrier at {at(STALLED, 'rw.barrier')}\n"))


@started_by(lambda jobs: start_stalled(jobs, "handler"))
def test_a_program_with_its_own_handler_goes_on_and_nothing_is_left(job):
    ranks, helpers = job, helpers_of(job)
    os.killpg(ranks[0].pid, signal.SIGTERM)
    (folder_of(job) / "pipe").write_text("")
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * 3, ranks
    assert ((folder_of(job) / "handled").exists(), psutil.wait_procs(helpers, 30)[1]) == (True, [])


@started_by(lambda jobs: start_stalled(jobs, "os._exit"))
def test_a_program_that_ends_itself_right_after_a_stall_leaves_no_report(job):
    ranks, helpers = job, helpers_of(job)
    (folder_of(job) / "pipe").write_text("")
    assert psutil.wait_procs(helpers, 30)[1] == []
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * 3, ranks


def leaving(leave, muted):
    return script(f"""
import contextlib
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
        ("sys.exit(1)", "LEAVE", "rw.print"),
        ("rw.shutdown(); return", "LEAVE", "print"),
        ("with world: sys.exit()", "LEAVE", "rw.print"),
        ("return", "main()", "print"),
        ("with contextlib.suppress(SystemExit): sys.exit(1)\n        return", "main()", "rw.print"),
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


@pytest.mark.ranks(1)
def test_sys_exit_behaves_like_the_builtin():
    class Program:
        leave = sys.exit

    with pytest.raises(SystemExit, match="3"):
        Program().leave(3)
    assert (pickle.loads(pickle.dumps(sys.exit)), sys.exit.__name__) == (sys.exit, "exit")
    assert sys.exit is not sys.exit.__wrapped__
