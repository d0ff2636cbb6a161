"""What to do about a diagnosis. Pure functions.

A report needs only suspicion, and says when it is unsure. An interruption needs proof.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwise.activity import Operation
from rankwise.errors import Cause
from rankwise.monitor import diagnosis, overview, report, times
from rankwise.monitor.diagnosis import Evidence, Obstacle
from rankwise.monitor.protocol import Decision, RankState, Snapshot, Thread

_SLOWEST_ELEMENTS_PER_SECOND = 5e6


@dataclass(frozen=True)
class History:
    """What has been reported."""

    quiet_until: float = 0
    waits: Mapping[int, int] = field(default_factory=dict)
    """The serials of those in the last report, by rank."""
    stalled_since: float | None = None
    """None for a wait on purpose."""
    unexplained: Mapping[int, int] = field(default_factory=dict)
    """The waits for which the last poll found no late rank."""

    def has_moved(self, state: RankState) -> bool:
        return state.rank in self.waits and all(each.serial != self.waits[state.rank] for each in state.operations)


def concerns(operation: Operation, troubled: Collection[int]) -> bool:
    """Whether a wait needs a decision. The `troubled` ranks have ended, or have given a group up."""
    if operation.error:
        return True
    members = troubled if operation.members is None else operation.members
    return operation.seconds >= times.SETTLE and any(rank in troubled for rank in members)


def decide(snapshot: Snapshot, threshold: float) -> list[tuple[int, Operation, Decision]]:
    """A decision for each wait that needs one, with the wait's rank."""
    waits = [wait for wait in diagnosis.waits(snapshot) if _may_need_decision(wait.operation)]
    timed_out = {operation.group: operation for _, operation in waits if operation.error == "timeout"}
    decisions = []
    for alike in diagnosis.group_waits(waits, lambda each: (diagnosis.call_key(each), each.error)):
        longest = diagnosis.longest_of(alike)
        if longest.error:
            decision = _answer(longest, timed_out.get(longest.group), snapshot, threshold)
        else:
            decision = _act(longest, snapshot)
        if decision:
            decisions += [(rank, operation, decision) for rank, operation in alike]
    return decisions


def stall_report(snapshot: Snapshot, now: float, threshold: float, history: History) -> tuple[Cause | None, History]:
    """A report, if one is due: after `threshold` seconds, and each time that the wait has doubled.

    A rank in the debugger is reported once.
    """
    if now < history.quiet_until:
        return None, history
    stalls = [stall for stall in diagnosis.find_stalls(snapshot, threshold) if not _will_raise(stall, snapshot)]
    history = replace(history, quiet_until=now + threshold / 2)
    if not stalls:
        return None, history
    longest, ranks = stalls[0].operation, set(stalls[0].ranks)
    key = diagnosis.call_key(longest)
    in_call = ((rank, each) for rank, each in diagnosis.waits(snapshot) if diagnosis.call_key(each) == key)
    waits = {rank: operation.serial for rank, operation in in_call if rank in ranks}
    if not stalls[0].late and waits != history.unexplained:  # The late rank may have come just now.
        return None, replace(history, unexplained=waits)
    late = [snapshot.states.get(rank) for rank in stalls[0].late]
    is_debugged = bool(late) and all(state and state.is_in_debugger for state in late)
    return report.describe_stalls(stalls, snapshot), History(
        quiet_until=math.inf if is_debugged else now + min(longest.seconds, times.LONGEST_PAUSE),
        waits=waits,
        stalled_since=None if longest.on_purpose else now - longest.seconds,
        unexplained=history.unexplained,
    )


def find_deadlock(snapshot: Snapshot, threshold: float) -> diagnosis.Stall | None:
    """Ranks that wait for each other in a circle, in calls without which none of them can go on."""
    circles = (stall for stall in diagnosis.find_stalls(snapshot, threshold) if stall.circle)
    return next(
        (each for each in circles if all(call.blocks and call.seconds >= times.SUSPECT for call in each.circle)), None
    )


def _may_need_decision(operation: Operation) -> bool:
    return bool(operation.error) or operation.seconds >= times.SETTLE


def _act(operation: Operation, snapshot: Snapshot) -> Decision | None:
    """Decides about a call that still waits."""
    obstacle = _confirmed_obstacle(operation, snapshot)
    if obstacle is None:
        return None
    cause = report.describe_obstacle(obstacle)
    if obstacle.evidence is Evidence.POSSIBLE:
        is_exiting = not obstacle.members[0].has_ended
        return Decision("announce", cause, is_sure=False) if is_exiting else None
    if obstacle.evidence is Evidence.PROOF:
        if operation.can_be_interrupted:
            return Decision("interrupt", cause)
        return Decision("announce", cause, is_sure=operation.is_certain)
    if operation.can_be_interrupted:
        # The member may have done its part. If it has not, gloo raises by itself, unless a child of the member keeps
        # its sockets open. So only such a connection is broken, once the rest of the transfer has had its time.
        delay = times.DRAIN + operation.elements / _SLOWEST_ELEMENTS_PER_SECOND
        return Decision("interrupt", cause, peers=[state.rank for state in obstacle.members], delay=delay)
    if operation.seconds >= times.SUSPECT:
        return Decision("announce", cause, is_sure=False)
    return None


