"""Slurm's compressed host lists."""

import itertools
import math
import re

from rankwise.errors import LaunchError

MOST_HOSTS = 1_000_000  # The largest cluster so far has about 160,000 nodes.
LONGEST_NAME = 255

# One host pattern, such as gpu-a[01-02,07]-ib, and the separator after it.
_PATTERN = re.compile(r"((?:[\w.-]|\[[^\[\]]*\])+)(?:[,\s]+|\Z)", re.ASCII)
_RANGE = re.compile(r"([0-9]{1,20})(?:-([0-9]{1,20}))?")

_Ranges = list[tuple[int, int, int]]  # first, last, width


def expand_hostlist(text: str) -> list[str]:
    """Expand a Slurm host list, as `scontrol show hostnames` does. It needs no job, and no Slurm.

    Args:
        text: The list, such as the value of SLURM_JOB_NODELIST.

    Returns:
        The names of the hosts, in Slurm's order.

    Raises:
        LaunchError: If the list is malformed, or names more than a million hosts.

    >>> expand_hostlist("gpu-a[01-02],gpu-b7")
    ['gpu-a01', 'gpu-a02', 'gpu-b7']
    """
    patterns = _parse(text.strip())
    if sum(math.prod(map(_count, pattern)) for pattern in patterns) > MOST_HOSTS:
        raise _malformed(text, f"it names more hosts than the limit of {MOST_HOSTS:,}")
    return [name for pattern in patterns for name in _expand(pattern)]


def _expand(pattern: list[str | _Ranges]) -> list[str]:
    """In Slurm's order: the last bracket varies fastest, then the first, the second, and so on."""
    pieces = [_spell(piece) for piece in pattern]
    heads = ["".join(reversed(head)) for head in itertools.product(*reversed(pieces[:-2]))]
    return ["".join(name) for name in itertools.product(heads, *pieces[-2:])]


def _parse(text: str) -> list[list[str | _Ranges]]:
    patterns: list[list[str | _Ranges]] = []
    position = 0
    while position < len(text):
        match = _PATTERN.match(text, position)
        if match is None:
            raise _malformed(text, f"the name at position {position} has a stray bracket or character")
        pieces = re.split(r"\[(.*?)\]", match[1], flags=re.DOTALL)  # text, ranges, text, ranges, ...
        if sum(map(len, pieces[::2])) + len(pieces) // 2 > LONGEST_NAME:
            raise _malformed(text, f"a name is longer than {LONGEST_NAME} characters")
        patterns.append([_ranges(text, piece) if i % 2 else piece for i, piece in enumerate(pieces)])
        position = match.end()
    return patterns


def _ranges(text: str, bracket: str) -> _Ranges:
    ranges = []
    for item in bracket.split(","):
        match = _RANGE.fullmatch(item)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise _malformed(text, f"{item!r} is not a number or a rising range")
        first, last = match[1], match[2] or match[1]
        ranges.append((int(first), int(last), len(first)))
    return ranges


def _count(piece: str | _Ranges) -> int:
    return 1 if isinstance(piece, str) else sum(last - first + 1 for first, last, _ in piece)


def _spell(piece: str | _Ranges) -> list[str]:
    if isinstance(piece, str):
        return [piece]
    return [str(number).zfill(width) for first, last, width in piece for number in range(first, last + 1)]


def _malformed(text: str, reason: str) -> LaunchError:
    return LaunchError(f"{text[:100]!r} is not a usable host list: {reason}.")
