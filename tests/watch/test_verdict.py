"""The verdict and its words, on 4,096 described ranks."""

import random
from dataclasses import replace

import pytest

from rankwise.watch.report import describe_endings, describe_stalls
from rankwise.watch.state import Ending, State, Wait
from rankwise.watch.verdict import culprits, find_stalls

SIZE = 4096
BARRIER = Wait("ours", 'barrier("epoch")', "train.py:88", 120, group="job", number=8)
BACKWARD = Wait("likely", "backward", "train.py:60", 120)
READING = ("train.py:71 in train_epoch", "data.py:203 in read_shard")


def state(rank, **fields):
    return replace(State(rank, f"gpu-{rank // 8}", 1000 + rank, READING, {"job": 7}, {"0": 50}), **fields)


def report(wait, *others):
    states = {rank: state(rank, wait=wait) for rank in range(SIZE)} | {other.rank: other for other in others}
    stalls = find_stalls(states, SIZE, 120)
    return describe_stalls(stalls, states).text if stalls else None


def test_one_late_rank():
    assert report(BARRIER, state(3)) == (
        'ranks 0-2, 4-4095 have waited 120 s in barrier("epoch") at train.py:88 for rank 3 (gpu-0, pid 1003), '
        "which is at\n  train.py:71 in train_epoch\n  data.py:203 in read_shard"
    )


def test_a_node_that_is_cut_off():
    text = report(BACKWARD, *(state(rank, silent=130) for rank in range(8, 16)))
    assert "for ranks 8-15 (gpu-1), which have not answered for 130 s" in text


def test_a_rank_in_the_same_line_but_a_step_behind_is_the_late_one():
    text = report(BACKWARD, state(9, wait=BACKWARD, issued={"0": 49}))
    assert text.startswith("ranks 0-8, 10-4095 have waited 120 s in backward at train.py:60 for rank 9 ")


def test_a_wait_on_purpose_is_one_line():
    text = report(replace(BARRIER, kind="patient", call="main_first()"), state(0))
    assert text.endswith("for rank 0 (gpu-0, pid 1000), which is at " + " > ".join(READING))


def test_all_in_one_call_blames_nobody():
    assert "No rank is late" in report(BARRIER)


@pytest.mark.parametrize("wait", [None, BACKWARD, replace(BACKWARD, kind="possible"), replace(BARRIER, seconds=119)])
def test_no_stall(wait):
    assert report(wait, state(3)) is None


@pytest.mark.parametrize("seed", range(5))
def test_a_report_fits_a_screen_whatever_the_ranks_do(seed):
    draw = random.Random(seed)
    waits = [None, BARRIER, BACKWARD, replace(BARRIER, group="pair", members=range(64))]
    others = [
        state(
            rank,
            stack=[f"model.py:{draw.randrange(50)} in forward"] * 7,
            wait=(wait := draw.choice(waits)) and replace(wait, site=f"train.py:{draw.randrange(3)}"),
            issued={"0": draw.randrange(49, 51)},
            silent=draw.choice([0, 0, 0, 200]),
        )
        for rank in draw.sample(range(SIZE), 4**seed * 16)
    ]
    lines = report(BARRIER, *others).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 300


def test_only_ranks_that_owe_the_call_are_culprits():
    left = Ending("left")
    ended = [state(1, ending=left), state(2, ending=left, done={"job": 8}), state(3, ending=Ending("killed"))]
    assert culprits(state(0, wait=replace(BARRIER, members=[0, 1, 2])), ended) == ended[:1]
    assert culprits(state(0, wait=BACKWARD), ended) == ended[2:]


def test_the_first_cause_is_shown_and_not_its_echoes():
    raised = [state(rank, ending=Ending("raised", "MemoryError")) for rank in range(100, SIZE)]
    cause = describe_endings([*raised, state(0, ending=Ending("killed"))])
    assert cause.text.splitlines()[0] == "ranks 100-4095 (gpu-12 and 499 more hosts) raised MemoryError at"
    assert cause.ranks == list(range(100, SIZE))
