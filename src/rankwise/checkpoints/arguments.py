"""The numbers that a program passes to `Checkpoints`."""

import math
import numbers
from typing import Any, SupportsFloat

from torch import Tensor

from rankwise.checkpoints.folders import Score


def rating(score: SupportsFloat | None, loss: SupportsFloat | None) -> Score | None:
    if score is not None and loss is not None:
        raise ValueError("Pass either score or loss, and not both.")
    given = (
        Score(kind, float(value.detach() if isinstance(value, Tensor) else value))
        for kind, value in (("score", score), ("loss", loss))
        if value is not None
    )
    return next((each for each in given if not math.isnan(each.value)), None)


def optional(value: Any, name: str, *, least: int) -> int | None:
    return None if value is None else whole_number(value, name, least=least)


def whole_number(value: Any, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
