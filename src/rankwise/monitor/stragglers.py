"""Whether one rank or host is slow, or the work is only uneven. Pure.

The ranks of a step end together, so the one that has waited least was the slowest. It has cost the job its lead: the
time by which the next slowest has waited longer. No two hosts' clocks are compared.
"""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from rankwise.monitor.protocol import StepTime

WORTH_A_REPORT = 0.10
_WORTH_A_MENTION = 0.05
_MOST_OF_THE_LOSS = 0.75
_BEYOND_CHANCE = 4.5  # In standard deviations. Even work gets there less than once in 20,000 times.

Culprit = tuple[str, int | None]
"""A host, and one of its ranks or None for all."""


class Step(NamedTuple):
    """One timed step of the whole job."""

    seconds: float
    idle: float
    """How much longer the average rank has waited than the slowest."""
    rank: int
    rank_lead: float
    host: str
    host_lead: float
    """That of the host's fastest rank, if any. Its slowest would lead more often on a host with more ranks."""


@dataclass(frozen=True)
class Balance:
    cost: float
    """The share of the time that is lost."""
    host: str = ""
    """Empty if the work is uneven, and nobody is to blame."""
    rank: int | None = None
    """None if it is the whole host."""
    share_of_steps: float = 0
    """The share of the steps in which it was the slowest."""
    line: str = ""
    """Where its extra time goes, if that is known."""

    @property
    def culprit(self) -> Culprit:
        return self.host, self.rank


def compare(times: Mapping[int, StepTime], hosts: Mapping[int, str]) -> Step | None:
    """One step of all ranks. None if they have not waited equally often, and so cannot be compared."""
    counts = {time.waits for time in times.values()}
    if len(counts) > 1 or counts == {0}:
        return None
    (least, rank), (second_least, _), *_ = sorted((time.waited, rank) for rank, time in times.items())
    elsewhere = min((time.waited for other, time in times.items() if hosts[other] != hosts[rank]), default=0)
    at_home = max(time.waited for other, time in times.items() if hosts[other] == hosts[rank])
    seconds, waited = fmean(time.seconds for time in times.values()), fmean(time.waited for time in times.values())
    return Step(seconds, waited - least, rank, second_least - least, hosts[rank], max(0, elsewhere - at_home))


def assess(steps: Sequence[Step]) -> Balance | None:
    """None if the work is even, or it is too early to say."""
    if (slow := suspect(steps)) and slow.cost >= _WORTH_A_MENTION:
        return slow if is_beyond_chance(slow, steps) else None
    idle = _share_of_time(sum(step.idle for step in steps), steps)
    return Balance(idle) if idle >= _WORTH_A_MENTION and len(steps) >= _BEYOND_CHANCE**2 else None


def suspect(steps: Sequence[Step]) -> Balance | None:
    """The rank or host that has caused most of the loss, if there is one."""
    by_rank: dict[Culprit, float] = collections.defaultdict(float)
    by_host: dict[Culprit, float] = collections.defaultdict(float)
    for step in steps:
        by_rank[step.host, step.rank] += step.rank_lead
        by_host[step.host, None] += step.host_lead
    is_whole_host = max(by_rank.values(), default=0) < _MOST_OF_THE_LOSS * max(by_host.values(), default=0)
    losses = by_host if is_whole_host else by_rank
    if not any(losses.values()):
        return None
    host, rank = max(losses, key=losses.__getitem__)
    loss = losses[host, rank]
    if loss < _MOST_OF_THE_LOSS * sum(losses.values()):
        return None
    leads = _leads(Balance(0, host, rank), steps)
    return Balance(_share_of_time(loss, steps), host, rank, fmean(lead > 0 for lead in leads))


def cost_of(slow: Balance, steps: Sequence[Step]) -> float:
    return _share_of_time(sum(lead for lead in _leads(slow, steps) if lead > 0), steps)


def is_beyond_chance(slow: Balance, steps: Sequence[Step]) -> bool:
    """A few long steps prove nothing, however much they have cost."""
    leads = _leads(slow, steps)
    return sum(leads) > _BEYOND_CHANCE * math.hypot(*leads)


def extra_line(slow: Mapping[str, int], usual: Mapping[str, int], cost: float) -> str:
    """The line at which the slow rank was seen most above the others. Empty if none explains much of the cost."""
    own_samples, other_samples = sum(slow.values()), sum(usual.values())
    excesses = {}
    for line, count in slow.items() if other_samples else ():
        own, other = count / own_samples, usual.get(line, 0) / other_samples
        both = (count + usual.get(line, 0)) / (own_samples + other_samples)
        noise = math.sqrt(both * (1 - both) * (1 / own_samples + 1 / other_samples))
        if own - other >= max(cost / 4, 3 * noise):
            excesses[line] = own - other
    return max(excesses, key=excesses.__getitem__, default="")


