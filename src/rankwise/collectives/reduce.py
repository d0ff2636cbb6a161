"""Sums, means and extremes over the ranks, bit-identical on all of them."""

import functools
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch

from rankwise.collectives import accelerator, buffers, gradients, structure
from rankwise.collectives.call import Call, Replies, uncompiled
from rankwise.collectives.groups import Group
from rankwise.collectives.rows import name_dtype
from rankwise.collectives.structure import Branch, Column, Path, name_kind, name_path, require_same

_COMBINE: Mapping[str, Any] = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}
# Backends and kernels lack some dtypes, and short floats would round at every step.
_NATIVE = (torch.float32, torch.float64, torch.int32, torch.int64, torch.complex64, torch.complex128)
_NUMBERS: tuple[Any, ...] = (bool, int, float, complex)
_TYPECODES = "?bBhHiIlLqQefdFD"  # The NumPy dtypes that torch has.
_SIGN_BIT = -(2**63)


@uncompiled
def all_reduce(value: Any, op: Literal["sum", "mean", "min", "max"] = "sum", *, group: Group | None = None) -> Any:
    """The sum, mean, minimum or maximum over the ranks, of tensors, arrays and numbers, nested too.

    It returns a new value. `sum` and `mean` are differentiable.

    >>> all_reduce({"correct": 41, "loss": torch.tensor(0.5)})  # the same on two ranks
    {'correct': 82, 'loss': tensor(1.)}
    """
    return reduce("all_reduce", value, op, group)


