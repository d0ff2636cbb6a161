"""The debugger on one rank, while the others wait."""

import contextlib
import functools
import operator
import os
import pdb
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from rankwise import runtime, world
from rankwise.collectives.dispatch import run
from rankwise.comm.communicator import Call, Wait
from rankwise.errors import PeerError
from rankwise.messages import notify
from rankwise.timeouts import FOREVER, ServiceThread
from rankwise.torch_internals.groups import all_groups, backends_of, sequence_number

_NAME = "breakpoint"
_SECONDS_FOR_A_STEP = 10.0  # One that takes longer may wait for the others in a call that is not counted.


class _Outcome(NamedTuple):
    has_quit: bool = False
    source: str = ""
    """Which pipe the commands came from."""
    lines: int = 0


@dataclass
class _Session:
    """What one `breakpoint` leaves for the next."""

    release: Callable[[], None] | None = None
    """Lets the ranks go on that still wait for this rank's debugger."""
    stale_lines: int = 0
    """How many lines on standard input were typed for another rank's debugger."""


_session = _Session()


def breakpoint(rank: int = 0) -> None:
    """Start pdb on one rank. Every rank must call this, and the others wait with no report and no timeout.

    They go on after `continue`, or once that rank starts a collective.

    Args:
        rank: The rank that gets the debugger. All ranks must pass the same one.

    Raises:
        ValueError: If there is no such rank.
        MismatchError: If the ranks pass different ones.
        PeerError: On the other ranks, after `quit`.

    >>> rw.breakpoint(3)
    """
    size = world.world_size()

    def agree(call: Call) -> None:
        if not 0 <= operator.index(rank) < size:
            raise ValueError(f"There is no rank {rank} in a job of {size}.")
        call.agree(subject=f"{_NAME}({operator.index(rank)})")

    if release_earlier := _session.release:  # The user may have stepped to here.
        release_earlier()
    run(_NAME, None, agree)
    release = _prepare_release()
    if world.rank() != rank:
        _after_waiting(release(None), rank)
    elif os.environ.get("PYTHONBREAKPOINT") == "0":
        release(_Outcome())
    else:
        _Debugger(release).set_trace(sys._getframe(1))  # It comes last, as the debugger stops at the next line.


def _prepare_release() -> Callable[[_Outcome | None], _Outcome]:
    """A call that returns on all ranks once the one in the debugger has made it, from any thread."""
    group = runtime.default_group()
    communicator = group and runtime.current().communicators.separate(group, _NAME)
    run(_NAME, communicator, Call.meet)  # The first call connects, and that has a time limit.

    def release(own: _Outcome | None) -> _Outcome:
        def share(call: Call) -> _Outcome:
            fields: tuple[Any, ...] = call.combine(tuple(own or ()), operator.add)
            return _Outcome(*fields)

        return run(_NAME, communicator, share, Wait(report_after=FOREVER, on_purpose=True))

    return release


def _after_waiting(outcome: _Outcome, rank: int) -> None:
    if outcome.has_quit:
        raise PeerError(f"rank {rank} has quit the debugger.", [rank], recoverable=True)
    if outcome.source and _sruns_pipe() not in ("", outcome.source):
        _session.stale_lines += outcome.lines


def _sruns_pipe() -> str:
    """srun gives each task a copy of what is typed. Empty if standard input is no such copy."""
    try:
        status = os.fstat(0)
    except OSError:
        return ""
    is_copy = "SLURM_STEP_ID" in os.environ and stat.S_ISFIFO(status.st_mode)
    return f"{socket.gethostname()}:{status.st_ino}" if is_copy else ""


def _count_calls() -> int:
    groups = all_groups() if runtime.default_group() else []
    backends = (backend for group in groups for backend in backends_of(group).values())
    ours = sum(runtime.current().activity.started.copy().values())
    return ours + sum(sequence_number(backend) or 0 for backend in backends)


class _Commands:
    """Standard input, read with no buffer, since the next rank to debug may share it."""

    def __init__(self) -> None:
        self.lines = 0

    def readline(self) -> str:
        line = b""
        with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as source:  # nohup closes it.
            while _session.stale_lines:  # What was typed for other ranks.
                _session.stale_lines -= 1
                source.readline()
            line = source.readline()
        if not line:
            notify(f"rank {world.rank()} has no more input, so it leaves the debugger and goes on.")
            return "continue\n"
        self.lines += 1
        return line.decode(errors="replace")


class _Debugger(pdb.Pdb):
    def __init__(self, release: Callable[[_Outcome], object]) -> None:
        self._commands = _Commands()
        is_typed_here = world.world_size() == 1 or os.isatty(0)
        stdin: Any = None if is_typed_here else self._commands
        super().__init__(stdin=stdin, stdout=None if is_typed_here else sys.stdout, nosigint=True)
        self.prompt = f"(Pdb, rank {world.rank()})" + ("\n" if _sruns_pipe() else " ")  # srun shows only whole lines.
        self._release: Callable[[_Outcome], object] | None = release
        self._lock = threading.RLock()  # The user can step into the code that holds it.
        self._goes_on = False
        self._stepping_since: float | None = None
        _session.release = self._let_others_go
        ServiceThread(functools.partial(self._watch, _count_calls()), "rankwise-debugger").start()

    def message(self, msg: str, end: str = "\n") -> None:
        self.stdout.write(f"{msg}{end}")  # The builtin `print` may be muted on this rank.

    def error(self, msg: str) -> None:
        self.message(f"*** {msg}")

    def set_continue(self) -> None:
        self._goes_on = not self.breaks
        super().set_continue()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self._stepping_since = None
        try:
            super().interaction(frame, traceback)
        except BaseException:
            self._let_others_go(has_quit=True)
            raise
        if self.quitting or self._goes_on:
            self._let_others_go(has_quit=self.quitting)
        self._stepping_since = time.monotonic()

    def _watch(self, calls: int) -> None:
        """A collective needs the other ranks. On nccl it returns at once, and it is the next `p x` that would hang."""
        while self._release:
            time.sleep(0.1)
            since = self._stepping_since
            if _count_calls() != calls or (since and time.monotonic() - since > _SECONDS_FOR_A_STEP):
                self._let_others_go()

    def _let_others_go(self, has_quit: bool = False) -> None:
        with self._lock:
            release, self._release = self._release, None
            if release:
                release(_Outcome(has_quit, _sruns_pipe(), self._commands.lines))
                _session.release = None
