"""Reports and notices: the wording that they share, so that each stays short at any number of ranks, and their log."""

import contextlib
import logging
import select
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

Key = TypeVar("Key", bound=Hashable)

MOST_RUNS = 8
MOST_ROWS = 8
_LONGEST_LINE = 300
NCCL_ADVICE = (
    "The connection between the GPUs may not work. On one host, try NCCL_P2P_DISABLE=1. On several, set "
    "NCCL_SOCKET_IFNAME to an interface over which they reach each other. NCCL_DEBUG=INFO shows what nccl tries."
)


def name_ranks(ranks: Iterable[int]) -> str:
    """Name ranks as "rank 3" or "ranks 0-2, 4-63"."""
    return name_runs(runs_of(ranks))


def runs_of(ranks: Iterable[int]) -> list[list[int]]:
    """The first and the last rank of each unbroken run."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return runs


def name_runs(runs: Sequence[Sequence[int]]) -> str:
    text = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs[:MOST_RUNS])
    if unnamed := sum(last - first + 1 for first, last in runs[MOST_RUNS:]):
        text += f" and {unnamed} more"
    return f"rank {text}" if text.isdecimal() else f"ranks {text}"


def ranks_by(states: Iterable[tuple[int, Key]]) -> dict[Key, list[int]]:
    """Turn (rank, state) pairs into the ranks of each state, in order of first appearance."""
    groups: dict[Key, list[int]] = {}
    for rank, state in states:
        groups.setdefault(state, []).append(rank)
    return groups


def rank_table(states: Iterable[tuple[int, str]], hosts: Mapping[int, str]) -> str:
    """One line for the ranks of each state. A rank that stands alone is shown with its host."""
    return table(
        [
            (name_ranks(ranks) + (f" ({hosts[ranks[0]]})" if len(ranks) == 1 else ""), state)
            for state, ranks in ranks_by(states).items()
        ]
    )


def table(rows: Sequence[Sequence[str]], most: int = MOST_ROWS) -> str:
    """Indented, aligned columns."""
    shown = rows[:most]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    if len(rows) > most:
        lines.append(f"  and {len(rows) - most} more")
    return "\n".join(lines)


def duration(seconds: float) -> str:
    """Writes seconds as "45 s", "6 min" or "3 h 12 min"."""
    minutes = int(seconds // 60)
    if minutes < 2:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def printable(line: str) -> str:
    """One line, cut short, with nothing that a terminal would take for a command."""
    line = line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + " ..."
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in line)


def summarize(error: BaseException) -> str:
    """An exception as "ValueError: bad batch", cut to a few lines."""
    try:
        text = str(error)
    except Exception:  # This runs while a failure is being reported, so it must not fail itself.
        text = ""
    text = text if len(text) <= 600 else text[:600] + " ..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


# Reports and notices. They go to the `rankwise` logger, and reach the console once whatever its set-up.

_LOGGER = logging.getLogger("rankwise")
_SECONDS_FOR_A_FULL_PIPE = 1.0


def notify(text: str, ranks: Iterable[int] = ()) -> None:
    """Log a warning. It never raises, and does not wait for a console that nobody reads.

    `ranks` are those at fault. The record has them under that name.
    The root logger's level does not apply: programs raise it to mute the ranks other than 0, and any rank may be
    the only one left to report. A level on the `rankwise` logger itself does.
    """
    if _LOGGER.level > logging.WARNING:
        return
    record = _LOGGER.makeRecord(_LOGGER.name, logging.WARNING, __file__, 0, text, (), None, extra={"ranks": (*ranks,)})
    if not _LOGGER.filter(record):
        return
    streams = [(each, getattr(each, "stream", None)) for each in handlers_of(_LOGGER) if each.level <= record.levelno]
    is_on_console = False
    for handler, stream in streams:
        if is_console(stream) and not _is_full(stream):
            with contextlib.suppress(Exception):
                is_on_console |= bool(handler.handle(record))
    if not is_on_console and not _is_full(sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None.
            sys.stderr.write(f"rankwise: {text}\n")  # In one piece, so that ranks do not interleave.
            sys.stderr.flush()
    for handler, stream in streams:  # Files come last, as their server may be what the report is about.
        if not is_console(stream):
            with contextlib.suppress(Exception):
                handler.handle(record)


def is_console(stream: object) -> bool:
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def handlers_of(first: logging.Logger) -> Iterator[logging.Handler]:
    """The handlers that a logger's records go to, in order."""
    logger: logging.Logger | None = first
    while logger:
        yield from list(logger.handlers)
        logger = logger.parent if logger.propagate else None


def _is_full(stream: Any) -> bool:
    """A write that blocks would keep the stream's lock, and Python waits for that lock at exit."""
    try:
        _, writable, _ = select.select([], [stream], [], _SECONDS_FOR_A_FULL_PIPE)
    except (OSError, ValueError, TypeError):  # It is no file, as in a notebook.
        return False
    return not writable
