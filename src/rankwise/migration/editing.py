"""A swap as new bytes, as a unified diff, and as a change on disk."""

import contextlib
import difflib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise.checkpoints.files import replacing
from rankwise.errors import RankwiseError
from rankwise.migration.plan import Swap
from rankwise.migration.source import first_line

_BOM = b"\xef\xbb\xbf"
_LONGEST_IMPORT = 79


class Edit(NamedTuple):
    """The lines from `start` up to `end`, counted from 0, become `new`."""

    start: int
    end: int
    new: Sequence[bytes] = ()


def _edits(swap: Swap, lines: Sequence[bytes]) -> list[Edit]:
    """The import takes the place of the first definition. Each of the others goes with the blank lines above it."""
    edits: list[Edit] = []
    for node in (swap.source.definitions[name] for name in swap.going):
        start, end = first_line(node) - 1, node.end_lineno or 0
        while node.decorator_list and not lines[start].removeprefix(_BOM).lstrip().startswith(b"@"):
            start -= 1  # The decorator's expression begins on a later line than its @.
        if not edits:
            edits.append(Edit(start, end, _import_lines(swap, lines[start], lines)))
            continue
        while not lines[start - 1].strip():
            start -= 1
        edits.append(Edit(start, end))
    return edits


def _import_lines(swap: Swap, replaced: bytes, lines: Sequence[bytes]) -> list[bytes]:
    names = sorted(swap.going)
    text = [f"from {swap.module} import {', '.join(names)}"]
    if len(text[0]) > _LONGEST_IMPORT:
        text = [f"from {swap.module} import (", *(f"    {name}," for name in names), ")"]
    line_end = next(filter(None, (line[len(line.rstrip(b"\r\n")) :] for line in (replaced, *lines))), b"\n")
    first, *others = (line.encode() + line_end for line in text)
    return [_BOM + first if replaced.startswith(_BOM) else first, *others]


def new_content(swap: Swap) -> bytes:
    lines = swap.source.content.splitlines(keepends=True)
    for start, end, new in reversed(_edits(swap, lines)):
        lines[start:end] = new
    return b"".join(lines)


def unified_diff(swap: Swap) -> str:
    if not swap.going:
        return ""
    texts = (each.decode(errors="surrogateescape") for each in (swap.source.content, new_content(swap)))
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in texts)
    lines = difflib.unified_diff(old, new, _quoted(f"a/{swap.source.path}"), _quoted(f"b/{swap.source.path}"))
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _quoted(path: str) -> str:
    """As git writes a name with unusual characters."""
    if re.fullmatch(r"[\w./+@=,-]+", path, re.ASCII):
        return path
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in os.fsencode(path))
    return f'"{"".join(escaped)}"'


def write(root: Path, swaps: Sequence[Swap]) -> None:
    """Every new file is written beside its old one before any takes its place."""
    try:
        with contextlib.ExitStack() as drafts:
            for swap in (swap for swap in swaps if swap.going):
                file = root / swap.source.path
                if file.read_bytes() != swap.source.content:
                    raise RankwiseError(
                        f"{swap.source.path!r} has changed meanwhile, so nothing was written. Try again."
                    )
                if not os.access(file, os.W_OK):
                    raise RankwiseError(f"{swap.source.path!r} is read-only, so nothing was written. Make it writable.")
                drafts.enter_context(replacing(file)).write_bytes(new_content(swap))
    except OSError as error:
        raise RankwiseError(f"Cannot write the change: {error}") from None
