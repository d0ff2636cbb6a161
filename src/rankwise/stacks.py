"""Reading Python's stacks without harming their threads, and cutting them down to the lines that a user looks for."""

import contextlib
import functools
import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, TypeVar

from rankwise.torch_internals.frames import is_autograd_thread, waiting_call

Frame = tuple[str, int, str]  # file, line, function
Work = Literal["checkpoint", "joining or leaving", "asking the monitor"]
Function = TypeVar("Function", bound=Callable[..., Any])

_RANKWISE = os.path.dirname(__file__) + os.sep
_STANDARD = (os.path.dirname(traceback.__file__) + os.sep, "<frozen ")
_PDB = os.sep + "pdb.py"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")


_work_by_function: dict[tuple[str, str], Work] = {}


def labelled(work: Work) -> Callable[[Function], Function]:
    """A thread that is inside the function counts as doing this work. The function itself is not changed."""

    def register(function: Function) -> Function:
        _work_by_function[function.__code__.co_filename, function.__name__] = work
        return function

    return register


def work_in(frames: Sequence[Frame]) -> list[Work]:
    """The labels of a stack's functions, outermost first."""
    return [work for file, _, function in frames if (work := _work_by_function.get((file, function)))]


def chain_of(frame: FrameType | None) -> list[FrameType]:
    """The stack that ends in `frame`, outermost first."""
    chain = []
    while frame is not None:
        chain.append(frame)
        frame = frame.f_back
    return chain[::-1]


def chain_of_error(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def frames_in(chain: Sequence[FrameType]) -> list[Frame]:
    """Unlike the frames themselves, these keep no tensor alive."""
    return [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in chain]


def frames_of_error(error: BaseException) -> list[Frame]:
    steps = traceback.walk_tb(error.__traceback__)
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in steps]


def has_users_code(frames: Sequence[Frame]) -> bool:
    return any(_library(file) is None for file, _, _ in frames)


def leaves_python(frames: Sequence[Frame]) -> bool:
    """Whether the stack holds more than the standard library."""
    return any(_library(file) != "python" for file, _, _ in frames)


def before_debugger(frames: Sequence[Frame]) -> list[Frame]:
    """The program's part of a stack that has stopped in a debugger, and all of any other."""
    if not any(function == "interaction" and file.endswith(_PDB) for file, _, function in frames):
        return list(frames)
    functions = [function for _, _, function in frames]
    first = min(functions.index(name) for name in ("trace_dispatch", "interaction") if name in functions)
    return list(frames[:first])


def traceback_outside_rankwise(error: BaseException) -> str:
    """To follow an exception's summary. Empty if the user's own code had no part in it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _library(frame.filename) != "rankwise"]
    if all(_library(frame.filename) in ("python", "torch") for frame in frames):
        return ""
    return "\nTraceback (most recent call last):\n" + "".join(traceback.format_list(frames[-30:])).rstrip()


def condense(frames: Sequence[Frame]) -> list[str]:
    """The user's own frames, then the innermost of the libraries that they called."""
    files = [file for file, _, _ in frames]
    # "<string>" is the `python -c` with which multiprocessing starts a process.
    own = [index for index, file in enumerate(files) if _library(file) is None and file != "<string>"]
    ours = [index for index, file in enumerate(files) if _library(file) == "rankwise"]
    inner = list(frames[max(own + ours, default=-1) + 1 :])
    if "asking the monitor" in work_in(frames):
        inner = []
    shown = [frames[index] for index in own[-5:]] + inner[-2 if own else -5 :]
    return [f"{_short(file)}:{line} in {function}" for file, line, function in shown]


def site(frames: Sequence[Frame]) -> str:
    """The line that called into rankwise or torch, as in "train.py:88"."""
    index = _index_of_site(frames)
    if index is None:
        return "an unknown line"
    file, line, _ = frames[index]
    return f"{_short(file)}:{line}"


def call_site() -> str:
    """The line that has called into rankwise, as in "train.py:88"."""
    frames = frames_in(chain_of(sys._getframe()))
    tops = other_threads().values() if is_autograd_thread(frames) else ()
    return site(continued(frames, (frames_in(chain_of_other(top)) for top in tops)))


