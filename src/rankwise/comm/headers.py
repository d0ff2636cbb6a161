"""The header protocol: what the ranks tell each other first in every call, and what follows from it. Pure.

A header is a heading and a detail. The heading is what the ranks should agree on:

    subject   the call, with the arguments that must be equal; empty from a rank that has failed
    form      a description of what was passed, which only the collective understands
    notes     pairs of a topic and a small value, which ride along with whichever call comes next

The detail is the rank's own: its row counts, its small values, or the text of its error.
"""

import hashlib
import marshal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rankwise.comm.algorithms import Entry
from rankwise.errors import MismatchError, PeerError
from rankwise.messages import name_ranks, rank_table

Notes = tuple[tuple[str, Any], ...]

FAILED = ""
REFUSED_CALLS = "refused calls"
NCCL_CALLS = "nccl"


class DisagreementError(Exception):
    """Raised alike by every rank, from the same headers. `passed` says what each variant has."""

    def __init__(self, what: str | None, passed: Mapping[int, str], advice: str, kind: str = "") -> None:
        self.what, self.passed, self.advice, self.kind = what, passed, advice, kind


class Replies(NamedTuple):
    forms: tuple[bytes, ...]
    """The distinct descriptions of what was passed, or *variants*. Usually there is one."""
    variants: list[int]
    """Which of them each rank gave."""
    details: list[Any]
    """Each rank's own detail."""


class Whereabouts(NamedTuple):
    """Worth an exchange only once something is wrong."""

    host: str
    site: str
    error: str
    """The exception that has stopped the rank, or that it is handling."""


def short_hash(value: Any) -> bytes:
    """Of plain data, for a header in which only its equality matters."""
    return hashlib.sha256(marshal.dumps(value, 2)).digest()[:16]  # Version 2 has one spelling per value.


def number_variants(values: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]]:
    """The distinct values, and the index of each value among them."""
    index: dict[Any, int] = {}
    variants = [index.setdefault(value, len(index)) for value in values]
    return tuple(index), variants


def differing_notes(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    """For each topic on which the ranks differ, every rank's value, or None. Notes that agree cost next to nothing."""
    notes = [dict(heading[2]) for heading, _ in entries]
    by_topic = {topic: [own.get(topic) for own in notes] for topic in set().union(*notes)}
    return {topic: values for topic, values in sorted(by_topic.items()) if len(set(values)) > 1}


def peer_error(name: str, entries: Sequence[Entry], members: Sequence[int]) -> PeerError | None:
    """If ranks have sent their errors in place of a header."""
    failed = {members[index]: detail for index, (heading, detail) in enumerate(entries) if heading[0] == FAILED}
    if not failed:
        return None
    first, *others = failed
    host, site, error = failed[first]
    also = f" (as did {name_ranks(others)})" if others else ""
    return PeerError(f"rank {first} ({host}) failed in {name} at {site}{also}: {error}", failed, recoverable=True)


def mismatch_error(
    name: str, disagreement: DisagreementError, variants: Sequence[int], places: Mapping[int, Whereabouts]
) -> MismatchError:
    """The same on all ranks. `places` is by rank in the job, in the group's order."""
    sites = {place.site for place in places.values()}
    at_one_site = disagreement.what is not None and len(sites) == 1
    rows = [
        (rank, passed if at_one_site else f"{passed} at {place.site}")
        for (rank, place), variant in zip(places.items(), variants, strict=True)
        if (passed := disagreement.passed.get(variant))
    ]
    if disagreement.what is None:
        lead = "ranks disagree on which call to make."
    else:
        lead = f"ranks disagree in {f'{name} at {sites.pop()}' if at_one_site else name}: {disagreement.what}."
    hosts = {rank: place.host for rank, place in places.items()}
    lines = [lead, rank_table(rows, hosts), disagreement.advice]
    if handling := [(rank, f"handling {place.error}") for rank, place in places.items() if place.error]:
        lines += ["An earlier exception may be the cause:", rank_table(handling, hosts)]
    error = MismatchError("\n".join(lines))
    error.kind = disagreement.kind
    return error
