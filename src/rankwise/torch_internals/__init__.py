"""All that rankwise takes from torch beyond its documented API: private calls, error texts and version checks.

Each has a test in tests/test_torch_internals.py. If one stops working, its feature is off, and that is said once.
"""

from __future__ import annotations

import functools
import gc
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from rankwise.messages import notify, summarize

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def optional(
    feature: str, fallback: Callable[..., Any]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Whenever torch does not have the shape that the function expects, `fallback` answers. That is said once."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        owes_notice = True

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            nonlocal owes_notice
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, LookupError, TypeError) as error:
                *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
                if innermost.f_globals.get("__name__", "").partition(".")[0] not in ("rankwise", "torch", "importlib"):
                    raise  # It is the program's own, as from a signal handler.
                if owes_notice:
                    owes_notice = False
                    notify(f"{feature} is off, as torch {torch.__version__} has changed ({summarize(error)}).")
            answer: Result = fallback(*args, **kwargs)
            return answer

        return call

    return decorate


def instances_of(kind: type[Result]) -> list[Result]:
    """Those that are alive, as torch keeps no list. It takes some 0.1 s for a million objects.

    A list of all objects would hold the tuples that other threads are building, which makes those threads raise.
    """
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]