def _answer(operation: Operation, timed_out: Operation | None, snapshot: Snapshot, threshold: float) -> Decision | None:
    """For a call that has failed. A rank whose call times out closes its connections, and so fails the others'."""
    obstacle = _confirmed_obstacle(operation, snapshot)
    if obstacle and (obstacle.evidence is Evidence.PROOF or not timed_out):
        return Decision("answer", report.describe_obstacle(obstacle))
    if timed_out is None or not timed_out.group:
        return None
    members = diagnosis.members_of(timed_out, snapshot)
    waiting = [rank for rank in members if diagnosis.has_made(snapshot.states.get(rank), timed_out)]
    stall = diagnosis.Blame(snapshot, min(threshold, timed_out.seconds)).stall(waiting, timed_out)
    return Decision("answer", report.describe_stalls([stall], snapshot))


def _confirmed_obstacle(operation: Operation, snapshot: Snapshot) -> Obstacle | None:
    """While a member may just have died, those that end after it may end only because of that."""
    obstacle = diagnosis.find_obstacle(operation, snapshot)
    if obstacle is None or obstacle.cause:
        return obstacle
    may_have_died = any(rank in snapshot.disconnected for rank in diagnosis.members_of(operation, snapshot))
    return None if may_have_died else obstacle


def _will_raise(stall: diagnosis.Stall, snapshot: Snapshot) -> bool:
    """Whether the ranks are about to raise an error that says the same."""
    operation = stall.operation
    if operation.error or any(rank in snapshot.disconnected for rank in stall.late):
        return True
    obstacle = diagnosis.find_obstacle(operation, snapshot) if operation.can_be_interrupted else None
    return obstacle is not None and obstacle.evidence is Evidence.PROOF


# A job in which nobody waits for anybody, and still nothing happens. Pure.


class Notice(NamedTuple):
    topic: str
    """Each topic gets only one notice."""
    text: str


def notice_of_standstill(snapshot: Snapshot, threshold: float, *, is_first: bool) -> Notice | None:
    """A long computation looks the same, so the notice claims no fault."""
    seconds = diagnosis.seconds_without_progress(snapshot)
    if seconds < threshold or _someone_waits(snapshot, threshold):
        return None
    living = [state for state in snapshot.states.values() if not state.has_ended]
    threads = [thread for state in living if (thread := diagnosis.thread_for(state, ""))]
    is_our_work = any(thread.inside in ("checkpoint", "rankwise") for thread in threads)
    if not threads or (is_our_work and seconds < threshold + times.OWN_WORK):
        return None
    if any(state.is_in_debugger for state in living):
        return None
    places = overview.places_in(snapshot)
    still = min(thread.still for thread in threads)
    if still >= threshold / 2:
        return _all_stand_still(places, threads[0], still) if still >= threshold else None
    if snapshot.size == 1 or len(living) < snapshot.size:  # Nobody is left to communicate with.
        return None
    if not is_first:  # The user knows that this job works for long, and has been shown where.
        return None
    example = f"rank {living[0].rank} is at {_place_of(threads[0])}"
    return Notice("", f"no step or collective for {seconds:.0f} s. The ranks are busy: {example}.")


def _all_stand_still(places: list[overview.Place], first: Thread, seconds: float) -> Notice:
    lead, note = f"no rank has moved for {seconds:.0f} s", "That is fine if this step takes so long."
    lines = overview.describe_places(places, is_stalled=True)
    running = [place for place in places if place.kind != "ended"]
    if len(running) > 1 or running[0].workers:
        return Notice(first.site, "\n".join([f"{lead}. {note}", *lines]))
    who = "all" if len(places) == 1 else "all that still run"
    return Notice(first.site, f"{lead}: {who} are at {_place_of(first)}. {note}")


def _place_of(thread: Thread) -> str:
    return " > ".join(thread.stack[-3:]) or thread.site


def _someone_waits(snapshot: Snapshot, threshold: float) -> bool:
    """Then the stall report says more."""
    is_certain = any(operation.is_certain for _, operation in diagnosis.waits(snapshot))
    return is_certain or bool(diagnosis.find_stalls(snapshot, threshold / 2))
