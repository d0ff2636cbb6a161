"""Wrapping a model for training, and unwrapping it to evaluate or save."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from rankwise import runtime, torch_internals, world
from rankwise.collectives import payloads
from rankwise.collectives.buffers import obstacle
from rankwise.collectives.groups import run
from rankwise.collectives.objects import send_from
from rankwise.errors import RankwiseError
from rankwise.lifecycle import init


def ddp(model: Module, **options: Any) -> DistributedDataParallel:
    """Move `model` to this rank's device and wrap it, on CPU or GPU. `options` go to DistributedDataParallel."""
    if any(isinstance(layer, DistributedDataParallel) for layer in _layers(model)):
        raise ValueError("This model is already wrapped in DistributedDataParallel.")
    if runtime.default_group() is None and world.world_size() > 1:
        raise RankwiseError(f"This is rank {world.rank()} of {world.world_size()}. Call rankwise.init() before ddp.")
    joined = runtime.current().world if runtime.default_group() else None
    device = (joined or init()).device
    device_ids = None if device.index is None else [device]
    return DistributedDataParallel(model.to(device), **{"device_ids": device_ids, **options})


def unwrap(model: Module) -> Module:
    """The model inside DDP and `torch.compile`, in either order."""
    return _layers(model)[-1]


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[Module]:
    """A block with the unwrapped model in eval mode, and no gradient. Every rank must enter it.

    All ranks get the main rank's buffers, such as BatchNorm's statistics, so the score does not depend on
    which rank saw a sample. Nothing communicates inside, so ranks may run different numbers of batches.
    Afterwards each module is back in its mode, with its own buffers: evaluating does not change training.
    """
    layers = _layers(model)
    net = layers[-1]
    group = next((layer.process_group for layer in layers if isinstance(layer, DistributedDataParallel)), None)
    modes = [(module, module.training) for _, module in model.named_modules(remove_duplicate=False)]
    buffers = {name: buffer for name, buffer in net.named_buffers() if _is_plain(buffer)}
    payload = run("evaluating", group, lambda call: send_from(call, 0, buffers))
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


def bucket_order(model: object) -> list[int] | None:
    """The order of the parameters in DDP's buckets, once its first backward pass has set it. It may communicate.

    From three ranks on, it decides the order in which a gradient is summed, and so its last bits.
    """
    wrapper = _wrapper_with_buckets(model)
    return None if wrapper is None else torch_internals.ddp_bucket_order(wrapper)


def restore_bucket_order(model: object, order: list[int]) -> None:
    """Give a DDP model that has made no backward pass the buckets of an earlier run. It communicates."""
    wrapper = _wrapper_with_buckets(model)
    if wrapper is not None and not torch_internals.ddp_bucket_order(wrapper):
        torch_internals.set_ddp_bucket_order(wrapper, order)


def _wrapper_with_buckets(model: object) -> DistributedDataParallel | None:
    layers = _layers(model) if isinstance(model, Module) else ()
    wrappers = (layer for layer in layers if isinstance(layer, DistributedDataParallel))
    return next((wrapper for wrapper in wrappers if wrapper.process_group.size() > 2), None)


def _layers(model: Module) -> list[Module]:
    """The model, and then what each wrapper holds."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel | DataParallel):
        return [model, *_layers(model.module)]
    if torch_internals.is_compiled(model):
        return [model, *_layers(next(model.children()))]
    return [model]


def _is_plain(buffer: torch.Tensor) -> bool:
    """A buffer that is sharded, sparse or not yet made is this rank's own affair."""
    return type(buffer) is torch.Tensor and not obstacle(buffer)


def _needs_filling(own: torch.Tensor, other: torch.Tensor) -> bool:
    """One of another shape is a cache that grows with the input."""
    return own.shape == other.shape and not torch.equal(own, other.to(own))


def _fill(buffers: dict[str, torch.Tensor], values: dict[str, torch.Tensor]) -> None:
    for name, value in values.items():
        buffers[name].data.copy_(value)
