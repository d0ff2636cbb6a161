"""Weighted means of named numbers."""

import marshal
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np
import torch

from rankwise.collectives.call import Call, uncompiled
from rankwise.collectives.groups import Group
from rankwise.collectives.structure import decode_key, encode_key, name_path


@uncompiled
def average_metrics(
    metrics: Mapping[str, SupportsFloat], *, weight: SupportsFloat = 1, group: Group | None = None
) -> dict[str, float]:
    """Each metric's mean over the ranks that have it, weighted by each rank's `weight`, in float64.

    A rank with weight 0 adds nothing: neither a NaN, nor a key that only it has.

    >>> average_metrics({"loss": loss}, weight=len(batch))  # 1.0 for three samples, 3.0 for one
    {'loss': 1.5}
    """
    with Call("average_metrics", group) as call:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a dict of numbers, not {type(metrics).__name__}.")
        own_weight = _number(weight, "weight")
        if not 0 <= own_weight < math.inf:
            raise ValueError(f"weight must be finite and not negative, not {own_weight}.")
        values = [v if type(v) is float else _number(v, name_path((k,), "metrics")) for k, v in metrics.items()]
        replies = call.agree(marshal.dumps([*map(encode_key, metrics)], 2), (own_weight, values))
    keys = [[*map(decode_key, marshal.loads(form))] for form in replies.forms]
    totals: dict[str, float] = {}
    weights: dict[str, float] = {}
    for variant, (share, values) in zip(replies.variants, replies.details, strict=True):
        for key, value in zip(keys[variant], values, strict=True) if share else ():
            totals[key] = totals.get(key, 0.0) + share * value
            weights[key] = weights.get(key, 0.0) + share
    return {key: total / weights[key] for key, total in totals.items()}


def _number(value: Any, name: str) -> float:
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) != 1:
            raise TypeError(f"{name} has shape {list(value.shape)}, but must be one number. Take its mean first.")
        value = value.item()
    if isinstance(value, str | bytes | np.complexfloating) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}.")
    return float(value)
