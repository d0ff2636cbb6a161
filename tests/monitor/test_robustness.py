"""The monitor under conditions that could turn it against the job."""

import signal
import sys
import time
from pathlib import Path

import pytest
from monitor.matrix import ended, script, side_by_side, thorough, with_job

from rankwise import stacks

pytestmark = pytest.mark.slow
started, job = side_by_side()


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="collections no longer start inside C calls")
def test_looking_at_the_threads_never_starts_a_collection(jobs):
    """One that frees a `threading.local` there deadlocks, so this looks often, and collects very often."""
    source = script("""
        import gc, threading
        from rankwise.monitor.threads import describe_threads, sample_threads

        class Cycle:
            def __init__(self):
                self.own, self.local = self, threading.local()

        def drop_cycles():
            while True:
                Cycle()

        for _ in range(8):
            threading.Thread(target=drop_cycles, daemon=True).start()
        gc.set_threshold(1)
        sys.setswitchinterval(1e-5)
        for _ in range(1500):
            samples = sample_threads(None)
            describe_threads(samples, dict.fromkeys(samples, 0), with_exceptions=True)
        print(gc.isenabled(), gc.get_threshold()[0], flush=True)
        os._exit(0)
    """)
    process = jobs.start(source).wait()
    assert process.stdout == "True 1\n", process


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the collector is never paused")
def test_a_child_that_is_forked_while_the_collector_is_paused_collects(jobs):
    source = script("""
        import gc
        from rankwise import stacks
        def threshold_in_a_child():
            if not os.fork():
                print(gc.get_threshold()[0], flush=True)
                os._exit(0)
            os.wait()
        gc.set_threshold(123)
        threshold_in_a_child()
        with stacks._collector_paused():
            threshold_in_a_child()
        gc.set_threshold(0)
        threshold_in_a_child()
    """)
    assert jobs.start(source).wait().stdout == "123\n123\n0\n"


def test_a_timeout_that_has_interrupted_nothing_is_not_the_cause_of_a_later_failure(jobs):
    source = script("""
        from unittest import mock
        from rankwise.comm.communicator import Communicator
        rw.init(stall_warning=0)
        with mock.patch.object(Communicator, "interrupt", lambda *_: touch("timed out")):
            rw.is_main() or until("timed out")
            rw.barrier(timeout=0.1)
        rw.barrier() if rw.is_main() else os._exit(0)
    """)
    assert "cannot finish: rank 1 closed its connection" in jobs.run_ranks(source, 2)[0].stderr


@pytest.mark.parametrize("size", [thorough(2), 3])
def test_a_first_call_that_was_given_up_leaves_no_thread_that_could_wake_at_exit(jobs, size):
    """Such a thread would abort the process. At three ranks, one stays asleep for good in a store of our own."""
    source = script("""
        import contextlib
        rw.init()
        connected, group = dist.new_group([0, 1]), dist.new_group([0, 1])
        rw.rank() < 2 and rw.barrier(group=connected)

        class Slow:
            def __del__(self, open=open, sleep=time.sleep):
                open("finalizing", "w")
                sleep(2)

        if rw.is_main():
            with contextlib.suppress(rw.PeerError):
                rw.barrier(group=group, timeout=1)
            rw.shutdown()
            keep = Slow()
        else:
            until("finalizing")
            os._exit(0)
    """)
    assert jobs.run_ranks(source, size)[0].returncode == 0


@pytest.mark.parametrize("stall_warning", [thorough(0), 60])
def test_time_spent_suspended_does_not_count(jobs, stall_warning):
    source = script(f"""
        rw.init(stall_warning={stall_warning})
        print("joined", flush=True)
        if rw.rank() == 1:
            until("go")
        rw.barrier(timeout=5)
    """)
    ranks = [rank.wait_for("joined") for rank in jobs.start_ranks(source, 2)]
    for number, pause in (signal.SIGSTOP, 7), (signal.SIGCONT, 1):
        for rank in ranks:
            rank.signal(number)
        time.sleep(pause)
    (jobs.folder / "go").touch()
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * 2


def test_a_groups_own_short_timeout_ends_only_that_group(jobs):
    source = script("""
        from datetime import timedelta
        rw.init(stall_warning=0)
        group = dist.new_group(timeout=timedelta(seconds=3))
        rw.barrier(group=group)
        if rw.is_main():
            try:
                rw.barrier(group=group)
            except rw.PeerError as error:
                print(str(error).partition(" timed out: ")[2])
        print(rw.all_reduce(1))
    """)
    assert [rank.stdout for rank in jobs.run_ranks(source, 2)] == [
        "rank 1 did not answer within 3 s; it may have been waiting for another rank.\n2\n",
        "2\n",
    ]


@pytest.mark.parametrize(
    "broken", ["probe.Probe.sample", thorough("coordinator.Coordinator.tick"), thorough("probe.Probe.failed_call")]
)
def test_a_monitor_that_fails_says_so_once_and_the_job_goes_on(jobs, broken):
    source = script(f"""
        import threading
        from rankwise.monitor import coordinator, probe
        rw.init()
        rw.barrier()
        if rw.is_main():
            {broken} = lambda *given, **more: 1 / 0
            sys.excepthook(RuntimeError, RuntimeError("[gloo/transport/pair.cc:1] an error"), None)
            while "rankwise-monitor" in [thread.name for thread in threading.enumerate()]:
                time.sleep(0.02)
        print(rw.all_reduce(1))
    """)
    first, second = jobs.run_ranks(source, 2)
    assert [(rank.returncode, rank.stdout) for rank in (first, second)] == [(0, "2\n")] * 2
    assert second.stderr == ""
    assert first.stderr.count("rankwise: the monitor of rank 0 has failed, and is off (ZeroDivisionError") == 1
    assert "an error" in first.stderr
    assert "Traceback" not in first.stderr


@with_job(
    2,
    """
    import resource, socket
    rw.init()
    rw.all_reduce(1)
    for heartbeat in rw.runtime.current().activity.monitor._heartbeats:  # They cannot reconnect now.
        connection = heartbeat._link.socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        connection.shutdown(socket.SHUT_RDWR)
    before = time.process_time()
    time.sleep(2)
    print(rw.all_reduce(1), time.process_time() - before < 1)
    raise ValueError("the user's")
    """,
)
def test_with_no_free_file_descriptor_there_is_one_traceback(job):
    for rank in ended(job):
        shown, _, later = rank.stderr.partition("ValueError: the user's\n")
        assert (rank.returncode, rank.stdout, shown.count("Traceback")) == (1, "2 True\n", 1), rank
        assert "src/rankwise" not in later, rank  # torch 2.6's own exit handlers fail.
        assert "rankwise:" not in later, rank


@with_job(
    2,
    """
    rw.init()
    dist.destroy_process_group = signal.pause
    raise ValueError("the user's")
    """,
)
def test_only_torchs_own_teardown_has_a_limit(job):
    for rank in ended(job):
        assert rank.returncode == 1
        assert rank.stderr.endswith(
            "the user's\nrankwise: torch has not closed its groups within 10 s, so they are left open.\n"
        )


def test_a_script_beside_the_package_is_the_users():
    beside = str(Path(stacks.__file__).parents[1] / "train.py")
    assert stacks.site([(beside, 7, "main"), (stacks.__file__, 1, "call_site")]) == "train.py:7"
