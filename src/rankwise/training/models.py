"""What every training script needs: wrapping a model in DDP, and evaluating it."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankwise import runtime, world
from rankwise.allowed import allowed
from rankwise.checks import replicas
from rankwise.collectives import accelerator, payloads
from rankwise.collectives.buffers import obstacle
from rankwise.collectives.dispatch import run
from rankwise.collectives.objects import send_from
from rankwise.comm.communicator import Call
from rankwise.errors import MismatchError, RankwiseError
from rankwise.lifecycle import init
from rankwise.torch_internals.models import ddp_bucket_order, fsdp2_modules, ignored_by_ddp, set_ddp_bucket_order
from rankwise.training.frozen import FrozenDDP
from rankwise.wrappers import ddp_wrappers, group_of, unwrap


def ddp(model: Module, **options: Any) -> DistributedDataParallel:
    """Move a model to this rank's device, and wrap it for training, on CPU or GPU. Every rank must call this.

    A process that runs alone need not call `init` first.

    Args:
        model: The model. It may have no trainable parameter, which torch's own wrapper refuses.
        options: For DistributedDataParallel. With `process_group`, only the ranks of that group call this.

    Returns:
        The wrapper. Every rank's model now has the main rank's weights.

    Raises:
        TypeError: If `model` is no module.
        ValueError: If it is already wrapped.
        RankwiseError: If this is one of several ranks, and `init` has not been called.
    """
    name = type(unwrap(model)).__name__
    if ddp_wrappers(model):
        raise ValueError(
            "This model is already wrapped in DistributedDataParallel. To wrap it again, pass unwrap(model)."
        )
    if runtime.default_group() is None and world.world_size() > 1:
        raise RankwiseError(f"This is rank {world.rank()} of {world.world_size()}. Call rankwise.init() before ddp.")
    joined = runtime.current().world if runtime.default_group() else None
    device = (joined or init()).device
    if options.get("process_group") is not None:
        options["process_group"] = world.member_of(options["process_group"])
    if options.get("device_mesh") is None:
        accelerator.meet_first("ddp", options.get("process_group"))
    device_ids = None if device.index is None else [device]
    model, options = model.to(device), {"device_ids": device_ids, **options}
    wrapper = DistributedDataParallel(model, **options) if _is_trainable(model) else FrozenDDP(model, device, options)
    replicas.register(wrapper, name)
    return wrapper


def bucket_order(model: object) -> list[int] | None:
    """The order of the parameters in DDP's buckets, once its first backward pass has set it. It may communicate.

    From three ranks on, it decides the order in which a gradient is summed, and so its last bits.
    """
    wrapper = _wrapper_with_buckets(model)
    return None if wrapper is None else ddp_bucket_order(wrapper)


def restore_bucket_order(model: object, order: list[int]) -> None:
    """Give a DDP model that has made no backward pass the buckets of an earlier run. It communicates."""
    wrapper = _wrapper_with_buckets(model)
    if wrapper is not None and not ddp_bucket_order(wrapper):
        set_ddp_bucket_order(wrapper, order)
        ddp_bucket_order(wrapper)  # It rebuilds them now, while all ranks are here.


def _is_trainable(model: Module) -> bool:
    ignored = {*map(id, ignored_by_ddp(model).values())}
    return any(parameter.requires_grad and id(parameter) not in ignored for parameter in model.parameters())


def _wrapper_with_buckets(model: object) -> DistributedDataParallel | None:
    return next((wrapper for wrapper in ddp_wrappers(model) if wrapper.process_group.size() > 2), None)


# Evaluating a model that is being trained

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
