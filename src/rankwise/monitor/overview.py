"""The status of a job: a few records, in which ranks at one place share an entry, and their text. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rankwise.activity import Operation
from rankwise.messages import duration, name_ranks, name_runs, printable, ranks_by, runs_of
from rankwise.monitor import diagnosis, report, times
from rankwise.monitor.protocol import Ending, LoaderWorker, Snapshot, Thread
from rankwise.monitor.report import describe_worker, how_to_look
from rankwise.monitor.stragglers import Balance

_MOST_PLACES = 64

Kind = Literal["waiting", "working", "silent", "ended", "failed", "elsewhere"]


@dataclass(frozen=True)
class Job:
    id: str
    """Our own id, which is new for each launch."""
    scheduler_ids: Sequence[str]
    """The names that the scheduler has for it, the usual one first."""
    script: str
    size: int
    nodes: int
    started: float
    """In seconds since 1970."""
    attempt: int = 1


@dataclass(frozen=True)
class Place:
    """`host`, `pid`, `stack` and `workers` are those of its first rank."""

    ranks: Sequence[Sequence[int]]
    """Runs, each as its first and its last rank."""
    kind: Kind
    text: str
    host: str = ""
    host_count: int = 0
    pid: int = 0
    stack: Sequence[str] = ()
    threads: Sequence[str] = ()
    """The others that communicate."""
    workers: Sequence[LoaderWorker] = ()


@dataclass(frozen=True)
class Peak:
    bytes: int
    rank: int


@dataclass(frozen=True)
class Exit:
    """What `rankwise run` has seen of the job's end. No rank can know its own exit code."""

    code: int
    text: str = ""


@dataclass(frozen=True)
class PastAttempt:
    """One that `rankwise run --restarts` has seen fail."""

    number: int
    seconds: float
    cause: str
    lost_steps: int
    """The optimizer steps since its last save, as of a second before its end."""
    saved_step: int | None
    """The highest that has been saved by then, if rankwise has seen any."""

    def __str__(self) -> str:
        lost = f"About {_count(self.lost_steps, 'optimizer step')} lost, back to step {self.saved_step}."
        if self.saved_step is None:
            lost = f"About {_count(self.lost_steps, 'optimizer step')} made, and no checkpoint seen."
        return f"attempt {self.number} ended after {duration(self.seconds)}. {lost} Cause: {self.cause}"


@dataclass(frozen=True)
class Overview:
    job: Job
    state: Literal["running", "restarting", "ended", "finished", "stopped", "failed"]
    """A job that has ended has left with no exception. It has finished only if its exit code is known to be 0."""
    seconds: float
    """Since the job was joined."""
    places: Sequence[Place]
    """That with the most ranks comes first."""
    cause: str = ""
    seconds_without_progress: float = 0
    steps_per_second: float = 0
    balance: Balance | None = None
    host_memory: Peak | None = None
    device_memory: Peak | None = None
    exit_code: int | None = None
    attempts: Sequence[PastAttempt] = ()


class _Spot(NamedTuple):
    """What the ranks of one place have in common."""

    kind: Kind
    text: str
    threads: tuple[str, ...] = ()
    raised_at: tuple[str, ...] = ()


def summarize_job(job: Job, snapshot: Snapshot, seconds: float, balance: Balance | None) -> Overview:
    states = snapshot.states.values()
    cause = _cause_of_failure(snapshot)
    has_ended = sum(state.has_ended for state in states) == snapshot.size
    endings = (state.ending for _, state in sorted(snapshot.states.items()))
    stop = next((each.stop_reason for each in endings if each and each.stop_reason), "")
    return Overview(
        job=job,
        state="failed" if cause else "stopped" if stop else "ended" if has_ended else "running",
        seconds=seconds,
        places=places_in(snapshot),
        cause=cause or stop,
        seconds_without_progress=diagnosis.seconds_without_progress(snapshot),
        steps_per_second=next((state.steps_per_second for state in states if state.steps_per_second), 0),
        balance=balance,
        host_memory=_peak({state.rank: state.host_memory for state in states}),
        device_memory=_peak({state.rank: state.device_memory for state in states}),
    )


def places_in(snapshot: Snapshot) -> list[Place]:
    """Of very many, those with the most ranks are kept, and those with the fewest."""
    by_spot = ranks_by((rank, _spot(rank, snapshot)) for rank in range(snapshot.size))

    def by_size(spot: _Spot) -> tuple[int, bool]:
        return -len(by_spot[spot]), spot.kind != "waiting"

    most_common, *others = sorted(by_spot, key=by_size)
    others.sort(key=lambda spot: culprit_first(spot.kind, len(by_spot[spot])))
    kept = [most_common, *others[: _MOST_PLACES - 1]]
    places = [_place(spot, by_spot.pop(spot), snapshot) for spot in sorted(kept, key=by_size)]
    if rest := [rank for ranks in by_spot.values() for rank in ranks]:
        places.append(Place(runs_of(rest), "elsewhere", "elsewhere"))
    return places


