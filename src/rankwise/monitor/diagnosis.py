"""Who waits for whom, and which waits can never end. Pure functions of a snapshot."""

import enum
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rankwise.activity import Operation
from rankwise.errors import Cause
from rankwise.monitor.protocol import RankState, Snapshot, Thread


class Waiter(NamedTuple):
    rank: int
    operation: Operation


class Stall(NamedTuple):
    """Ranks that wait in the same call at the same line."""

    ranks: Sequence[int]
    operation: Operation
    """The call of the rank that has waited longest."""
    late: Mapping[int, str]
    """The ranks that they wait for, each with the group in which it is late."""
    is_indirect: bool = False
    """Whether they wait through other ranks, which wait themselves."""
    circle: Sequence[Operation] = ()
    """The calls that lead back to this one, if every rank that they wait for waits itself."""


class Evidence(enum.IntEnum):
    """How sure it is that a call cannot finish."""

    POSSIBLE = 1
    """A member has ended, or is about to. It may have done its part, and the wait may be for another."""
    ONLY_EXPLANATION = 2
    """A member has ended, and every other has made the call. The transfer may only be slow."""
    PROOF = 3
    """A member has ended, or has given the group up, and has not made the call."""


class Obstacle(NamedTuple):
    evidence: Evidence
    members: Sequence[RankState]
    """The members that have ended, earliest first."""
    cause: Cause | None = None
    """What a member that has given the group up says of it."""


def waits(snapshot: Snapshot) -> Iterator[Waiter]:
    """The operations of the ranks that still run and answer."""
    for rank, state in sorted(snapshot.states.items()):
        if not state.silent and not state.has_ended:
            yield from (Waiter(rank, operation) for operation in state.operations)


def group_waits(found: Iterable[Waiter], key: Callable[[Operation], Hashable]) -> list[list[Waiter]]:
    """Those with the same key together, in order of first appearance."""
    groups: dict[Hashable, list[Waiter]] = {}
    for wait in found:
        groups.setdefault(key(wait.operation), []).append(wait)
    return list(groups.values())


def longest_of(found: Iterable[Waiter]) -> Operation:
    return max((wait.operation for wait in found), key=lambda operation: operation.seconds)


def seconds_without_progress(snapshot: Snapshot) -> float:
    """Since any rank that still runs has started a collective or ended a step."""
    return min((state.idle + state.silent for state in snapshot.states.values() if not state.has_ended), default=0)


def call_key(operation: Operation) -> Hashable:
    """Equal for the ranks' parts of one call, whatever each calls it."""
    members = None if operation.number or operation.members is None else tuple(operation.members)
    return operation.group, operation.number, members, operation.is_certain


def members_of(operation: Operation, snapshot: Snapshot) -> Sequence[int]:
    return range(snapshot.size) if operation.members is None else operation.members


def has_made(state: RankState | None, operation: Operation) -> bool | None:
    """Whether a member has started its part of the call. None if there are no current facts."""
    if state is None or state.silent:
        return None
    if state.ending and state.ending.kind == "vanished":
        return None
    if state.has_ended and not _has_left(state, operation):
        return None
    if not operation.number:
        return None if state.has_ended else call_key(operation) in map(call_key, state.operations)
    # A torch group that has no count may have been destroyed, after the call.
    count = state.started.get(operation.group, 0 if operation.owner == "rankwise" else None)
    return None if count is None else count >= operation.number


def find_obstacle(operation: Operation, snapshot: Snapshot) -> Obstacle | None:
    """What speaks for the call never finishing."""
    states = {rank: snapshot.states.get(rank) for rank in members_of(operation, snapshot)}
    for state in filter(None, states.values()):
        if operation.group in state.failures:
            return Obstacle(Evidence.PROOF, [state], state.failures[operation.group])

    ending = [snapshot.states[rank] for rank in snapshot.endings if rank in states]
    ended = [state for state in ending if _has_left(state, operation)]
    missing = [state for state in ended if has_made(state, operation) is False]
    unaccounted = [state for state in ended if _may_be_missing(state, operation)]
    made_by_living = [has_made(state, operation) for state in states.values() if not (state and state.has_ended)]

    has_late_member = False in made_by_living
    surely_lacks_a_part = missing or (unaccounted and has_late_member)
    if operation.needs_every_member and surely_lacks_a_part:
        return Obstacle(Evidence.PROOF, ended)  # Nobody can have finished it.
    if missing:
        return Obstacle(Evidence.PROOF, missing)
    if not operation.group:  # As after `work.wait()`. Of all that have ended, some may only have finished early.
        unaccounted = _behind(unaccounted, snapshot) or unaccounted
    if unaccounted:
        return Obstacle(Evidence.ONLY_EXPLANATION if all(made_by_living) else Evidence.POSSIBLE, unaccounted)
    if leaving := [state for state in ending if not _has_left(state, operation) and not has_made(state, operation)]:
        return Obstacle(Evidence.POSSIBLE, leaving)
    return None


