"""Sums, means and extremes over the ranks, bit-identical on all of them."""

import functools
import operator
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch

from rankwise.collectives import accelerator, buffers, gradients, operands, structure
from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.collectives.structure import Branch, Column
from rankwise.comm import algorithms
from rankwise.comm.call import Call
from rankwise.comm.headers import Replies

_COMBINE: Mapping[str, Any] = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}


class _Combined(NamedTuple):
    """What the communication leaves. The last two are by column."""

    call: Call
    replies: Replies
    tree: Branch | int
    columns: Sequence[Column]
    leaves: Sequence[Any]
    totals: Mapping[int, torch.Tensor]
    """Of the columns that are tensors. Numbers are still in the replies."""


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
    combined = run(name, group, lambda call: _exchange(call, value, op, rows_needed))
    results = [_result(combined, number, op) for number in range(len(combined.columns))]
    _attach_gradients(combined, results, op)
    return structure.rebuild(combined.tree, results, value)


def _exchange(call: Call, value: Any, op: str, rows_needed: Sequence[Sequence[int]] | None) -> _Combined:
    if not isinstance(op, str) or op not in _COMBINE:
        raise ValueError(f"op must be one of {', '.join(map(repr, _COMBINE))}, not {op!r}.")
    spec, leaves = operands.flatten(value, op)
    flats = {
        index: _operand(accelerator.stage(call, leaf).view(-1), op, is_gradient=rows_needed is not None)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor)
    }
    fits = sum([flat.nbytes for flat in flats.values() if flat.is_cpu]) <= call.communicator.inline_limit
    inlined = {index: buffers.read(flat) for index, flat in flats.items() if fits and flat.is_cpu}
    detail = [inlined.get(index) if index in flats else leaf for index, leaf in enumerate(leaves)]
    replies = call.agree(spec, detail, subject=call.name if op == "sum" else f"{call.name}(op={op!r})")

    tree, columns = operands.plan(replies.forms)
    indices = [column.indices[replies.variants[call.rank]] for column in columns]
    totals: dict[int, torch.Tensor] = {}
    for bundle in _bundles(indices, flats, one_each=rows_needed is not None):
        own = [flats[indices[column]] for column in bundle]
        if fits and own[0].is_cpu:
            total = _fold_headers([_by_rank(replies, columns[column]) for column in bundle], own, op)
        else:
            total = _fold_blocks(call, own, op, rows_needed[bundle[0]] if rows_needed else None)
        parts = [part.clone() for part in total.split([*map(len, own)])] if own[1:] else [total]
        totals.update(zip(bundle, parts, strict=True))
    return _Combined(call, replies, tree, columns, [leaves[index] for index in indices], totals)


def _operand(flat: torch.Tensor, op: str, *, is_gradient: bool) -> torch.Tensor:
    """On an accelerator a gather's gradient is summed in its own dtype, as DDP's are. float32 doubles the bytes."""
    if is_gradient and not flat.is_cpu and flat.dtype in (torch.float16, torch.bfloat16):
        return flat
    return operands.widen(flat, op)


def _result(combined: _Combined, number: int, op: str) -> Any:
    column, call = combined.columns[number], combined.call
    if number not in combined.totals:
        return _fold_numbers(_by_rank(combined.replies, column), op)
    kind, _, _, _ = column.forms[combined.replies.variants[call.rank]]
    return operands.narrow(combined.totals[number], combined.leaves[number], kind, op, call.size)


def _attach_gradients(combined: _Combined, results: list[Any], op: str) -> None:
    numbers = [
        number
        for number, column in enumerate(combined.columns)
        if any(needs_grad for _, _, _, needs_grad in column.forms.values())
    ]
    if not numbers or not torch.is_grad_enabled():
        return
    group = combined.call.group
    outputs = [results[number] for number in numbers]
    inputs = [combined.leaves[number].to(results[number].device) for number in numbers]
    attached = gradients.attach(combined.call, outputs, inputs, lambda name, grads: reduce(name, grads, op, group))
    for number, output in zip(numbers, attached, strict=True):
        results[number] = output


def _bundles(indices: Sequence[int], flats: Mapping[int, torch.Tensor], *, one_each: bool) -> list[list[int]]:
    """The columns that can be combined as one tensor."""
    bundles: dict[object, list[int]] = {}
    for column, index in enumerate(indices):
        if index in flats:
            bundles.setdefault(column if one_each else (flats[index].dtype, flats[index].device), []).append(column)
    return list(bundles.values())


def _by_rank(replies: Replies, column: Column) -> list[Any]:
    return [detail[column.indices[v]] for v, detail in zip(replies.variants, replies.details, strict=True)]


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
    in_place = not own[0].is_cpu or call.size == 1
    values = torch.cat(list(own)).as_subclass(torch.Tensor) if own[1:] or in_place else own[0]
    length = values.numel()
    if not length or call.size == 1:
        return values
    if in_place:
        accelerator.reduce(call, values, op, rows)
        return values
    total = buffers.allocate_tensor("cpu", buffers.dtype_of(values), values.shape)
    shares = rows or [1] * call.size
    count = sum(shares)
    bounds = [length * start // count for start in accumulate(shares, initial=0)]

    def part(flat: torch.Tensor, first: int, stop: int) -> list[torch.Tensor]:
        return [flat[bounds[first] : bounds[stop]]] if bounds[stop] > bounds[first] else []

    totals = functools.partial(part, total)
    algorithms.fold(call.peers, functools.partial(part, values), totals, _COMBINE[op])
    if not rows:
        algorithms.spread(call.peers, totals, totals(call.rank, call.rank + 1))
    return total
