"""`torch.cat` over the ranks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives import accelerator, autograd, buffers, operands, payloads, rows, structure, totals
from rankwise.collectives.autograd import Gradients
from rankwise.collectives.buffers import Block
from rankwise.collectives.dispatch import Group, run, uncompiled
from rankwise.collectives.payloads import Payload
from rankwise.collectives.reduce import reduce
from rankwise.collectives.rows import Joined
from rankwise.collectives.structure import Plan
from rankwise.comm import algorithms
from rankwise.comm.communicator import Call


class _Contribution(NamedTuple):
    """What this rank passes."""

    spec: bytes
    leaves: list[Any]
    blocks: list[Block | None]
    """For each leaf, its memory; on a device, the leaf as it is. None for one that is made of Python objects."""
    payload: Payload | None
    """The pickle of the leaves that are no tensors or arrays."""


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

    receive(call, outputs, rows.by_output(plan, replies.variants, inlined_by_rank, absent=b""))
    arrived = payloads.deliver(call, own.payload, labels) if any(labels) else ()
    return _Gathered(call, own, plan, replies.variants, outputs, arrived)


# Before the headers


def _contribute(call: Call, value: Any, dim: int, pad: Any) -> _Contribution:
    try:
        spec, leaves = rows.flatten(value, dim, pad)
    except rows.AmbiguousListError as error:
        raise rows.advice_on_ambiguous_list(error) from error.__context__
    blocks = [leaf if _is_on_device(leaf) else _as_block(call, leaf, dim) for leaf in leaves]
    objects = {index: leaves[index] for index, block in enumerate(blocks) if block is None}
    payload = payloads.pack(call, objects, shown_as=value) if objects else None
    in_objects = payload.tensors if payload else ()
    autograd.refuse_tangents([*leaves, *in_objects])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in in_objects):
        raise rows.advice_on_lost_gradient(objects.values())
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
    own.leaves[index] = rows.padded(own.leaves[index], joined.row_shape, joined.pad)  # Autograd needs it too.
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
    adjoint = functools.partial(_backward, gathered.call.group, sizes)
    autograd.attach(gathered.call, leaves, numbers, inputs, adjoint)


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


# Filling the tensors and arrays that `all_gather` returns, once the headers have told their sizes

# Along another axis than 0, a larger output arrives in slices. That needs room for one, not for a second output.
_MOST_BYTES_TURNED_WHOLE, _SLICES = 4 << 20, 8
_FEWEST_SHARING_A_MESSAGE, _SHARED_MESSAGE_BYTES = 4, 1 << 20


@dataclass(slots=True)
class Output:
    """One leaf of the result. `own` and `value` are turned so that their rows come first."""

    joined: Joined
    sizes: Sequence[int]
    """The number of rows from each rank."""
    own: Block | None
    value: Any = None


def receive(call: Call, outputs: Sequence[Output], inlined: Sequence[Sequence[Any]]) -> None:
    """`inlined` has, for each output and rank, the bytes that came in the header, or None."""
    on_host = []
    for output, parts in zip(outputs, inlined, strict=True):
        joined = output.joined
        if not joined.is_block:
            continue
        shape = (sum(output.sizes), *joined.row_shape)
        kind = accelerator.travels_as(call, joined.kind)
        if kind in ("cpu", "numpy") and joined.pad is None and None not in parts:  # A header's rows are not padded.
            output.value = buffers.from_bytes(b"".join(parts), joined.dtype, shape)
            continue
        if joined.axis and math.prod(shape) * buffers.item_size(joined.dtype) > _MOST_BYTES_TURNED_WHOLE:
            _receive_in_slices(call, output, kind)
            continue
        block = output.value = buffers.allocate(kind, joined.dtype, shape)
        if not block.nbytes:
            continue
        if joined.axis and output.own is not None:
            output.own = buffers.contiguous(output.own)
        if buffers.is_on_host(block):
            on_host.append(output)
        else:
            accelerator.gather(call, output.value, output.own, output.sizes)  # type: ignore[arg-type]
    if on_host:
        _receive_on_host(call, on_host)


def _receive_on_host(call: Call, outputs: Sequence[Output]) -> None:
    small = [output for output in outputs if output.value.nbytes < buffers.SMALLEST_MESSAGE]
    if len(small) >= _FEWEST_SHARING_A_MESSAGE:
        for batch in _batches(small):
            own = [b"" if output.own is None else buffers.read(output.own) for output in batch]
            by_rank = [parts for _, parts in algorithms.share(call.peers, (None, own))]
            for output, parts in zip(batch, zip(*by_rank, strict=True), strict=True):
                buffers.write(output.value, 0, b"".join(parts))
        outputs = [output for output in outputs if output.value.nbytes >= buffers.SMALLEST_MESSAGE]
    _transfer(call, outputs)


def _batches(outputs: Sequence[Output]) -> Iterator[list[Output]]:
    """A shared message is copied several times on its way, so it stays small."""
    ends = accumulate(output.value.nbytes for output in outputs)
    for _, batch in groupby(zip(ends, outputs, strict=True), lambda pair: pair[0] // _SHARED_MESSAGE_BYTES):
        yield [output for _, output in batch]


def _transfer(call: Call, outputs: Sequence[Output]) -> None:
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


def _receive_in_slices(call: Call, output: Output, kind: str) -> None:
    """As bytes, each rank's part is a table, and the result is those tables side by side."""
    joined, sizes, axis = output.joined, output.sizes, output.joined.axis
    before, after = joined.row_shape[:axis], joined.row_shape[axis:]
    result = buffers.allocate(kind, joined.dtype, (*before, sum(sizes), *after))
    output.value = _moved(result, axis, 0)
    whole = _as_table(result, math.prod(before))
    own = None if output.own is None else _as_table(buffers.contiguous(_moved(output.own, 0, axis)), len(whole))
    height = math.ceil(len(whole) / _SLICES)
    room = whole if len(whole) == 1 else whole.new_empty(height, whole.shape[1])
    for start in range(0, len(whole), height):
        target = whole[start : start + height]
        arrived = room[: len(target)].view(sum(sizes), -1)
        part = Output(joined, sizes, None if own is None else own[start : start + height], arrived)
        if arrived.is_cpu:
            _transfer(call, [part])
        else:
            accelerator.gather(call, arrived, part.own, sizes)  # type: ignore[arg-type]
        if room is not whole:
            torch.cat([each.view(len(target), -1) for each in arrived.split(list(sizes)) if len(each)], 1, out=target)


