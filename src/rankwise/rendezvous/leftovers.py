"""What the roll call makes of torch's variables, where the user has set them beside a launcher's. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from rankwise.launchers import registry

if TYPE_CHECKING:
    from rankwise.rendezvous.assignment import JoinRequest, RankAssignment


def in_the_users_order(requests: Sequence[JoinRequest]) -> list[JoinRequest]:
    """If every process has a RANK of its own, those count, and so do its LOCAL_RANKs."""
    ranks = [request.variables.get("RANK", "") for request in requests]
    if sorted(ranks) != sorted(map(str, range(requests[0].size))):
        return list(requests)
    local_ranks = (request.variables.get("LOCAL_RANK", "") for request in requests)
    return [
        replace(request, rank=int(rank), users_local_rank=int(local) if local.isdecimal() else None)
        for request, rank, local in zip(requests, ranks, local_ranks, strict=True)
    ]


def notices(requests: Sequence[JoinRequest], assignments: Mapping[int, RankAssignment], launcher: str) -> list[str]:
    """One for each variable that would mislead other libraries. It names only the first rank that has it."""
    if launcher == "none":  # Such a process has already said that it runs alone.
        return []
    found: dict[str, str] = {}
    for request in sorted(requests, key=lambda request: request.rank):
        if request.detour:
            found.setdefault("MASTER_ADDR", request.detour)
        right = _right_values(request, assignments[request.rank])
        for name, value in request.variables.items():
            if name not in found and value not in map(str, right[name]):
                found[name] = _notice(name, value, right[name][0], request, launcher)
    return [*found.values()]


def _right_values(request: JoinRequest, assignment: RankAssignment) -> dict[str, list[int | None]]:
    """For each variable, the values that do no harm. A notice shows the first."""
    return {
        "RANK": [request.rank],
        "WORLD_SIZE": [request.size],
        "LOCAL_RANK": [assignment.local_rank, assignment.device_index],  # 0 is usual for a rank that sees one GPU.
        "LOCAL_WORLD_SIZE": [assignment.local_size],
        "GROUP_RANK": [assignment.node_rank],
        "NODE_RANK": [assignment.node_rank],
    }


def _notice(name: str, value: str, right: int | None, request: JoinRequest, launcher: str) -> str:
    if name == "RANK" and registry.named(launcher).starts_tasks:
        truth = f"{registry.named(launcher).rank_variable}={right}"
    elif name == "LOCAL_RANK" and launcher == "slurm":
        truth = f"SLURM_LOCALID={right}"
    else:
        truth = f"the right value is {right}"
    effect = (
        "corrects it until shutdown" if name in ("RANK", "WORLD_SIZE") else "ignores it, but other libraries may not"
    )
    return (
        f"{name}={value} is set on rank {request.rank} ({request.host}), but {truth}. rankwise {effect}. "
        f"Delete the line that sets {name} from the job script."
    )
