"""Numbers as users pass them."""

import math
import numbers
from typing import Any


def integer(value: Any, name: str, *, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def optional_integer(value: Any, name: str, *, least: int | None = None) -> int | None:
    return None if value is None else integer(value, name, least=least)


def one_number(value: Any, name: str) -> float:
    """From a real number, or a tensor or an array that holds one. An integer stays an integer."""
    if hasattr(value, "shape"):
        if math.prod(value.shape) != 1:
            raise TypeError(f"{name} has shape {list(value.shape)}, but must be one number. Take its mean first.")
        value = value.item()
    if not hasattr(value, "__float__") or (isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}.")
    return value if isinstance(value, int) else float(value)
