"""Putting a collective's results into autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from rankwise.collectives.dispatch import uncompiled
from rankwise.comm.communicator import Call

Tensors = Sequence[torch.Tensor]


class Gradients(NamedTuple):
    tensors: Tensors
    uses: Sequence[float]
    """For each, whether anyone has used the tensor that it belongs to."""


Adjoint = Callable[[str, Gradients], Gradients]
"""From a call's name and the outputs' gradients to the inputs'. It is a differentiable collective itself."""


def refuse_tangents(leaves: Sequence[Any]) -> None:
    """Only reverse mode passes through a collective. Without its tangent, a result would count as a constant."""
    if any(isinstance(each, torch.Tensor) and unpack_dual(each).tangent is not None for each in leaves):
        raise TypeError("A forward-mode tangent cannot be sent with its tensor. Send both parts of its unpack_dual().")


def attach(call: Call, results: list[Any], numbers: Sequence[int], inputs: Tensors, adjoint: Adjoint) -> None:
    """Make the `results` with these `numbers` a function of `inputs`. They require grad even if only others' do."""
    outputs = [results[number] for number in numbers]
    anchor = None if any(tensor.requires_grad for tensor in inputs) else torch.empty(0, requires_grad=True)
    # With the forward call's number in its name, backward cannot meet the backward of another call.
    name = f"backward of {call.name} (collective {call.number})"
    attached = _Collective.apply(name, adjoint, outputs, anchor, *inputs)  # type: ignore[no-untyped-call]
    for number, output in zip(numbers, attached, strict=True):
        results[number] = output


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, adjoint: Adjoint, outputs: Tensors, *inputs: object) -> Tensors:
        ctx.call_name, ctx.adjoint = name, adjoint
        ctx.forms = [(output.shape, output.dtype, output.device) for output in outputs]
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)  # A view could not be changed in place later.

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """An output that no rank has used gets no gradient. Zeros could turn into NaN on their way back."""
        dense = tuple(
            torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient.to_dense()
            for gradient, (shape, dtype, device) in zip(gradients, ctx.forms, strict=True)
        )
        own = Gradients(dense, tuple(gradient is not None for gradient in gradients))
        totals, uses = ctx.adjoint(ctx.call_name, own)
        return None, None, None, None, *(total if used else None for total, used in zip(totals, uses, strict=True))
