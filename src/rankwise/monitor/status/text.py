"""An overview in words, in at most 24 lines. Pure."""

from collections.abc import Iterator, Sequence

from rankwise.messages import duration, name_runs, printable
from rankwise.monitor import times
from rankwise.monitor.report import describe_worker, how_to_look
from rankwise.monitor.status.overview import Job, Overview, Place, culprit_first
from rankwise.monitor.timing.balance import Balance

_MOST_PLACES = 5
_MOST_DETAILS = 10  # lines, for all places
_MOST_LINES_OF_CAUSE = 4


def describe(overview: Overview, age: float, *, is_silent: bool) -> str:
    """`age` is that of the facts, in seconds."""
    is_running, is_stalled = overview.state == "running" and not is_silent, has_stalled(overview)
    lines = [f"{name_job(overview.job)}, {_describe_state(overview, age, is_silent)}"]
    if overview.state == "failed":
        lines += overview.cause.split("\n")[:_MOST_LINES_OF_CAUSE]
    if overview.state in ("running", "failed"):
        lines += describe_places(overview.places, is_stalled)
    lines += _describe_speed(overview, is_past=is_stalled or not is_running)
    lines += _describe_memory(overview)
    if is_running:
        lines.append(f"These facts are {duration(age)} old.")
    return "\n".join(map(printable, lines))


def name_job(job: Job) -> str:
    name = next(iter(job.scheduler_ids), job.id)
    return f"job {name}: {job.script}, {_count(job.size, 'rank')} on {_count(job.nodes, 'node')}"


def describe_places(places: Sequence[Place], is_stalled: bool) -> list[str]:
    """The place with the most ranks, and then those that differ from it, with their details."""
    usual, *odd = places
    odd.sort(key=lambda place: culprit_first(place.kind, _rank_count(place)))
    shown, hidden = odd[: _MOST_PLACES - 1], odd[_MOST_PLACES - 1 :]
    is_usual_a_culprit = usual.kind in ("failed", "silent") or (is_stalled and usual.kind == "working")

    details, room = {}, _MOST_DETAILS
    for place in [*shown, usual]:
        has_stack = is_usual_a_culprit if place is usual else place.kind not in ("waiting", "ended")
        details[id(place)] = [*_details(place, has_stack)][:room]
        room -= len(details[id(place)])

    lines = []
    for place in [usual, *shown]:
        lines.append(f"{_who(place, is_odd=place is not usual or is_usual_a_culprit)}  {place.text}")
        lines += [f"    {line}" for line in details[id(place)]]
    if hidden:
        lines.append(f"{sum(map(_rank_count, hidden))} more rank(s) are elsewhere.")
    return lines


def describe_balance(balance: Balance) -> str:
    if not balance.host:
        return f"the work is uneven: the slowest rank changes, and the others wait for {balance.cost:.0%} of the time"
    who = f"host {balance.host}" if balance.rank is None else f"rank {balance.rank} ({balance.host})"
    text = f"{who} was the slowest in {balance.share_of_steps:.0%} of steps, which cost {balance.cost:.0%} of the time"
    return f"{text}, at {balance.line}" if balance.line else text


def _describe_state(overview: Overview, age: float, is_silent: bool) -> str:
    seconds, stall = duration(overview.seconds), duration(overview.seconds_without_progress)
    if overview.state != "running":
        how = {"stopped": f" ({overview.cause})", "ended": ", with no exception. Its exit code is not known"}
        return f"{overview.state} after {seconds}{how.get(overview.state, '')}. These facts are {duration(age)} old."
    if is_silent:
        before = f" It had made no progress for {stall}." if has_stalled(overview) else ""
        return f"went silent {duration(age)} ago, after {seconds}: killed, stopped or cut off.{before} Last seen:"
    return f"running for {seconds}." + (f" No progress for {stall}." if has_stalled(overview) else "")


def has_stalled(overview: Overview) -> bool:
    three_steps = 3 / overview.steps_per_second if overview.steps_per_second else 0
    return overview.seconds_without_progress >= max(times.STALLED, three_steps)


def _who(place: Place, *, is_odd: bool) -> str:
    ranks = name_runs(place.ranks)
    if not place.host or not (is_odd or _rank_count(place) == 1):
        return ranks
    if _rank_count(place) == 1:
        return f"{ranks} ({place.host}, pid {place.pid})"
    return f"{ranks} ({place.host}, pid {place.pid}, and {_rank_count(place) - 1} more)"


def _details(place: Place, has_stack: bool) -> Iterator[str]:
    if has_stack and place.workers:
        yield from map(describe_worker, place.workers[:3])
    elif has_stack:
        yield from place.stack[-4:]
    if place.kind == "silent" and place.pid:
        yield how_to_look(place.pid)
    yield from place.threads[:2]


def _describe_speed(overview: Overview, *, is_past: bool) -> Iterator[str]:
    rate = overview.steps_per_second
    parts = [f"{rate:.1f} steps/s" if rate >= 1 else f"{1 / rate:.1f} s a step"] if rate else []
    parts += [describe_balance(overview.balance)] if overview.balance else []
    if parts:
        yield f"{'Before that' if is_past else 'Speed'}: {'; '.join(parts)}."


def _describe_memory(overview: Overview) -> Iterator[str]:
    peaks = {"host": overview.host_memory, "GPU": overview.device_memory}
    if parts := [f"{name} {peak.bytes / 2**30:.1f} GiB (rank {peak.rank})" for name, peak in peaks.items() if peak]:
        yield f"Most memory: {', '.join(parts)}."


def _rank_count(place: Place) -> int:
    return sum(last - first + 1 for first, last in place.ranks)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