def reduce(
    name: str, value: Any, op: str, group: Group | None, *, rows_needed: Sequence[Sequence[int]] | None = None
) -> Any:
    """`rows_needed` splits each leaf's rows among the ranks: then only a rank's own part of it is right."""
    with Call(name, group) as call:
        if not isinstance(op, str) or op not in _COMBINE:
            raise ValueError(f"op must be one of {', '.join(map(repr, _COMBINE))}, not {op!r}.")
        spec, leaves = structure.flatten(value, functools.partial(_describe, op))
        flats = {i: _widen(call, leaf, op) for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        fits = sum([flat.nbytes for flat in flats.values() if flat.is_cpu]) <= call.channel.inline_limit
        inlined = {index: buffers.read(flat) for index, flat in flats.items() if fits and flat.is_cpu}
        detail = [inlined.get(index) if index in flats else leaf for index, leaf in enumerate(leaves)]
        replies = call.agree(spec, detail, subject=name if op == "sum" else f"{name}(op={op!r})")

        tree, columns = _plan(replies.forms)
        variant = replies.variants[call.channel.rank]
        indices = [column.indices[variant] for column in columns]
        totals: dict[int, torch.Tensor] = {}
        for bundle in _bundles(indices, flats, one_each=rows_needed is not None):
            own = [flats[indices[column]] for column in bundle]
            if fits and own[0].is_cpu:
                total = _fold_headers([_by_rank(replies, columns[column]) for column in bundle], own, op)
            else:
                total = _fold_blocks(call, own, op, rows_needed[bundle[0]] if rows_needed else None)
            parts = [part.clone() for part in total.split([*map(len, own)])] if own[1:] else [total]
            totals.update(zip(bundle, parts, strict=True))

    results = [
        _narrow(totals[number], leaves[index], column.forms[variant][0], op, call.channel.size)
        if number in totals
        else _fold_numbers(_by_rank(replies, column), op)
        for number, (column, index) in enumerate(zip(columns, indices, strict=True))
    ]
    differentiable = [number for number, column in enumerate(columns) if any(f[3] for f in column.forms.values())]
    if differentiable and torch.is_grad_enabled():
        outputs = [results[number] for number in differentiable]
        inputs = [leaves[indices[number]].to(results[number].device) for number in differentiable]
        attached = gradients.attach(call, outputs, inputs, lambda name, grads: reduce(name, grads, op, group))
        for number, output in zip(differentiable, attached, strict=True):
            results[number] = output
    return structure.rebuild(tree, results, value)


def _describe(op: str, value: Any, path: Path) -> tuple[tuple[str, str, tuple[int, ...], bool], Any] | None:
    """A leaf's kind, dtype, shape and whether it needs grad; and the leaf as a tensor or a Python number."""
    if isinstance(value, Mapping | list | tuple):
        return None
    if value is None:
        return ("None", "", (), False), None
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        value = value.item()
    is_array = type(value) is np.ndarray and value.dtype.char in _TYPECODES
    leaf = torch.from_numpy(value.astype("=" + value.dtype.str[1:], order="C")) if is_array else value
    if op in ("min", "max") and (leaf.is_complex() if isinstance(leaf, torch.Tensor) else isinstance(leaf, complex)):
        raise TypeError(f"{name_path(path)} is complex, so it has no {op}.")
    if isinstance(leaf, torch.Tensor):
        if obstacle := buffers.obstacle(leaf):
            raise TypeError(f"{name_path(path)} is {obstacle}, or use all_gather_object.")
        needs_grad = leaf.requires_grad and op in ("sum", "mean") and torch.is_grad_enabled()
        return (buffers.kind_of(value), buffers.dtype_of(value), tuple(leaf.shape), needs_grad), leaf
    for number in _NUMBERS:
        if isinstance(value, number):
            return ("number", "", (), False), number(value)
    what = f"an array of {value.dtype}" if type(value) is np.ndarray else f"of type {type(value).__name__}"
    raise TypeError(f"{name_path(path)} is {what}, which all_reduce cannot combine. Use all_gather_object.")


@functools.lru_cache(maxsize=64)
def _plan(specs: tuple[bytes, ...]) -> tuple[Branch | int, list[Column]]:
    tree, columns = structure.match(specs, lambda form: False)
    for column in columns:
        words = {v: (name_kind(form[0]), name_dtype(form[1]), str(list(form[2]))) for v, form in column.forms.items()}
        for position, what in enumerate(("type", "dtype", "shape")):
            passed = {variant: own[position] for variant, own in words.items()}
            require_same(column.path, f"{what}s", passed, f"Give it one {what} on every rank before reducing.")
    return tree, columns


def _bundles(indices: Sequence[int], flats: Mapping[int, torch.Tensor], *, one_each: bool) -> list[list[int]]:
    """The columns that can be combined as one tensor."""
    bundles: dict[object, list[int]] = {}
    for column, index in enumerate(indices):
        if index in flats:
            bundles.setdefault(column if one_each else (flats[index].dtype, flats[index].device), []).append(column)
    return list(bundles.values())


def _by_rank(replies: Replies, column: Column) -> list[Any]:
    return [detail[column.indices[v]] for v, detail in zip(replies.variants, replies.details, strict=True)]


def _widen(call: Call, tensor: torch.Tensor, op: str) -> torch.Tensor:
    flat = accelerator.stage(call, tensor).view(-1)
    if flat.is_floating_point() or flat.is_complex():
        return flat if flat.dtype in _NATIVE else flat.to(torch.complex64 if flat.is_complex() else torch.float32)
    if op == "mean":
        return flat.to(torch.float32 if flat.is_mps else torch.float64)
    if flat.dtype is torch.uint64 and op != "sum":
        return flat.view(torch.int64) ^ _SIGN_BIT  # This keeps the order.
    return flat if flat.dtype in _NATIVE else flat.to(torch.int64)


def _narrow(total: torch.Tensor, like: torch.Tensor, kind: str, op: str, size: int) -> Any:
    dtype = like.dtype
    if op == "mean":
        total = total.div_(size)
        if not (dtype.is_floating_point or dtype.is_complex):
            dtype = torch.float64 if kind == "numpy" else torch.get_default_dtype()
    elif dtype is torch.bool and op == "sum":
        dtype = torch.int64
    elif dtype is torch.uint64 and op != "sum":
        total = total ^ _SIGN_BIT
    result = total.view(like.shape).to(dtype)
    return result if kind == "cpu" else result.numpy() if kind == "numpy" else result.to(buffers.own_device(kind))


def _fold_numbers(numbers: Sequence[Any], op: str) -> Any:
    if numbers[0] is None:
        return None
    if op in ("sum", "mean"):
        total = functools.reduce(operator.add, numbers[1:], +numbers[0])  # Not sum(), which rounds by version.
        return total if op == "sum" else total / len(numbers)
    extreme = next((number for number in numbers if number != number), (min if op == "min" else max)(numbers))
    return float(extreme) if float in map(type, numbers) else extreme


def _fold_headers(columns: Sequence[Sequence[bytes]], own: Sequence[torch.Tensor], op: str) -> torch.Tensor:
    """Every rank has all the values, and combines them pairwise: `Tensor.sum` picks its order by processor."""
    count = len(columns[0])
    stack = torch.empty(count, sum(map(len, own)), dtype=own[0].dtype, device=buffers.CPU)
    buffers.write(stack, 0, b"".join([data for parts in zip(*columns, strict=True) for data in parts]))
    while count > 2:
        half = count // 2
        _COMBINE[op](stack[:half], stack[count - half : count], out=stack[:half])
        count -= half
    return _COMBINE[op](stack[0], stack[1]) if count == 2 else stack[0]


def _fold_blocks(call: Call, own: Sequence[torch.Tensor], op: str, rows: Sequence[int] | None) -> torch.Tensor:
    """Each part of the result is computed by one rank, which then passes it to the others."""
    total, channel = torch.cat(list(own)).as_subclass(torch.Tensor), call.channel
    if not len(total):
        return total
    if not total.is_cpu:
        accelerator.reduce(call, total, op, rows)
        return total
    shares = rows or [1] * channel.size
    count = sum(shares)
    bounds = [len(total) * start // count for start in accumulate(shares, initial=0)]

    def pieces(first: int, stop: int) -> list[torch.Tensor]:
        return [total[bounds[first] : bounds[stop]]] if bounds[stop] > bounds[first] else []

    channel.fold(pieces, _COMBINE[op])
    if not rows:
        channel.spread(pieces, pieces(channel.rank, channel.rank + 1))
    return total
