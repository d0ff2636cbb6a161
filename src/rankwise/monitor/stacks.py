"""Python stacks, cut down to the lines that a user would look for."""

import functools
import os
import re
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal, TypeVar

Frame = tuple[str, int, str]  # file, line, function
Work = Literal["checkpoint", "joining or leaving", "asking the monitor"]
Function = TypeVar("Function", bound=Callable[..., Any])

_RANKWISE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (os.path.dirname(traceback.__file__) + os.sep, "<frozen ")
_PDB = os.sep + "pdb.py"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")
_DUMPED = re.compile(r'\s*File "(.*)", line (\d+) in (.*)')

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


def frame_in_dump(line: str) -> Frame | None:
    """Read one line of faulthandler's output."""
    match = _DUMPED.fullmatch(line)
    return (match[1], int(match[2]), match[3]) if match else None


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
    index = index_of_site(frames)
    if index is None:
        return "an unknown line"
    file, line, _ = frames[index]
    return f"{_short(file)}:{line}"


def index_of_site(frames: Sequence[Frame]) -> int | None:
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
