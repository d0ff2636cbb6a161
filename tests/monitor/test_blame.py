"""Reports name the rank at fault and its line, and show the user's exception."""

import pytest
import torch
from monitor.matrix import (
    at,
    blamed,
    ended,
    folder_of,
    last_words,
    script,
    side_by_side,
    thorough,
    thorough_except,
    with_job,
)

pytestmark = pytest.mark.slow
# Without gloo's flight recorder, its sends cannot be told from its collectives.
RECORDED = {"TORCH_FR_BUFFER_SIZE": 2000} if torch.__version__ < "2.11" else {}
needs_recorder = pytest.mark.skipif(torch.__version__ < "2.8", reason="gloo has no flight recorder")

SET_UP = """
    import threading
    record_blame(), patient_polls()
    rw.init(stall_warning=3)
    rank, one = rw.rank(), torch.ones(1)
    model = "alone" in sys.argv[1] or rw.ddp(torch.nn.Linear(2, 2))  # Its set-up makes collectives.
    pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]

    def late_on(culprit):
        if rank == culprit:
            until("never")

    def send_to_rank_0():
        for _ in range(3):
            dist.recv(one, 1) if rank == 0 else dist.send(one, 0) if rank == 1 else None

    def in_a_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
"""
# The program, the culprit, and the call that the report must name.
STALLS = {
    "raw, after sends": ("send_to_rank_0(); late_on(0); dist.all_reduce(one)", 0, "torch.distributed.all_reduce"),
    "raw, after sends alone": ("send_to_rank_0(); late_on(0); dist.all_reduce(one)", 0, "torch.distributed.all_reduce"),
    "ddp, after sends": ("send_to_rank_0(); late_on(0); model(torch.ones(2)).sum().backward()", 0, "backward"),
    "raw, in a thread": ("in_a_thread(lambda: (late_on(1), dist.barrier()))", 1, "torch.distributed.barrier"),
    "ours, in a thread": ("in_a_thread(lambda: (late_on(1), rw.barrier()))", 1, "barrier"),
    "asynchronous": ("late_on(2); dist.all_reduce(one, async_op=True).wait()", 2, "an asynchronous all_reduce"),
    "slow, with a call under way": (
        "rank or dist.all_reduce(one, async_op=True); late_on(0); rw.barrier()",
        0,
        "barrier",
    ),
    "a receive": ("late_on(2); dist.recv(one, 2) if rank == 0 else signal.pause()", 2, "torch.distributed.recv"),
    "a new group": ("late_on(1); dist.new_group([0, 1]); signal.pause()", 1, "torch.distributed.new_group"),
    "through another rank": (
        "late_on(2); rank and dist.barrier(pairs[1]); rank < 2 and rw.barrier(group=pairs[0])",
        2,
        "through other ranks, for rank 2",
    ),
    "a group's first call": ("late_on(1); rank < 2 and rw.barrier(group=pairs[0]); signal.pause()", 1, "barrier"),
}
VARIATIONS = {"raw, after sends", "ours, in a thread"}


def start(jobs, name):
    return jobs.start_ranks(script(SET_UP, STALLS[name][0]), 3, name, env=RECORDED)


started, job = side_by_side(start, at_once=5)


@needs_recorder
@pytest.mark.parametrize("name", thorough_except(STALLS.keys() - VARIATIONS, STALLS))
def test_a_stall(job, name):
    _, culprit, call = STALLS[name]
    job[0].wait_for(call).wait_for(f"{at(script(SET_UP), 'until(')} in late_on")
    assert blamed(*job) == {culprit}, job


FINALLY = """
    rw.init(stall_warning=2)
    try:
        if rw.rank() == 1:
            raise ValueError("BAD SAMPLE")
        {work}
    finally:
        rw.barrier()
"""


@with_job(2, FINALLY.format(work="rw.all_reduce(1); os._exit(2)"))
def test_an_exception_is_shown_beside_the_mismatch_that_it_causes(job):
    other, culprit = ended(job)
    assert 'raise ValueError("BAD SAMPLE")' in culprit.stderr
    for rank in (other, culprit):
        assert "MismatchError: ranks disagree on which call to make" in rank.stderr
        assert "handling ValueError: BAD SAMPLE" in rank.stderr


@with_job(2, FINALLY.format(work="os._exit(2)"))
def test_an_exception_is_shown_beside_a_death(job):
    _, culprit = ended(job)
    assert 'raise ValueError("BAD SAMPLE")' in culprit.stderr
    assert last_words(culprit).startswith("PeerError: barrier at")


@with_job(2, FINALLY.format(work="dist.all_reduce(torch.ones(1))"))
def test_an_exception_is_shown_in_the_deadlock_that_it_causes(job):
    job[0].wait_for("which is handling ValueError: BAD SAMPLE, in barrier")


