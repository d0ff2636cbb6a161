"""Reports that come by themselves: a standstill, a deadlock, a signal, and where a rank has left."""

import re
import signal
import time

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
    assert jobs.command(["mkfifo", "pipe"]).wait().returncode == 0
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
    import threading
    if sys.argv[1] == "handler":
        signal.signal(signal.SIGTERM, lambda *_: touch("handled"))
    rw.init()
    def tell_when_armed():
        reporter = rw.runtime.current().monitor._reporter
        while not (reporter and reporter._signals and reporter._signals._armed):
            time.sleep(0.05)
        if sys.argv[1] == "fork" and (child := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        elif sys.argv[1] == "fork":
            print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print("armed", flush=True)
    threading.Thread(target=tell_when_armed, daemon=True).start()
    if rw.rank() == int(sys.argv[2]):
        open("pipe").read()
    rw.barrier()
    while rw.is_main() and rw.runtime.current().monitor._reporter._signals._armed:
        time.sleep(0.05)
    print("caught", int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16) >> 14 & 1)
""")


def stalled(jobs, how="plain", late=1):
    assert jobs.command(["mkfifo", "pipe"]).wait().returncode == 0
    ranks = jobs.start_ranks(STALLED, 3, how, late)
    ranks[0].wait_for("armed")
    return ranks


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize(("number", "name"), [(signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "Ctrl-C")])
def test_a_signal_during_a_stall_leaves_one_report_and_ends_the_job_as_ever(jobs, number, name, late):
    ranks = stalled(jobs, late=late)
    for rank in ranks:
        rank.signal(number)
    assert ranks[late].wait().returncode == -number or "KeyboardInterrupt" in ranks[late].stderr, ranks
    assert all(rank.wait().returncode for rank in ranks), ranks
    assert [rank.stderr.count(f"{name} came during a stall") for rank in ranks] == [1, 0, 0], ranks
    assert f"  waiting in barrier at {at(STALLED, 'rw.barrier')}\n" in ranks[0].stderr
    assert f"pid {ranks[late].pid})  at {at(STALLED, 'pipe')}\n" in ranks[0].stderr


@pytest.mark.parametrize("how", ["handler", "fork"])
def test_the_signals_stay_the_programs_own(jobs, how):
    ranks = stalled(jobs, how)
    if how == "handler":
        ranks[0].signal(signal.SIGTERM)
    (jobs.folder / "pipe").write_text("")
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * 3, ranks
    assert ranks[0].stdout == ("armed\ncaught 1\n" if how == "handler" else "child -15\narmed\ncaught 0\n")
    assert eventually((jobs.folder / "handled").exists, 0) == (how == "handler")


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
