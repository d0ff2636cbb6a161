"""Whether one rank or host is slow, or the work is only uneven. Pure.

The ranks of a step end together, so the one that has waited least was the slowest. It has cost the job its lead: the
time by which the next slowest has waited longer. No two hosts' clocks are compared.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    """Those in which it was the slowest."""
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
