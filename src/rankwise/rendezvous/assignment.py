"""The roll call's answer, as pure functions: from the join requests, an assignment for each rank or a fault."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from rankwise.errors import LaunchError
from rankwise.launchers import registry
from rankwise.messages import name_ranks, rank_table, ranks_by, table
from rankwise.rendezvous import devices
from rankwise.rendezvous.address import is_loopback

Item = TypeVar("Item")


@dataclass(frozen=True)
class JoinRequest:
    """What a process says of itself on arrival."""

    rank: int
    size: int
    host: str
    pid: int
    device: devices.DeviceRequest
    machine: str = ""
    local_rank: int | None = None
    node_rank: int | None = None
    address: str | None = None
    """Its own address on the route to the store."""
    patience: float = 600
    """The seconds left of its startup_timeout."""
    interface: str | None = None
    """The user's GLOO_SOCKET_IFNAME."""
    objection: str | None = None
    """Why it cannot take part. It comes all the same, so that nobody waits for it."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """RANK and its kin, as far as they are set."""
    task_rank: int | None = None
    """The launcher's, if there is a doubt about its own."""
    users_local_rank: int | None = None
    detour: str | None = None
    """What to say of a MASTER_ADDR that has not led it to the store."""
    nonce: str = ""
    """The answer must repeat it, so that an old one does not count."""


@dataclass(frozen=True)
class RankAssignment:
    """What a rank learns from the roll call."""

    local_rank: int
    local_size: int
    node_rank: int
    node_count: int
    device_index: int | None
    outward_address: str | None
    """An address in the job that is not loopback. The store's own host learns from it which way is out."""
    backup_coordinator: int = 0
    """The last rank that is not on rank 0's node; on one node, the last rank."""
    shares_gpus: bool = False
    """Whether any two ranks of the job have the same GPU. nccl's settings for that must be the same on all."""


class JobLayout(NamedTuple):
    assignments: dict[int, RankAssignment]
    nodes: list[list[int]]
    notices: list[str]


def contradiction(requests: Sequence[JoinRequest]) -> str | None:
    """What is wrong with the requests so far, however many more may come."""
    hosts = {request.rank: request.host for request in requests}
    if len({request.size for request in requests}) > 1:
        sizes = rank_table(((request.rank, f"world size {request.size}") for request in requests), hosts)
        return f"The ranks disagree on the world size.\n{sizes}\nStart them all with the same size."
    if len(hosts) < len(requests):
        claims = ranks_by((index, request.rank) for index, request in enumerate(requests))
        doubled = [requests[index] for _, found in sorted(claims.items()) if len(found) > 1 for index in found]
        return duplicates([(request.rank, request.host, request.pid) for request in doubled])
    if objectors := [request for request in requests if request.objection]:
        first = min(objectors, key=lambda request: request.rank)
        return f"rank {first.rank} ({first.host}): {first.objection}"
    on_loopback = [request for request in requests if request.interface in ("lo", "lo0")]
    # Containers can have names of their own and still share a network.
    spans_hosts = len(set(hosts.values())) > 1 and len({request.address for request in requests}) > 1
    if on_loopback and spans_hosts:
        ranks = name_ranks(request.rank for request in on_loopback)
        return (
            f"GLOO_SOCKET_IFNAME={on_loopback[0].interface} on {ranks} is the loopback "
            "interface, but this job runs on several hosts. Unset it, or name one over which they reach each other."
        )
    kinds = [(request.rank, f"{request.device.kind} with {request.device.backend}") for request in requests]
    if len({request.device.backend for request in requests}) > 1:
        return (
            f"The ranks chose different backends.\n{rank_table(kinds, hosts)}\n"
            "Check that each host sees its GPUs, or pass the same device and backend everywhere."
        )
    return None


def duplicates(processes: Sequence[tuple[int, str, int]]) -> str:
    rows = [(f"rank {rank}", host, f"pid {pid}") for rank, host, pid in processes]
    return (
        f"Several processes claim the same rank.\n{table(rows)}\n"
        "Give each its own RANK. If they belong to different jobs, give each job its own MASTER_PORT."
    )


def absentees(requests: Sequence[JoinRequest]) -> str:
    """As in "ranks 2-3 of 4; ranks 0-1 came from gpu-a01"."""
    size = max(request.size for request in requests)
    came = {request.rank for request in requests}
    hosts = list(dict.fromkeys(request.host for request in requests))
    where = ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} hosts"
    return f"{name_ranks(set(range(size)) - came)} of {size}; {name_ranks(came)} came from {where}"


def arrange(requests: Sequence[JoinRequest]) -> JobLayout:
    """Assign the ranks of a complete job. Nodes and local ranks follow from who shares a host."""
    if fault := contradiction(requests):
        raise LaunchError(fault)
    by_rank = sorted(requests, key=lambda request: request.rank)
    sharing = ranks_by((request.rank, (request.host, request.machine)) for request in by_rank).values()
    nodes = _as_launcher_says([(ranks, by_rank[ranks[0]].node_rank) for ranks in sharing])
    nodes = [_as_launcher_says([(rank, by_rank[rank].local_rank) for rank in ranks]) for ranks in nodes]
    nodes = [_as_launcher_says([(rank, by_rank[rank].users_local_rank) for rank in ranks]) for ranks in nodes]
    outward = (request.address for request in by_rank if request.address and not is_loopback(request.address))
    outward_address = next(outward, None)
    backup_coordinator = max((max(ranks) for ranks in nodes if 0 not in ranks), default=len(requests) - 1)
    assignments: dict[int, RankAssignment] = {}
    notices: dict[str, str] = {}
    shares_gpus = False
    for node_rank, ranks in enumerate(nodes):
        host, wanted = by_rank[ranks[0]].host, {rank: by_rank[rank].device for rank in ranks}
        indices = devices.assign(host, wanted)
        shares_gpus |= devices.are_shared(wanted, indices)
        notices = devices.remarks(host, wanted, indices) | notices  # For each topic, that of the first host.
        for local_rank, rank in enumerate(ranks):
            assignments[rank] = RankAssignment(
                local_rank, len(ranks), node_rank, len(nodes), indices[rank], outward_address, backup_coordinator
            )
    if shares_gpus:
        assignments = {rank: replace(each, shares_gpus=True) for rank, each in assignments.items()}
    return JobLayout(assignments, nodes, list(notices.values()))


def _as_launcher_says(numbered: Sequence[tuple[Item, int | None]]) -> list[Item]:
    """The items in the launcher's order, if it numbers them 0, 1, 2, ...; else as they are."""
    by_number = {number: item for item, number in numbered}
    if set(by_number) == set(range(len(numbered))):
        return [by_number[number] for number in range(len(numbered))]
    return [item for item, _ in numbered]


# What the roll call makes of torch's variables, where the user has set them beside a launcher's. Pure.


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


def notices_of_leftovers(
    requests: Sequence[JoinRequest], assignments: Mapping[int, RankAssignment], launcher: str
) -> list[str]:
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
