"""The roll call's verdict, as pure functions: from the cards of those who came, a seat for each or a fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rankwise.errors import LaunchError
from rankwise.messages import name_ranks, rank_table, ranks_by, table
from rankwise.rendezvous import devices
from rankwise.rendezvous.address import is_loopback

Item = TypeVar("Item")


@dataclass(frozen=True)
class Card:
    """What a process says of itself on arrival."""

    rank: int
    size: int
    host: str
    pid: int
    wish: devices.Wish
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


@dataclass(frozen=True)
class Seat:
    """What a rank learns from the roll call."""

    local_rank: int
    local_size: int
    node_rank: int
    node_count: int
    device_index: int | None
    beacon: str | None
    """An address in the job that is not loopback. The store's own host learns from it which way is out."""
    far_rank: int = 0
    """The last rank that is not on rank 0's node; on one node, the last rank."""


class Seating(NamedTuple):
    seats: dict[int, Seat]
    nodes: list[list[int]]
    notices: list[str]


def contradiction(cards: Sequence[Card]) -> str | None:
    """What is wrong with the cards so far, however many more may come."""
    hosts = {card.rank: card.host for card in cards}
    if len({card.size for card in cards}) > 1:
        sizes = rank_table(((card.rank, f"world size {card.size}") for card in cards), hosts)
        return f"The ranks disagree on the world size.\n{sizes}\nStart them all with the same size."
    if len(hosts) < len(cards):
        claims = ranks_by((index, card.rank) for index, card in enumerate(cards))
        twins = [cards[index] for _, found in sorted(claims.items()) if len(found) > 1 for index in found]
        return duplicates([(card.rank, card.host, card.pid) for card in twins])
    if objectors := [card for card in cards if card.objection]:
        first = min(objectors, key=lambda card: card.rank)
        return f"rank {first.rank} ({first.host}): {first.objection}"
    inward = [card for card in cards if card.interface in ("lo", "lo0")]
    # Containers can have names of their own and still share a network.
    if inward and len({card.host for card in cards}) > 1 and len({card.address for card in cards}) > 1:
        return (
            f"GLOO_SOCKET_IFNAME={inward[0].interface} on {name_ranks(card.rank for card in inward)} is the loopback "
            "interface, but this job runs on several hosts. Unset it, or name one over which they reach each other."
        )
    kinds = [(card.rank, f"{card.wish.kind} with {card.wish.backend}") for card in cards]
    if len({card.wish.backend for card in cards}) > 1:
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


def absentees(cards: Sequence[Card]) -> str:
    """As in "ranks 2-3 of 4; ranks 0-1 came from gpu-a01"."""
    size = max(card.size for card in cards)
    came = {card.rank for card in cards}
    hosts = list(dict.fromkeys(card.host for card in cards))
    where = ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} hosts"
    return f"{name_ranks(set(range(size)) - came)} of {size}; {name_ranks(came)} came from {where}"


def arrange(cards: Sequence[Card]) -> Seating:
    """Seat a complete job. Nodes and local ranks follow from who shares a host."""
    if fault := contradiction(cards):
        raise LaunchError(fault)
    by_rank = sorted(cards, key=lambda card: card.rank)
    sharing = ranks_by((card.rank, (card.host, card.machine)) for card in by_rank).values()
    nodes = _as_launcher_says([(ranks, by_rank[ranks[0]].node_rank) for ranks in sharing])
    nodes = [_as_launcher_says([(rank, by_rank[rank].local_rank) for rank in ranks]) for ranks in nodes]
    outward = (card.address for card in by_rank if card.address and not is_loopback(card.address))
    beacon = next(outward, None)
    far_rank = max((max(ranks) for ranks in nodes if 0 not in ranks), default=len(cards) - 1)
    seats: dict[int, Seat] = {}
    notices: dict[str, str] = {}
    for node_rank, ranks in enumerate(nodes):
        host, wishes = by_rank[ranks[0]].host, {rank: by_rank[rank].wish for rank in ranks}
        indices = devices.assign(host, wishes)
        notices = devices.remarks(host, wishes, indices) | notices  # The first host speaks for all.
        for local_rank, rank in enumerate(ranks):
            seats[rank] = Seat(local_rank, len(ranks), node_rank, len(nodes), indices[rank], beacon, far_rank)
    return Seating(seats, nodes, list(notices.values()))


def _as_launcher_says(numbered: Sequence[tuple[Item, int | None]]) -> list[Item]:
    """The items in the launcher's order, if it numbers them 0, 1, 2, ...; else as they are."""
    by_number = {number: item for item, number in numbered}
    if set(by_number) == set(range(len(numbered))):
        return [by_number[number] for number in range(len(numbered))]
    return [item for item, _ in numbered]
