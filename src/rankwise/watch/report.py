"""The verdict in words. Ranks in the same state share a line, so a report fits a screen at any size."""

from collections.abc import Mapping, Sequence

from rankwise.messages import name_ranks, ranks_by
from rankwise.watch.state import Cause, State
from rankwise.watch.verdict import Stall

_MOST_STALLS = 3
_MOST_STATES = 3


def describe_stalls(stalls: Sequence[Stall], states: Mapping[int, State]) -> Cause:
    lines: list[str] = []
    shown: set[int] = set()
    for stall in stalls[:_MOST_STALLS]:
        verb = "has" if len(stall.ranks) == 1 else "have"
        wait = stall.wait
        lead = f"{name_ranks(stall.ranks)} {verb} waited {wait.seconds:.0f} s in {wait.call} at {wait.site}"
        if not stall.late:
            lines.append(f"{lead}. No rank is late: the transfer is slow, or the network between them is down.")
        elif wait.kind == "patient":
            lines.append(f"{lead} for {_briefly(stall.late, states)}")
        elif shown and (len(lines) > 8 or shown.issuperset(stall.late)):
            lines.append(f"{lead} for {name_ranks(stall.late)}")
        else:
            lines += f"{lead} for {_whereabouts(stall.late, states)}".splitlines()
            shown.update(stall.late)
    if len(stalls) > _MOST_STALLS:
        others = [rank for stall in stalls[_MOST_STALLS:] for rank in stall.ranks]
        lines.append(f"{name_ranks(others)} wait elsewhere")
    return Cause("\n".join(lines), stalls[0].late)


def describe_endings(ended: Sequence[State]) -> Cause:
    """The first of `ended` is the cause. Those that ended another way are taken for its echoes."""
    first = ended[0]
    assert first.ending is not None
    if first.ending.kind == "gave up":
        return Cause(first.ending.detail, first.ending.ranks)
    alike = [
        s for s in ended if s.ending and (s.ending.kind, s.ending.detail) == (first.ending.kind, first.ending.detail)
    ]
    what, stack = _condition(first, many=len(alike) > 1)
    return Cause("\n  ".join([f"{_who(alike)} {what}", *stack]), sorted(state.rank for state in alike))


def _whereabouts(late: Sequence[int], states: Mapping[int, State]) -> str:
    known = [states.get(rank) or State(rank, "unknown host", 0, silent=-1) for rank in late]
    groups = ranks_by((index, _condition(state, exact=False)) for index, state in enumerate(known))
    # The odd one out is the likeliest culprit, and so is one that waits for nobody.
    ordered = sorted(groups.values(), key=lambda group: (_waits(known[group[0]]), len(group)))
    lines = []
    for group in ordered[:_MOST_STATES]:
        what, stack = _condition(known[group[0]], many=len(group) > 1)
        who = _who([known[index] for index in group])
        if len(ordered) == 1:
            return "\n  ".join([f"{who}, which {what}", *stack])
        lines.append("\n    ".join([f"  {who} {what}", *stack[-4:]]))
    if rest := [known[index].rank for group in ordered[_MOST_STATES:] for index in group]:
        lines.append(f"  {name_ranks(rest)}: elsewhere")
    return "\n".join([f"{name_ranks(late)}:", *lines])


def _briefly(late: Sequence[int], states: Mapping[int, State]) -> str:
    known = [states[rank] for rank in late if rank in states]
    if not known:
        return name_ranks(late)
    what, stack = _condition(known[0], many=len(known) > 1)
    return f"{_who(known)}, which {what} {' > '.join(stack[-3:])}".rstrip()


def _who(states: Sequence[State]) -> str:
    hosts = list(dict.fromkeys(state.host for state in states))
    where = ", ".join(hosts) if len(hosts) <= 3 else f"{hosts[0]} and {len(hosts) - 1} more hosts"
    pids = [str(state.pid) for state in states if state.pid]
    if 0 < len(pids) <= 4:
        where += f", {'pid' if len(pids) == 1 else 'pids'} {', '.join(pids)}"
    return f"{name_ranks(state.rank for state in states)} ({where})"


def _waits(state: State) -> bool:
    return state.wait is not None and state.wait.kind in ("ours", "patient", "raw") and not state.silent


def _condition(state: State, *, many: bool = False, exact: bool = True) -> tuple[str, tuple[str, ...]]:
    """What a rank does or did, as the rest of a sentence, and the stack that continues it."""
    is_, has, was = ("are", "have", "were") if many else ("is", "has", "was")
    ending, stack = state.ending, tuple(state.stack)
    if ending is not None:
        what, link = {
            "left": (f"{has} left the job", ", at"),
            "raised": (f"raised {ending.detail}", " at"),
            "killed": (f"{was} killed or crashed, with no Python exception", "; last seen at"),
            "gave up": (f"{has} given up on the job", ", at"),
        }[ending.kind]
    elif state.silent:
        since = f" for {state.silent:.0f} s" if exact and state.silent > 0 else ""
        what, link = f"{has} not answered{since} (stopped, cut off, or holding the GIL)", "; last seen at"
    elif state.wait and _waits(state):
        what, link = f"{is_} in {state.wait.call}", " at"
    else:
        what, link = (f"{is_}", " at") if stack else (f"{is_} outside Python", "")
    return what + link if stack else what, stack
