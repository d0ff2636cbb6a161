"""Weighted means of named numbers."""

import functools
import marshal
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np
import torch

from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.collectives.structure import decode_key, encode_key, name_path
from rankwise.comm.call import Call
from rankwise.comm.headers import Replies


@uncompiled
def average_metrics(
    metrics: Mapping[str, SupportsFloat], *, weight: SupportsFloat = 1, group: Group | None = None
) -> dict[str, float]:
    """Each metric's mean over the ranks that have it, weighted by each rank's `weight`, in float64.

    A rank with weight 0 adds nothing: neither a NaN, nor a key that only it has.

    >>> average_metrics({"loss": loss}, weight=len(batch))  # 1.0 for three samples, 3.0 for one
    {'loss': 1.5}
    """
    replies = run("average_metrics", group, lambda call: _exchange(call, metrics, weight))
    # Ranks with the same keys are summed as lists first. Usually that is all of them.
    by_variant: dict[int, tuple[float, list[float]]] = {}
    for variant, (share, values) in zip(replies.variants, replies.details, strict=True):
        if share:
            so_far, sums = by_variant.get(variant) or (0.0, [0.0] * len(values))
            by_variant[variant] = so_far + share, [total + share * v for total, v in zip(sums, values, strict=True)]
    totals: dict[str, tuple[float, float]] = {}
    for variant, (share, sums) in by_variant.items():
        pairs = zip(_decode(replies.forms[variant]), sums, strict=True)
        if len(by_variant) == 1:
            return {key: total / share for key, total in pairs}
        for key, total in pairs:
            so_far, earlier = totals.get(key, (0.0, 0.0))
            totals[key] = so_far + share, earlier + total
    return {key: total / share for key, (share, total) in totals.items()}


def _exchange(call: Call, metrics: Mapping[str, SupportsFloat], weight: SupportsFloat) -> Replies:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict of numbers, not {type(metrics).__name__}.")
    own_weight = _number(weight, "weight")
    if not 0 <= own_weight < math.inf:
        raise ValueError(f"weight must be finite and not negative, not {own_weight}.")
    values = [v if type(v) is float else _number(v, name_path((k,), "metrics")) for k, v in metrics.items()]
    return call.agree(_encode(tuple(metrics)), (own_weight, values))


@functools.lru_cache(maxsize=64)
def _encode(keys: tuple[str, ...]) -> bytes:
    return marshal.dumps([*map(encode_key, keys)], 2)


@functools.lru_cache(maxsize=64)
def _decode(form: bytes) -> list[str]:
    return [*map(decode_key, marshal.loads(form))]


def _number(value: Any, name: str) -> float:
    if type(value) is int:
        return float(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) != 1:
            raise TypeError(f"{name} has shape {list(value.shape)}, but must be one number. Take its mean first.")
        value = value.item()
    if isinstance(value, str | bytes | np.complexfloating) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}.")
    return float(value)
