"""What the coordinator says and sends, on real sockets."""

import contextlib
import socket

import pytest
from monitor.traffic import JOB, Bench, traffic_per_beat, training
from support.processes import eventually

from rankwise.activity import Operation, WaitId
from rankwise.errors import Cause
from rankwise.monitor import times
from rankwise.monitor.protocol import Command, Decision, Ending

SIZE = 300


@pytest.fixture
def bench():
    with contextlib.closing(Bench(SIZE)) as bench:
        yield bench


@pytest.fixture
def small():
    with contextlib.closing(Bench(3)) as bench:
        yield bench


@pytest.fixture
def reports_at(small, capsys):
    """Ranks 0 to 2 beat and answer the poll, at a time of the test's choosing."""

    def reports_at(now, states):
        small.now = now
        for _ in range(2):
            small.beat(states[:3])
        return capsys.readouterr().err

    return reports_at


def stalled(seconds, late=2, serial=0, **fields):
    wait = Operation("barrier", "train.py:88", group=JOB, number=1001, seconds=seconds, serial=serial, **fields)
    return [training(rank) if rank == late else training(rank, 1001, operations=[wait]) for rank in range(SIZE)]


@pytest.fixture(autouse=True)
def _no_other_handler(monkeypatch):
    monkeypatch.setattr("rankwise.messages._LOGGER.propagate", False)


@pytest.mark.parametrize("size", [2, 30, SIZE])
def test_a_beat_is_one_small_message_for_each_rank(size):
    traffic = traffic_per_beat(size)
    assert traffic.messages == size
    assert traffic.bytes < 350 * size


def test_large_jobs_beat_less_often():
    assert [times.beat(size, 120) for size in (2, 400, 4000)] == [1, 1, 10]


def test_a_snapshot_has_every_ranks_last_state(small):
    small.beat([*stalled(7)[:2], training(2, ending=Ending("left"))])
    snapshot = small.coordinator.roster.snapshot()
    assert [len(state.operations) for state in snapshot.states.values()] == [1, 1, 0]
    assert (snapshot.size, snapshot.endings, snapshot.states[1].operations[0].seconds) == (3, [2], 7)


def test_a_report_costs_one_poll_and_one_answer_for_each_rank(bench, capsys):
    assert bench.beat(stalled(120)).messages == 2 * SIZE
    assert bench.beat(stalled(121)).messages == SIZE
    assert capsys.readouterr().err.count("rankwise: ranks 0-1, 3-299 have waited 121 s") == 1


@pytest.mark.parametrize(("kind", "told"), [("left", 1), ("raised", 2)])
def test_when_all_ranks_end_each_is_told_only_of_the_first(bench, kind, told):
    assert bench.beat(training(rank, ending=Ending(kind)) for rank in range(SIZE)).messages == (1 + told) * SIZE


def test_beats_that_piled_up_are_no_grounds_for_a_report(bench, capsys):
    bench.beat(stalled(120) + stalled(121))
    bench.beat(map(training, range(SIZE)))
    assert (bench.coordinator.is_busy, capsys.readouterr().err) == (False, "")


@pytest.mark.slow
def test_a_wait_that_needs_no_decision_is_polled_less_and_less_often(small):
    waiter = small.heard[small.links[0]]
    for seconds in range(1, 100):
        small.now = seconds
        small.beat([*stalled(seconds, late=1)[:2], training(2, 1001, ending=Ending("left"))])
    assert 3 <= sum(bool(message.poll) for message in waiter) <= 7
    assert not any(message.decision for message in waiter)


def test_reports_back_off_and_say_when_the_job_moves(reports_at):
    assert [now for now in range(60, 1021, 60) if reports_at(now, stalled(now))] == [120, 240, 480, 960]
    assert reports_at(1020, stalled(0, serial=1)) == ""
    assert reports_at(1021, stalled(0, serial=2)) == "rankwise: the job moves again, after 1020 s.\n"


def test_a_rank_that_has_only_just_stopped_waiting_is_not_blamed(reports_at):
    assert reports_at(120, stalled(120))
    assert "has waited" not in reports_at(121, [training(0), *stalled(121, late=0, serial=1)[1:]]).replace(
        "have", "has"
    )
    assert "for rank 0" in reports_at(190, stalled(190, late=0, serial=1))


def test_a_wait_that_ends_in_an_error_is_no_recovery(reports_at):
    assert reports_at(120, stalled(120))
    assert reports_at(121, list(map(training, range(3)))) == ""
    assert reports_at(121.1, stalled(0, serial=-1, error="closed")) + reports_at(130, stalled(0, serial=1)) == ""


def test_a_long_wait_on_purpose_does_not_delay_the_next_report(reports_at):
    assert "have waited 3000 s" in reports_at(100, stalled(3000, on_purpose=True))
    assert reports_at(101, stalled(0, serial=1)) == ""
    assert "have waited 120 s" in reports_at(220, stalled(120, serial=1))


def test_a_wait_for_nobody_must_be_seen_twice(reports_at):
    assert reports_at(100, stalled(120, late=None)) == ""
    assert "No rank is late" in reports_at(160, stalled(180, late=None))


def test_a_coordinator_that_was_frozen_does_not_repeat_the_other(small, reports_at):
    small.loop.clock.suspended = 400
    assert [now for now in (100, 160, 220) if reports_at(now, stalled(400 + now))] == [220]


def test_a_command_that_does_not_fit_the_socket_arrives_whole(small):
    command = Command(wait=WaitId(1, JOB, 1), decision=Decision("answer", Cause("x" * 3_000_000)))
    small.coordinator.roster.links[1].socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    small.coordinator.roster.tell([1], command)
    assert small.loop.unsent
    assert eventually(lambda: small.settle() or small.heard[small.links[1]] == [command])


def kinds_over(bench, moments):
    kinds = []
    for bench.now in moments:
        bench.tick()
        ending = bench.coordinator.roster.snapshot().states[2].ending
        kinds.append(ending and ending.kind)
    return kinds


def test_a_lost_connection_is_no_death_while_the_port_accepts(small):
    small.links[2].close()
    assert kinds_over(small, range(20)) == [None] * 20
    assert small.coordinator.roster.snapshot().states[2].silent == 19


def test_a_death_takes_three_seconds_of_refusals_and_can_be_taken_back(small):
    small.ranks_port.close()
    small.links[2].close()
    assert kinds_over(small, [0, 1, 2, 2.9, 3.2, 3.3]) == [None] * 5 + ["vanished"]
    small.connect(2)
    assert kinds_over(small, [4, 10]) == [None, None]


@pytest.mark.parametrize(
    "line",
    [
        b"GET / HTTP/1.1",
        b"[]",
        b"\xff",
        b'{"greeting": {"token": "other", "address": "", "port": 1}, "state": {"rank": 1, "host": "", "pid": 1}}',
        b'{"greeting": {"token": "token", "address": "", "port": 1}, "state": {"rank": "1", "host": "", "pid": 1}}',
    ],
)
def test_a_stranger_is_dropped(small, line):
    before = small.coordinator.roster.snapshot()
    with socket.create_connection(small.address, 30) as stranger:
        stranger.sendall(line + b"\n")
        small.tick()
        assert stranger.recv(1) == b""
    assert small.coordinator.roster.snapshot() == before
