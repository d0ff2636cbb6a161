"""`torch.cat` over the ranks."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import accelerator, advice, buffers, gradients, padding, payloads, rows, structure
from rankwise.collectives.buffers import Block
from rankwise.collectives.groups import Group, run, uncompiled
from rankwise.collectives.payloads import Payload
from rankwise.collectives.reduce import reduce
from rankwise.collectives.rows import Joined
from rankwise.collectives.structure import Branch
from rankwise.comm import algorithms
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


@dataclass(slots=True)
class _Output:
    """One leaf of the result."""

    joined: Joined
    sources: list[int | None]
    """By rank: which of its leaves gives the rows, if any does."""
    sizes: list[int]
    """By rank: how many."""
    own: Block | None
    value: Any = None


class _Gathered(NamedTuple):
    """All that has arrived. The rest is local work, in which a failure cannot put the ranks out of step."""

    call: Call
    contribution: _Contribution
    variant: int
    tree: Branch | int
    outputs: list[_Output]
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
    gathered = run("all_gather", group, lambda call: _exchange(call, value, operator.index(dim), pad, return_sizes))
    if not isinstance(gathered, _Gathered):
        return gathered
    outputs = gathered.outputs
    _join_objects(gathered)
    _move_to_devices(outputs)
    _attach_gradients(gathered)
    leaves = [rows.turn_back(each.joined, each.value) if each.joined.is_block else each.value for each in outputs]
    result = structure.rebuild(gathered.tree, leaves, value)
    if return_sizes:
        return result, structure.rebuild(gathered.tree, [output.sizes for output in outputs], value)
    return result


def _exchange(call: Call, value: Any, dim: int, pad: Any, needs_sizes: bool) -> _Gathered | torch.Tensor:
    """All the communication. For the commonest call, one small tensor, it gives the result at once."""
    is_small_tensor = dim == 0 and pad is None and _is_small_tensor(call, value)
    own = _contribute_tensor(value) if is_small_tensor else _contribute(call, value, dim, pad)
    counts = [len(leaf) for leaf in own.leaves]
    replies = call.agree(own.spec, (counts, _inline(call, own.blocks), own.payload and own.payload.label))
    if is_small_tensor and not needs_sizes and (result := _join_small_tensors(value, replies)) is not None:
        return result

    counts_by_rank, inlined_by_rank, labels = zip(*replies.details, strict=True)
    tree, plan = rows.plan(replies.forms)
    _pad_own_rows(call, own, plan, replies.variants[call.rank])
    outputs = [_plan_output(call, joined, replies.variants, counts_by_rank, own) for joined in plan]
    _receive_blocks(call, [output for output in outputs if output.joined.is_block], inlined_by_rank)
    arrived = payloads.deliver(call, own.payload, labels) if any(labels) else ()
    return _Gathered(call, own, replies.variants[call.rank], tree, outputs, arrived)


# Before the headers


def _is_small_tensor(call: Call, value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad and not buffers.obstacle(value)
    return is_plain and value.ndim > 0 and 0 < value.nbytes <= call.communicator.inline_limit


def _contribute_tensor(tensor: torch.Tensor) -> _Contribution:
    """What `_contribute` gives, for a third of the work."""
    return _Contribution(rows.spec_of_tensor(tensor.dtype, tensor.shape[1:]), [tensor], [buffers.dense(tensor)])


def _contribute(call: Call, value: Any, dim: int, pad: Any) -> _Contribution:
    try:
        spec, leaves = rows.flatten(value, dim, pad)
    except rows.AmbiguousListError as error:
        raise advice.for_ambiguous_list(error) from error.__context__
    blocks = [_as_block(call, leaf) for leaf in leaves]
    objects = {index: leaf for index, leaf in enumerate(leaves) if blocks[index] is None}
    payload = payloads.pack(call, objects, shown_as=value) if objects else None
    if payload and payload.cuts_graph and torch.is_grad_enabled():
        raise advice.for_lost_gradient(objects.values())
    return _Contribution(spec, leaves, blocks, payload)


def _as_block(call: Call, leaf: Any) -> Block | None:
    if isinstance(leaf, torch.Tensor):
        return accelerator.stage(call, leaf)
    return np.ascontiguousarray(leaf) if rows.is_block(leaf) else None


def _inline(call: Call, blocks: Sequence[Block | None]) -> list[bytes | None] | None:
    """The bytes of the blocks on the host, if together they fit in the header."""
    room = call.communicator.inline_limit
    on_host: list[Block | None] = []
    for block in blocks:
        if block is not None and buffers.is_on_host(block):
            room -= block.nbytes
            on_host.append(block)
        else:
            on_host.append(None)
    return None if room < 0 else [None if block is None else buffers.read(block) for block in on_host]


# After the headers


def _join_small_tensors(own: torch.Tensor, replies: Replies) -> torch.Tensor | None:
    """The result, if every rank has passed such a tensor, and it came with the header."""
    if len(replies.forms) > 1:
        return None
    total, parts = 0, []
    for counts, inlined, _ in replies.details:
        if inlined is None:
            return None
        total += counts[0]
        parts += inlined
    output = own.new_empty(total, *own.shape[1:])
    buffers.write(output, 0, b"".join(parts))
    return output


def _pad_own_rows(call: Call, own: _Contribution, plan: Sequence[Joined], variant: int) -> None:
    for joined in plan:
        if joined.pad is not None and (index := joined.sources.get(variant)) is not None:
            own.leaves[index] = padding.fill(own.leaves[index], joined.row_shape, joined.pad)
            own.blocks[index] = _as_block(call, own.leaves[index])


def _plan_output(
    call: Call, joined: Joined, variants: Sequence[int], counts_by_rank: Sequence[Sequence[int]], own: _Contribution
) -> _Output:
    sources = [joined.sources.get(variant) for variant in variants]
    sizes = [0 if index is None else counts_by_rank[rank][index] for rank, index in enumerate(sources)]
    index = sources[call.rank]
    return _Output(joined, sources, sizes, None if index is None or not sizes[call.rank] else own.blocks[index])


def _receive_blocks(call: Call, outputs: Sequence[_Output], inlined_by_rank: Sequence[Any]) -> None:
    """Fill each output: over the accelerator, from the headers, or else by a transfer on the host."""
    to_transfer = []
    for output in outputs:
        joined, sizes = output.joined, output.sizes
        kind = accelerator.travels_as(call, joined.kind)
        block = output.value = buffers.allocate(kind, joined.dtype, (sum(sizes), *joined.row_shape))
        if not block.nbytes:
            continue
        senders = [rank for rank, size in enumerate(sizes) if size]
        if not buffers.is_on_host(block):
            accelerator.gather(call, output.value, output.own, sizes)  # type: ignore[arg-type]
        elif joined.pad is None and all(inlined_by_rank[rank] for rank in senders):  # A header's rows are not padded.
            buffers.write(block, 0, b"".join([inlined_by_rank[rank][output.sources[rank]] for rank in senders]))
        else:
            to_transfer.append(output)
    if to_transfer:
        _transfer(call, to_transfer)


def _transfer(call: Call, outputs: Sequence[_Output]) -> None:
    """Receive straight into the outputs, and copy this rank's own rows while the others' arrive."""
    with_starts = [(output, [0, *accumulate(output.sizes)]) for output in outputs]

    def pieces(first: int, stop: int) -> list[torch.Tensor]:
        spans = [(output.value, starts[first], starts[stop]) for output, starts in with_starts]
        return [buffers.as_tensor(block[start:end]) for block, start, end in spans if end > start]

    def copy_own_rows() -> None:
        for output, starts in with_starts:
            if output.own is not None:
                row_bytes = output.value.nbytes // starts[-1]
                buffers.write(output.value, row_bytes * starts[call.rank], output.own)

    own = [buffers.as_tensor(output.own) for output in outputs if output.own is not None]
    algorithms.spread(call.peers, pieces, own, copy_own_rows)


# After the call


def _join_objects(gathered: _Gathered) -> None:
    own = gathered.contribution.payload
    by_rank: list[Any] = [each and payloads.unpack(each, is_own=each is own) for each in gathered.payloads]
    for output in gathered.outputs:
        if not output.joined.is_block:
            parts = [by_rank[rank][index] for rank, index in enumerate(output.sources) if index is not None]
            output.value = rows.concatenate(output.joined, parts)


def _move_to_devices(outputs: Sequence[_Output]) -> None:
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


def _differentiable_input(gathered: _Gathered, output: _Output) -> torch.Tensor:
    """This rank's rows of an output, as autograd knows them."""
    joined, variant = output.joined, gathered.variant
    leaf = gathered.contribution.leaves[joined.indices[variant]] if variant in joined.indices else None
    if not isinstance(leaf, torch.Tensor):
        leaf = output.value[:0]
    elif variant not in joined.sources:  # It has no rows, but DDP still waits for its gradient.
        leaf = leaf.reshape(0, *joined.row_shape)
    own: torch.Tensor = leaf.to(output.value)
    return own


def _backward(
    group: Group | None, rank: int, sizes: Sequence[list[int]], name: str, outputs: gradients.Gradients
) -> gradients.Gradients:
    """Sum the gradients over the ranks, and keep this rank's rows."""
    totals, uses = reduce(name, outputs, "sum", group, rows_needed=sizes)
    return [total.narrow(0, sum(own[:rank]), own[rank]) for total, own in zip(totals, sizes, strict=True)], uses