def _leads(slow: Balance, steps: Sequence[Step]) -> list[float]:
    """Negative where another was the slowest."""
    if slow.rank is None:
        return [step.host_lead if step.host == slow.host else -step.host_lead for step in steps]
    return [step.rank_lead if step.rank == slow.rank else -step.rank_lead for step in steps]


def _share_of_time(seconds: float, steps: Sequence[Step]) -> float:
    return seconds / (sum(step.seconds for step in steps) or math.inf)


# A coordinator's record of the timed steps, and its decision that a rank has been slow for long enough

_PERIODS = 3  # in `stall_warning`
_FEWEST_STEPS = 8  # in a period
_MOST_PERIODS = 30


def steps_to_time(size: int) -> int:
    """In `stall_warning`. Each costs the coordinators some work for every rank."""
    return max(_PERIODS * _FEWEST_STEPS, min(256, 2**17 // size))


class Period(NamedTuple):
    seconds: float
    steps: Sequence[Step]
    lines: Mapping[tuple[int, str], int]
    """How many heartbeats have shown each rank at each line."""


class Finding(NamedTuple):
    slow: Balance
    seconds: float
    """For how long it has been slow, at least."""


class Tracker:
    def __init__(self, size: int, threshold: float) -> None:
        self._size, self._threshold = size, threshold
        self._hosts: dict[int, str] = {}
        self._incomplete: dict[int, dict[int, StepTime]] = {}  # by step and rank
        self._periods: collections.deque[Period] = collections.deque(maxlen=_MOST_PERIODS)
        self._steps: list[Step] = []  # since the last period
        self._period_start = 0.0
        self._lines: collections.Counter[tuple[int, str]] = collections.Counter()
        self._reported: dict[Culprit, str] = {}  # with the line

    def add(self, rank: int, host: str, times: Sequence[StepTime], line: str) -> None:
        self._hosts[rank] = host
        self._lines[rank, line] += 1
        for time in times:
            by_rank = self._incomplete.setdefault(time.step, {})
            by_rank[rank] = time
            if len(by_rank) == self._size and (step := compare(self._incomplete.pop(time.step), self._hosts)):
                self._steps.append(step)
        while len(self._incomplete) > 2 * steps_to_time(self._size):  # Not all ranks have timed these.
            del self._incomplete[next(iter(self._incomplete))]

    def balance(self) -> Balance | None:
        """Judges the steps of about the last `stall_warning`."""
        found = assess([*_steps_in([*self._periods][-_PERIODS:]), *self._steps])
        return found and replace(found, line=self._reported.get(found.culprit, ""))

    def review(self, now: float) -> Finding | None:
        """Call it often. Each slow rank or host is returned once."""
        if not self._steps:
            self._period_start = now
            self._lines.clear()
        if len(self._steps) < _FEWEST_STEPS or now - self._period_start < self._threshold / _PERIODS:
            return None
        self._periods.append(Period(now - self._period_start, self._steps, self._lines))
        self._steps, self._lines, self._period_start = [], collections.Counter(), now
        finding = self._lasting()
        if finding:
            self._reported[finding.slow.culprit] = finding.slow.line
        return finding

    def _lasting(self) -> Finding | None:
        """It must be slow in one period more than are needed, since it may have become so in the middle of that one."""
        recent = [*self._periods][-_PERIODS:]
        slow = suspect(_steps_in(recent))
        if slow is None or slow.culprit in self._reported:
            return None
        costly = _last_costly(slow, self._periods)
        if len(costly) <= _PERIODS or not is_beyond_chance(slow, _steps_in(costly)):
            return None
        return Finding(replace(slow, line=self._extra_line(slow, costly)), sum(each.seconds for each in costly[:-1]))

    def _extra_line(self, slow: Balance, periods: Sequence[Period]) -> str:
        ranks, own, usual = self.ranks_of(slow), collections.Counter[str](), collections.Counter[str]()
        for period in periods:
            for (rank, line), count in period.lines.items():
                (own if rank in ranks else usual)[line] += count
        return extra_line(own, usual, slow.cost)

    def ranks_of(self, slow: Balance) -> set[int]:
        if slow.rank is not None:
            return {slow.rank}
        return {rank for rank, host in self._hosts.items() if host == slow.host}


def _steps_in(periods: Sequence[Period]) -> list[Step]:
    return [step for period in periods for step in period.steps]


def _last_costly(slow: Balance, periods: Sequence[Period]) -> list[Period]:
    """The newest first, back to one in which it has cost little."""

    def is_costly(period: Period) -> bool:
        return cost_of(slow, period.steps) > WORTH_A_REPORT

    return [*itertools.takewhile(is_costly, reversed(periods))]
