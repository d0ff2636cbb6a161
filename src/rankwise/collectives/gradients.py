"""Putting a collective's results into autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankwise.collectives.call import Call, uncompiled

Tensors = Sequence[torch.Tensor]
Adjoint = Callable[[str, tuple[torch.Tensor, ...]], Tensors]
"""From a call's name and the outputs' gradients to the inputs'. It is a differentiable collective itself."""


def attach(call: Call, outputs: Tensors, inputs: Tensors, adjoint: Adjoint) -> Tensors:
    """Make `outputs` a function of `inputs`. They require grad even if only other ranks' inputs do."""
    anchor = None if any(tensor.requires_grad for tensor in inputs) else torch.empty(0, requires_grad=True)
    # With the forward call's number in its name, backward cannot meet the backward of another call.
    name = f"backward of {call.name} (collective {call.number})"
    attached: Tensors = _Collective.apply(name, adjoint, outputs, anchor, *inputs)  # type: ignore[no-untyped-call]
    return attached


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, adjoint: Adjoint, outputs: Tensors, *inputs: object) -> Tensors:
        ctx.call_name, ctx.adjoint = name, adjoint
        return tuple(output.detach() for output in outputs)  # A view could not be changed in place later.

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dense = tuple(gradient.to_dense() if gradient.is_sparse else gradient for gradient in gradients)
        return None, None, None, None, *ctx.adjoint(ctx.call_name, dense)