def culprit_first(kind: Kind, rank_count: int) -> tuple[int, int]:
    """A sort key."""
    return ["failed", "silent", "working", "ended", "waiting", "elsewhere"].index(kind), rank_count


def with_attempts(overview: Overview, attempts: Sequence[PastAttempt]) -> Overview:
    is_past = overview.job.attempt <= len(attempts)
    return replace(overview, attempts=attempts, state="restarting" if is_past else overview.state)


def with_exit(overview: Overview, seen: Exit) -> Overview:
    overview = replace(overview, exit_code=seen.code)
    if overview.state == "stopped" and not 0 < seen.code <= 128:  # A stop exits with 0, or with 128 + the signal.
        return overview
    if seen.code:
        return replace(
            overview, state="failed", cause=f"{seen.text}\n{overview.cause * (overview.state == 'failed')}".strip()
        )
    return replace(overview, state="finished", cause="")


def _place(spot: _Spot, ranks: Sequence[int], snapshot: Snapshot) -> Place:
    first = snapshot.states.get(ranks[0])
    if first is None:
        return Place(runs_of(ranks), spot.kind, spot.text)
    thread = diagnosis.thread_for(first, "")
    stack = thread.stack if thread else ()
    if first.ending and first.ending.stack:
        stack = first.ending.stack
    hosts = {snapshot.states[rank].host for rank in ranks}
    return Place(
        runs_of(ranks), spot.kind, spot.text, first.host, len(hosts), first.pid, stack, spot.threads, first.workers
    )


def _spot(rank: int, snapshot: Snapshot) -> _Spot:
    state = snapshot.states.get(rank)
    if state is None:
        return _Spot("silent", "not heard from")
    if state.ending:
        return _spot_of_ending(state.ending)
    thread = diagnosis.thread_for(state, "")
    if state.silent:
        seen = f"; last seen at {thread.site}" if thread else ""
        if rank in snapshot.disconnected:  # The launcher may end the job before that is confirmed.
            return _Spot("silent", f"probably killed or crashed, as its connection has closed{seen}")
        return _Spot("silent", f"not answering ({report.WHY_SILENT}){seen}")
    if failed := next((each for each in state.operations if each.error), None):
        return _Spot("waiting", f"{failed.name} has failed at {failed.site}")
    if thread is None:
        return _Spot("working", "outside Python")
    own = next((each for each in state.operations if each.thread == thread.id and each.is_certain), None)
    names = {each.id: each.name for each in state.threads}
    others = tuple(
        f"thread {names.get(each.thread, each.thread)}: in {each.name} at {each.site}"
        for each in state.operations
        if each.thread != thread.id and each.is_certain
    )
    kind, words = _activity(thread, own)
    handling = f", handling {_first_line(thread.handling)}" if thread.handling else ""
    return _Spot(kind, f"{words}at {thread.site}{handling}", others)


def _activity(thread: Thread, operation: Operation | None) -> tuple[Kind, str]:
    if thread.inside == "debugger":
        return "working", "in the debugger "
    if operation and operation.surely_waits:
        return "waiting", f"waiting in {operation.name} "
    if operation and operation.seconds:
        return "waiting", "probably waiting for a collective "
    if thread.inside == "DataLoader":
        return "working", "waiting for its DataLoader "
    if thread.inside == "checkpoint":
        return "working", "saving or restoring "
    return ("waiting", f"in {thread.inside} ") if thread.inside else ("working", "")


def _spot_of_ending(ending: Ending) -> _Spot:
    if ending.cause:
        reason = name_ranks(ending.cause.ranks) if ending.cause.ranks and not ending.cause.is_guess else "a failed call"
        return _Spot("ended", f"ended because of {reason}")
    if ending.kind == "raised":
        return _Spot("failed", f"raised {_first_line(ending.error)}", raised_at=tuple(ending.stack))
    if ending.kind == "vanished":
        return _Spot("failed", report.VANISHED)
    if ending.stop_reason:
        return _Spot("ended", "stopped")
    return _Spot("failed", "exited with an error code") if ending.has_error_code else _Spot("ended", "ended")


def _cause_of_failure(snapshot: Snapshot) -> str:
    """A rank that has ended for a reason of its own explains more than one that has followed it."""
    ended = [snapshot.states[rank] for rank in snapshot.endings]
    failed = [state for state in ended if state.ending and _spot_of_ending(state.ending).kind == "failed"]
    causes = [state.ending.cause for state in ended if state.ending and state.ending.cause]
    if not failed and not causes:
        return ""
    return (report.describe_endings(failed) if failed else causes[0]).text


def _peak(by_rank: Mapping[int, int]) -> Peak | None:
    rank = max(by_rank, key=by_rank.__getitem__, default=0)
    return Peak(by_rank[rank], rank) if by_rank.get(rank) else None


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


# An overview in words, in about 24 lines. Pure.

_MOST_SHOWN = 5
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
    lines += [f"A{str(each)[1:]}" for each in overview.attempts[-_MOST_SHOWN:]]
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
    shown, hidden = odd[: _MOST_SHOWN - 1], odd[_MOST_SHOWN - 1 :]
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
