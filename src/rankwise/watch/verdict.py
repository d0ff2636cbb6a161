"""Who waits for whom: pure functions over the ranks' states."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankwise.messages import ranks_by
from rankwise.watch.state import State, Wait


class Stall(NamedTuple):
    """Ranks that wait in the same call at the same line."""

    ranks: Sequence[int]
    wait: Wait
    """That of the rank that has waited longest."""
    late: Sequence[int]


def find_stalls(states: Mapping[int, State], size: int, threshold: float) -> list[Stall]:
    """The waits of `threshold` seconds or more that other ranks are to blame for, longest first."""
    waits = {rank: s.wait for rank, s in sorted(states.items()) if s.wait and not s.silent and not s.ending}
    stalls = []
    for ranks in ranks_by((rank, (*_call(wait), wait.site)) for rank, wait in waits.items()).values():
        longest = max(ranks, key=lambda rank: waits[rank].seconds)
        wait = waits[longest]
        if wait.seconds < threshold:
            continue
        members = range(size) if wait.members is None else wait.members
        elsewhere = [rank for rank in members if rank not in waits or _call(waits[rank]) != _call(wait)]
        if wait.is_rankwise:
            late = [rank for rank in elsewhere if rank not in states or _owes(states[rank], wait)]
        else:
            ahead = _furthest(states[rank] for rank in ranks)
            late = [rank for rank, other in sorted(states.items()) if _holds_up(other, ahead, wait, threshold)]
            if not late and wait.kind != "raw":
                continue  # A long backward, and nobody is behind.
            late = late or elsewhere
            ranks = sorted(set(ranks) - set(late)) or ranks  # The same line can be reached a step apart.
        stalls.append(Stall(ranks, wait, late))
    return sorted(stalls, key=lambda stall: -stall.wait.seconds)


def culprits(waiter: State, ended: Iterable[State]) -> list[State]:
    """The ended ranks without which the waiter's call cannot finish."""
    wait = waiter.wait
    if wait is None:
        return []
    others = [state for state in ended if state.rank != waiter.rank]
    if wait.is_rankwise:
        members = None if wait.members is None else set(wait.members)
        return [state for state in others if (members is None or state.rank in members) and _owes(state, wait)]
    return [state for state in others if has_failed(state) or is_behind(state, waiter.issued)]


def has_failed(state: State) -> bool:
    return state.ending is not None and state.ending.kind != "left"


def is_behind(state: State, issued: Mapping[str, int]) -> bool:
    return any(count < issued.get(group, 0) for group, count in state.issued.items())


def _call(wait: Wait) -> tuple[str, int, str]:
    # Rankwise calls with one number meet, whatever their names, and then check each other.
    return (wait.group, wait.number, "") if wait.is_rankwise else ("", 0, wait.call)


def _owes(state: State, wait: Wait) -> bool:
    return state.done.get(wait.group, 0) < wait.number


def _furthest(states: Iterable[State]) -> dict[str, int]:
    furthest: dict[str, int] = {}
    for state in states:
        for group, count in state.issued.items():
            furthest[group] = max(count, furthest.get(group, 0))
    return furthest


def _holds_up(other: State, ahead: Mapping[str, int], wait: Wait, threshold: float) -> bool:
    if other.silent:  # Its counts are old. It may also have stopped in the middle of the call.
        return wait.kind == "raw" or other.silent >= threshold / 2
    return is_behind(other, ahead)
