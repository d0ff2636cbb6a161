"""The order in which the ranks run a `main_first` block, with whatever is nested in it.

The main rank goes first, then each node's first rank if a block asks for that, and then the rest. A rank that is not
running the block takes part in rounds. In each, the main rank has one piece of news, and a node's first rank says
whether it has yet to finish. The news is kept, so that a rank finds each nested call's result when its turn comes.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from rankwise import world
from rankwise.collectives import payloads
from rankwise.collectives.groups import pass_failure_on, run
from rankwise.comm.call import ON_PURPOSE, Call
from rankwise.comm.communicator import Communicator
from rankwise.errors import PeerError, RankwiseError
from rankwise.messages import summarize


class _News(NamedTuple):
    kind: Literal["result", "failure", "per node", "done"]
    place: str = ""
    """The nested call and its line."""


class Turns:
    """Of one outermost block, on one rank."""

    def __init__(self, name: str, communicator: Communicator, *, per_node: bool) -> None:
        self._name, self._communicator = name, communicator
        self._is_main = communicator.peers.rank == 0
        self._nodes_start_together = self._is_per_node = per_node
        self._has_run = self._main_is_done = self._all_may_run = False
        self._has_failed = False  # A round has raised, so there will be no more.
        self._outcomes: dict[str, collections.deque[tuple[str, payloads.Payload]]] = {}
        self._places_seen: set[str] = set()

    @contextlib.contextmanager
    def own_turn(self) -> Iterator[None]:
        if not self._is_main and not self._is_first_of_node:
            self._wait(lambda: self._main_is_done)
        if self._is_main or self._is_first_of_node:
            with self._passing_failure_on():
                yield
            self._has_run = True
            self._wait(lambda: self._all_may_run)
        else:
            self._wait(lambda: self._all_may_run)
            yield
        if unused := [place for place in sorted(self._places_seen) if self._outcomes.get(place)]:
            raise RankwiseError(
                f"The main rank called {unused[0]} more often than rank {world.rank()}, which may have got another "
                f"call's result. Inside {self._name}, every rank must make the same calls of run_on_main."
            )

    @contextlib.contextmanager
    def nested(self, place: str, *, per_node: bool) -> Iterator[None]:
        """A `main_first` inside."""
        must_tell = self._nodes_start_together and not per_node  # Otherwise the main rank is ahead anyway.
        if self._is_main and per_node and not self._is_per_node:
            self._round(_News("per node"))
        elif must_tell and not self._is_main and self._wait_for_outcome(place):
            self._take(place)
        with self._telling_failure(place) if must_tell and self._is_main else contextlib.nullcontext():
            yield
        if must_tell and self._is_main:
            self._round(_News("result", place))

    def result_of(self, place: str, work: Callable[[], Any]) -> Any:
        """A `run_on_main` inside."""
        if self._is_main:
            with self._telling_failure(place):
                result = work()
            self._round(_News("result", place), result)
            return result
        if not self._wait_for_outcome(place):
            raise RankwiseError(
                f"Rank {world.rank()} called {place}, but the main rank has left {self._name} without that call. "
                "Every rank must make it."
            )
        self._places_seen.add(place)
        return self._take(place)

    @property
    def _is_first_of_node(self) -> bool:
        return self._is_per_node and world.is_local_main()

    def _take(self, place: str) -> Any:
        kind, payload = self._outcomes[place].popleft()
        if kind == "failure":
            raise PeerError(f"rank 0 failed in {place}: {payloads.unpack(payload)}", [0], recoverable=True)
        return payloads.unpack(payload)

    def _wait_for_outcome(self, place: str) -> bool:
        """False if the main rank has left the block without that call."""
        self._wait(lambda: bool(self._outcomes.get(place)) or self._main_is_done)
        return bool(self._outcomes.get(place))

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over() and not self._has_failed:
            self._round(_News("done"))

    def _round(self, news: _News, value: Any = None) -> None:
        """Only the main rank's arguments count."""
        refusal: TypeError | None = None

        def exchange(call: Call) -> tuple[_News, payloads.Payload | None, bool]:
            nonlocal news, refusal
            try:
                own = payloads.pack(call, value) if self._is_main else None
            except TypeError as error:  # Like any failure of the call, it reaches the others at their own.
                news, refusal, own = _News("failure", news.place), error, payloads.pack(call, summarize(error))
            is_unfinished = self._is_first_of_node and not self._has_run
            details = call.agree(detail=(own and tuple(news), own and own.label, is_unfinished)).details
            reports, labels, unfinished = zip(*details, strict=True)
            payload = payloads.deliver(call, own, labels)[0]
            return _News(*reports[0]), payload, any(unfinished)

        if self._has_failed:  # The others have left.
            return
        self._has_failed = True  # Unless the round returns.
        (kind, place), payload, any_is_unfinished = run(self._name, self._communicator, exchange, ON_PURPOSE)
        self._has_failed = False
        self._is_per_node |= kind == "per node"
        self._main_is_done = kind == "done"
        self._all_may_run = self._main_is_done and not any_is_unfinished
        if place and payload and not self._is_main:
            self._outcomes.setdefault(place, collections.deque()).append((kind, payload))
        if refusal:
            raise refusal

    @contextlib.contextmanager
    def _telling_failure(self, place: str) -> Iterator[None]:
        """The program may catch it inside the outer block, and then the others must meet it at the same call."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(RankwiseError):
                self._round(_News("failure", place), summarize(error))
            raise

    @contextlib.contextmanager
    def _passing_failure_on(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self._has_failed:
                pass_failure_on(self._name, self._communicator, error)
            raise
