"""A group's calls stay in step, or fail on every rank: with signals, threads and notes."""

import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise import runtime
from rankwise.collectives.dispatch import run


class AlarmError(Exception):
    pass


def until_an_alarm(seconds, kind, loop):
    def ring(number, frame):
        raise kind

    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)  # Python drops an exception that is raised in a finalizer.
        loop()
    except kind:
        return
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [AlarmError, KeyboardInterrupt])
def test_a_signal_at_any_moment_leaves_the_group_free(kind):
    draw = random.Random(0)
    rw.any_rank(True)
    for _ in range(5000):
        until_an_alarm(draw.uniform(1e-5, 1e-4), kind, lambda: all(map(rw.any_rank, itertools.count(1))))
        assert runtime.current().activity.running == {}
    assert rw.all_reduce(1) == 1


@pytest.mark.ranks(2, timeout=180)
def test_a_signal_at_any_moment_never_gives_a_wrong_sum():
    draw, communicators = random.Random(0), runtime.current().communicators

    def add_up():
        for turn in itertools.count():
            assert rw.all_reduce(turn, group=group) == 2 * turn

    def add_up_until_an_alarm():
        until_an_alarm(draw.uniform(1e-4, 2e-3), KeyboardInterrupt, add_up)
        rw.barrier(group=group)

    for trial in range(40):
        group = communicators.separate(dist.group.WORLD, f"trial {trial}")
        rw.barrier(group=group)
        with pytest.raises((rw.PeerError, rw.MismatchError)):  # Never a refusal, as if a call still ran.
            add_up_until_an_alarm() if rw.is_main() else add_up()
        assert runtime.current().activity.running == {}
        rw.barrier()


@pytest.mark.ranks(2, 3)
def test_after_a_refusal_on_one_rank_every_call_on_that_group_fails():
    other = dist.new_group()

    class RefusingFlag:
        def __bool__(self):
            if rw.rank() == 1:
                with ThreadPoolExecutor(1) as pool, pytest.raises(rw.RankwiseError, match="another collective runs"):
                    pool.submit(rw.all_reduce, 100).result()
            return True

    assert rw.all_ranks(RefusingFlag())
    for call in (lambda: rw.all_reduce(1), rw.barrier):
        with pytest.raises(rw.MismatchError, match=r"some have skipped a call(.|\n)*rank 1 \S+ +1 refused"):
            call()
    assert rw.all_reduce(1, group=other) == rw.world_size()


@pytest.mark.ranks(2, 3)
def test_a_background_thread_with_its_own_communicator_works_beside_the_loop():
    size, own = rw.world_size(), runtime.current().communicators.separate(dist.group.WORLD, "background")
    model, loop_is_done = rw.ddp(torch.nn.Linear(2, 2)), threading.Event()

    def background():
        if rw.is_main():  # The others are in their call all the while.
            loop_is_done.wait()
        return rw.all_gather(torch.full((50_000,), rw.rank()), group=own).sum().item()

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(background)
        with rw.main_first():
            pass
        for _ in range(5):
            model(torch.ones(2)).sum().backward()
            assert rw.all_reduce(1) == size
        loop_is_done.set()
        assert saving.result() == 50_000 * sum(range(size))


@pytest.mark.ranks(3)
def test_notes_ride_with_the_next_call_only():
    job = runtime.current().communicators.job

    def gathering(call):
        replies = call.agree(b"form", rw.rank())
        return replies.forms, sum(replies.details), call.differing_notes

    def combining(call):
        return (b"form",), call.combine(rw.rank(), int.__add__), call.differing_notes

    for body in (gathering, combining):
        job.add_note("same", 7)
        if rw.rank():
            job.add_note("length", 10 * rw.rank())
        assert run("call", None, body) == ((b"form",), 3, {"length": [None, 10, 20]})
        assert run("call", None, body) == ((b"form",), 3, {})


@pytest.mark.ranks(2)
def test_a_group_that_is_made_again_under_its_old_name_starts_afresh(tmp_path):
    rank = rw.rank()
    rw.shutdown()
    for attempt in range(2):
        dist.init_process_group("gloo", init_method=(tmp_path / str(attempt)).as_uri(), rank=rank, world_size=2)
        assert rw.all_reduce(1) == 2
        with pytest.raises(rw.PeerError):
            rw.barrier(timeout=0.1) if rank else (dist.barrier(), rw.barrier())
        if rank:
            dist.barrier()
        dist.destroy_process_group()
