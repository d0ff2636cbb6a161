"""Evaluating a model that is being trained."""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch.nn import Module

from rankwise.allowed import allowed
from rankwise.checks import replicas
from rankwise.collectives import accelerator, payloads
from rankwise.collectives.buffers import obstacle
from rankwise.collectives.groups import run
from rankwise.collectives.objects import send_from
from rankwise.comm.call import Call
from rankwise.errors import MismatchError
from rankwise.torch_internals.models import fsdp2_modules
from rankwise.wrappers import group_of, unwrap

_open_blocks: list[Module] = []


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[Module]:
    """A block for evaluation, in eval mode and with no gradient. Every rank of the model's group must enter it.

    All ranks get the main rank's buffers, such as BatchNorm's statistics, so the score does not depend on which rank
    saw a sample. Afterwards each module has its own mode and buffers again.

    Args:
        model: Any module: plain, DDP, compiled or FSDP2.

    Yields:
        The unwrapped model. Unless it is sharded it does not communicate, so ranks may run different numbers of
        batches.

    Raises:
        TypeError: If `model` is no module.
        MismatchError: If the ranks' parameters have drifted apart, or another rank makes a different call.
    """
    net, group = unwrap(model), group_of(model)
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    buffers = {name: buffer for name, buffer in net.named_buffers() if _is_plain(buffer)}

    def exchange(call: Call) -> tuple[MismatchError | None, payloads.Payload | None]:
        may_differ = call.combine("different-replicas" in allowed(), operator.or_)
        accelerator.require_same_order(call)
        return None if may_differ else replicas.find_drift(call, {("model",): model}), send_from(call, 0, buffers)

    drift, payload = run("evaluating", group, exchange)
    if drift:
        raise MismatchError(f"{drift}\n{replicas.WAY_OUT}")
    of_main = payloads.unpack(payload) if payload else {}
    differing = [name for name in of_main if name in buffers and _needs_filling(buffers[name], of_main[name])]
    own = {name: buffers[name].clone() for name in differing}
    _open_blocks.append(model)
    try:
        _fill(buffers, {name: of_main[name] for name in differing})
        model.eval()
        with torch.no_grad():
            yield net
    finally:
        _open_blocks.pop()
        for module in fsdp2_modules(model):
            module.reshard()  # With no backward pass, the outermost one would keep its whole parameters.
        _fill(buffers, own)
        for module, training in modes:  # Parents first. Some do work in `train`, such as merging LoRA weights.
            if module.training != training:
                module.train(training)


def is_evaluating() -> bool:
    return bool(_open_blocks)


def _is_plain(buffer: torch.Tensor) -> bool:
    """A buffer that is sharded, sparse or not yet made is left alone."""
    return type(buffer) is torch.Tensor and not obstacle(buffer)


def _needs_filling(own: torch.Tensor, other: torch.Tensor) -> bool:
    """One of another shape is a cache that grows with the input."""
    return own.shape == other.shape and not torch.equal(own, other.to(own))


def _fill(buffers: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    for name, value in values.items():
        buffers[name].data.copy_(value)
