"""Sums, means and extremes over the ranks, bit-identical on all of them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from rankwise.collectives import accelerator, autograd, buffers, operands, structure, totals
from rankwise.collectives.dispatch import Group, run, uncompiled
from rankwise.collectives.operands import Operand
from rankwise.collectives.structure import Plan
from rankwise.comm import algorithms
from rankwise.comm.communicator import Call
from rankwise.comm.headers import Replies

_OPS = ("sum", "mean", "min", "max")


class _Combined(NamedTuple):
    """What the communication leaves. The last two have an item for each output."""

    call: Call
    plan: Plan[Operand]
    leaves: Sequence[Any]
    totals: Sequence[Any]


@uncompiled
def all_reduce(value: Any, op: Literal["sum", "mean", "min", "max"] = "sum", *, group: Group | None = None) -> Any:
    """Combine a value over the ranks, without changing it. Every rank must call this.

    Args:
        value: Tensors, NumPy arrays and numbers, nested in dicts, lists, tuples and dataclasses.
        op: How to combine them. "sum" and "mean" keep the gradient.
        group: A torch process group. The default is the whole job.

    Returns:
        A new value, nested like `value`, with the same bits on every rank.

    Raises:
        TypeError: If a part of `value` is not a number, a tensor or an array.
        ValueError: If `op` is unknown.
        MismatchError: On every rank, if the ranks differ in the call, or in `op`, structure, dtype or shape.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> all_reduce({"correct": 41, "loss": torch.tensor(0.5)})  # the same on two ranks
    {'correct': 82, 'loss': tensor(1.)}
    """
    return reduce("all_reduce", value, op, group)


def reduce(name: str, value: Any, op: str, group: Group | None) -> Any:
    combined = run(name, group, lambda call: _exchange(call, value, op))
    call, plan = combined.call, combined.plan
    results = [
        operands.narrow(total, leaf, output.kind, op, call.size)
        if output.dtype
        else totals.finish_number(total, op, call.size)
        for output, leaf, total in zip(plan.outputs, combined.leaves, combined.totals, strict=True)
    ]
    differentiable = [number for number, output in enumerate(plan.outputs) if output.needs_grad]
    if differentiable and torch.is_grad_enabled():
        inputs = [combined.leaves[number].to(results[number].device) for number in differentiable]
        autograd.attach(call, results, differentiable, inputs, lambda name, grads: reduce(name, grads, op, group))
    return structure.rebuild(plan.tree, results, value)


def _exchange(call: Call, value: Any, op: str) -> _Combined:
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, _OPS))}, not {op!r}.")
    spec, leaves = operands.flatten(value, op)
    autograd.refuse_tangents(leaves)
    own = [
        operands.widen(buffers.dense(leaf), op) if isinstance(leaf, torch.Tensor) and leaf.is_cpu else leaf
        for leaf in leaves
    ]

    sent, combine = totals.for_header(call, own), totals.combiner(own, op)
    outcome = call.agree_or_combine(spec, sent, combine, subject=None if op == "sum" else f"{call.name}(op={op!r})")
    if isinstance(outcome, Replies):  # The ranks may still fit together, as when their dicts differ in order.
        plan = operands.plan(outcome.forms)
        indices = plan.indices[outcome.variants[call.rank]]
        leaves, own = [leaves[index] for index in indices], [own[index] for index in indices]
        small = _combine_here(plan, outcome, own, op)
    else:
        plan, (small,) = operands.plan((spec,)), outcome

    found = [*map(totals.from_header, small, own)]
    if None in small:
        accelerator.require_same_order_for(call, (output.kind for output in plan.outputs if output.dtype))
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
                own[number] = operands.widen(accelerator.stage(call, leaf), op)
        _add_large_totals(call, own, found, op)
    return _Combined(call, plan, leaves, found)


def _combine_here(plan: Plan[Operand], replies: Replies, own: Sequence[Any], op: str) -> Any:
    """From every rank's small operands, each in its own order."""
    by_rank = [
        [sent[index] for index in plan.indices[variant]]
        for variant, sent in zip(replies.variants, replies.details, strict=True)
    ]
    return algorithms.combine_here(by_rank, totals.combiner(own, op))


def _add_large_totals(call: Call, own: Sequence[Any], found: list[Any], op: str) -> None:
    """Fill the gaps in `found`. The blocks of one dtype and device travel as one."""
    bundles: dict[object, list[int]] = {}
    for number, operand in enumerate(own):
        if found[number] is None and operand is not None:
            bundles.setdefault((operand.dtype, operand.device), []).append(number)
    for bundle in bundles.values():
        blocks = [own[number].view(-1) for number in bundle]
        total = totals.of_blocks(call, blocks, op)
        parts = [part.clone() for part in total.split([*map(len, blocks)])] if blocks[1:] else [total]
        for number, part in zip(bundle, parts, strict=True):
            found[number] = part
