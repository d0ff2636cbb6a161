"""Who waits for whom, and the words for it, on 4,096 described ranks."""

import random
from dataclasses import replace

import pytest
from monitor.described import BACKWARD, BARRIER, BROADCAST, ON_NCCL, READING, job, state
from monitor.matrix import thorough_except

from rankwise.errors import Cause
from rankwise.monitor.diagnosis import Evidence, Obstacle, find_stalls
from rankwise.monitor.protocol import Ending, Thread
from rankwise.monitor.report import describe_obstacle, describe_stalls

SIZE = 4096
IN_A_PAIR = replace(BARRIER, group="pair", members=[3, 5], number=1, site="train.py:20", seconds=100)


def report(operation, *others):
    snapshot = job(SIZE, operation, *others)
    stalls = find_stalls(snapshot, 120)
    return describe_stalls(stalls, snapshot).text if stalls else None


def blamed(operation, *others):
    snapshot = job(SIZE, operation, *others)
    return set(describe_stalls(find_stalls(snapshot, 120), snapshot).ranks)


def test_one_late_rank():
    assert report(BARRIER, state(3)) == (
        'ranks 0-2, 4-4095 have waited 120 s in barrier("epoch") at train.py:88 for rank 3 (gpu-0, pid 1003), '
        "which is at\n  train.py:71 in train_epoch\n  data.py:203 in read_shard"
    )


def test_a_node_that_is_cut_off():
    text = report(BACKWARD, *(state(rank, silent=130) for rank in range(8, 16)))
    assert "for ranks 8-15 (gpu-1), which have not answered for 130 s" in text


def test_a_short_silence_counts_only_if_nobody_else_is_late():
    assert blamed(BARRIER, state(3), state(9, BARRIER, silent=2)) == {3}
    assert blamed(BARRIER, state(9, BARRIER, silent=2)) == {9}


def test_a_rank_that_only_waits_itself_is_not_blamed():
    assert blamed(BARRIER, state(3, IN_A_PAIR), state(5)) == {5}
    text = report(replace(BARRIER, members=range(4)), state(3, IN_A_PAIR), state(5))
    assert "at train.py:88, through other ranks, for rank 5 (" in text


def test_ranks_that_wait_for_each_other_are_both_named():
    text = report(BARRIER, state(3, replace(IN_A_PAIR, seconds=120)))
    assert 'for rank 3 (gpu-0, pid 1003), which is in barrier("epoch") at' in text
    assert blamed(BARRIER, state(3, replace(IN_A_PAIR, seconds=120))) == {3, 5}


def test_the_stack_is_that_of_the_thread_that_makes_the_calls():
    threads = [Thread(1, ["train.py:9 in <module>"]), Thread(2, ["log.py:1 in upload"]), Thread(3, READING)]
    assert report(BARRIER, state(3, threads=threads, callers={"job": 3})).endswith(READING[-1])
    threads[0] = replace(threads[0], is_joining=True)
    assert report(BARRIER, state(3, threads=threads, callers={"job": 1})).endswith("log.py:1 in upload")


def test_on_nccl_a_rank_in_the_same_line_but_a_step_behind_is_the_late_one():
    text = report(ON_NCCL, state(9, replace(ON_NCCL, number=50)))
    assert text.startswith("ranks 0-8, 10-4095 may have waited 120 s in a torch.distributed call at train.py:60 for ")
    assert blamed(ON_NCCL, state(9, replace(ON_NCCL, number=50))) == {9}


def test_a_slow_rank_with_a_call_under_way_is_not_said_to_wait_just_before_the_others_are_overdue():
    slow = state(3, replace(BROADCAST, certainty="is unfinished"))
    assert report(replace(BARRIER, seconds=119.5), slow) is None
    assert blamed(BARRIER, slow) == {3}


def test_a_wait_on_purpose_is_one_line():
    text = report(replace(BARRIER, on_purpose=True, name="main_first()"), state(0))
    assert text.endswith("for rank 0 (gpu-0, pid 1000), which is at " + " > ".join(READING))


def test_all_in_one_call_blames_nobody_and_claims_no_cause():
    assert report(BARRIER).endswith("No rank is late, and rankwise cannot tell why the call does not finish.")


@pytest.mark.parametrize("operation", [None, ON_NCCL, replace(BARRIER, seconds=119)])
def test_no_stall(operation):
    assert report(operation, state(3, started={"job": 7, "0": 51})) is None


@pytest.mark.parametrize("seed", thorough_except([4], range(5)))
def test_a_report_fits_a_screen_whatever_the_ranks_do(seed):
    draw = random.Random(seed)
    operations = [[], [BARRIER], [BACKWARD], [replace(BARRIER, group="team", members=range(64))]]
    others = [
        state(
            rank,
            *(replace(each, site=f"train.py:{draw.randrange(3)}") for each in draw.choice(operations)),
            threads=[Thread(1, [f"model.py:{draw.randrange(50)} in forward"] * 7)],
            silent=draw.choice([0, 0, 0, 200]),
        )
        for rank in draw.sample(range(SIZE), 4**seed * 16)
    ]
    lines = report(BARRIER, *others).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 300


def test_the_first_cause_is_shown_and_not_its_echoes():
    echo = state(1, ending=Ending("raised", "PeerError", cause=Cause("something else", [7])))
    raised = [state(rank, ending=Ending("raised", "MemoryError", READING)) for rank in range(100, SIZE)]
    cause = describe_obstacle(Obstacle(Evidence.PROOF, [echo, *raised, state(0, ending=Ending("vanished"))]))
    assert cause.text.splitlines()[0] == "ranks 100-4095 (gpu-12 and 499 more hosts) raised MemoryError at"
    assert cause.ranks == tuple(range(100, SIZE))
    assert describe_obstacle(Obstacle(Evidence.PROOF, [echo])) == echo.ending.cause
