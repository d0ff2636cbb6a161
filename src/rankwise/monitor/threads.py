"""Looking at this process's other threads without harming them."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from rankwise import torch_internals
from rankwise.messages import summarize
from rankwise.monitor import stacks
from rankwise.monitor.records import Thread
from rankwise.timeouts import ServiceThread

_IDLE_IN = tuple(os.sep + name for name in ("threading.py", "selectors.py", os.path.join("futures", "thread.py")))
_JOINS = {"threading.py": ("join", "_shutdown"), "_base.py": ("result", "exception", "wait", "as_completed")}


class ThreadSample(NamedTuple):
    frames: list[stacks.Frame]
    instruction: int
    arguments: torch_internals.CallArguments | None
    workers: Sequence[tuple[int, int]]
    """The ids and pids of a DataLoader's workers, if it waits for one."""


def sample_threads(wanted: Container[int | None] | None) -> dict[int, ThreadSample]:
    """By thread id. A pool may have hundreds of idle threads, so of those only the `wanted` are taken, if given."""
    tops = _top_frames()
    return {
        thread: _sample(top)
        for thread, top in tops.items()
        if wanted is None or thread in wanted or not top.f_code.co_filename.endswith(_IDLE_IN)
    }


def describe_threads(
    samples: dict[int, ThreadSample], still: Mapping[int, float], *, with_exceptions: bool
) -> list[Thread]:
    """The main thread; then those that run the user's code; then those in a library."""
    main = threading.main_thread().ident
    known = {thread.ident: thread for thread in threading.enumerate()}
    handling = _exceptions() if with_exceptions else {}
    shown = [thread for thread, sample in samples.items() if thread == main or stacks.leaves_python(sample.frames)]
    shown.sort(key=lambda thread: (thread != main, not stacks.has_users_code(samples[thread].frames)))
    programs = {thread: stacks.before_debugger(whole_stack(samples, thread)) for thread in shown}
    return [
        Thread(
            id=thread,
            stack=stacks.condense(programs[thread]),
            name=known[thread].name if thread in known else "a thread of torch",
            is_joining=_is_joining(samples[thread].frames),
            handling=handling.get(thread, ""),
            site=stacks.site(programs[thread]),
            inside=_inside(samples[thread]),
            still=still[thread],
        )
        for thread in shown
        if not isinstance(known.get(thread), ServiceThread)
    ]


def whole_stack(samples: dict[int, ThreadSample], thread: int) -> list[stacks.Frame]:
    return _continued(samples[thread].frames, samples.values())


def frames_of_main_thread() -> list[stacks.Frame]:
    return stacks.frames_in(_chain_of_other(_top_frames().get(threading.main_thread().ident or 0)))


def line_of_main_thread() -> str:
    frames = frames_of_main_thread()
    return stacks.site(frames) + (", waiting for its DataLoader" if torch_internals.waits_for_loader(frames) else "")


def call_site() -> str:
    """The line that has called into rankwise, as in "train.py:88"."""
    frames = stacks.frames_in(stacks.chain_of(sys._getframe()))
    others = sample_threads(None).values() if torch_internals.is_autograd_thread(frames) else ()
    return stacks.site(_continued(frames, others))


def _continued(frames: list[stacks.Frame], others: Iterable[ThreadSample]) -> list[stacks.Frame]:
    """On a GPU, backward runs on a thread of its own, whose stack continues that of the thread that called it."""
    if torch_internals.is_autograd_thread(frames):
        for other in others:
            if torch_internals.waiting_call(other.frames) == "backward" and other.frames is not frames:
                return other.frames + frames
    return frames


def uncaught_exception() -> BaseException | None:
    """The exception that has ended the main program, while its threads and `atexit` handlers still run.

    Python leaves it in `sys.last_value`. So does C code that prints an error and goes on, but only an uncaught one has
    come all the way up, and has ended the main thread.
    """
    error: BaseException | None = getattr(sys, "last_value", None)
    is_at_prompt = hasattr(sys, "ps1") or sys.flags.inspect
    if is_at_prompt or not isinstance(error, BaseException) or error.__traceback__ is None:
        return None
    outermost = error.__traceback__.tb_frame
    place = outermost.f_globals.get("__name__"), outermost.f_code.co_name
    is_at_top = outermost.f_back is None and place in (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
    return error if is_at_top and not threading.main_thread().is_alive() else None


def _top_frames() -> dict[int, FrameType]:
    """Of the other threads. With this thread's own, they would form a cycle, and keep variables alive."""
    with _collector_paused():
        tops = sys._current_frames()
    del tops[threading.get_ident()]
    return tops


def _chain_of_other(top: FrameType | None) -> list[FrameType]:
    """`f_back` allocates. If that ran a finalizer, the thread could go on, and Python 3.11 would read a freed frame."""
    with _collector_paused():
        return stacks.chain_of(top)


def _sample(top: FrameType) -> ThreadSample:
    chain = _chain_of_other(top)
    arguments, workers = torch_internals.call_arguments(chain), torch_internals.awaited_workers(chain)
    return ThreadSample(stacks.frames_in(chain), top.f_lasti, arguments, workers)


def _inside(sample: ThreadSample) -> str:
    frames = sample.frames
    if len(stacks.before_debugger(frames)) < len(frames):
        return "debugger"
    if "checkpoint" in (work := stacks.work_in(frames)):
        return "checkpoint"
    if "joining or leaving" in work:
        return "rankwise"
    return "DataLoader" if sample.workers else torch_internals.waiting_call(frames) or ""


def _exceptions() -> dict[int, str]:
    with _collector_paused():
        current = sys._current_exceptions()
    errors = {thread: info[1] if isinstance(info, tuple) else info for thread, info in current.items()}
    return {thread: summarize(error) for thread, error in errors.items() if error is not None}


def _is_joining(frames: Sequence[stacks.Frame]) -> bool:
    return any(function in _JOINS.get(os.path.basename(file), ()) for file, _, function in frames[-3:])


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Before Python 3.12, a collection can start in `sys._current_frames()` and deadlock (CPython issue 106883).

    Not `gc.disable`: training loops call that themselves, and our `gc.enable` could undo it.
    """
    threshold = gc.get_threshold()[0]
    if sys.version_info >= (3, 12) or not threshold:
        yield
        return
    gc.set_threshold(0)
    try:
        yield
    finally:
        if not gc.get_threshold()[0]:
            gc.set_threshold(threshold)
