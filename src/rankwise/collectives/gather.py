"""`torch.cat` over the ranks."""

import functools
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import accelerator, buffers, gradients, payloads, rows, structure
from rankwise.collectives.buffers import Block
from rankwise.collectives.call import Call, Replies, uncompiled
from rankwise.collectives.groups import Group
from rankwise.collectives.reduce import reduce
from rankwise.collectives.rows import Joined


class _Transfer(NamedTuple):
    """A leaf on the host that was too large for some rank's header."""

    output: Block
    own: Block | None
    starts: list[int]
    """Where each rank's rows start, and where the last end."""


@uncompiled
def all_gather(value: Any, *, dim: int = 0, return_sizes: bool = False, group: Group | None = None) -> Any:
    """Every rank's rows, concatenated in rank order, with their gradient. Sizes may differ along `dim`.

    Tensors, NumPy arrays, lists and tuples of strings are concatenated; dicts and other tuples are
    structure. `None`, `{}`, `[]` and an empty tensor mean "no rows here".

    >>> all_gather({"id": ids, "name": names})  # rank 0 has two rows, and rank 1 has one
    {'id': tensor([4, 5, 9]), 'name': ['a', 'b', 'c']}
    >>> all_gather(ids, return_sizes=True)
    (tensor([4, 5, 9]), [2, 1])
    """
    with Call("all_gather", group) as call:
        dim = operator.index(dim)
        blocks: list[Any]
        if dim == 0 and _is_small_tensor(call, value):
            # The commonest call. It sends the same header as below, for a third of the work.
            leaves, blocks, payload, shape = [value], [buffers.dense(value)], None, value.shape
            spec = rows.spec_of_tensor(value.dtype, shape[1:])
            replies = call.agree(spec, ([shape[0]], [buffers.read(blocks[0])], None))
            if len(replies.forms) == 1 and not return_sizes and (small := _join_small(value, replies)) is not None:
                return small
        else:
            spec, leaves = rows.flatten(value, dim)
            blocks = [_as_block(call, leaf) for leaf in leaves]
            objects = {index: leaf for index, leaf in enumerate(leaves) if blocks[index] is None}
            payload = payloads.pack(call, objects, shown_as=value) if objects else None
            if payload and payload.cuts_graph and torch.is_grad_enabled():
                raise TypeError(
                    "A list holds tensors that require grad, but gradients cannot flow through a list's items. "
                    "Join them with concat_batches first, or call .detach()."
                )
            replies = call.agree(spec, ([*map(len, leaves)], _inline(call, blocks), payload and payload.label))
        counts, inlined, labels = zip(*replies.details, strict=True)

        tree, plan = rows.plan(replies.forms)
        sizes, results, transfers = [], [], list[_Transfer]()
        sources = [[joined.sources.get(variant) for variant in replies.variants] for joined in plan]
        for joined, indices in zip(plan, sources, strict=True):
            sizes.append([0 if index is None else counts[rank][index] for rank, index in enumerate(indices)])
            results.append(
                _receive(call, joined, indices, sizes[-1], blocks, inlined, transfers) if joined.is_block else None
            )
        if transfers:
            _transfer(call, transfers)
        arrived = payloads.deliver(call, payload, labels) if any(labels) else ()

    unpacked: list[Any] = [each and payloads.unpack(each, is_own=each is payload) for each in arrived]
    for column, (joined, indices) in enumerate(zip(plan, sources, strict=True)):
        if not joined.is_block:
            parts = [unpacked[rank][index] for rank, index in enumerate(indices) if index is not None]
            results[column] = rows.concatenate(joined, parts)
        elif joined.kind != "cpu" and isinstance(result := results[column], torch.Tensor):
            results[column] = result.to(buffers.own_device(joined.kind))
    _attach_gradients(call, plan, leaves, replies.variants[call.channel.rank], sizes, results)
    results = [rows.turn_back(joined, r) if joined.is_block else r for joined, r in zip(plan, results, strict=True)]
    gathered = structure.rebuild(tree, results, value)
    return (gathered, structure.rebuild(tree, sizes, value)) if return_sizes else gathered


