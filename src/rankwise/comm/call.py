"""One checked collective, as the code that gives it its meaning sees it.

Every call begins with one exchange of headers, whatever else happens: so ranks that disagree, or that fail
before they can send, find out together and stay in step.
"""

from __future__ import annotations

import socket
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from rankwise.activity import Operation
from rankwise.comm import algorithms, headers
from rankwise.comm.algorithms import Entry
from rankwise.comm.headers import DisagreementError, Replies, Whereabouts
from rankwise.errors import MismatchError
from rankwise.messages import summarize
from rankwise.stacks import call_site, traceback_outside_rankwise

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from rankwise.comm.communicator import Communicator

Value = TypeVar("Value")

_LONGEST_FORM = 128  # Where only its equality matters, a longer one travels as a digest.


class Wait(NamedTuple):
    """How a call waits for the other ranks."""

    timeout: float | None = None
    """For the whole call, in place of the group's timeout for each message."""
    report_after: float = 0
    """The seconds that it may well take, on top of those after which any wait is reported."""
    on_purpose: bool = False
    """Whether another rank does work of its own meanwhile. The call then waits for as long as the others live."""


USUAL, ON_PURPOSE = Wait(), Wait(on_purpose=True)


def first_given(earlier: Any, later: Any) -> Any:
    """For `Call.combine`: the value of the lowest rank that has one."""
    return earlier or later


def greatest(earlier: Any, later: Any) -> Any:
    """For `Call.combine`: of tuples, the greatest value in each place."""
    return tuple(map(max, earlier, later))


class Call:
    """`group` carries the tensors that are on an accelerator."""

    number = 0
    """Which of the group's calls this is, from when its first header leaves."""
    timed_out_after: float | None = None
    notes: headers.Notes = ()
    nccl_calls: int | None = None
    """How many collectives this rank had started on the group's nccl before this call."""
    differing_notes: Mapping[str, Sequence[Any]] = {}
    """After the headers: for each topic on which the ranks' notes differ, every rank's value."""

    def __init__(self, name: str, communicator: Communicator, group: ProcessGroup | None, wait: Wait) -> None:
        self.name, self.communicator, self.group, self.wait = name, communicator, group, wait
        self.peers = communicator.peers
        self.rank, self.size = self.peers.rank, self.peers.size
        self.thread = threading.get_ident()
        self._variants: list[int] = []

    def agree(self, form: bytes = b"", detail: Any = None, *, subject: str | None = None) -> Replies:
        """Exchange headers. It returns only if every rank is here, with the same `subject` (or name)."""
        self.communicator.begin(self)
        return self._check(algorithms.share(self.peers, ((subject or self.name, form, self.notes), detail)))

    def agree_or_combine(
        self, form: bytes, value: Value, function: Callable[[Value, Value], Value], *, subject: str | None = None
    ) -> tuple[Value] | Replies:
        """If all headings are equal: the ranks' values, combined on the way. Only otherwise, `agree`'s full table."""
        self.communicator.begin(self)
        subject = subject or self.name
        digest = form if len(form) <= _LONGEST_FORM else headers.short_hash(form)
        combined = algorithms.combine(self.peers, ((subject, digest, self.notes), value), function)
        return combined or self._check(algorithms.share(self.peers, ((subject, form, self.notes), value)))

    def meet(self) -> None:
        """In place of `agree`, for a call that has nothing to tell."""
        self.combine(None, lambda earlier, later: None)

    def combine(self, value: Value, function: Callable[[Value, Value], Value], *, subject: str | None = None) -> Value:
        """In place of `agree`: the ranks' values, combined on the way by an associative `function`."""
        outcome = self.agree_or_combine(b"", value, function, subject=subject)
        if isinstance(outcome, Replies):  # Only notes differ.
            return cast(Value, algorithms.combine_here(outcome.details, function))
        return outcome[0]

    def report(self, error: BaseException) -> None:
        """In place of `agree`: the other ranks raise a PeerError from this call."""
        text = summarize(error)
        if self.wait.on_purpose:  # It is the user's own code that failed, so they will want to see where.
            text += traceback_outside_rankwise(error)
        self.communicator.begin(self)
        algorithms.share(self.peers, ((headers.FAILED, b"", ()), (socket.gethostname(), call_site(), text)))

    def explain(self, disagreement: DisagreementError) -> MismatchError:
        """A second exchange, for the ranks' hosts and lines."""
        handled = sys.exc_info()[1]
        own = socket.gethostname(), call_site(), summarize(handled) if handled else ""
        places = (Whereabouts(*detail) for _, detail in algorithms.share(self.peers, (None, own)))
        by_rank = dict(zip(self.communicator.members, places, strict=True))
        return headers.mismatch_error(self.name, disagreement, self._variants, by_rank)

    def _check(self, entries: Sequence[Entry]) -> Replies:
        headings, self._variants = headers.number_variants([heading for heading, _ in entries])
        details = [detail for _, detail in entries]
        if len(headings) == 1:
            return Replies((headings[0][1],), self._variants, details)

        if error := headers.peer_error(self.name, entries, self.communicator.members):
            self.communicator.is_in_step = True
            raise error
        self.differing_notes = headers.differing_notes(entries)
        if headers.REFUSED_CALLS in self.differing_notes:
            counts = [dict(notes).get(headers.REFUSED_CALLS, 0) for _, _, notes in headings]
            raise DisagreementError(
                "some have skipped a call, which was refused while another ran on the same group",
                {variant: f"{count} refused" for variant, count in enumerate(counts)},
                "Their calls on this group no longer match. Give each thread its own group.",
            )
        subjects = [subject for subject, _, _ in headings]
        if len(set(subjects)) > 1:
            advice = "Every rank must make the same calls, in the same order."
            raise DisagreementError(None, dict(enumerate(subjects)), advice)
        forms, self._variants = headers.number_variants([heading[1] for heading, _ in entries])
        return Replies(forms, self._variants, details)

    # For the monitor's thread

    def describe(self) -> Operation | None:
        if not self.number:
            return None
        members = self.communicator.members
        return Operation(
            self.name,
            thread=self.thread,
            group=self.communicator.name,
            members=None if isinstance(members, range) else sorted(members),
            number=self.number,
            on_purpose=self.wait.on_purpose,
            report_after=self.wait.report_after,
            needs_every_member=True,
        )

    def interrupt(self, peers: Collection[int] | None) -> bool:
        return self.communicator.interrupt(peers)