def _moved(block: Block, source: int, destination: int) -> Block:
    if isinstance(block, np.ndarray):
        return np.moveaxis(block, source, destination)
    return block.movedim(source, destination)


def _as_table(block: Block, height: int) -> torch.Tensor:
    return buffers.as_bytes(buffers.as_tensor(block)).view(height, -1)


# The backward of `all_gather`: each rank gets the sum of all ranks' gradients for its own rows

Sizes = Sequence[Sequence[int]]
"""For each output, the number of rows from each rank."""


class _Sum(NamedTuple):
    """The sum of all ranks' gradients for one output."""

    total: torch.Tensor
    """Only this rank's rows of it are right."""
    is_used: bool
    needs_grad: bool
    """Whether any rank goes on to a second derivative."""


def _backward(group: Group | None, sizes: Sizes, name: str, own: Gradients) -> Gradients:
    call, sums = run(name, group, lambda call: (call, _exchange_gradients(call, own, sizes)))
    whole = [each.total.view(like.shape).to(like) for each, like in zip(sums, own.tensors, strict=True)]
    differentiable = [number for number, each in enumerate(sums) if each.needs_grad]
    if differentiable and torch.is_grad_enabled():
        inputs = [own.tensors[number] for number in differentiable]
        autograd.attach(call, whole, differentiable, inputs, lambda name, grads: reduce(name, grads, "sum", group))
    kept = [total.narrow(0, sum(rows[: call.rank]), rows[call.rank]) for total, rows in zip(whole, sizes, strict=True)]
    return Gradients(kept, [each.is_used for each in sums])


def _exchange_gradients(call: Call, own: Gradients, sizes: Sizes) -> list[_Sum]:
    """The call's name holds the number of the forward call, which has checked the shapes."""
    for gradient in own.tensors:
        if obstacle := buffers.obstacle(gradient):
            raise TypeError(f"A gradient of all_gather's result is {obstacle}, in the code that uses the result.")
    blocks = [_widened(buffers.dense(each)) if each.is_cpu else each for each in own.tensors]
    needs_grad = [gradient.requires_grad and torch.is_grad_enabled() for gradient in own.tensors]
    summands = [*blocks, *own.uses, *needs_grad]
    combined = call.combine(totals.for_header(call, summands), totals.combiner(summands, "sum"))
    accelerator.require_same_order_for(call, map(buffers.kind_of, blocks))

    sums = []
    for number, block in enumerate(blocks):
        block = block if block.is_cpu else _widened(accelerator.stage(call, block))
        small, users, graphs = combined[number :: len(blocks)]
        total = totals.from_header(small, block)
        if total is None:
            total = totals.of_blocks(call, [block.view(-1)], "sum", sizes[number]) if users else block
        sums.append(_Sum(total, bool(users), bool(graphs)))
    return sums


def _widened(block: torch.Tensor) -> torch.Tensor:
    """On an accelerator a gradient is summed in its own dtype, as DDP's are. float32 would double the bytes."""
    if not block.is_cpu and block.dtype in (torch.float16, torch.bfloat16):
        return block
    return operands.widen(block, "sum")
