"""Who is slow, from the times of described jobs."""

import random

import pytest
from monitor.matrix import thorough

from rankwise.monitor.protocol import StepTime
from rankwise.monitor.stragglers import Tracker, compare, extra_line

THRESHOLD = 120


def follow(
    extra, size=4, seconds=1200, step_seconds=1.0, noise=0.01, seed=0, per_host=2, lines=lambda rank, chance: ""
):
    """The tracker, and its findings by time. `extra(rank, step, random)` is a rank's work beyond 1."""
    tracker, findings, now, chance = Tracker(size, THRESHOLD), {}, 0, random.Random(seed)
    for step in range(int(seconds / step_seconds)):
        work = [step_seconds * (1 + extra(rank, step) + chance.gauss(0, noise)) for rank in range(size)]
        took = max(work) + 0.02 * step_seconds
        for rank, own in enumerate(work):
            tracker.add(rank, f"gpu-{rank // per_host}", [StepTime(step, 1, took, took - own)], lines(rank, chance))
        now += took
        if finding := tracker.review(now):
            findings[now] = finding.slow
    return tracker, findings


@pytest.mark.parametrize("size", [2, 4, 64])
def test_a_slow_rank_is_found_once_with_its_cost(size):
    tracker, findings = follow(lambda rank, step: 0.3 * (rank == 1), size)
    ((when, slow),) = findings.items()
    assert (slow.rank, slow.share_of_steps, tracker.balance().rank) == (1, 1, 1)
    assert slow.cost == pytest.approx(0.3 / 1.32, abs=0.03)
    assert THRESHOLD <= when <= 1.5 * THRESHOLD


def test_a_rank_that_becomes_slow_is_measured_from_then_on():
    ((when, slow),) = follow(lambda rank, step: 0.3 * (rank == 1 and step >= 300))[1].items()
    assert (when >= 300 + THRESHOLD, slow.cost) == (True, pytest.approx(0.3 / 1.32, abs=0.02))


def test_a_slow_host_is_one_finding():
    tracker, findings = follow(lambda rank, step: 0.3 * (rank // 8 == 2), size=32, per_host=8)
    (slow,) = findings.values()
    assert (slow.host, slow.rank, tracker.ranks_of(slow)) == ("gpu-2", None, set(range(16, 24)))


def test_a_rank_that_is_late_in_every_tenth_step_is_found():
    (slow,) = follow(lambda rank, step: 3 * (rank == 2 and step % 10 == 0))[1].values()
    assert (slow.rank, slow.cost) == (2, pytest.approx(0.23, abs=0.03))


@pytest.mark.parametrize(
    "extra",
    [
        lambda rank, step: 0,
        lambda rank, step: 0.08 * (rank == 1),
        lambda rank, step: 1.0 * (rank == 1 and 100 < step < 140),
        lambda rank, step: 100 * (rank == 0 and step % 200 == 0),
    ],
    ids=["even", "a little slow", "slow for a while", "a few long steps"],
)
def test_nobody_is_named(extra):
    assert follow(extra)[1] == {}


@pytest.mark.parametrize(("size", "step_seconds"), [(2, 0.5), thorough(2, 30), thorough(8, 5)])
def test_uneven_work_blames_nobody_in_a_week(size, step_seconds):
    lengths = random.Random(size)
    tracker, findings = follow(lambda *_: lengths.random(), size, 20_000 * step_seconds, step_seconds)
    assert (findings, tracker.balance().host) == ({}, "")


@pytest.mark.parametrize("size", [9, thorough(10), thorough(12)])
def test_a_host_is_not_blamed_for_having_more_ranks(size):
    lengths = random.Random(size)
    assert follow(lambda *_: lengths.random(), size, seconds=5000, per_host=8)[1] == {}


def test_two_slow_ranks_on_two_hosts_are_uneven_work():
    found = follow(lambda rank, step: {1: 0.3, 2: 0.27}.get(rank, 0))[0].balance()
    assert (found.host, found.cost > 0.1) == ("", True)


def test_even_work_has_nothing_to_show():
    assert follow(lambda rank, step: 0)[0].balance() is None


def test_ranks_that_have_not_made_the_same_waits_are_not_compared():
    hosts = {0: "a", 1: "b"}
    assert compare({0: StepTime(5, 1, 1, 0), 1: StepTime(5, 2, 1, 0.5)}, hosts) is None
    assert compare({0: StepTime(5, 2, 1, 0), 1: StepTime(5, 2, 1, 0.5)}, hosts).rank == 0


def test_steps_that_one_rank_never_sends_do_not_pile_up():
    tracker = Tracker(2, THRESHOLD)
    tracker.add(0, "a", [StepTime(step, 1, 1, 0) for step in range(10_000)], "")
    assert len(tracker._incomplete) <= 512


def test_the_line_is_the_one_with_the_most_extra_time_if_that_is_beyond_chance():
    usual = {"train.py:9": 950, "data.py:5": 50}
    assert extra_line({"train.py:9": 740, "data.py:5": 260}, usual, 0.23) == "data.py:5"
    assert extra_line({"train.py:9": 920, "data.py:5": 80}, usual, 0.23) == ""
    assert extra_line({"train.py:9": 8, "data.py:5": 2}, usual, 0.23) == ""


@pytest.mark.parametrize("size", [2, 8])
def test_one_heartbeat_a_second_is_enough_to_find_the_line(size):
    def lines(rank, chance):
        shares = {"data.py:5": 0.3 * (rank == 1) + 0.02, "model.py:7": 0.3, "train.py:9": 0.7 + 0.3 * (rank != 1)}
        return chance.choices([*shares], shares.values())[0]

    jobs = (follow(lambda rank, step: 0.3 * (rank == 1), size, 200, seed=seed, lines=lines) for seed in range(20))
    assert [slow.line for _, findings in jobs for slow in findings.values()] == ["data.py:5"] * 20
