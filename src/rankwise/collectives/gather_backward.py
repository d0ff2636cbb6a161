"""The backward of `all_gather`: each rank gets the sum of all ranks' gradients for its own rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rankwise.collectives import accelerator, buffers, gradients, operands, totals
from rankwise.collectives.gradients import Gradients
from rankwise.collectives.groups import Group, run
from rankwise.collectives.reduce import reduce
from rankwise.comm.call import Call

Sizes = Sequence[Sequence[int]]
"""For each output, the number of rows from each rank."""


class _Sum(NamedTuple):
    """Of one output's gradients."""

    total: torch.Tensor
    """Only this rank's rows of it are right."""
    is_used: bool
    needs_grad: bool
    """Whether any rank goes on to a second derivative."""


def backward(group: Group | None, sizes: Sizes, name: str, own: Gradients) -> Gradients:
    call, sums = run(name, group, lambda call: (call, _exchange(call, own, sizes)))
    whole = [each.total.view(like.shape).to(like) for each, like in zip(sums, own.tensors, strict=True)]
    differentiable = [number for number, each in enumerate(sums) if each.needs_grad]
    if differentiable and torch.is_grad_enabled():
        inputs = [own.tensors[number] for number in differentiable]
        gradients.attach(call, whole, differentiable, inputs, lambda name, grads: reduce(name, grads, "sum", group))
    kept = [total.narrow(0, sum(rows[: call.rank]), rows[call.rank]) for total, rows in zip(whole, sizes, strict=True)]
    return Gradients(kept, [each.is_used for each in sums])


def _exchange(call: Call, own: Gradients, sizes: Sizes) -> list[_Sum]:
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
