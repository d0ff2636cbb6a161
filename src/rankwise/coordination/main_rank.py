"""Work that the main rank does while the others wait, for as long as it lives."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from rankwise import runtime, world
from rankwise.collectives.groups import communicator_for, pass_failure_on, run
from rankwise.collectives.objects import from_main
from rankwise.comm.call import ON_PURPOSE, Call
from rankwise.coordination.turns import Turns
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
    with turns.own_turn(), _taking_turns(name, turns):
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
        with _taking_turns(turn.name):
            return fn(*args, **kwargs)

    result: Result = turn.turns.result_of(f"run_on_main at {call_site()}", work_alone) if turn.turns else work_alone()
    return result


def once(name: str, work: Callable[[], Result]) -> Result:
    """`run_on_main`, under the name of the public call that it serves."""
    result = None
    run(name, None, Call.meet)
    if world.is_main():
        try:
            with _taking_turns(name):
                result = work()
        except BaseException as error:
            pass_failure_on(name, None, error)
            raise
    return from_main(name, None, result, ON_PURPOSE)  # type: ignore[no-any-return]


def _own_turn() -> _Turn | None:
    turn = runtime.current().turn
    return turn if isinstance(turn, _Turn) and turn.thread == threading.get_ident() else None


@contextlib.contextmanager
def _taking_turns(name: str, turns: Turns | None = None) -> Iterator[None]:
    """Meanwhile, collectives are refused: they could never complete."""
    current = runtime.current()
    earlier = current.turn
    try:
        current.turn = _Turn(name, threading.get_ident(), turns)
        yield
    finally:
        current.turn = earlier
