"""Reports that come by themselves: a standstill, a deadlock, a signal, and where a rank has left."""

import os
import pickle
import re
import signal
import sys
import time

import psutil
import pytest
from monitor.matrix import RECORDS_GLOO, at, last_words, script
from support.processes import eventually

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("work", "words"),
    [
        ("open('pipe').read()", "no rank has moved for"),
        ("while not os.path.exists('go'): (time.sleep(0.3),\n time.sleep(0.3), time.sleep(0.3))", "The ranks are busy"),
    ],
    ids=["stuck", "busy"],
)
def test_a_standstill_gets_one_line_also_in_the_log_file(jobs, work, words):
    source = script(
        """
        import logging
        rw.init(stall_warning=3)
        logging.getLogger().addHandler(logging.FileHandler(f"log{rw.rank()}"))
        rw.barrier()
        """,
        work,
    )
    os.mkfifo(jobs.folder / "pipe")
    first, second = jobs.start_ranks(source, 2)
    first.wait_for(words)
    time.sleep(7)  # Twice as long again.
    (line,) = first.stderr.splitlines()
    assert ("train.py:" in line, second.stderr) == (True, "")
    assert line == "rankwise: " + (jobs.folder / "log0").read_text().strip()


def test_a_log_file_that_hangs_keeps_nothing_from_stderr(jobs):
    source = script("""
        import logging
        class Dead(logging.Handler):
            def emit(self, record):
                until("never")
        logging.getLogger().addHandler(Dead())
        rw.init(stall_warning=2)
        until("go") if rw.rank() else rw.barrier()
    """)
    first, second = jobs.start_ranks(source, 2)
    first.wait_for("for rank 1", count=2)
    assert second.stderr == ""


def test_a_deadlock_is_called_one(jobs):
    source = script("""
        rw.init(stall_warning=2)
        rw.barrier() if rw.rank() else dist.all_reduce(torch.ones(1))
    """)
    first, _ = jobs.start_ranks(source, 2)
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


def stalled(jobs, how="plain", late=1):
    os.mkfifo(jobs.folder / "pipe")
    ranks = jobs.start_ranks(STALLED, 3, how, late)
    ranks[0].wait_for("prepared")
    return ranks


@pytest.mark.parametrize(("how", "late"), [("plain", 0), ("fork", 1)])
@pytest.mark.parametrize(("number", "name"), [(signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "Ctrl-C")])
def test_a_signal_during_a_stall_leaves_one_report_and_ends_the_job_as_ever(jobs, number, name, how, late):
    ranks = stalled(jobs, how, late)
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
    assert eventually(lambda: place in (jobs.folder / "log 0; $x").read_text()), ranks
    assert [rank.stderr.count("during a stall") for rank in ranks] == [1, 0, 0], ranks
    assert all(text in ranks[0].stderr for text in (name, place, f"in barrier at {at(STALLED, 'rw.barrier')}\n"))


def test_a_program_with_its_own_handler_goes_on_and_nothing_is_left(jobs):
    ranks = stalled(jobs, "handler")
    helpers = psutil.Process(ranks[0].pid).children(recursive=True)
    os.killpg(ranks[0].pid, signal.SIGTERM)
    (jobs.folder / "pipe").write_text("")
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * 3, ranks
    assert ((jobs.folder / "handled").exists(), psutil.wait_procs(helpers, 30)[1]) == (True, [])


def test_a_program_that_ends_itself_right_after_a_stall_leaves_no_report(jobs):
    ranks = stalled(jobs, "os._exit")
    helpers = psutil.Process(ranks[0].pid).children(recursive=True)
    (jobs.folder / "pipe").write_text("")
    assert psutil.wait_procs(helpers, 30)[1] == []
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * 3, ranks


@pytest.mark.parametrize(
    ("leave", "line"),
    [
        ("sys.exit(1)", "LEAVE"),
        ("rw.shutdown(); return", "LEAVE"),
        ("with world: sys.exit()", "LEAVE"),
        ("return", "main()"),
        ("with contextlib.suppress(SystemExit): sys.exit(1)\n        return", "main()"),
    ],
)
@pytest.mark.parametrize("muted", ["rw.print", "print"])
def test_a_rank_that_leaves_gives_its_line_and_its_last_muted_print(jobs, leave, line, muted):
    source = script(
        f"""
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
"""
    )
    first, _ = jobs.run_ranks(source, 2)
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
