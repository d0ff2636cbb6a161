"""Evaluating a model that is being trained."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn import Module

from rankwise import world
from rankwise.collectives import payloads
from rankwise.collectives.buffers import obstacle
from rankwise.collectives.groups import run
from rankwise.collectives.objects import send_from
from rankwise.comm.call import Call
from rankwise.training import checks
from rankwise.training.models import group_of, unwrap
from rankwise.training.replicas import Drift


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[Module]:
    """A block with the unwrapped model in eval mode, and no gradient. Every rank must enter it.

    All ranks get the main rank's buffers, such as BatchNorm's statistics, so the score does not depend on
    which rank saw a sample. Nothing communicates inside, so ranks may run different numbers of batches.
    Afterwards each module is back in its mode, with its own buffers: evaluating does not change training.
    If the ranks' parameters differ, it gives a RankwiseWarning.
    """
    net, group = unwrap(model), group_of(model)
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    buffers = {name: buffer for name, buffer in net.named_buffers() if _is_plain(buffer)}
    models: checks.Models = {("model",): model}

    def exchange(call: Call) -> tuple[list[Drift], payloads.Payload | None]:
        return checks.look_for_drift(call, models), send_from(call, 0, buffers)

    drifts, payload = run("evaluating", group, exchange)
    checks.warn_of_drift(drifts, models, is_shown=world.rank(group) == 0)
    borrowed = payloads.unpack(payload) if payload else {}
    shared = [name for name in borrowed if name in buffers and _needs_filling(buffers[name], borrowed[name])]
    own = {name: buffers[name].clone() for name in shared}
    try:
        _fill(buffers, {name: borrowed[name] for name in shared})
        model.eval()
        with torch.no_grad():
            yield net
    finally:
        _fill(buffers, own)
        for module, training in modes:  # Parents first. Some do work in `train`, such as merging LoRA weights.
            if module.training != training:
                module.train(training)


def _is_plain(buffer: torch.Tensor) -> bool:
    """A buffer that is sharded, sparse or not yet made is this rank's own affair."""
    return type(buffer) is torch.Tensor and not obstacle(buffer)


def _needs_filling(own: torch.Tensor, other: torch.Tensor) -> bool:
    """One of another shape is a cache that grows with the input."""
    return own.shape == other.shape and not torch.equal(own, other.to(own))


def _fill(buffers: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    for name, value in values.items():
        buffers[name].data.copy_(value)
