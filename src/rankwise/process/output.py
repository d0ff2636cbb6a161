"""Output once per job, or from every rank with a label. Nothing here touches the builtin `print`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from rankwise import world

if TYPE_CHECKING:
    from tqdm import tqdm

Item = TypeVar("Item")

_PRINT_DEFAULTS = {"sep": " ", "end": "\n", "file": None, "flush": False}


def print(*values: object, all_ranks: bool = False, **print_options: Any) -> None:
    """The builtin `print`, on the main rank alone; or with `all_ranks`, on every rank, each line labelled.

    Each line is one write, so the lines of different ranks do not mix.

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
    if file is None or not (all_ranks or world.is_main()):
        return
    label = f"[rank {world.rank()}] " if all_ranks else ""
    for line in re.findall(r".*\n|.+", options["sep"].join(map(str, values)) + options["end"]):
        file.write(label + line)
        if all_ranks and hasattr(file, "flush"):  # A buffer that fills up would be cut in the middle of a line.
            file.flush()
    if options["flush"]:
        file.flush()


def progress(iterable: Iterable[Item], **tqdm_options: Any) -> tqdm[Item]:
    """A tqdm on every rank, of which only the main rank's shows.

    Where the output is not a terminal, it shows as a plain line every `mininterval` (30 s) and at the end.
    """
    from tqdm import tqdm

    from rankwise.process.bars import Undrawn

    file = tqdm_options.get("file") or sys.stderr
    in_notebook = type(file).__module__.startswith("ipykernel")
    if world.is_main() and (in_notebook or (hasattr(file, "isatty") and file.isatty())):
        return tqdm(iterable, **tqdm_options)
    return Undrawn(iterable, file if world.is_main() else None, **tqdm_options)