def find_stalls(snapshot: Snapshot, threshold: float) -> list[Stall]:
    """The waits of `threshold` seconds or more, longest first."""
    blame = Blame(snapshot, threshold)
    stalls = []
    for at_one_line in group_waits(waits(snapshot), lambda each: (call_key(each), each.name, each.site)):
        longest = longest_of(at_one_line)
        # Each rank times its own wait, so one that explains another may have been seen a moment later.
        if longest.is_overdue(threshold / 2) and (longest.is_certain or blame.late_for(longest)):
            stalls.append(blame.stall(sorted({wait.rank for wait in at_one_line}), longest))
    # A rank that others surely wait for is more likely slow than waiting itself.
    awaited = {rank for stall in stalls if stall.operation.surely_waits for rank in stall.late}
    stalls = [stall for stall in stalls if stall.operation.surely_waits or not awaited.issuperset(stall.ranks)]
    overdue = (stall for stall in stalls if stall.operation.is_overdue(threshold))
    return sorted(overdue, key=lambda stall: -stall.operation.seconds)


class Blame:
    """Follows the waits from rank to rank, so that a rank that only waits itself is not blamed."""

    def __init__(self, snapshot: Snapshot, threshold: float) -> None:
        self._snapshot, self._threshold = snapshot, threshold
        self._late: dict[Hashable, list[int]] = {}

    def stall(self, ranks: Sequence[int], operation: Operation) -> Stall:
        direct = dict.fromkeys(self.late_for(operation), operation.group)
        roots: dict[int, str] = {}
        followed, to_follow = {call_key(operation): operation}, [operation]
        while to_follow:
            current = to_follow.pop()
            for rank in self.late_for(current):
                further = self._waits_of(rank, current.group)
                if not further:
                    roots.setdefault(rank, current.group)
                to_follow += [each for each in further if call_key(each) not in followed]
                followed |= {call_key(each): each for each in further}
        if not roots:  # Nobody is late, or the waits form a circle.
            return Stall(ranks, operation, direct, circle=[*followed.values()] if direct else ())
        return Stall(ranks, operation, dict(sorted(roots.items())), is_indirect=not roots.keys() <= direct.keys())

    def late_for(self, operation: Operation) -> list[int]:
        key = call_key(operation)
        if key not in self._late:
            self._late[key] = self._find_late(operation)
        return self._late[key]

    def _find_late(self, operation: Operation) -> list[int]:
        states = self._snapshot.states
        made = {rank: has_made(states.get(rank), operation) for rank in members_of(operation, self._snapshot)}
        unknown = [rank for rank, answer in made.items() if answer is None]
        # A short silence may only be a busy machine, so it counts only if nothing else explains the wait.
        silent = {rank for rank in unknown if rank in states and states[rank].silent >= self._threshold / 2}
        late = [rank for rank, answer in made.items() if answer is False or rank in silent]
        return late if late or not operation.is_certain else unknown

    def _waits_of(self, rank: int, group: str) -> list[Operation]:
        """What keeps the rank from its call on `group`, as far as that is other ranks."""
        state = self._snapshot.states.get(rank)
        if state is None or state.silent or state.has_ended:
            return []
        thread = thread_for(state, group)
        own = (each for each in state.operations if thread and each.thread == thread.id and each.seconds)
        return [operation for operation in own if self.late_for(operation)]


def thread_for(state: RankState, group: str) -> Thread | None:
    """The thread from which the rank's next call on the group is to be expected."""
    working = [thread for thread in state.threads if not thread.is_joining] or state.threads
    last_caller = (thread for thread in working if thread.id == state.callers.get(group))
    return next(last_caller, None) or next(iter(working), None)


def threads_on_one_group(stall: Stall, snapshot: Snapshot) -> dict[int, list[Operation]]:
    """The ranks on which several threads have an unfinished call on the stall's group, with those calls."""
    found = {}
    for rank in members_of(stall.operation, snapshot):
        operations = snapshot.states[rank].operations if rank in snapshot.states else ()
        shared = [
            each for each in operations if each.group == stall.operation.group and each.number and each.is_certain
        ]
        if len({operation.thread for operation in shared}) > 1:
            found[rank] = shared
    return found


def _has_left(state: RankState, operation: Operation) -> bool:
    return state.ending is not None and state.ending.has_left in ("everything", operation.owner)


def _behind(states: Sequence[RankState], snapshot: Snapshot) -> list[RankState]:
    """Those in one of whose groups another rank has started more collectives."""
    most: dict[str, int] = {}
    for state in snapshot.states.values():
        for group, count in state.started.items():
            most[group] = max(count, most.get(group, count))
    return [state for state in states if any(own < most[group] for group, own in state.started.items())]


def _may_be_missing(state: RankState, operation: Operation) -> bool:
    """Of a member that has ended. One that raised may have started the call, and failed in the middle."""
    assert state.ending is not None
    if not operation.is_certain:
        return state.ending.kind == "vanished"
    if state.ending.kind == "left" and operation.can_be_interrupted and not operation.error:
        return False  # If the call still needs it, gloo raises as soon as it has closed its connections.
    return state.ending.kind == "raised" or has_made(state, operation) is None
