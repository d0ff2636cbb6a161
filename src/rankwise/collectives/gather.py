"""`torch.cat` over the ranks."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import accelerator, advice, buffers, gradients, padding, payloads, receiving, rows, structure
from rankwise.collectives.buffers import Block
from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.collectives.payloads import Payload
from rankwise.collectives.receiving import Output
from rankwise.collectives.reduce import reduce
from rankwise.collectives.rows import Joined
from rankwise.collectives.structure import Branch
from rankwise.comm.call import Call
from rankwise.comm.headers import Replies


class _Contribution(NamedTuple):
    """What this rank passes."""

    spec: bytes
    leaves: list[Any]
    blocks: list[Block | None]
    """For each leaf, its memory. None for one that is made of Python objects."""
    payload: Payload | None = None
    """Those other leaves, pickled."""


class _Gathered(NamedTuple):
    """All that has arrived. The rest is local work, in which a failure cannot put the ranks out of step."""

    call: Call
    contribution: _Contribution
    variants: Sequence[int]
    tree: Branch | int
    outputs: list[Output]
    payloads: Sequence[Payload | None]


@uncompiled
def all_gather(
    value: Any, *, dim: int = 0, return_sizes: bool = False, group: Group | None = None, pad: Any = None
) -> Any:
    """Every rank's rows, concatenated in rank order, with their gradient. Sizes may differ along `dim`.

    Tensors, NumPy arrays, lists and tuples of strings are concatenated; dicts, dataclasses and other tuples are
    structure. `None`, `{}`, `[]` and an empty tensor mean "no rows here". With `pad`, a number or numbers nested like
    the value, the other dimensions are filled at their end to the largest size.

    >>> all_gather({"id": ids, "name": names})  # rank 0 has two rows, and rank 1 has one
    {'id': tensor([4, 5, 9]), 'name': ['a', 'b', 'c']}
    >>> all_gather(ids, return_sizes=True)
    (tensor([4, 5, 9]), [2, 1])
    """
    gathered = run("all_gather", group, lambda call: _exchange(call, value, operator.index(dim), pad))
    outputs = gathered.outputs
    if gathered.payloads:
        _join_objects(gathered)
    _move_to_devices(outputs)
    _attach_gradients(gathered)
    leaves = [rows.turn_back(o.joined, o.value) if o.joined.axis and o.joined.is_block else o.value for o in outputs]
    result = structure.rebuild(gathered.tree, leaves, value)
    if return_sizes:
        return result, structure.rebuild(gathered.tree, [list(output.sizes) for output in outputs], value)
    return result


def _exchange(call: Call, value: Any, dim: int, pad: Any) -> _Gathered:
    """All the communication."""
    own = _contribute(call, value, dim, pad)
    counts = [len(own.leaves[index]) if block is None else block.shape[0] for index, block in enumerate(own.blocks)]
    replies = call.agree(own.spec, (counts, _inline(call, own.blocks, counts), own.payload and own.payload.label))

    counts_by_rank, inlined_by_rank, labels = ([detail[part] for detail in replies.details] for part in range(3))
    tree, plan = rows.plan(replies.forms)
    sizes = _by_output(plan, replies, counts_by_rank, absent=0)
    inlined = _by_output(plan, replies, inlined_by_rank, absent=b"")
    variant = replies.variants[call.rank]
    outputs = [
        Output(joined, by_rank, _own_rows(call, own, joined, variant) if by_rank[call.rank] else None)
        for joined, by_rank in zip(plan, sizes, strict=True)
    ]
    receiving.receive(call, outputs, inlined)
    arrived = payloads.deliver(call, own.payload, labels) if any(labels) else ()
    return _Gathered(call, own, replies.variants, tree, outputs, arrived)


# Before the headers


def _contribute(call: Call, value: Any, dim: int, pad: Any) -> _Contribution:
    try:
        spec, leaves = rows.flatten(value, dim, pad)
    except rows.AmbiguousListError as error:
        raise advice.for_ambiguous_list(error) from error.__context__
    blocks = [_as_block(call, leaf, is_turned=dim != 0 and dim != -getattr(leaf, "ndim", 0)) for leaf in leaves]
    objects = {index: leaves[index] for index, block in enumerate(blocks) if block is None}
    payload = payloads.pack(call, objects, shown_as=value) if objects else None
    if payload and payload.cuts_graph and torch.is_grad_enabled():
        raise advice.for_lost_gradient(objects.values())
    return _Contribution(spec, leaves, blocks, payload)


def _as_block(call: Call, leaf: Any, *, is_turned: bool = False) -> Block | None:
    """A large leaf that was turned to put its rows first stays a view, as it may be sent the way it lies."""
    if not rows.is_block(leaf):
        return None
    stays = is_turned and leaf.nbytes > call.communicator.inline_limit
    if isinstance(leaf, torch.Tensor):
        return accelerator.move(call, leaf.detach()) if stays else accelerator.stage(call, leaf)
    return leaf if stays else np.ascontiguousarray(leaf)


def _inline(call: Call, blocks: Sequence[Block | None], counts: Sequence[int]) -> list[bytes | None]:
    """The bytes of the blocks on the host, if together they fit in the header. None for rows that follow later."""
    on_host = [block if block is not None and buffers.is_on_host(block) else None for block in blocks]
    if sum([block.nbytes for block in on_host if block is not None]) > call.communicator.inline_limit:
        return [None if count else b"" for count in counts]
    return [None if block is None else buffers.read(block) for block in on_host]


# After the headers


def _by_output(
    plan: Sequence[Joined], replies: Replies, by_rank: Sequence[Sequence[Any]], absent: Any
) -> Sequence[Any]:
    """From each rank's value for each of its leaves, to each output's value from each rank."""
    if len(replies.forms) == 1:
        return [[own[index] for own in by_rank] for index in range(len(plan))]
    ranks = list(zip(replies.variants, by_rank, strict=True))
    return [[own[each.sources[v]] if v in each.sources else absent for v, own in ranks] for each in plan]


def _own_rows(call: Call, own: _Contribution, joined: Joined, variant: int) -> Block | None:
    index = joined.sources[variant]
    if joined.pad is None:
        return own.blocks[index]
    return _as_block(call, padding.fill(own.leaves[index], joined.row_shape, joined.pad))


# After the call


def _join_objects(gathered: _Gathered) -> None:
    own = gathered.contribution.payload
    by_rank: list[Any] = [each and payloads.unpack(each, is_own=each is own) for each in gathered.payloads]
    for output in gathered.outputs:
        if not output.joined.is_block:
            sources = output.joined.sources
            parts = [leaves[sources[v]] for v, leaves in zip(gathered.variants, by_rank, strict=True) if v in sources]
            output.value = rows.concatenate(output.joined, parts)


def _move_to_devices(outputs: Sequence[Output]) -> None:
    """With gloo, an accelerator's tensors have come over the host."""
    for output in outputs:
        if output.joined.kind != "cpu" and isinstance(output.value, torch.Tensor):
            output.value = output.value.to(buffers.own_device(output.joined.kind))


