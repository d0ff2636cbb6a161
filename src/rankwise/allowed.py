"""The one way to switch a check off: `allow`, or the variable RANKWISE_ALLOW."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Literal, get_args

Check = Literal[
    "nonfinite-weights",
    "different-replicas",
    "different-data",
    "overwrite",
    "changed-settings",
    "incomplete-state",
    "running-alone",
    "no-key",
]
VARIABLE = "RANKWISE_ALLOW"


class Allowance:
    """It holds from the moment it is made. As a `with` block, it ends with the block."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names
        _active.append(self)

    def __enter__(self) -> None:
        if self not in _active:
            _active.append(self)

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(ValueError):
            _active.remove(self)


_active: list[Allowance] = []


def allow(*names: str) -> Allowance:
    """Switch checks off: for the rest of the process, or as a `with` block. It communicates nothing.

    A check is off if any rank has allowed it at the call that is checked.
    `RANKWISE_ALLOW=a,b` does the same for a launch.

    Args:
        names: The checks, as their errors name them.

    Returns:
        A context manager, at whose end the checks are on again.

    Raises:
        ValueError: If a name is unknown. The error lists the names.

    >>> with allow("nonfinite-weights"):
    ...     save_checkpoint(state, "diverged.pt")
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'allow takes the names of checks, as in allow("overwrite"), not {names!r}.')
    return Allowance(parse(names, "allow"))


def allowed() -> frozenset[str]:
    """The checks that this rank has switched off now."""
    return parse([os.environ.get(VARIABLE, "")], VARIABLE).union(*(each.names for each in _active))


def parse(texts: Iterable[str], source: str) -> frozenset[str]:
    names = frozenset(name.strip("\"'") for name in " ".join(texts).lower().replace("_", "-").replace(",", " ").split())
    if unknown := names.difference(get_args(Check), [""]):
        raise ValueError(
            f"{source} names the unknown check {min(unknown)!r}. The checks are: {', '.join(get_args(Check))}."
        )
    return names


def way_out(check: Check, condition: str) -> str:
    """The last line of a check's error."""
    return f'If {condition}, call rw.allow("{check}").'
