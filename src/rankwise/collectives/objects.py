"""Collectives of any picklable value."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from rankwise.collectives import payloads
from rankwise.collectives.call import Call, uncompiled
from rankwise.collectives.groups import Group

Value = TypeVar("Value")


@uncompiled
def broadcast(value: Any, source: int = 0, *, group: Group | None = None) -> Any:
    """The `source` rank's value, on every rank. What the other ranks pass is ignored.

    >>> broadcast(run_name if is_main() else None)
    'calm-river-17'  # on every rank
    """
    with Call("broadcast", group) as call:
        source = _rank_in(call, "source", source)
        payload = send_from(call, source, value, subject=f"broadcast(source={source})")
    return value if payload is None else payloads.unpack(payload)


@uncompiled
def all_gather_object(value: Value, *, group: Group | None = None) -> list[Value]:
    """A copy of every rank's value, by rank.

    >>> all_gather_object({"rank": rank()})
    [{'rank': 0}, {'rank': 1}]  # on every rank
    """
    with Call("all_gather_object", group) as call:
        own = payloads.pack(call, value)
        arrived = payloads.deliver(call, own, call.agree(detail=own.label).details)
    return _unpack_all(arrived, own, value)


@uncompiled
def gather_object(value: Value, destination: int = 0, *, group: Group | None = None) -> list[Value] | None:
    """A copy of every rank's value, by rank, on the `destination` rank. The others get None.

    >>> gather_object(rank())
    [0, 1]  # on rank 0
    """
    with Call("gather_object", group) as call:
        destination = _rank_in(call, "destination", destination)
        own = payloads.pack(call, value)
        labels = call.agree(detail=own.label, subject=f"gather_object(destination={destination})").details
        arrived = payloads.deliver(call, own, labels, destination)
    return _unpack_all(arrived, own, value) if call.channel.rank == destination else None


def send_from(call: Call, source: int, value: Any, *, subject: str | None = None) -> payloads.Payload | None:
    """The source's value, still packed; None on the source itself.

    Unpack it after the call has ended, where a failure cannot put the ranks out of step.
    """
    own = payloads.pack(call, value) if call.channel.rank == source else None
    labels = call.agree(detail=own and own.label, subject=subject).details
    arrived = payloads.deliver(call, own, labels)[source]
    return None if arrived is own else arrived


def _unpack_all(arrived: Sequence[payloads.Payload | None], own: payloads.Payload, value: Any) -> list[Any]:
    # A list of what cannot change, such as names, is copied much faster than it is unpickled.
    is_flat = type(value) is list and set(map(type, value)) <= {str, int, float}
    return [
        value.copy() if payload is own and is_flat else payloads.unpack(payload, is_own=payload is own)
        for payload in arrived
        if payload
    ]


def _rank_in(call: Call, name: str, rank: int) -> int:
    if not hasattr(rank, "__index__"):
        raise TypeError(f"{name} must be a rank, not {rank!r}.")
    if not 0 <= rank < call.channel.size:
        raise ValueError(f"{name}={rank} is not a rank of this group, which has {call.channel.size}.")
    return operator.index(rank)
