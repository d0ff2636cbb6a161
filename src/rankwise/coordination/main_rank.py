"""Work that the main rank does while the others wait, for as long as it lives."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from rankwise import runtime, world
from rankwise.collectives import payloads
from rankwise.collectives.groups import run
from rankwise.collectives.objects import send_from
from rankwise.comm.call import Call
from rankwise.errors import RankwiseError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextlib.contextmanager
def main_first(*, per_node: bool = False) -> Iterator[None]:
    """A block that the main rank runs first, and the others after it. Every rank must enter it.

    With `per_node`, each node's first rank goes first. The others wait past any timeout, and raise a
    PeerError if it fails.

    >>> with main_first():
    ...     data = load_or_download()
    """
    name = "main_first(per_node=True)" if per_node else "main_first()"
    if _is_inside(name):  # The ranks are already taking these turns.
        yield
        return
    is_first = world.is_local_main() if per_node else world.is_main()
    _meet(name)
    if is_first:
        with _passing_failure_on(name):
            yield
    _meet(name, patient=True)
    if not is_first:
        with _taking_turns(name):
            yield


def run_on_main(fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    """Run `fn` on the main rank alone, and return its result on every rank. Every rank must call this.

    The others wait past any timeout, and raise a PeerError if it fails.

    >>> run_on_main(make_run_folder, "runs")
    'runs/2026-03-14-a'  # on every rank
    """
    return once("run_on_main", lambda: fn(*args, **kwargs))


def once(name: str, work: Callable[[], Result]) -> Result:
    """`run_on_main`, under the name of the public call that it serves."""
    if _is_inside(name):
        return work()
    result = None
    _meet(name)
    if world.is_main():
        with _passing_failure_on(name):
            result = work()
    payload = run(name, None, lambda call: send_from(call, 0, result), patient=True)
    return result if payload is None else payloads.unpack(payload)  # type: ignore[return-value]


def _meet(name: str, *, patient: bool = False) -> None:
    run(name, None, Call.meet, patient=patient)


def _is_inside(name: str) -> bool:
    return runtime.current().turn == (name, threading.get_ident())


@contextlib.contextmanager
def _taking_turns(name: str) -> Iterator[None]:
    """Meanwhile, collectives are refused: they could never complete."""
    current = runtime.current()
    try:
        current.turn = runtime.Turn(name, threading.get_ident())
        yield
    finally:
        current.turn = None


@contextlib.contextmanager
def _passing_failure_on(name: str) -> Iterator[None]:
    try:
        with _taking_turns(name):
            yield
    except BaseException as error:
        # If the others have gone meanwhile, this rank's own error still matters more.
        with contextlib.suppress(RankwiseError):
            run(name, None, functools.partial(Call.report, error=error), patient=True)
        raise
