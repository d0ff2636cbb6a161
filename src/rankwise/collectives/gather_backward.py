"""The backward of `all_gather`: each rank gets the sum of all ranks' gradients for its own rows."""

from collections.abc import Sequence
from typing import Any

import torch

from rankwise.collectives import accelerator, operands, totals
from rankwise.collectives.gradients import Gradients
from rankwise.collectives.groups import Group, run
from rankwise.collectives.reduce import reduce
from rankwise.comm.call import Call

Sizes = Sequence[Sequence[int]]
"""For each output, the number of rows from each rank."""


def backward(group: Group | None, rank: int, sizes: Sizes, name: str, own: Gradients) -> Gradients:
    sums = run(name, group, lambda call: _sum_own_rows(call, own, sizes))
    if sums is None:  # A second derivative needs the differentiable sum, which moves twice the bytes.
        sums = reduce(name, own, "sum", group)
    kept = [
        total.view(like.shape).narrow(0, sum(rows[:rank]), rows[rank]).to(like)
        for total, like, rows in zip(sums.tensors, own.tensors, sizes, strict=True)
    ]
    return Gradients(kept, sums.uses)


def _sum_own_rows(call: Call, own: Gradients, sizes: Sizes) -> Gradients | None:
    """Only this rank's rows of each sum are right. None, on every rank, if any rank's gradient needs a gradient.

    The call's name holds the number of the forward call, which has checked the shapes.
    """
    needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in own.tensors)
    blocks = [_widened(accelerator.stage(call, tensor)) for tensor in own.tensors]
    *combined, any_needs_graph = call.combine(*totals.for_header(call, [*blocks, *own.uses, needs_graph], "sum"))
    if any_needs_graph:
        return None
    small, uses = combined[: len(blocks)], combined[len(blocks) :]
    sums: list[Any] = [*map(totals.from_header, small, blocks)]
    for number, block in enumerate(blocks):
        if sums[number] is None:
            sums[number] = totals.of_blocks(call, [block.view(-1)], "sum", sizes[number]) if uses[number] else block
    return Gradients(sums, uses)


def _widened(block: torch.Tensor) -> torch.Tensor:
    """On an accelerator a gradient is summed in its own dtype, as DDP's are. float32 would double the bytes."""
    if not block.is_cpu and block.dtype in (torch.float16, torch.bfloat16):
        return block
    return operands.widen(block, "sum")
