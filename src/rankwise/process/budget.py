"""How many threads a rank may use: a pure choice."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What one rank can tell of its node's cores."""

    mask: int
    """The cores that this process may run on."""
    pool: int
    """The cores that the node's ranks have between them. It is above `mask` if each rank was bound to its own."""
    ranks: int
    """The ranks on this node."""
    quota: float | None = None
    """The cores' worth of time that a cgroup allows them together."""
    cpus_per_task: int | None = None
    """What Slurm gave the task that this process is, or runs in."""
    is_task: bool = False
    """Whether each rank is one of Slurm's tasks."""


def share(machine: Machine) -> float:
    """The cores for one rank and its workers."""
    given = machine.cpus_per_task if machine.is_task and machine.cpus_per_task else machine.pool / machine.ranks
    return min(machine.mask, given, (machine.quota or math.inf) / machine.ranks)


def thread_budget(machine: Machine, workers: int) -> int:
    """Each loader worker keeps one core busy. The rest are for the rank's own threads."""
    return max(1, math.floor(share(machine)) - workers)


def squeeze(machine: Machine, workers: int) -> str | None:
    """What to tell a rank that has fewer cores than workers, or fewer than Slurm gave it."""
    is_pinned = (machine.is_task or machine.mask == 1) and machine.mask < (machine.cpus_per_task or 0)
    if workers <= share(machine) and not is_pinned:
        return None
    facts = [f"the affinity mask has {machine.mask} core(s)", f"this node has {machine.ranks} rank(s)"]
    if machine.quota:
        facts.append(f"the cgroup's quota is {machine.quota:g} core(s)")
    if machine.cpus_per_task:
        facts.append(f"SLURM_CPUS_PER_TASK={machine.cpus_per_task}")
    advice = "Ask for more cores, or use fewer workers."
    if is_pinned:
        advice = (
            f"Pass --cpus-per-task={machine.cpus_per_task} to srun itself, and check OMP_PROC_BIND and KMP_AFFINITY."
        )
    return (
        f"This rank and its {workers} loader worker(s) have {round(share(machine), 2):g} core(s): "
        f"{', '.join(facts)}. {advice}"
    )
