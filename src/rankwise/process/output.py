"""Output once per job, or from every rank with a label. Nothing here touches the builtin `print`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from rankwise import runtime, world
from rankwise.messages import summarize

if TYPE_CHECKING:
    from tqdm import tqdm

Item = TypeVar("Item")

_PRINT_DEFAULTS = {"sep": " ", "end": "\n", "file": None, "flush": False}
_MOST_CHARACTERS = 300
_SECONDS_WITHOUT_A_BAR = 2.0


def print(*values: object, all_ranks: bool = False, **print_options: Any) -> None:
    """Print on the main rank only, or on every rank with a label. It does not communicate.

    Each line is one write, so the lines of different ranks do not mix.

    Args:
        values: What to print.
        all_ranks: Whether every rank prints, with its rank before each line.
        print_options: The builtin's `sep`, `end`, `file` and `flush`.

    Raises:
        TypeError: For any other option.

    >>> print("loss", loss, all_ranks=True)
    [rank 1] loss 0.25
    [rank 0] loss 0.5
    """
    # The builtin is not used, since a pasted distributed.py may have muted it.
    options: dict[str, Any] = dict(_PRINT_DEFAULTS)
    for name, value in print_options.items():
        if name not in options:
            raise TypeError(f"print takes all_ranks, sep, end, file and flush, but not {name}.")
        if name in ("sep", "end") and not isinstance(value, str | None):
            raise TypeError(f"{name} must be None or a string, not {type(value).__name__}.")
        if value is not None:
            options[name] = value
    file = sys.stdout if options["file"] is None else options["file"]
    if not (all_ranks or world.is_main()):
        note_muted(values, sys._getframe().f_back)
        return
    if file is None:
        return
    label = f"[rank {world.rank()}] " if all_ranks else ""
    for line in re.findall(r".*\n|.+", options["sep"].join(map(str, values)) + options["end"]):
        file.write(label + line)
        if all_ranks and hasattr(file, "flush"):  # A buffer that fills up would be cut in the middle of a line.
            file.flush()
    if options["flush"]:
        file.flush()


def note_muted(values: Sequence[object], caller: FrameType | None) -> None:
    """In case this rank leaves next. Only plain values are shown, as turning a tensor into text waits for the GPU."""
    if caller and (text := " ".join(map(_cheap_text, values)).strip()):
        runtime.current().activity.muted_print = (
            f"at {os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}: {text}"
        )


def _cheap_text(value: object) -> str:
    if isinstance(value, BaseException):
        return summarize(value)
    is_plain = isinstance(value, str | float | PurePath | None) or (isinstance(value, int) and value.bit_length() < 64)
    return str(value)[:_MOST_CHARACTERS] if is_plain else f"<{type(value).__name__}>"


def progress(iterable: Iterable[Item], **tqdm_options: Any) -> tqdm[Item]:
    """Show one progress bar for the job. It does not communicate.

    Where the output is not a terminal, the bar is a plain line every `mininterval` (30 s) and at the end.

    Args:
        iterable: This rank's items.
        tqdm_options: For tqdm, such as `desc` and `total`.

    Returns:
        A tqdm on every rank. Only the main rank's is shown.
    """
    from tqdm import tqdm

    from rankwise.process.bars import Undrawn

    if done := getattr(iterable, "_batches_done", 0):  # A TrainLoader yields the rest of its epoch.
        tqdm_options = {"initial": done, **tqdm_options}
    file = tqdm_options.get("file") or sys.stderr
    in_notebook = type(file).__module__.startswith("ipykernel")
    if world.is_main() and (in_notebook or (hasattr(file, "isatty") and file.isatty())):
        return tqdm(iterable, **tqdm_options)
    return Undrawn(iterable, file if world.is_main() else None, **tqdm_options)


@contextlib.contextmanager
def counting_bytes(what: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives the function that counts. On a terminal, work that takes long gets a bar."""
    if not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty() and world.is_main()):
        yield int
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=total, unit="B", unit_scale=True, leave=False, delay=_SECONDS_WITHOUT_A_BAR) as bar:
        yield bar.update