def continued(frames: list[Frame], others: Iterable[list[Frame]]) -> list[Frame]:
    """On a GPU, backward runs on a thread of its own, whose stack continues that of the thread that called it."""
    if is_autograd_thread(frames):
        for other in others:
            if waiting_call(other) == "backward" and other is not frames:
                return other + frames
    return frames


def script_frames() -> list[FrameType]:
    """The running script's top level, which still tells its last line at exit. It keeps no variable alive."""
    modules = (frame for frame in chain_of(sys._getframe()) if frame.f_code.co_name == "<module>")
    return [frame for frame in modules if frame.f_globals.get("__name__") == "__main__"]


def uncaught_exception() -> BaseException | None:
    """The exception that has ended the main program, while its threads and `atexit` handlers still run."""
    return None if threading.main_thread().is_alive() else exception_at_the_top()


def exception_at_the_top() -> BaseException | None:
    """The exception that ends the main program, from the moment at which `sys.excepthook` is called.

    Python leaves it in `sys.last_value`. So does C code that prints an error and goes on, but only an uncaught one has
    come all the way up.
    """
    error: BaseException | None = getattr(sys, "last_value", None)
    is_at_prompt = hasattr(sys, "ps1") or sys.flags.inspect
    if is_at_prompt or not isinstance(error, BaseException) or error.__traceback__ is None:
        return None
    outermost = error.__traceback__.tb_frame
    place = outermost.f_globals.get("__name__"), outermost.f_code.co_name
    is_at_top = outermost.f_back is None and place in (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
    return error if is_at_top else None


def _index_of_site(frames: Sequence[Frame]) -> int | None:
    for index in reversed(range(len(frames))):
        file, _, _ = frames[index]
        if _library(file) not in ("rankwise", "torch", "python"):
            return index
    return None


@functools.cache
def _library(file: str) -> str | None:
    if file.startswith(_RANKWISE):
        return "rankwise"
    if installed := _INSTALLED.fullmatch(file):
        return re.split(r"[/\\]", installed[1])[0]
    return "python" if file.startswith(_STANDARD) else None


@functools.cache
def _short(file: str) -> str:
    installed = _INSTALLED.fullmatch(file)
    return installed[1] if installed else os.path.basename(file)


# Other threads

_paused_threshold = 0  # The collector's own, while it is paused.


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of each. With this thread's own, they would form a cycle, and keep variables alive."""
    with _collector_paused():
        tops = sys._current_frames()
    del tops[threading.get_ident()]
    return tops


def chain_of_other(top: FrameType | None) -> list[FrameType]:
    """`f_back` allocates. If that ran a finalizer, the thread could go on, and Python 3.11 would read a freed frame."""
    with _collector_paused():
        return chain_of(top)


def handled_exceptions() -> dict[int, BaseException]:
    """By thread, for those that are in an `except` or `finally` block."""
    with _collector_paused():
        current = sys._current_exceptions()
    errors = {thread: info[1] if isinstance(info, tuple) else info for thread, info in current.items()}
    return {thread: error for thread, error in errors.items() if error is not None}


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Before Python 3.12, a collection can start in `sys._current_frames()` and deadlock (CPython issue 106883).

    Not `gc.disable`: training loops call that themselves, and our `gc.enable` could undo it.
    """
    global _paused_threshold
    threshold = gc.get_threshold()[0]
    if sys.version_info >= (3, 12) or not threshold:
        yield
        return
    _paused_threshold = threshold
    gc.set_threshold(0)
    try:
        yield
    finally:
        _resume_collector(threshold)


def _resume_collector(threshold: int) -> None:
    global _paused_threshold
    if threshold and not gc.get_threshold()[0]:
        gc.set_threshold(threshold)
    _paused_threshold = 0


if hasattr(os, "register_at_fork"):  # The thread that has paused it does not exist in the child.
    os.register_at_fork(after_in_child=lambda: _resume_collector(_paused_threshold))
