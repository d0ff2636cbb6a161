"""Stopping all ranks at the same step when any of them is told to, and coming back afterwards."""

import contextlib
import functools
import multiprocessing.util
import operator
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from rankwise import runtime, world
from rankwise.collectives.dispatch import run
from rankwise.collectives.objects import from_main
from rankwise.comm.communicator import ON_PURPOSE, Call, greatest
from rankwise.coordination import slurm_job, workers
from rankwise.errors import RankwiseError
from rankwise.messages import notify
from rankwise.torch_internals.loaders import when_loader_worker_starts

_USUAL = ("SIGTERM", "SIGUSR1")  # Windows lacks the second.


class StopSignal:
    """A block in which a signal only sets a flag, so that all ranks can save and stop at the same step.

    Leaving the block restores the earlier handlers, and calls those whose signal came. So a handler that
    requeues the job, such as submitit's, runs after the checkpoint is safe. If the job has saved after it saw the
    request, or is to be requeued, the block then ends the program with the exit code 128 + the signal's number.

    Args:
        signals: The signals to catch. By default SIGTERM and SIGUSR1.
        requeue: Whether to put the Slurm job back in the queue, if the block has seen the request to stop and ends
            without an exception. A cancelled job is not requeued. Every rank must then leave the block.

    Raises:
        ValueError: If a signal cannot be caught, as SIGKILL.
        RuntimeError: If it is entered outside the main thread, or while it is in use.
        RankwiseError: On leaving, if a requeue is due but the next run would start from the same place.

    >>> with StopSignal(requeue=True) as stop:
    ...     for batch in loader:
    ...         train(batch)
    ...         if stop.requested():
    ...             save_checkpoint(state, "last.pt")
    ...             break
    """

    def __init__(self, *signals: int, requeue: bool = False) -> None:
        usual = [getattr(signal, name) for name in _USUAL if hasattr(signal, name)]
        self._signals = [*dict.fromkeys(map(signal.Signals, signals or usual))]
        if refused := [each.name for each in self._signals if each.name in ("SIGKILL", "SIGSTOP")]:
            raise ValueError(f"{refused[0]} cannot be caught.")
        self._requeues = requeue
        self._earlier: dict[signal.Signals, Any] = {}
        self._received: set[int] = set()
        self._reason: slurm_job.Reason | None = None
        self._saves_before = 0
        self._saves_when_seen: int | None = None  # A loop that ends without having seen the request has done its work.
        self._is_ending = False
        self._pid: int | None = None  # of the process that entered it
        multiprocessing.util.register_after_fork(self, StopSignal._in_forked_child)

    def __enter__(self) -> "StopSignal":
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("StopSignal must be entered in the main thread, where Python handles signals.")
        if self._earlier:
            raise RuntimeError("This StopSignal is already in use. Make another one for an inner block.")
        self._pid, self._received, self._reason, self._is_ending = os.getpid(), set(), None, False
        self._saves_before, self._saves_when_seen = runtime.current().saves.count, None
        runtime.current().activity.stop_reason = ""
        if (notice := slurm_job.why_unsignalled(os.environ, self._pid)) and world.is_main():
            notify(notice)
        workers.end_at_exit(self._pid)
        self._earlier = {each: signal.signal(each, self._note) for each in self._signals}
        for each, handler in self._earlier.items():
            if isinstance(handler, HeldSignal) and handler.has_come:
                self._received.add(each)
                handler.has_come = False
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        is_clean = kind is None or (isinstance(error, SystemExit) and (self._is_ending or not error.code))
        try:
            number = self._finish() if is_clean and self._pid == os.getpid() else 0
        finally:
            earlier, self._earlier = self._earlier, {}
            for each, handler in earlier.items():
                signal.signal(each, signal.SIG_DFL if handler is None else handler)
        for each, handler in earlier.items():
            is_users = (
                callable(handler) and handler is not signal.default_int_handler and not isinstance(handler, HeldSignal)
            )
            if (kind is None or self._is_ending) and each in self._received and is_users:
                handler(each, None)
        if number:
            raise SystemExit(128 + number)

    def requested(self) -> bool:
        """Ask whether the job should stop. Every rank must call this.

        Returns:
            Whether any rank has got a signal. All ranks get the same answer.

        Raises:
            RuntimeError: If the `with` block has never been entered.
        """

        def vote(call: Call) -> bool:
            if self._pid is None:
                raise RuntimeError("This StopSignal has not been entered. Use `with StopSignal() as stop:`.")
            return call.combine(bool(self._received), operator.or_)

        is_requested = run("StopSignal.requested", None, vote)
        if is_requested and self._reason is None:
            self._see_together()
        return is_requested

    @property
    def reason(self) -> slurm_job.Reason | None:
        """None until `requested()` is true. Then "preempted", "time limit", "cancelled" or "signal", on all ranks."""
        return self._reason

    @property
    def signalled(self) -> bool:
        """Whether this rank has got a signal. It communicates nothing, so the ranks may get different answers."""
        if is_signalled := bool(self._received):
            self._see()
        return is_signalled

    @property
    def worker_init_fn(self) -> Callable[[int], None]:
        """For torch's DataLoader, if its workers are spawned, start before the block, or run other programs."""
        workers.end_at_exit(os.getpid())
        return functools.partial(workers.ignore, self._signals)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self._received.add(number)
        elif number == signal.SIGTERM:  # A forked child, such as a pool's, must still end when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _in_forked_child(self) -> None:
        if self._earlier:
            when_loader_worker_starts(functools.partial(workers.shield, self._signals))

    def _see(self) -> None:
        if self._saves_when_seen is None:
            self._saves_when_seen = runtime.current().saves.count
        runtime.current().activity.stop_reason = self._reason or "signal"

    def _see_together(self) -> None:
        self._reason = self._reason or _share_reason()
        self._see()

    def _finish(self) -> int:
        """Requeue if that is due. Returns the signal's number if the program must end, and else 0."""
        saves = runtime.current().saves
        has_saved = saves.count > self._saves_before
        if not self._requeues and not has_saved and not self._is_ending:
            return 0
        is_written, seen_at = saves.finish_writing(), self._saves_when_seen
        own = received(self), seen_at is not None, self._is_ending or (seen_at is not None and saves.count > seen_at)
        number, was_seen, has_saved_since = _greatest_of_all(own)
        if not was_seen or not (self._requeues or has_saved_since):
            return 0
        if self._requeues and number != _submitits_signal():  # submitit's handler counts the requeues, and makes them.
            if slurm_job.job_id(os.environ):
                self._refuse_to_repeat(saves)
                self._outlive_sigterm()
            _greatest_of_all(())  # Slurm ends all ranks when it requeues, so all must have come this far.
            if world.is_main():
                notify(
                    slurm_job.requeue() if is_written else "the job is not requeued, as its last checkpoint has failed."
                )
            _greatest_of_all(())  # A launcher ends the other ranks once one has exited.
        return int(number)

    def _refuse_to_repeat(self, saves: runtime.Saves) -> None:
        if saves.has_step is None or saves.count:
            return
        self._see_together()
        if not saves.has_step or self._reason == "time limit":
            raise RankwiseError(
                "The job is not requeued: it has saved no step, so the next run would start from the same place, and "
                "so would every run after it. Save once stop.requested() is true, or use checkpoints.loop."
            )

    def _outlive_sigterm(self) -> None:
        """Slurm sends it when it requeues. The program's own clean-up then has until SIGKILL follows."""
        if self._earlier.get(signal.SIGTERM, signal.getsignal(signal.SIGTERM)) == signal.SIG_DFL:
            self._earlier[signal.SIGTERM] = workers.do_nothing
            signal.signal(signal.SIGTERM, workers.do_nothing)