@with_job(
    2,
    """
    record_blame()
    rw.init()
    rw.is_main() or os._exit(2)
    try:
        dist.barrier()
    except RuntimeError as error:
        raise RuntimeError(f"step 17 has failed: {error}") from error
    """,
)
def test_an_exception_that_quotes_torchs_is_shown_as_it_is(job):
    first, _ = ended(job)
    assert "RuntimeError: step 17 has failed" in first.stderr
    assert blamed(first) == {1}


@with_job(
    3,
    """
    record_blame()
    rw.init()
    pair = dist.new_group([0, 1])
    if rw.is_main():
        try:
            rw.barrier(group=pair, timeout=1)
        except rw.PeerError:
            touch("failed")
    until("failed")
    rw.barrier()
    rw.is_main() or rw.barrier()
    """,
)
def test_a_failure_that_a_rank_has_survived_is_not_why_it_leaves(job):
    for rank in ended(job)[1:]:
        assert blamed(rank, kinds=["error"]) == {0}, rank


@with_job(
    2,
    """
    import atexit
    rw.init()
    if rw.rank() == 1:
        atexit.register(until, "uploaded")
        raise ValueError("bad batch")
    rw.barrier()
    """,
)
def test_a_rank_that_has_raised_but_not_exited_is_named_and_waited_for(job):
    waiter, culprit = job
    waiter.wait_for("has not exited yet, but raised ValueError: bad batch")
    assert (waiter.returncode, culprit.returncode) == (None, None)
    (folder_of(job) / "uploaded").touch()
    assert f"pid {culprit.pid}) raised ValueError: bad batch" in last_words(waiter.wait())


@with_job(
    3,
    """
    record_blame()
    rw.init()
    rw.barrier()
    if rw.rank() != 1:
        os.fork() or signal.pause()  # The child keeps gloo's sockets open.
        os.kill(os.getpid(), signal.SIGKILL)
    rw.barrier()
    """,
)
def test_with_both_coordinators_gone_a_death_is_still_named(job):
    assert blamed(ended(job)[1], kinds=["error"]) == {0, 2}


@pytest.mark.parametrize(
    ("set_up", "prefix"),
    [
        thorough("", "rankwise: "),
        ("logging.basicConfig(level=logging.ERROR)", "WARNING:rankwise:"),
        thorough("logging.basicConfig(filename='rank-0.log')", "rankwise: "),
        ("rw.configure_logging(directory='.')", "WARNING rankwise: "),
    ],
)
def test_a_report_reaches_stderr_once_and_the_log_file(jobs, set_up, prefix):
    source = script(f"""
        import logging
        rw.init(stall_warning=1)
        {set_up}
        rw.is_main() or until("go")
        rw.barrier()
    """)
    main, _ = jobs.start_ranks(source, 2)
    main.wait_for("for rank 1")
    (jobs.folder / "go").touch()
    assert main.wait().stderr.count("the job moves again") == main.stderr.count(f"{prefix}the job moves again") == 1
    if "rank-0" in set_up or "directory" in set_up:
        assert (jobs.folder / "rank-0.log").read_text().count("the job moves again") == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [thorough("dist.all_reduce(one)", "rank 0 has waited"), ("model(one).sum().backward()", "may have waited")],
)
def test_without_the_flight_recorder_a_report_says_when_it_is_unsure(jobs, call, words):
    # DDP imports the compiler. In a cold process that can outlast stall_warning, and the slowest rank is then reported.
    source = script(f"""
        import torch._dynamo
        record_blame()
        rw.init(stall_warning=3)
        model, one = rw.ddp(torch.nn.Linear(1, 1)), torch.ones(1)
        if rw.rank() == 1:
            until("never")
        {call}
    """)
    ranks = jobs.start_ranks(source, 2, env={"TORCH_FR_BUFFER_SIZE": 0}, cold=True)
    assert blamed(ranks[0].wait_for(words)) == {1}


@needs_recorder
def test_two_threads_on_one_group_are_named_as_such(jobs):
    """As with async_save beside DDP: the two ranks make the two calls in opposite orders."""
    source = script("""
        import threading
        record_blame(), patient_polls()
        rw.init(stall_warning=3)
        saving = threading.Thread(target=dist.gather_object, args=[1, None if rw.rank() else [0, 0]], name="saver")
        training = threading.Thread(target=dist.all_reduce, args=[torch.ones(1)], name="trainer")
        for count, thread in enumerate([saving, training] if rw.rank() else [training, saving], 1):
            thread.start()
            while dist.group.WORLD._get_sequence_number_for_group() < count:
                time.sleep(0.01)
        saving.join()
    """)
    first = jobs.start_ranks(source, 2, env=RECORDED)[0].wait_for("saver: torch.distributed.gather_object")
    assert "On ranks 0-1, two threads use one group at the same time" in first.stderr
    assert (blamed(first), "cannot tell why" in first.stderr) == (set(), False)
