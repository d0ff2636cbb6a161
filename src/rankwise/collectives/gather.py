"""`torch.cat` over the ranks."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import (
    accelerator,
    advice,
    buffers,
    gather_backward,
    gradients,
    padding,
    payloads,
    receiving,
    rows,
    structure,
)
from rankwise.collectives.buffers import Block
from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.collectives.payloads import Payload
from rankwise.collectives.receiving import Output
from rankwise.collectives.rows import Joined
from rankwise.collectives.structure import Plan
from rankwise.comm.call import Call


class _Contribution(NamedTuple):
    """What this rank passes."""

    spec: bytes
    leaves: list[Any]
    blocks: list[Block | None]
    """For each leaf, its memory; on a device, the leaf as it is. None for one that is made of Python objects."""
    payload: Payload | None
    """Those other leaves, pickled."""


class _Gathered(NamedTuple):
    """All that has arrived. The rest is local work, in which a failure cannot put the ranks out of step."""

    call: Call
    contribution: _Contribution
    plan: Plan[Joined]
    variants: Sequence[int]
    outputs: list[Output]
    payloads: Sequence[Payload | None]


@uncompiled
def all_gather(
    value: Any, *, dim: int = 0, return_sizes: bool = False, group: Group | None = None, pad: Any = None
) -> Any:
    """Concatenate all ranks' rows in rank order, and keep their gradient. Every rank must call this.

    Args:
        value: Tensors, NumPy arrays, lists and tuples of strings, nested in dicts, dataclasses and other tuples.
            `None`, `{}`, `[]` and an empty tensor mean that this rank has no rows.
        dim: The dimension to concatenate along. Its size may differ between the ranks.
        return_sizes: Whether to also return the number of rows from each rank.
        group: A torch process group. The default is the whole job.
        pad: A number with which the other dimensions are filled at their end, or numbers nested like `value`.

    Returns:
        The same on every rank, nested like `value`. With `return_sizes`, a pair of that and the sizes.

    Raises:
        TypeError: If a part of `value` has no rows, as a bare string or a number.
        IndexError: If a tensor has no dimension `dim`.
        ValueError: If a tensor's dtype cannot hold `pad`.
        MismatchError: On every rank, if the ranks differ in the call, or in structure, dtype or shape.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> all_gather({"id": ids, "name": names})  # rank 0 has two rows, and rank 1 has one
    {'id': tensor([4, 5, 9]), 'name': ['a', 'b', 'c']}
    >>> all_gather(ids, return_sizes=True)
    (tensor([4, 5, 9]), [2, 1])
    """
    gathered = run("all_gather", group, lambda call: _exchange(call, value, operator.index(dim), pad))
    if gathered.payloads:
        _join_objects(gathered)
    _move_to_devices(gathered.outputs)
    leaves = [output.value for output in gathered.outputs]
    _attach_gradients(gathered, leaves)
    for number, output in enumerate(gathered.outputs):
        if output.joined.axis and output.joined.is_block:
            leaves[number] = rows.turn_back(output.joined, leaves[number])
    result = structure.rebuild(gathered.plan.tree, leaves, value)
    if return_sizes:
        return result, structure.rebuild(gathered.plan.tree, [list(each.sizes) for each in gathered.outputs], value)
    return result


def _exchange(call: Call, value: Any, dim: int, pad: Any) -> _Gathered:
    """All the communication."""
    own = _contribute(call, value, dim, pad)
    counts = [len(own.leaves[index]) if block is None else block.shape[0] for index, block in enumerate(own.blocks)]
    replies = call.agree(own.spec, (counts, _inline(call, own.blocks, counts), own.payload and own.payload.label))
    counts_by_rank, inlined_by_rank, labels = ([detail[part] for detail in replies.details] for part in range(3))

    plan = rows.plan(replies.forms)
    accelerator.require_same_order_for(call, (joined.kind for joined in plan.outputs if joined.is_block))
    sizes_by_output = rows.by_output(plan, replies.variants, counts_by_rank, absent=0)
    own_indices = plan.indices[replies.variants[call.rank]]
    outputs = [
        Output(joined, sizes, _own_rows(call, own, index, joined, dim) if sizes[call.rank] else None)
        for joined, sizes, index in zip(plan.outputs, sizes_by_output, own_indices, strict=True)
    ]

    receiving.receive(call, outputs, rows.by_output(plan, replies.variants, inlined_by_rank, absent=b""))
    arrived = payloads.deliver(call, own.payload, labels) if any(labels) else ()
    return _Gathered(call, own, plan, replies.variants, outputs, arrived)


# Before the headers


def _contribute(call: Call, value: Any, dim: int, pad: Any) -> _Contribution:
    try:
        spec, leaves = rows.flatten(value, dim, pad)
    except rows.AmbiguousListError as error:
        raise advice.for_ambiguous_list(error) from error.__context__
    blocks = [leaf if _is_on_device(leaf) else _as_block(call, leaf, dim) for leaf in leaves]
    objects = {index: leaves[index] for index, block in enumerate(blocks) if block is None}
    payload = payloads.pack(call, objects, shown_as=value) if objects else None
    if payload and payload.cuts_graph and torch.is_grad_enabled():
        raise advice.for_lost_gradient(objects.values())
    return _Contribution(spec, leaves, blocks, payload)


def _is_on_device(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not leaf.is_cpu


def _as_block(call: Call, leaf: Any, dim: int = 0) -> Block | None:
    """A large leaf that was turned to put its rows first stays a view, as it may be sent the way it lies."""
    if not rows.is_block(leaf):
        return None
    stays_a_view = dim != 0 and dim != -leaf.ndim and leaf.nbytes > call.communicator.inline_limit
    if isinstance(leaf, torch.Tensor):
        return accelerator.move(call, leaf) if stays_a_view else accelerator.stage(call, leaf)
    return leaf if stays_a_view else np.ascontiguousarray(leaf)


def _inline(call: Call, blocks: Sequence[Block | None], counts: Sequence[int]) -> list[bytes | None]:
    """The bytes of the blocks on the host, if together they fit in the header. None for rows that follow later."""
    on_host = [block if block is not None and buffers.is_on_host(block) else None for block in blocks]
    if sum([block.nbytes for block in on_host if block is not None]) > call.communicator.inline_limit:
        return [None if count else b"" for count in counts]
    return [None if block is None else buffers.read(block) for block in on_host]


# After the headers


def _own_rows(call: Call, own: _Contribution, index: int, joined: Joined, dim: int) -> Block | None:
    if joined.pad is None:
        return _as_block(call, own.leaves[index], dim) if _is_on_device(own.leaves[index]) else own.blocks[index]
    own.leaves[index] = padding.fill(own.leaves[index], joined.row_shape, joined.pad)  # Autograd needs it too.
    return _as_block(call, own.leaves[index])


# After the call


def _join_objects(gathered: _Gathered) -> None:
    own = gathered.contribution.payload
    by_rank: list[Any] = [payloads.unpack(each, is_own=each is own) if each else {} for each in gathered.payloads]
    for number, output in enumerate(gathered.outputs):
        if not output.joined.is_block:
            parts = [
                objects[gathered.plan.indices[variant][number]]
                for variant, objects in zip(gathered.variants, by_rank, strict=True)
                if variant in output.joined.givers
            ]
            output.value = rows.concatenate(output.joined, parts)


def _move_to_devices(outputs: Sequence[Output]) -> None:
    """With gloo, an accelerator's tensors have come over the host."""
    for output in outputs:
        if output.joined.kind != "cpu" and isinstance(output.value, torch.Tensor):
            output.value = output.value.to(buffers.own_device(output.joined.kind))


def _attach_gradients(gathered: _Gathered, leaves: list[Any]) -> None:
    numbers = [number for number, output in enumerate(gathered.outputs) if output.joined.needs_grad]
    if not numbers or not torch.is_grad_enabled():
        return
    inputs = [_differentiable_input(gathered, number) for number in numbers]
    sizes = [gathered.outputs[number].sizes for number in numbers]
    adjoint = functools.partial(gather_backward.backward, gathered.call.group, sizes)
    gradients.attach(gathered.call, leaves, numbers, inputs, adjoint)


def _differentiable_input(gathered: _Gathered, number: int) -> torch.Tensor:
    """This rank's rows of an output, as autograd knows them."""
    output, rank = gathered.outputs[number], gathered.call.rank
    index = gathered.plan.indices[gathered.variants[rank]][number]
    leaf = None if index is None else gathered.contribution.leaves[index]
    if not isinstance(leaf, torch.Tensor):
        leaf = output.value[:0]
    elif not output.sizes[rank]:  # It has no rows, but DDP still waits for its gradient.
        leaf = leaf.reshape(0, *output.joined.row_shape)
    own: torch.Tensor = leaf.to(output.value)
    return own
