"""The patterns in which messages travel.

All but `collect` follow Bruck's schedule: log N steps, always with the same 2 log N neighbours.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankwise.comm.transport import Peers, Pieces

Memory = Callable[[int, int], Pieces]
"""From a range of ranks, as first and stop, to the memory for their data."""
Entry = tuple[Any, Any]
"""A heading, which most ranks have in common, and a detail. Both are made of what `marshal` takes."""
Partial = tuple[int, int, Any]
"""The combination of the values of a range of ranks, as first, stop and value."""


def share(peers: Peers, own: Entry) -> list[Entry]:
    """Every rank's entry, by rank. Ranks that called `combine` instead find out, and then call this too."""
    return _try_to_share(peers, own) or _try_to_share(peers, own)


def _try_to_share(peers: Peers, own: Entry) -> list[Entry]:
    """Empty, on every rank, if any rank is combining."""
    entries = [own]
    headings = {own[0]: own[0]}
    for distance, count in peers.steps:
        arrived = peers.trade(entries[:count] or None, peers.rank - distance, peers.rank + distance)
        if entries and type(arrived) is list:
            # Equal headings become one object, which marshal writes once.
            entries += [(headings.setdefault(heading, heading), detail) for heading, detail in arrived]
        else:
            entries = []
    return entries[-peers.rank :] + entries[: -peers.rank]


def combine(peers: Peers, own: Entry, function: Callable[[Any, Any], Any]) -> tuple[Any] | None:
    """All ranks' details, combined on the way, so that a rank's bytes and work grow as log N.

    None, on every rank, unless all are here with the same heading. They must then call `share`.
    """
    heading, detail = own
    partials = [(peers.rank, peers.rank + 1, detail)]
    for distance, _ in peers.steps:
        arrived = peers.trade((heading, partials) if partials else None, peers.rank - distance, peers.rank + distance)
        agrees = partials and type(arrived) is tuple and arrived[0] == heading
        partials = merge(partials + arrived[1], peers.size, function) if agrees else []
    return (partials[0][2],) if partials else None


def combine_here(values: Sequence[Any], function: Callable[[Any, Any], Any]) -> Any:
    """What `combine` gives, bit for bit, from every rank's value."""
    return merge([(rank, rank + 1, value) for rank, value in enumerate(values)], len(values), function)[0][2]


def merge(partials: Sequence[Partial], size: int, function: Callable[[Any, Any], Any]) -> list[Partial]:
    """Combine as far as one fixed binary tree over the ranks allows.

    So each value counts once, and a sum of floats has the same bits on every rank.
    """
    merged: list[Partial] = []
    for first, stop, value in sorted(partials, key=lambda partial: (partial[0], -partial[1])):
        if merged and first < merged[-1][1]:  # It is part of the last one.
            continue
        while merged and _are_siblings(merged[-1], first, stop, size):
            first, _, earlier = merged.pop()
            value = function(earlier, value)
        merged.append((first, stop, value))
    return merged


def _are_siblings(left: Partial, first: int, stop: int, size: int) -> bool:
    left_first, left_stop, _ = left
    width = left_stop - left_first
    return left_stop == first and left_first % (2 * width) == 0 and stop == min(first + width, size)


def spread(peers: Peers, pieces: Memory, own: Pieces, meanwhile: Callable[[], None] = lambda: None) -> None:
    """Fill every rank's pieces on every rank, in place.

    `own` is sent in place of this rank's, which `meanwhile` has time to fill.
    """
    rank = peers.rank
    for distance, count in peers.steps:
        outgoing = own if distance == 1 else _around(peers, pieces, rank, count)
        incoming = _around(peers, pieces, rank + distance, count)
        pending = peers.post(outgoing, rank - distance, incoming, rank + distance)
        if distance == 1:
            meanwhile()
        peers.wait(pending)
    if not peers.steps:
        meanwhile()


def fold(peers: Peers, values: Memory, totals: Memory, function: Callable[..., object]) -> None:
    """`spread` in reverse: each rank's own part of `totals` becomes the combination of all ranks' `values`."""
    rank, held = peers.rank, values
    for distance, count in reversed(peers.steps):
        kept = _around(peers, totals, rank, count)
        incoming = kept if held is values else [torch.empty_like(piece) for piece in kept]
        outgoing = _around(peers, held, rank + distance, count)
        pending = peers.post(outgoing, rank + distance, incoming, rank - distance)
        if held is values and count < distance:  # Nothing arrives for these ranks in the first step.
            idle = (_around(peers, memory, rank + count, distance - count) for memory in (totals, values))
            for total, value in zip(*idle, strict=True):
                total.copy_(value)
        peers.wait(pending)
        others = _around(peers, values, rank, count) if held is values else incoming
        for total, other in zip(kept, others, strict=True):
            function(total, other, out=total)
        held = totals


def collect(peers: Peers, pieces: Memory, destination: int) -> None:
    """Fill every rank's pieces on one rank."""
    if peers.rank != destination:
        peers.wait(peers.post(pieces(peers.rank, peers.rank + 1), destination, (), destination))
        return
    senders = (rank for rank in range(peers.size) if rank != destination)
    peers.wait([work for rank in senders for work in peers.post((), rank, pieces(rank, rank + 1), rank)])


def _around(peers: Peers, pieces: Memory, first: int, count: int) -> Pieces:
    """The pieces of `count` ranks, going on from the last rank to rank 0."""
    first %= peers.size
    beyond = first + count - peers.size
    return [*pieces(first, peers.size), *pieces(0, beyond)] if beyond > 0 else pieces(first, first + count)