def _attach_gradients(gathered: _Gathered) -> None:
    outputs = [output for output in gathered.outputs if output.joined.needs_grad]
    if not outputs or not torch.is_grad_enabled():
        return
    call = gathered.call
    inputs = [_differentiable_input(gathered, output) for output in outputs]
    adjoint = functools.partial(_backward, call.group, call.rank, [output.sizes for output in outputs])
    attached = gradients.attach(call, [output.value for output in outputs], inputs, adjoint)
    for output, value in zip(outputs, attached, strict=True):
        output.value = value


def _differentiable_input(gathered: _Gathered, output: Output) -> torch.Tensor:
    """This rank's rows of an output, as autograd knows them."""
    joined, variant = output.joined, gathered.variants[gathered.call.rank]
    leaf = gathered.contribution.leaves[joined.indices[variant]] if variant in joined.indices else None
    if not isinstance(leaf, torch.Tensor):
        leaf = output.value[:0]
    elif variant not in joined.sources:  # It has no rows, but DDP still waits for its gradient.
        leaf = leaf.reshape(0, *joined.row_shape)
    elif joined.pad is not None:
        leaf = padding.fill(leaf, joined.row_shape, joined.pad)
    own: torch.Tensor = leaf.to(output.value)
    return own


def _backward(
    group: Group | None, rank: int, sizes: Sequence[Sequence[int]], name: str, outputs: gradients.Gradients
) -> gradients.Gradients:
    """Sum the gradients over the ranks, and keep this rank's rows."""
    totals, uses = reduce(name, outputs, "sum", group, rows_needed=sizes)
    return [total.narrow(0, sum(own[:rank]), own[rank]) for total, own in zip(totals, sizes, strict=True)], uses
