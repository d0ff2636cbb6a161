"""Sums, means and extremes over the ranks, bit-identical on all of them."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch

from rankwise.collectives import accelerator, buffers, gradients, operands, structure, totals
from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.collectives.structure import Branch, Column
from rankwise.comm import algorithms
from rankwise.comm.call import Call
from rankwise.comm.headers import Replies

_COMBINE: Mapping[str, Any] = {"sum": torch.add, "mean": torch.add, "min": torch.minimum, "max": torch.maximum}


class _Combined(NamedTuple):
    """What the communication leaves. The last three are by column."""

    call: Call
    variant: int
    tree: Branch | int
    columns: Sequence[Column]
    leaves: Sequence[Any]
    totals: Sequence[Any]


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
    blocks = {
        index: _operand(accelerator.stage(call, leaf), op, is_gradient=rows_needed is not None)
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor)
    }
    forms, variant, small = _combine_in_headers(call, spec, leaves, blocks, op)

    tree, columns = operands.plan(forms)
    indices = [column.indices[variant] for column in columns]
    found, large = [small[index] for index in indices], {}
    for column, index in enumerate(indices):
        if type(small[index]) is bytes:
            found[column] = buffers.from_bytes(small[index], blocks[index].dtype, blocks[index].shape)
        elif index in blocks:
            large[column] = blocks[index].view(-1)
    for bundle in _bundles(large, one_each=rows_needed is not None):
        own = [large[column] for column in bundle]
        total = _fold_blocks(call, own, op, rows_needed[bundle[0]] if rows_needed else None)
        parts = [part.clone() for part in total.split([*map(len, own)])] if own[1:] else [total]
        for column, part in zip(bundle, parts, strict=True):
            found[column] = part
    return _Combined(call, variant, tree, columns, [leaves[index] for index in indices], found)


def _combine_in_headers(
    call: Call, spec: bytes, leaves: Sequence[Any], blocks: Mapping[int, torch.Tensor], op: str
) -> tuple[tuple[bytes, ...], int, Sequence[Any]]:
    """The ranks' distinct specs; which is this rank's; and for each leaf its total, or None if it is too large."""
    own, dtypes = list(leaves), list[torch.dtype | None]([None]) * len(leaves)
    fits = sum([block.nbytes for block in blocks.values() if block.is_cpu]) <= call.communicator.inline_limit
    for index, block in blocks.items():
        own[index], dtypes[index] = buffers.read(block) if fits and block.is_cpu else None, block.dtype
    combine = totals.combiner(op, dtypes)
    outcome = call.agree_or_combine(spec, own, combine, subject=None if op == "sum" else f"{call.name}(op={op!r})")
    if not isinstance(outcome, Replies):
        return (spec,), 0, outcome[0]

    # The ranks may still fit together, as when their dicts differ in order.
    variant = outcome.variants[call.rank]
    columns = sorted(operands.plan(outcome.forms)[1], key=lambda column: column.indices[variant])
    by_rank = [
        [detail[column.indices[theirs]] for column in columns]
        for theirs, detail in zip(outcome.variants, outcome.details, strict=True)
    ]
    return outcome.forms, variant, algorithms.combine_here(by_rank, combine)


def _operand(flat: torch.Tensor, op: str, *, is_gradient: bool) -> torch.Tensor:
    """On an accelerator a gather's gradient is summed in its own dtype, as DDP's are. float32 doubles the bytes."""
    if is_gradient and not flat.is_cpu and flat.dtype in (torch.float16, torch.bfloat16):
        return flat
    return operands.widen(flat, op)


def _result(combined: _Combined, number: int, op: str) -> Any:
    total, size = combined.totals[number], combined.call.size
    if not isinstance(total, torch.Tensor):
        return totals.finish_number(total, op, size)
    kind, _, _, _ = combined.columns[number].forms[combined.variant]
    return operands.narrow(total, combined.leaves[number], kind, op, size)


def _attach_gradients(combined: _Combined, results: list[Any], op: str) -> None:
    columns = enumerate(combined.columns)
    numbers = [number for number, column in columns if True in [form[3] for form in column.forms.values()]]
    if not numbers or not torch.is_grad_enabled():
        return
    group = combined.call.group
    outputs = [results[number] for number in numbers]
    inputs = [combined.leaves[number].to(results[number].device) for number in numbers]
    attached = gradients.attach(combined.call, outputs, inputs, lambda name, grads: reduce(name, grads, op, group))
    for number, output in zip(numbers, attached, strict=True):
        results[number] = output


def _bundles(flats: Mapping[int, torch.Tensor], *, one_each: bool) -> list[list[int]]:
    """The columns that can be combined as one tensor."""
    bundles: dict[object, list[int]] = {}
    for column, flat in flats.items():
        bundles.setdefault(column if one_each else (flat.dtype, flat.device), []).append(column)
    return list(bundles.values())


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

    sums = functools.partial(part, total)
    algorithms.fold(call.peers, functools.partial(part, values), sums, _COMBINE[op])
    if not rows:
        algorithms.spread(call.peers, sums, sums(call.rank, call.rank + 1))
    return total
