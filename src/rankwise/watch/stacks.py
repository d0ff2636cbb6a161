"""Python stacks, cut down to the lines that a user would look for."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType, TracebackType

Frame = tuple[str, int, str]  # file, line, function

_RANKWISE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")
_DUMPED = re.compile(r'\s*File "(.*)", line (\d+) in (.*)')


def frames_of(frame: FrameType | None) -> list[Frame]:
    """The stack that ends in `frame`, outermost first."""
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def frames_of_error(traceback: TracebackType | None) -> list[Frame]:
    frames = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        frames.append((code.co_filename, traceback.tb_lineno or 0, code.co_name))
        traceback = traceback.tb_next
    return frames


def frame_in_dump(line: str) -> Frame | None:
    """Read one line of faulthandler's output."""
    match = _DUMPED.fullmatch(line)
    return (match[1], int(match[2]), match[3]) if match else None


def condense(frames: Sequence[Frame]) -> list[str]:
    """The user's own frames, then the innermost of the libraries that they called."""
    own = [index for index, (file, _, _) in enumerate(frames) if _library(file) is None]
    inner = [frame for frame in frames[own[-1] + 1 if own else 0 :] if _library(frame[0]) != "rankwise"]
    shown = [frames[index] for index in own[-5:]] + inner[-2 if own else -5 :]
    return [f"{_short(file)}:{line} in {function}" for file, line, function in shown]


def site(frames: Sequence[Frame]) -> str:
    """The line that called into rankwise or torch, as in "train.py:88"."""
    for file, line, _ in reversed(frames):
        if _library(file) not in ("rankwise", "torch", "python"):
            return f"{_short(file)}:{line}"
    return "an unknown line"


def call_site() -> str:
    return site(frames_of(sys._getframe()))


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
