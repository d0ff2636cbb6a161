"""An interruption needs proof. The decisions for rank 0 of three, on described states."""

from dataclasses import replace

import pytest
from monitor.described import BACKWARD, BARRIER, BROADCAST, ON_NCCL, job, state

from rankwise.errors import Cause
from rankwise.monitor.policy import decide
from rankwise.monitor.protocol import Ending

LEFT = state(2, ending=Ending("left"))
RAISED = state(2, ending=Ending("raised", "MemoryError"))
VANISHED = state(2, ending=Ending("vanished"), started={})
DONE = {"job": 8, "0": 51}
LATE = state(1)

NOTHING, BREAK = None, ("interrupt", True, None)
BREAK_IF_IT_HANGS_ON_RANK_2 = "interrupt", True, [2]
SAY, SUSPECT = ("announce", True, None), ("announce", False, None)

CASES = {
    "left without making the call": (BARRIER, [LEFT], BREAK),
    "raised without making torch's call": (BROADCAST, [RAISED, LATE], BREAK),
    "gave the group up": (BARRIER, [state(2, failures={"job": Cause("why", [2])})], BREAK),
    "gave another group up": (BARRIER, [state(2, failures={"0": Cause("why", [2])})], NOTHING),
    "left after making the call": (BROADCAST, [replace(LEFT, started=DONE)], NOTHING),
    "is no member": (replace(BARRIER, members=[0, 1]), [RAISED, LATE], NOTHING),
    "is only silent": (BARRIER, [state(2, silent=10_000)], NOTHING),
    "the call is young": (replace(BARRIER, seconds=0.2), [LEFT], NOTHING),
    "vanished, and cannot have finished before a late rank": (BACKWARD, [VANISHED, LATE], BREAK),
    "vanished, and may have done its part": (BROADCAST, [VANISHED, LATE], NOTHING),
    "destroyed the group, maybe after the call": (BROADCAST, [replace(LEFT, started={}), LATE], NOTHING),
    "vanished, and another is stopped in the call": (BACKWARD, [VANISHED, state(1, BACKWARD, silent=5)], NOTHING),
    "vanished, and all others are in the call": (BACKWARD, [VANISHED], BREAK_IF_IT_HANGS_ON_RANK_2),
    "left rankwise, whose call it is": (BARRIER, [state(2, ending=Ending("left", has_left="rankwise"))], BREAK),
    "left rankwise, but not torch": (BACKWARD, [state(2, ending=Ending("left", has_left="rankwise"))], NOTHING),
    "raised, but its threads still run": (BARRIER, [state(2, ending=Ending("raised", has_left="nothing"))], SUSPECT),
    "nccl, inside a call": (replace(ON_NCCL, certainty="waits"), [RAISED], SAY),
    "nccl, on any line": (ON_NCCL, [RAISED], SUSPECT),
    "nccl, vanished": (ON_NCCL, [VANISHED], SUSPECT),
    "nccl, finished": (ON_NCCL, [replace(LEFT, started=DONE)], NOTHING),
    "nccl, finished and destroyed its group": (ON_NCCL, [replace(LEFT, started={})], NOTHING),
}


def decision_for_rank_0(snapshot):
    return next((decision for rank, _, decision in decide(snapshot, 120) if rank == 0), None)


@pytest.mark.parametrize("name", CASES)
def test_rank_2(name):
    operation, others, expected = CASES[name]
    decision = decision_for_rank_0(job(3, operation, *others))
    assert (decision and (decision.action, decision.is_sure, decision.peers)) == expected
    assert decision is None or list(decision.cause.ranks) == [2]


def test_a_large_transfer_gets_time_to_finish():
    small, large = (decision_for_rank_0(job(3, replace(BROADCAST, elements=n), VANISHED)) for n in (10, 10**9))
    assert (round(small.delay), round(large.delay)) == (1, 201)


def test_nobody_is_named_while_a_lost_connection_is_being_checked():
    failed = replace(BARRIER, error="closed")
    assert decision_for_rank_0(job(3, failed, state(1, silent=1), LEFT, disconnected={1})) is None
    assert decision_for_rank_0(job(3, failed, replace(VANISHED, rank=1), LEFT)).cause.ranks == (1,)


def test_a_rank_that_did_its_part_is_not_named_in_place_of_one_that_did_not():
    failed = replace(BROADCAST, error="closed")
    assert decision_for_rank_0(job(3, failed, replace(VANISHED, rank=1), RAISED)).cause.ranks == (2,)


def test_a_timeout_explains_the_connections_that_it_closes():
    snapshot = job(3, replace(BARRIER, error="closed"), state(1, replace(BARRIER, error="timeout")), state(2))
    (text,) = {decision.cause.text for _, _, decision in decide(snapshot, 600)}
    assert text.startswith('ranks 0-1 have waited 120 s in barrier("epoch") at train.py:88 for rank 2 (')