def received(stop: StopSignal) -> int:
    """The number of a signal that this rank has got, or 0. Unlike `signalled`, it does not count as having seen it."""
    return max(stop._received, default=0) if _submitits_signal() not in stop._received else _submitits_signal()


def end_program(stop: StopSignal, number: int) -> NoReturn:
    """Every rank must call this, after a save. The block then ends as if the program had left it."""
    stop._is_ending = True
    stop._see_together()
    raise SystemExit(128 + number)


def innermost_block() -> StopSignal | None:
    owners = (getattr(signal.getsignal(each), "__self__", None) for each in caught_signals())
    return next(owners, None)


@contextlib.contextmanager
def block_for_loop() -> Iterator[StopSignal | None]:
    """The program's, or else a new one, which keeps a signal in the loop's last pass for the next loop."""
    if (outer := innermost_block()) or threading.current_thread() is not threading.main_thread():
        yield outer
        return
    usual, saves = (getattr(signal, name) for name in _USUAL if hasattr(signal, name)), runtime.current().saves
    with StopSignal(*usual, *filter(None, [_submitits_signal()]), requeue=True) as stop:
        stop._received |= saves.unheeded_signals
        try:
            yield stop
        finally:
            saves.unheeded_signals = set() if stop._is_ending else stop._received


def caught_signals() -> Sequence[int]:
    """The signals for which a StopSignal is in use."""
    owners = ((each, getattr(signal.getsignal(each), "__self__", None)) for each in signal.Signals)
    return tuple(each for each, owner in owners if isinstance(owner, StopSignal))


def _submitits_signal() -> int:
    name = "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    return int(getattr(signal, name, 0)) if "SUBMITIT_EXECUTOR" in os.environ else 0


def _greatest_of_all(own: tuple[int, ...]) -> tuple[int, ...]:
    def exchange(call: Call) -> tuple[int, ...]:
        return call.combine(tuple(map(int, own)), greatest)

    return run("the end of StopSignal", None, exchange, ON_PURPOSE) if runtime.default_group() else own


def _share_reason() -> Any:
    """Only the main rank asks Slurm."""
    reason = slurm_job.ask_reason() if world.is_main() else None
    return from_main("StopSignal.requested", None, reason, ON_PURPOSE)


# Slurm's warning, kept for a `StopSignal` block that the program has not reached yet

_REQUEUE_BY_THEMSELVES = ("lightning", "pytorch_lightning")  # They set no handler if they find one.


class HeldSignal:
    has_come = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True


@contextlib.contextmanager
def holding_slurms_warning() -> Iterator[None]:
    """SIGUSR1 would end the process. A handler that someone else has set, or sets later, is left alone."""
    is_wanted = "SLURM_JOB_ID" in os.environ and sys.modules.keys().isdisjoint(_REQUEUE_BY_THEMSELVES)
    if not is_wanted or threading.current_thread() is not threading.main_thread() or _is_handled(signal.SIGUSR1):
        yield
        return
    signal.signal(signal.SIGUSR1, held := HeldSignal())
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGUSR1) is held and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def _is_handled(number: int) -> bool:
    """Python does not know of a handler in C, such as faulthandler's."""
    with contextlib.suppress(OSError):
        caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())
        if caught and int(caught[1], 16) >> (number - 1) & 1:
            return True
    return signal.getsignal(number) != signal.SIG_DFL
