"""Output once per job, or from every rank with a label. Nothing here touches the builtin `print`."""

import builtins
import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from rankwise import world

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 30.0


def print(*values: object, all_ranks: bool = False, **print_options: Any) -> None:
    """The builtin `print`, on the main rank alone; or with `all_ranks`, on every rank, each line labelled."""
    file = print_options.pop("file", None) or sys.stdout
    flush = print_options.pop("flush", False)
    text = io.StringIO()
    if all_ranks or world.is_main():
        builtins.print(*values, file=text, **print_options)
    if file is None:
        return
    label = f"[rank {world.rank()}] " if all_ranks else ""
    for line in text.getvalue().splitlines(keepends=True):
        file.write(label + line)
        if flush or all_ranks:
            file.flush()


def progress(iterable: Iterable[Item], **tqdm_options: Any) -> Iterator[Item]:
    """One tqdm bar per job."""
    from tqdm import tqdm

    return iter(tqdm(iterable, **{"disable": not world.is_main(), **tqdm_options}))
