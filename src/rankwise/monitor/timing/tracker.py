"""A coordinator's record of the timed steps, and its decision that a rank has been slow for long enough."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rankwise.monitor.protocol import StepTime
from rankwise.monitor.timing import balance
from rankwise.monitor.timing.balance import Balance, Culprit, Step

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
            if len(by_rank) == self._size and (step := balance.compare(self._incomplete.pop(time.step), self._hosts)):
                self._steps.append(step)
        while len(self._incomplete) > 2 * steps_to_time(self._size):  # Not all ranks have timed these.
            del self._incomplete[next(iter(self._incomplete))]

    def balance(self) -> Balance | None:
        """Of about the last `stall_warning`."""
        found = balance.assess([*_steps_in([*self._periods][-_PERIODS:]), *self._steps])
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
        slow = balance.suspect(_steps_in(recent))
        if slow is None or slow.culprit in self._reported:
            return None
        costly = _last_costly(slow, self._periods)
        if len(costly) <= _PERIODS or not balance.is_beyond_chance(slow, _steps_in(costly)):
            return None
        return Finding(replace(slow, line=self._extra_line(slow, costly)), sum(each.seconds for each in costly[:-1]))

    def _extra_line(self, slow: Balance, periods: Sequence[Period]) -> str:
        ranks, own, usual = self.ranks_of(slow), collections.Counter[str](), collections.Counter[str]()
        for period in periods:
            for (rank, line), count in period.lines.items():
                (own if rank in ranks else usual)[line] += count
        return balance.extra_line(own, usual, slow.cost)

    def ranks_of(self, slow: Balance) -> set[int]:
        if slow.rank is not None:
            return {slow.rank}
        return {rank for rank, host in self._hosts.items() if host == slow.host}


def _steps_in(periods: Sequence[Period]) -> list[Step]:
    return [step for period in periods for step in period.steps]


def _last_costly(slow: Balance, periods: Sequence[Period]) -> list[Period]:
    """The newest first, back to one in which it has cost little."""

    def is_costly(period: Period) -> bool:
        return balance.cost_of(slow, period.steps) > balance.WORTH_A_REPORT

    return [*itertools.takewhile(is_costly, reversed(periods))]
