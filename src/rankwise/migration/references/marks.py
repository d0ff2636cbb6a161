"""The words that the references have beyond plain torch."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

ANY: Any = ...
"""A copy may have any value here."""


def any_messages() -> None:
    """A copy may print and warn as it likes on this path."""


def variant_of(names: str, *differences: str) -> Callable[[Function], Function]:
    """A copy may also do this, on any of its paths. The user is told the `differences` that can be noticed."""
    return lambda function: function


def joins(*, on_args_device: bool = False) -> Callable[[Function], Function]:
    """The function joins a job, so a copy may do less than it: see `migration/joins.py`."""
    return lambda function: function
