"""What the launchers make of an attempt, and how they say it. Pure, so that all nodes decide alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rankwise.messages import duration
from rankwise.monitor.overview import PastAttempt

STUCK = 124
"""The exit code of a job that was stuck, as with the `timeout` command."""


@dataclass(frozen=True)
class Failure:
    code: int
    text: str
    time: float
    kind: Literal["fault", "consequence", "refusal", "stop"] = "fault"
    """A refusal would only repeat. A stop is an exit that the script has made on purpose, after a signal."""
    details: str = ""
    """Its traceback, or where the ranks were stuck."""


@dataclass(frozen=True)
class Report:
    """How an attempt has ended on one node."""

    failures: Sequence[Failure]
    """The few that say most. Empty if its ranks have finished, or were only ended for others."""
    has_signal: bool
    saved_step: int
    """The last that it has saved, or -1."""


class Verdict(NamedTuple):
    action: Literal["finish", "restart", "give up", "stop", "requeue"]
    """The last is for a job that a signal has ended before the script could act on it."""
    cause: Failure | None = None
    why: str = ""
    """Why the job is not started again."""


class Tally(NamedTuple):
    restarts: int = 0
    """Since a higher step was last saved."""
    saved_step: int = -1


def most_telling_first(failures: Sequence[Failure]) -> list[Failure]:
    return sorted(failures, key=lambda each: (each.kind == "consequence", each.time, each.text))


def decide(reports: Sequence[Report], tally: Tally, most_restarts: int) -> tuple[Verdict, Tally]:
    saved_step = max(report.saved_step for report in reports)
    tally = Tally(0, saved_step) if saved_step > tally.saved_step else tally
    failures = most_telling_first([each for report in reports for each in report.failures])
    if not failures:
        return Verdict("finish"), tally
    cause, kinds = failures[0], {each.kind for each in failures} - {"consequence"}
    if kinds == {"refusal"}:
        return Verdict("give up", cause, "the same error would come again"), tally
    if "stop" in kinds or any(report.has_signal for report in reports):
        return Verdict("stop" if "stop" in kinds else "requeue", cause, "it was told to stop"), tally
    if tally.restarts < most_restarts:
        return Verdict("restart", cause), tally._replace(restarts=tally.restarts + 1)
    used = f"it has used its {most_restarts} restart(s)"
    return Verdict("give up", cause, f"{used} since step {saved_step} was saved" if saved_step >= 0 else used), tally


def decide_without_a_node(own: Report, *, has_failed: bool) -> Verdict:
    if not has_failed:
        return Verdict("finish")
    cause = next(iter(most_telling_first(own.failures)), Failure(1, "another node has failed.", 0))
    return Verdict("give up", cause, "a node is lost. Slurm requeues such a job by itself, unless it has --no-requeue")


def describe_ending(attempt: PastAttempt, verdict: Verdict) -> str:
    """A rank has printed its traceback itself."""
    assert verdict.cause is not None
    places = verdict.cause.details if verdict.cause.code == STUCK else ""
    then = (
        f"The job is not started again, as {verdict.why}." if verdict.why else f"Starting attempt {attempt.number + 1}."
    )
    return "\n".join(filter(None, [str(attempt), places, then]))


def describe_use(seconds: float, useful: float, attempts: int, *, is_known: bool) -> str:
    """`is_known` says whether it is known what the failed attempts have kept."""
    share = f"{'' if is_known else 'at least '}{useful / seconds:.0%} of {duration(seconds)}"
    unknown = "" if is_known else " rankwise has seen no checkpoint, so it counts no failed attempt."
    return f"{share} went into steps that were kept, in {attempts} attempt(s).{unknown}"
