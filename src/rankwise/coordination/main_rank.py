"""Work that the main rank does while the others wait, for as long as it lives."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

from rankwise import runtime, world
from rankwise.collectives import payloads
from rankwise.collectives.dispatch import communicator_for, pass_failure_on, run
from rankwise.collectives.objects import from_main
from rankwise.comm.communicator import ON_PURPOSE, Call, Communicator
from rankwise.errors import PeerError, RankwiseError
from rankwise.messages import summarize
from rankwise.stacks import call_site

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Turn(runtime.Turn):
    turns: Turns | None
    """How far the ranks are, if the others run the block too."""


@contextlib.contextmanager
def main_first(*, per_node: bool = False) -> Iterator[None]:
    """A block that the main rank runs first, and the others after it. Every rank must enter it.

    The others wait with no timeout. Such blocks nest, and `run_on_main` works inside them.

    Args:
        per_node: Whether the first rank of each node goes first, as a cache on a local disk needs.

    Yields:
        None, when it is this rank's turn.

    Raises:
        PeerError: On the ranks that wait, if the block fails on a rank that goes first.
        RankwiseError: If any other collective is called inside the block.

    >>> with main_first():
    ...     data = load_or_download()
    """
    turn = _own_turn()
    if turn is None:
        with _outermost(per_node):
            yield
    elif turn.turns is None:  # The main rank is alone here.
        yield
    else:
        with turn.turns.nested(f"main_first() at {call_site()}", per_node=per_node):
            yield


@contextlib.contextmanager
def _outermost(per_node: bool) -> Iterator[None]:
    name = "main_first(per_node=True)" if per_node else "main_first()"
    if per_node:
        world.is_local_main()  # It raises if the launcher does not tell.
    run(name, None, Call.meet)
    turns = Turns(name, communicator_for(None, name), per_node=per_node)
    with turns.own_turn(), taking_turns(name, turns):
        yield


def run_on_main(fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Run a function on the main rank alone. Every rank must call this. The others wait with no timeout.

    Args:
        fn: The function. Its result must be picklable.
        args, kwargs: Its arguments. Only the main rank's are used.

    Returns:
        The result of `fn`, on every rank.

    Raises:
        PeerError: On the other ranks, if `fn` raises. The main rank gets the exception itself.
        RankwiseError: If `fn` calls a collective.

    >>> run_on_main(make_run_folder, "runs")
    'runs/2026-03-14-a'  # on every rank
    """
    turn = _own_turn()
    if turn is None:
        return once("run_on_main", lambda: fn(*args, **kwargs))

    def work_alone() -> Result:
        with taking_turns(turn.name):
            return fn(*args, **kwargs)

    result: Result = turn.turns.result_of(f"run_on_main at {call_site()}", work_alone) if turn.turns else work_alone()
    return result


def once(name: str, work: Callable[[], Result]) -> Result:
    """`run_on_main`, under the name of the public call that it serves."""
    result = None
    run(name, None, Call.meet)
    if world.is_main():
        try:
            with taking_turns(name):
                result = work()
        except BaseException as error:
            pass_failure_on(name, None, error)
            raise
    return from_main(name, None, result, ON_PURPOSE)  # type: ignore[no-any-return]


def _own_turn() -> _Turn | None:
    turn = runtime.current().turn
    return turn if isinstance(turn, _Turn) and turn.thread == threading.get_ident() else None


@contextlib.contextmanager
def taking_turns(name: str, turns: Turns | None = None) -> Iterator[None]:
    """Meanwhile, collectives are refused: they could never complete."""
    current = runtime.current()
    earlier = current.turn
    try:
        current.turn = _Turn(name, threading.get_ident(), turns)
        yield
    finally:
        current.turn = earlier


# The order in which the ranks run a `main_first` block, with whatever is nested in it.
#
# The main rank goes first, then each node's first rank if a block asks for that, and then the rest. A rank that is not
# running the block takes part in rounds. In each, the main rank has one piece of news, and a node's first rank says
# whether it has yet to finish. The news is kept, so that a rank finds each nested call's result when its turn comes.


class _News(NamedTuple):
    kind: Literal["result", "failure", "per node", "done"]
    place: str = ""
    """The nested call and its line."""


class Turns:
    """How far the ranks are in one outermost block, as one rank knows it."""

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