def _is_small_tensor(call: Call, value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad and not buffers.obstacle(value)
    return is_plain and value.ndim > 0 and 0 < value.nbytes <= call.channel.inline_limit


def _join_small(own: torch.Tensor, replies: Replies) -> torch.Tensor | None:
    """The result if every rank passed one such tensor, or None if some were too large for the header."""
    total, parts = 0, []
    for counts, inlined, _ in replies.details:
        if inlined is None:
            return None
        total += counts[0]
        parts += inlined
    output = own.new_empty(total, *own.shape[1:])
    buffers.write(output, 0, b"".join(parts))
    return output


def _as_block(call: Call, leaf: Any) -> Block | None:
    if isinstance(leaf, torch.Tensor):
        return accelerator.stage(call, leaf)
    return np.ascontiguousarray(leaf) if rows.is_block(leaf) else None


def _inline(call: Call, blocks: Sequence[Block | None]) -> list[bytes | None] | None:
    """The bytes of the blocks on the host, if together they fit in the header."""
    on_host = [block if block is not None and buffers.is_on_host(block) else None for block in blocks]
    if sum([block.nbytes for block in on_host if block is not None]) > call.channel.inline_limit:
        return None
    return [None if block is None else buffers.read(block) for block in on_host]


def _receive(
    call: Call,
    joined: Joined,
    indices: Sequence[int | None],
    sizes: Sequence[int],
    blocks: Sequence[Any],
    inlined: Sequence[Any],
    transfers: list[_Transfer],
) -> Block:
    """One leaf's output: filled, or listed in `transfers`. `indices` say which leaf of each rank goes in it."""
    output = buffers.allocate(accelerator.travels_as(call, joined.kind), joined.dtype, (sum(sizes), *joined.row_shape))
    if not output.nbytes:
        return output
    index = indices[call.channel.rank]
    own = None if index is None else blocks[index]
    if isinstance(output, torch.Tensor) and not output.is_cpu:
        accelerator.gather(call, output, own, sizes)
    elif all(inlined[rank] for rank, size in enumerate(sizes) if size):
        buffers.write(output, 0, b"".join([inlined[rank][indices[rank]] for rank, size in enumerate(sizes) if size]))
    else:
        transfers.append(_Transfer(output, own if sizes[call.channel.rank] else None, [0, *accumulate(sizes)]))
    return output


def _transfer(call: Call, transfers: Sequence[_Transfer]) -> None:
    """Receive straight into the outputs, and copy this rank's own rows while the others' arrive."""

    def pieces(first: int, stop: int) -> list[torch.Tensor]:
        spans = [(output, starts[first], starts[stop]) for output, _, starts in transfers]
        return [buffers.as_tensor(output[start:end]) for output, start, end in spans if end > start]

    def copy_own_rows() -> None:
        for output, own, starts in transfers:
            if own is not None:
                buffers.write(output, output.nbytes // starts[-1] * starts[call.channel.rank], own)

    own = [buffers.as_tensor(transfer.own) for transfer in transfers if transfer.own is not None]
    call.channel.spread(pieces, own, copy_own_rows)


def _attach_gradients(
    call: Call,
    plan: Sequence[Joined],
    leaves: Sequence[Any],
    variant: int,
    sizes: Sequence[list[int]],
    results: list[Any],
) -> None:
    columns = [column for column, joined in enumerate(plan) if joined.needs_grad]
    if not columns or not torch.is_grad_enabled():
        return
    inputs = []
    for column in columns:
        joined, output = plan[column], results[column]
        leaf = leaves[joined.indices[variant]] if variant in joined.indices else None
        if not isinstance(leaf, torch.Tensor):
            leaf = output[:0]
        elif variant not in joined.sources:  # It has no rows, but DDP still waits for its gradient.
            leaf = leaf.reshape(0, *joined.row_shape)
        inputs.append(leaf.to(output))
    adjoint = functools.partial(_backward, call.group, call.channel.rank, [sizes[column] for column in columns])
    attached = gradients.attach(call, [results[column] for column in columns], inputs, adjoint)
    for column, output in zip(columns, attached, strict=True):
        results[column] = output


def _backward(
    group: Group | None, rank: int, sizes: Sequence[list[int]], name: str, outputs: gradients.Gradients
) -> gradients.Gradients:
    """Sum the gradients over the ranks, and keep this rank's rows."""
    totals, uses = reduce(name, outputs, "sum", group, rows_needed=sizes)
    return [total.narrow(0, sum(own[:rank]), own[rank]) for total, own in zip(totals, sizes, strict=True)], uses
