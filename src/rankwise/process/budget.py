"""How many threads a rank may use: a pure choice."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodeCores:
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


def share(node: NodeCores) -> float:
    """The cores for one rank and its workers."""
    given = node.cpus_per_task if node.is_task and node.cpus_per_task else node.pool / node.ranks
    return min(node.mask, given, (node.quota or math.inf) / node.ranks)


def thread_budget(node: NodeCores, workers: int) -> int:
    """Each loader worker keeps one core busy. The rest are for the rank's own threads."""
    return max(1, math.floor(share(node)) - workers)


def squeeze(node: NodeCores, workers: int) -> str | None:
    """What to tell a rank that has fewer cores than workers, or fewer than Slurm gave it."""
    is_pinned = (node.is_task or node.mask == 1) and node.mask < (node.cpus_per_task or 0)
    if workers <= share(node) and not is_pinned:
        return None
    facts = [f"the affinity mask has {node.mask} core(s)", f"this node has {node.ranks} rank(s)"]
    if node.quota:
        facts.append(f"the cgroup's quota is {node.quota:g} core(s)")
    if node.cpus_per_task:
        facts.append(f"SLURM_CPUS_PER_TASK={node.cpus_per_task}")
    advice = "Ask for more cores, or use fewer workers."
    if is_pinned:
        advice = f"Pass --cpus-per-task={node.cpus_per_task} to srun itself, and check OMP_PROC_BIND and KMP_AFFINITY."
    return (
        f"This rank and its {workers} loader worker(s) have {round(share(node), 2):g} core(s): "
        f"{', '.join(facts)}. {advice}"
    )
