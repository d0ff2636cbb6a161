"""Collectives of any picklable value."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from rankwise import keys
from rankwise.collectives import payloads
from rankwise.collectives.dispatch import Group, run, uncompiled
from rankwise.comm.communicator import Call, Communicator, Wait, first_given

Value = TypeVar("Value")


class _Arrivals(NamedTuple):
    own: payloads.Payload
    by_rank: Sequence[payloads.Payload | None]


class _Raised(NamedTuple):
    error: Exception


@uncompiled
def broadcast(value: Any, source: int = 0, *, group: Group | None = None) -> Any:
    """Send one rank's value to all ranks. Every rank must call this.

    Args:
        value: Anything that can be pickled. It is ignored on the ranks other than `source`.
        source: The rank that sends, counted within `group`.
        group: A torch process group. The default is the whole job.

    Returns:
        On `source`, `value` itself. On the other ranks, a copy of it.

    Raises:
        TypeError: If `value` cannot be pickled.
        ValueError: If `source` is not a rank of the group.
        MismatchError: On every rank, if the ranks differ in the call or in `source`.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> broadcast(run_name if is_main() else None)
    'calm-river-17'  # on every rank
    """

    def exchange(call: Call) -> payloads.Payload | None:
        sender = _rank_in(call, "source", source)
        return send_from(call, sender, value, subject=f"broadcast(source={sender})")

    payload = run("broadcast", group, exchange)
    return value if payload is None else payloads.unpack(payload)


@uncompiled
def all_gather_object(value: Value, *, group: Group | None = None) -> list[Value]:
    """Give every rank a copy of every rank's value. Every rank must call this.

    Args:
        value: Anything that can be pickled.
        group: A torch process group. The default is the whole job.

    Returns:
        A list with one value for each rank, in rank order.

    Raises:
        TypeError: If `value` cannot be pickled.
        MismatchError: On every rank, if another rank makes a different call.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> all_gather_object({"rank": rank()})
    [{'rank': 0}, {'rank': 1}]  # on every rank
    """

    def exchange(call: Call) -> _Arrivals:
        own = payloads.pack(call, value)
        return _Arrivals(own, payloads.deliver(call, own, call.agree(detail=own.label).details))

    return _unpack_all(run("all_gather_object", group, exchange), value)


@uncompiled
def gather_object(value: Value, destination: int = 0, *, group: Group | None = None) -> list[Value] | None:
    """Give one rank a copy of every rank's value. Every rank must call this.

    Args:
        value: Anything that can be pickled.
        destination: The rank that receives, counted within `group`.
        group: A torch process group. The default is the whole job.

    Returns:
        On `destination`, a list with one value for each rank, in rank order. On the other ranks, None.

    Raises:
        TypeError: If `value` cannot be pickled.
        ValueError: If `destination` is not a rank of the group.
        MismatchError: On every rank, if the ranks differ in the call or in `destination`.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> gather_object(rank())
    [0, 1]  # on rank 0
    """

    def exchange(call: Call) -> _Arrivals | None:
        receiver = _rank_in(call, "destination", destination)
        return _collect_on(call, receiver, value, subject=f"gather_object(destination={receiver})")

    arrivals = run("gather_object", group, exchange)
    return None if arrivals is None else _unpack_all(arrivals, value)


def from_main(name: str, group: Communicator | None, value: Any, wait: Wait) -> Any:
    """The main rank's value, on every rank. An error that `outcome_of` has caught is raised on every rank."""
    payload = run(name, group, lambda call: send_from(call, 0, value), wait)
    value = value if payload is None else payloads.unpack(payload)
    if isinstance(value, _Raised):
        raise value.error
    return value


def outcome_of(work: Callable[[], Any], shared: type[Exception]) -> Any:
    """For `from_main`: the result, or an error of the kind that all ranks should raise as it is."""
    try:
        return work()
    except shared as error:
        return _Raised(error)


def to_main(name: str, group: Communicator | None, value: Value, wait: Wait) -> list[Value]:
    """Every rank's value on the main rank, and none on the others."""
    arrivals = run(name, group, lambda call: _collect_on(call, 0, value), wait)
    return [] if arrivals is None else _unpack_all(arrivals, value)


def _collect_on(call: Call, receiver: int, value: Any, *, subject: str | None = None) -> _Arrivals | None:
    own = payloads.pack(call, value)
    by_rank = payloads.deliver(call, own, call.agree(detail=own.label, subject=subject).details, receiver)
    return _Arrivals(own, by_rank) if call.rank == receiver else None


def send_from(call: Call, source: int, value: Any, *, subject: str | None = None) -> payloads.Payload | None:
    """The source's value, still packed; None on the source itself.

    Unpack it after the call has ended, where a failure cannot put the ranks out of step.
    """
    own = payloads.pack(call, value) if call.rank == source else None
    label: Any = call.combine(own and own.label, first_given, subject=subject)
    arrived = payloads.deliver_from(call, source, own, label)
    return None if arrived is own else arrived


def scatter_from(call: Call, source: int, messages: Sequence[bytes]) -> bytes | None:
    """Rank r gets the source's `messages[r]`, or None if there are too few."""
    labels = call.agree(detail=[(len(each), keys.digest(each)) for each in messages[: call.size]]).details[source]
    if call.rank == source:
        others = (rank for rank in range(len(labels)) if rank != source)
        outgoing = {rank: [torch.frombuffer(bytearray(messages[rank]), dtype=torch.uint8)] for rank in others}
        call.peers.wait([work for rank, pieces in outgoing.items() for work in call.peers.post(pieces, rank, (), rank)])
    if call.rank >= len(labels):
        return None
    if call.rank == source:
        return messages[source]
    length, digest = labels[call.rank]
    room = bytearray(length)
    call.peers.wait(call.peers.post((), source, [torch.frombuffer(room, dtype=torch.uint8)], source))
    keys.verify_digest(room, digest)
    return bytes(room)


def _unpack_all(arrivals: _Arrivals, value: Any) -> list[Any]:
    own, arrived = arrivals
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
    if not 0 <= rank < call.size:
        raise ValueError(f"{name}={rank} is not a rank of this group, which has {call.size}.")
    return operator.index(rank)
