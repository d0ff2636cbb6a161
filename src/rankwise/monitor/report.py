"""A diagnosis in words. Ranks in the same state share a line, so a report fits a screen at any size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankwise.activity import Operation
from rankwise.errors import Cause
from rankwise.messages import NCCL_ADVICE, name_ranks, ranks_by
from rankwise.monitor import diagnosis
from rankwise.monitor.diagnosis import Obstacle, Stall
from rankwise.monitor.protocol import Ending, LoaderWorker, RankState, Snapshot

VANISHED = "killed or crashed, with no Python exception"
WHY_SILENT = "stopped, cut off, or holding the GIL"
_MOST_STALLS = 3
_MOST_STATES = 3
_MOST_LINES_BEFORE_A_STACK = 8


class _Condition(NamedTuple):
    """What a rank does or did."""

    words: str
    """The rest of a sentence, which the stack continues."""
    stack: tuple[str, ...]
    is_waiting: bool = False


def describe_stalls(stalls: Sequence[Stall], snapshot: Snapshot) -> Cause:
    lines: list[str] = []
    shown: set[int] = set()
    for stall in stalls[:_MOST_STALLS]:
        lead = _lead(stall)
        if not stall.late:
            lines.append(f"{lead}. {_without_a_late_rank(stall, snapshot)}")
        elif stall.operation.on_purpose:
            lines.append(f"{lead} for {_describe_late_briefly(stall.late, snapshot)}")
        elif shown and (len(lines) > _MOST_LINES_BEFORE_A_STACK or shown.issuperset(stall.late)):
            lines.append(f"{lead} for {name_ranks(stall.late)}")
        else:
            lines += f"{lead} for {_describe_late(stall.late, snapshot)}".splitlines()
            shown.update(stall.late)
    if others := [rank for stall in stalls[_MOST_STALLS:] for rank in stall.ranks]:
        lines.append(f"Other waits of {name_ranks(others)} are not shown.")
    lines += _shared_group(stalls[0], snapshot) or _deadlock(stalls[0])
    late = sorted({rank for stall in stalls[:_MOST_STALLS] for rank in stall.late})
    ending = _state(late[0], snapshot).ending if len(late) == 1 else None
    return Cause("\n".join(lines), late, muted=ending.muted if ending else "")


def describe_obstacle(obstacle: Obstacle) -> Cause:
    return obstacle.cause or describe_endings(obstacle.members)


def describe_endings(states: Sequence[RankState]) -> Cause:
    """The first rank that ended for a reason of its own, and those that ended in the same way."""
    endings = [(state, state.ending) for state in states if state.ending]

    def most_telling_first(ended: tuple[RankState, Ending]) -> int:
        _, ending = ended
        if ending.cause:  # It has only followed another rank.
            return 1
        return 2 if ending.kind == "left" else 0

    first, ending = min(endings, key=most_telling_first)
    if ending.cause:
        return ending.cause
    alike = sorted((state for state, other in endings if _way_of(other) == _way_of(ending)), key=lambda each: each.rank)
    words, stack, _ = _condition(first, "", many=len(alike) > 1)
    return Cause("\n  ".join([f"{_who(alike)} {words}", *stack]), [state.rank for state in alike], muted=ending.muted)


def _way_of(ending: Ending) -> object:
    """What ranks that have ended in the same way have in common."""
    return ending.kind, ending.error, ending.cause, tuple(ending.stack)


def describe_wait(operation: Operation, cause: Cause, *, is_sure: bool) -> str:
    verb = "cannot finish" if is_sure else "may not be able to finish"
    text = f"{operation.name} at {operation.site} {verb}: {cause}"
    if is_sure and operation.is_nccl:
        text += "\nA call on nccl cannot be interrupted safely. Whatever needs its result waits until the timeout."
    return text


def describe_worker(worker: LoaderWorker) -> str:
    where = " > ".join(worker.stack[-3:]) or "no stack (not forked, stopped, or holding the GIL)"
    return f"worker {worker.id} (pid {worker.pid})  {where}"


def how_to_look(pid: int) -> str:
    """The stack of a rank that does not answer is an old one."""
    return f"To see where it is now, run on its host: py-spy dump --pid {pid}"


def _lead(stall: Stall) -> str:
    operation = stall.operation
    verb = "has" if len(stall.ranks) == 1 else "have"
    if not operation.surely_waits:
        verb = "may have"
    lead = f"{name_ranks(stall.ranks)} {verb} waited {operation.seconds:.0f} s in {operation.name} at {operation.site}"
    return f"{lead}, through other ranks," if stall.is_indirect else lead


def _without_a_late_rank(stall: Stall, snapshot: Snapshot) -> str:
    if len(diagnosis.members_of(stall.operation, snapshot)) == 1:
        return "It receives from any rank, so rankwise cannot tell which one is late."
    if diagnosis.threads_on_one_group(stall, snapshot):
        return "No rank is late."
    if stall.operation.is_nccl:
        return f"No rank is late, but the GPUs do not finish the call.\n{NCCL_ADVICE}"
    return "No rank is late, and rankwise cannot tell why the call does not finish."


def _deadlock(stall: Stall) -> list[str]:
    if not stall.circle:
        return []
    verb = "is" if all(operation.surely_waits for operation in stall.circle) else "may be"
    return [
        f"This {verb} a deadlock: each side waits for the other. The ranks must make their calls in the same order."
    ]


def _shared_group(stall: Stall, snapshot: Snapshot) -> list[str]:
    shared = diagnosis.threads_on_one_group(stall, snapshot)
    if not shared:
        return []
    rank, operations = next(iter(shared.items()))
    names = {thread.id: thread.name for thread in snapshot.states[rank].threads}
    return [
        f"On {name_ranks(shared)}, two threads use one group at the same time, so the ranks may make their calls "
        "in different orders. Give each thread its own group, from torch.distributed.new_group().",
        *(f"  {names.get(each.thread, 'a thread')}: {each.name} at {each.site}" for each in operations[:_MOST_STATES]),
    ]


def _describe_late(late: Mapping[int, str], snapshot: Snapshot) -> str:
    states = {rank: _state(rank, snapshot) for rank in late}
    groups = ranks_by((rank, _condition(states[rank], group, exact=False)) for rank, group in late.items())
    # The likeliest cause is a rank that waits for nobody, and one that differs from most others.
    conditions = sorted(groups, key=lambda condition: (condition.is_waiting, len(groups[condition])))
    ordered = [groups[condition] for condition in conditions]
    lines = []
    for ranks in ordered[:_MOST_STATES]:
        words, stack, _ = _condition(states[ranks[0]], late[ranks[0]], many=len(ranks) > 1)
        who = _who([states[rank] for rank in ranks])
        if len(ordered) == 1:
            return "\n  ".join([f"{who}, which {words}", *stack])
        lines.append("\n    ".join([f"  {who} {words}", *stack[-4:]]))
    if rest := [rank for ranks in ordered[_MOST_STATES:] for rank in ranks]:
        lines.append(f"  {name_ranks(rest)}: elsewhere")
    return "\n".join([f"{name_ranks(late)}:", *lines])


def _describe_late_briefly(late: Mapping[int, str], snapshot: Snapshot) -> str:
    states = [_state(rank, snapshot) for rank in late]
    words, stack, _ = _condition(states[0], late[states[0].rank], many=len(states) > 1)
    return f"{_who(states)}, which {words} {' > '.join(stack[-3:])}".rstrip()


def _state(rank: int, snapshot: Snapshot) -> RankState:
    """A rank that was never heard is silent, for an unknown time."""
    return snapshot.states.get(rank) or RankState(rank, "unknown host", 0, silent=-1)


def _who(states: Sequence[RankState]) -> str:
    hosts = list(dict.fromkeys(state.host for state in states))
    where = ", ".join(hosts) if len(hosts) <= 3 else f"{hosts[0]} and {len(hosts) - 1} more hosts"
    pids = [str(state.pid) for state in states if state.pid]
    if 0 < len(pids) <= 4:
        where += f", {'pid' if len(pids) == 1 else 'pids'} {', '.join(pids)}"
    return f"{name_ranks(state.rank for state in states)} ({where})"


def _condition(state: RankState, group: str, *, many: bool = False, exact: bool = True) -> _Condition:
    """`many` asks for the plural. Unless `exact`, what differs between ranks in the same state is left out."""
    is_, has = ("are", "have") if many else ("is", "has")
    thread = diagnosis.thread_for(state, group)
    stack = tuple(thread.stack if thread else ())
    if state.ending:
        return _condition_of_ended(state.ending, stack, many=many)
    if state.silent:
        since = f" for {state.silent:.0f} s" if exact and state.silent > 0 else ""
        silent = _at(f"{has} not answered{since} ({WHY_SILENT})", stack, link="; last seen at")
        return silent._replace(stack=(*silent.stack, how_to_look(state.pid))) if exact and state.pid else silent
    if thread and thread.inside == "debugger":
        return _at(f"{is_} in the debugger", stack)
    if state.workers:
        awaited = [describe_worker(state.workers[0])] if exact else []
        return _at(f"{is_} waiting for {'their DataLoaders' if many else 'its DataLoader'}", (*stack[:-2], *awaited))
    handling = f" handling {thread.handling}," if thread and thread.handling else ""
    if calls := [each for each in state.operations if thread and each.thread == thread.id and each.is_certain]:
        return _at(f"{is_}{handling} in {calls[0].name}", stack)._replace(is_waiting=True)
    return _at(f"{is_}{handling}", stack) if stack else _Condition(f"{is_} outside Python", ())


def _condition_of_ended(ending: Ending, last_seen: Sequence[str], *, many: bool) -> _Condition:
    has, was = ("have", "were") if many else ("has", "was")
    if ending.kind == "raised":
        not_yet = f"{has} not exited yet, but " if ending.has_left == "nothing" else ""
        return _at(f"{not_yet}raised {ending.error}", ending.stack)
    if ending.kind == "left":
        return _at(f"{has} left the job", ending.stack)
    return _at(f"{was} {VANISHED}", last_seen, link="; last seen at")


def _at(words: str, stack: Sequence[str], *, link: str = " at") -> _Condition:
    return _Condition(words + link if stack else words, tuple(stack))
