"""One checked collective.

Every call begins with one exchange of headers, whatever else happens: so ranks that disagree, or that fail
before they can send, find out together and stay in step.
"""

import functools
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar

import torch

from rankwise.collectives.channel import LostPeerError
from rankwise.collectives.groups import Group, channel_for
from rankwise.errors import MismatchError, PeerError, RankwiseError
from rankwise.messages import name_ranks, rank_table, summarize
from rankwise.timeouts import FOREVER
from rankwise.watch import activity, control
from rankwise.watch.stacks import call_site, traceback_outside_rankwise
from rankwise.watch.state import Cause

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FAILED = ""  # In place of a subject.


class DisagreementError(Exception):
    """Raised alike by every rank, from the same headers. `passed` says what each of `Replies.forms` has."""

    def __init__(self, what: str, passed: Mapping[int, str], advice: str) -> None:
        self.what, self.passed, self.advice = what, passed, advice


class Replies(NamedTuple):
    forms: tuple[bytes, ...]
    """The distinct descriptions of what was passed. Usually there is one."""
    variants: list[int]
    """Which of them each rank gave."""
    details: list[Any]
    """By rank."""


class Call:
    """A block around a collective's preparation, its `agree`, and its transfers.

    A `patient` call waits for as long as the other ranks live.
    """

    def __init__(self, name: str, group: Group | None, *, patient: bool = False) -> None:
        self.name, self.group, self.channel = name, group, channel_for(group, name)
        self._patient = patient
        self._timeout: float | None = None
        self._variants: list[int] | None = None  # None until the first header has left.

    def __enter__(self) -> "Call":
        channel, wire = self.channel, self.channel.wire
        if wire and wire.failure:
            raise PeerError(f"{self.name} cannot run, as the job has failed: {wire.failure.text}", wire.failure.ranks)
        if not channel.busy.acquire(blocking=False):
            raise RankwiseError(
                f"{self.name} was called while another collective runs on the same group, from another "
                "thread or a signal handler. Give each thread its own group."
            )
        self.number = channel.calls + 1
        channel.deadline = time.monotonic() + FOREVER if self._patient else None
        if wire:
            members = None if isinstance(channel.members, range) else channel.members
            activity.calls[threading.get_ident()] = activity.Call(
                self.name, channel.name, self.number, members, self._patient, wire.cut
            )
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is not None:
                self._settle(error)
        except LostPeerError as lost:
            own = self._give_up(lost)
            if self._variants or isinstance(error, LostPeerError):  # Otherwise this rank's error came first.
                raise own from None
        finally:
            channel = self.channel
            if self._variants is not None and not (channel.wire and channel.wire.failure):
                channel.calls = activity.done[channel.name] = self.number
            activity.calls.pop(threading.get_ident(), None)
            channel.busy.release()

    def give_up_after(self, seconds: float) -> None:
        self._timeout = seconds
        self.channel.deadline = time.monotonic() + seconds

    def agree(self, form: bytes = b"", detail: Any = None, *, subject: str | None = None) -> Replies:
        """Exchange headers. It returns only if every rank is here, with the same `subject` (or name)."""
        self._variants = []
        entries = self.channel.share(((subject or self.name, form), detail))
        index: dict[tuple[str, bytes], int] = {}
        self._variants = [index.setdefault(heading, len(index)) for heading, _ in entries]
        subjects, forms = zip(*index, strict=True)
        if len(index) > 1 and len(set(subjects)) > 1:
            if _FAILED in subjects:
                failed = {rank: note for rank, ((said, _), note) in enumerate(entries) if said == _FAILED}
                raise self._peer_error(failed)
            self._refuse(None, subjects, "Every rank must make the same calls, in the same order.")
        return Replies(forms, self._variants, [detail for _, detail in entries])

    def report(self, error: BaseException) -> None:
        """In place of `agree`: the other ranks raise a PeerError from this call."""
        text = summarize(error)
        if self._patient:  # It is the user's own code that failed, so they will want to see where.
            text += traceback_outside_rankwise(error)
        self._variants = []
        self.channel.share(((_FAILED, b""), (socket.gethostname(), call_site(), text)))

    def _settle(self, error: BaseException) -> None:
        if isinstance(error, LostPeerError):
            raise error
        if self._variants is None:
            if isinstance(error, Exception):  # After Ctrl-C, it is as if the call was never made.
                self.report(error)
        elif isinstance(error, DisagreementError):
            passed = [error.passed.get(variant, "") for variant in range(max(self._variants) + 1)]
            self._refuse(error.what, passed, error.advice)
        elif not isinstance(error, MismatchError | PeerError):  # The others are in the middle of a transfer.
            rank = self.channel.members[self.channel.rank]
            where = f"rank {rank} ({socket.gethostname()}) failed during {self.name} at {call_site()}"
            self._fail(Cause(f"{where}: {summarize(error)}", [rank]))

    def _refuse(self, what: str | None, passed: tuple[str, ...] | list[str], advice: str) -> NoReturn:
        """Raise one MismatchError on all ranks. Only now are hosts and lines worth an exchange."""
        members = self.channel.members
        whereabouts = self.channel.share((call_site(), socket.gethostname()))
        sites = {site for site, _ in whereabouts}
        one_site = what is not None and len(sites) == 1
        rows = [
            (rank, passed[variant] if one_site else f"{passed[variant]} at {site}")
            for rank, variant, (site, _) in zip(members, self._variants or (), whereabouts, strict=True)
            if passed[variant]
        ]
        hosts = {rank: host for rank, (_, host) in zip(members, whereabouts, strict=True)}
        where = f"{self.name} at {sites.pop()}" if one_site else self.name
        lead = f"ranks disagree in {where}: {what}." if what else "ranks disagree on which call to make."
        raise MismatchError(f"{lead}\n{rank_table(rows, hosts)}\n{advice}") from None

    def _peer_error(self, failed: Mapping[int, tuple[str, str, str]]) -> PeerError:
        ranks = [self.channel.members[rank] for rank in failed]
        host, site, text = next(iter(failed.values()))
        also = f" (as did {name_ranks(ranks[1:])})" if ranks[1:] else ""
        message = f"rank {ranks[0]} ({host}) failed in {self.name} at {site}{also}: {text}"
        return PeerError(message, ranks, recoverable=True)

    def _give_up(self, lost: LostPeerError) -> PeerError:
        assert self.channel.wire is not None
        where = f"{self.name} at {call_site()}"
        cause = self.channel.wire.failure or control.explain(timed_out=lost.timed_out)
        if cause is None:
            seconds = self._timeout or self.channel.wire.timeout
            what = f"did not answer within {seconds:g} s" if lost.timed_out else "closed its connection"
            hint = "; it may have been waiting for another rank" if self.channel.size > 2 else ""
            cause = Cause(f"rank {lost.peer} {what}{hint}.", [lost.peer])
        self._fail(cause)
        return PeerError(f"{where} {'timed out' if lost.timed_out else 'cannot finish'}: {cause.text}", cause.ranks)

    def _fail(self, cause: Cause) -> None:
        if wire := self.channel.wire:
            wire.failure = cause
            control.give_up(cause)
            wire.cut()


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, but without importing the compiler, which takes seconds."""
    disabled: Callable[Arguments, Result] | None = None

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    # The compiler counts recompilations by code object, and would warn if all collectives shared one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return call
