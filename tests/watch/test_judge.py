"""What the judge says and sends, on real sockets."""

import contextlib
import socket
from types import SimpleNamespace

import pytest
from watch.traffic import Bench, traffic_per_beat, training

from rankwise.watch import judge
from rankwise.watch.state import Ending, Wait
from rankwise.watch.watcher import beat_interval

SIZE = 300


@pytest.fixture
def bench():
    with contextlib.closing(Bench(SIZE)) as bench:
        yield bench


@pytest.fixture
def reports_at(monkeypatch, capsys):
    """Ranks 0 to 2 of a small job beat and answer the poll, at a time of the test's choosing."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(judge, "time", clock)
    monkeypatch.setattr("watch.traffic.time", clock)

    def reports_at(now, states):
        clock.monotonic = lambda: now
        for _ in range(2):
            bench.beat(states[:3])
        return capsys.readouterr().err

    with contextlib.closing(Bench(3)) as bench:
        yield reports_at


def stalled(seconds, late=2, kind="ours", serial=0):
    wait = Wait(kind, "barrier", "train.py:88", seconds, serial, group="job", number=1001)
    return [training(rank, wait=None if rank == late else wait) for rank in range(SIZE)]


@pytest.mark.parametrize("size", [2, 30, SIZE])
def test_a_beat_is_one_small_message_for_each_rank(size):
    traffic = traffic_per_beat(size)
    assert traffic.messages == size
    assert traffic.bytes < 350 * size


def test_large_jobs_beat_less_often():
    assert [beat_interval(size, 120) for size in (2, 400, 4000)] == [1, 1, 10]


def test_a_report_costs_one_poll_and_one_answer_for_each_rank(bench, capsys):
    assert bench.beat(stalled(120)).messages == 2 * SIZE
    assert bench.beat(stalled(121)).messages == SIZE
    assert capsys.readouterr().err.count("rankwise: ranks 0-1, 3-299 have waited 121 s") == 1


@pytest.mark.parametrize(("kind", "relayed"), [("left", 0), ("raised", SIZE)])
def test_when_all_ranks_end_only_the_first_failure_is_passed_on(bench, kind, relayed):
    assert bench.beat(training(rank, ending=Ending(kind)) for rank in range(SIZE)).messages == SIZE + relayed


def test_beats_that_piled_up_are_no_grounds_for_a_report(bench, capsys):
    bench.beat(stalled(120) + stalled(121))
    bench.beat(map(training, range(SIZE)))
    assert (bench.judge.inquiry, capsys.readouterr().err) == (None, "")


def test_reports_back_off_and_say_when_the_job_moves(reports_at):
    assert [now for now in range(60, 1021, 60) if reports_at(now, stalled(now))] == [120, 240, 480, 960]
    assert reports_at(1020, stalled(0, serial=1)) == "rankwise: the job moves again, after 1020 s.\n"


def test_a_long_wait_on_purpose_does_not_delay_the_next_report(reports_at):
    assert "have waited 3000 s" in reports_at(100, stalled(3000, kind="patient"))
    assert reports_at(101, stalled(0, serial=1)) == ""
    assert "have waited 120 s" in reports_at(220, stalled(120, serial=1))


def test_a_wait_for_nobody_must_be_seen_twice(reports_at):
    assert reports_at(100, stalled(120, late=None)) == ""
    assert "No rank is late" in reports_at(160, stalled(180, late=None))


def test_a_judge_that_was_frozen_does_not_repeat_the_other(reports_at):
    assert [now for now in (500, 560, 620) if reports_at(now, stalled(now))] == [620]


@pytest.mark.parametrize("line", [b"GET / HTTP/1.1", b"[]", b"\xff", b'{"token": "another job", "state": {}}'])
def test_a_stranger_is_dropped(bench, line):
    with socket.create_connection(bench.address, 30) as stranger:
        stranger.sendall(line + b"\n")
        bench.settle(quiet=0.05)
        assert stranger.recv(1) == b""
    assert bench.judge.ended == {}
