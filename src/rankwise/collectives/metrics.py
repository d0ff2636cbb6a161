"""Weighted means of named numbers."""

import functools
import marshal
import math
import operator
import sys
from collections.abc import Mapping
from itertools import compress, cycle
from typing import Any, SupportsFloat

import torch

from rankwise.arguments import one_number
from rankwise.collectives import accelerator, buffers
from rankwise.collectives.dispatch import Group, uncompiled
from rankwise.collectives.structure import decode_key, encode_key, name_path

Totals = tuple[str, list[float], list[float]]
"""The encoded keys; the sum of the weights, for each key or once for all; and each key's sum of weighted values."""


@uncompiled
def average_metrics(
    metrics: Mapping[str, SupportsFloat],
    *,
    weight: SupportsFloat | Mapping[str, SupportsFloat] = 1,
    group: Group | None = None,
) -> dict[str, float]:
    """Average each metric over the ranks that have it, in float64. Every rank must call this.

    Args:
        metrics: Numbers or one-element tensors, by name. The ranks may have different names.
        weight: This rank's weight, such as its number of samples, or a mapping with one for each metric.
            A metric with weight 0 is left out, even if it is NaN.
        group: A torch process group. The default is the whole job.

    Returns:
        The weighted mean of each metric, as a float. It is the same on every rank.

    Raises:
        TypeError: If a metric or a weight is not one real number.
        ValueError: If a weight is negative, not finite, or missing.
        MismatchError: On every rank, if another rank makes a different call.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> average_metrics({"loss": loss}, weight=len(batch))  # 1.0 for three samples, 3.0 for one
    {'loss': 1.5}
    """

    def inputs() -> list[object]:
        return [each for part in (metrics, weight) for each in (part.values() if isinstance(part, Mapping) else [part])]

    keys, weights, sums = accelerator.combine("average_metrics", group, inputs, lambda: _totals(metrics, weight), _add)
    return dict(zip(_decode(keys), map(operator.truediv, sums, cycle(weights)), strict=True))


def _totals(metrics: Mapping[str, SupportsFloat], weight: Any) -> Totals:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict of numbers, not {type(metrics).__name__}.")
    if isinstance(weight, Mapping):
        if missing := [key for key in metrics if key not in weight]:
            raise ValueError(f"weight has no entry for {name_path((missing[0],), 'metrics')}. Give each metric one.")
        weights = [_weight(weight[key], name_path((key,), "weight")) for key in metrics]
    else:
        weights = [_weight(weight, "weight")] * len(metrics)
    values = [v if type(v) is float else _number(v, name_path((k,), "metrics")) for k, v in metrics.items()]
    keys = tuple(metrics)
    if not all(weights):
        keys, values, weights = tuple(compress(keys, weights)), [*compress(values, weights)], [*filter(None, weights)]
    return _encode(keys), weights[:1] if len(set(weights)) == 1 else weights, [*map(operator.mul, weights, values)]


def _add(earlier: Totals, later: Totals) -> Totals:
    (keys, first_weights, first_sums), (other_keys, other_weights, other_sums) = earlier, later
    if keys == other_keys and len(first_weights) == len(other_weights):
        return keys, [*map(operator.add, first_weights, other_weights)], [*map(operator.add, first_sums, other_sums)]
    weights: dict[str, float] = {}
    sums: dict[str, float] = {}
    for keys, own_weights, own_sums in earlier, later:
        for key, weight, total in zip(_decode(keys), cycle(own_weights), own_sums):
            weights[key], sums[key] = weights.get(key, 0.0) + weight, sums.get(key, 0.0) + total
    return _encode(tuple(weights)), [*weights.values()], [*sums.values()]


def _weight(value: Any, name: str) -> float:
    weight = _number(value, name)
    if not 0 <= weight < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {weight}.")
    return weight


@functools.lru_cache(maxsize=64)
def _encode(keys: tuple[str, ...]) -> str:
    """Interned text stays one object on its way, so a message with many totals holds it once."""
    return sys.intern(marshal.dumps([*map(encode_key, keys)], 2).decode("latin-1"))


@functools.lru_cache(maxsize=64)
def _decode(form: str) -> list[str]:
    return [*map(decode_key, marshal.loads(form.encode("latin-1")))]


def _number(value: Any, name: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and buffers.is_only_a_part(value):
        raise TypeError(f"{name} is a DTensor of which this rank has only a part. Call .full_tensor().")
    return float(one_number(value, name))
