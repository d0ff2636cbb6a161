"""However a program wraps its work, its exception reaches the others, and everything ends."""

import sys

import pytest
import torch
from monitor.matrix import ended, last_words, script, side_by_side, with_job

WORK = """
    def work():
        model = rw.ddp(torch.nn.Linear(2, 2))
        rw.barrier()
        if rw.rank() == 1:
            raise ValueError("bad batch")
        model(torch.ones(2)).sum().backward()
"""
WRAPPINGS = {
    "with": """
        with rw.init():
            work()
    """,
    "finally shutdown": """
        rw.init()
        try:
            work()
        finally:
            rw.shutdown()
    """,
    "finally destroy": """
        rw.init()
        try:
            work()
        finally:
            dist.destroy_process_group()
    """,
    "its own excepthook": """
        rw.init()
        sys.excepthook = sys.__excepthook__
        work()
    """,
}

started, job = side_by_side(lambda jobs, name: jobs.start_ranks(script(WORK, WRAPPINGS[name]), 2))


@pytest.mark.parametrize("name", WRAPPINGS)
def test_an_exception_ends_both_ranks(job, name):
    survivor, culprit = job
    assert [rank.wait().returncode for rank in job] == [1, 1], job
    assert "Traceback" in culprit.stderr
    assert last_words(culprit).endswith("ValueError: bad batch"), job
    assert f"pid {culprit.pid}) raised ValueError: bad batch" in survivor.stderr, job


@with_job(
    2,
    """
    import threading, weakref
    weakref.finalize(os, lambda: print(dist.is_initialized(), threading.active_count()))  # It runs after ours.
    rw.init()
    if child := os.fork():
        os.waitpid(child, 0)
        dist.barrier()
    """,
)
def test_a_clean_exit_tears_down_but_not_in_a_forked_child(job):
    ranks = ended(job)
    assert [(rank.returncode, rank.stdout, rank.stderr) for rank in ranks] == [(0, "True 1\nFalse 1\n", "")] * 2


@pytest.mark.slow
@with_job(
    2,
    """
    rw.init()
    until("joined") if rw.rank() == 1 else open("joined", "w").close()
    if rw.rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        try:
            rw.barrier()
        except rw.PeerError as error:
            print(error.ranks, error.recoverable, "cannot run" in str(error))
    """,
)
def test_after_a_death_every_call_raises_and_the_program_can_save(job):
    survivor, _ = ended(job)
    assert (survivor.returncode, survivor.stdout, survivor.stderr) == (0, "(1,) False False\n(1,) False True\n", "")


@with_job(
    3,
    """
    rw.init(stall_warning=1)
    pair = dist.new_group([0, 1])
    rw.barrier()
    if rw.rank() == 2:
        raise ValueError
    until("never") if rw.rank() == 1 else rw.barrier(group=pair)
    """,
)
def test_a_failure_elsewhere_does_not_hide_a_stall(job):
    job[0].wait_for("for rank 1 (")


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the flight recorder is off by default")
@with_job(
    2,
    """
    from rankwise import runtime
    from rankwise.monitor import times
    from rankwise.monitor import torch_probe
    break_gloo = torch_probe.break_gloo

    def break_and_hold_the_monitor(*arguments):
        is_broken = break_gloo(*arguments)
        until("looked")
        return is_broken

    patch(torch_probe, "break_gloo", break_and_hold_the_monitor)
    patch(times, "LINGER", 100)  # Rank 1 keeps its connections open.
    if rw.init().rank == 0:
        try:
            dist.barrier()
        except RuntimeError:
            print(*runtime.current().activity.first_failure.ranks, *runtime.current().activity.fresh_failure.ranks)
        finally:
            open("looked", "w").close()
    """,
)
def test_an_interrupted_rank_knows_the_cause_as_soon_as_it_wakes(job):
    """Or it would leave as if all were well, and race the culprit to the launcher."""
    survivor, _ = ended(job)
    assert survivor.stdout == "1 1\n", survivor


@with_job(
    2,
    """
    rw.init(stall_warning=0)
    until("joined") if rw.rank() == 1 else open("joined", "w").close()
    os.kill(os.getpid(), signal.SIGKILL) if rw.rank() == 1 else rw.barrier()
    """,
)
def test_with_the_monitor_off_a_death_is_still_an_error(job):
    survivor, _ = ended(job)
    assert survivor.returncode == 1
    assert last_words(survivor).endswith("cannot finish: rank 1 closed its connection."), survivor


@with_job(
    2,
    """
    import ctypes
    rw.init()
    rw.barrier() if rw.is_main() else ctypes.pythonapi.PyRun_SimpleString(b"import absent_module")
    """,
)
def test_an_error_that_c_code_has_printed_in_the_main_module_is_not_the_ranks_end(job):
    first, _ = ended(job)
    assert "has left the job at\n" in last_words(first), first


@pytest.mark.slow
def test_torchrun_names_the_culprit(jobs):
    slow_exit = """
        import weakref, rankwise.lifecycle.stop
        patch(rankwise.lifecycle.stop, "_HEAD_START", 100)  # On a busy machine, Python itself takes seconds to exit.
        weakref.finalize(sys, time.sleep, 3 * int(os.environ["RANK"]))
    """
    work = """
        if rw.init().rank == 1:
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
    """
    path = jobs.script(script(slow_exit, work))
    torchrun = jobs.command(["torchrun", "--nproc-per-node=2", "--master-port", jobs.free_port(), path]).wait(120)
    assert torchrun.returncode == 1
    assert "[rank1]: ValueError: bad batch" in torchrun.stderr
    assert "rank      : 1 " in torchrun.stderr.partition("Root Cause")[2], torchrun
    assert "Connection closed" not in torchrun.stderr


def test_torch_multiprocessing_names_the_culprit(jobs):
    source = script(
        WORK,
        """
        def main(rank):
            import rankwise.lifecycle.stop
            signal.signal(signal.SIGTERM, lambda *_: touch("terminated"))  # The survivor must live to speak.
            patch(rankwise.lifecycle.stop, "let_culprit_exit_first", lambda: until("terminated"))
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            rw.init()
            work()

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """,
    )
    parent = jobs.start(source, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}).wait()
    assert "Process 1 terminated with the following error" in parent.stderr, parent
    if sys.version_info < (3, 12):  # Later ones have dropped the exception by the time the rank leaves.
        assert ") raised ValueError: bad batch" in parent.stderr, parent
