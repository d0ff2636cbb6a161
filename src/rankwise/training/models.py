"""Wrapping a model in DDP, and keeping the order of its buckets over a resume."""

from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankwise import runtime, world
from rankwise.checks import replicas
from rankwise.collectives import accelerator
from rankwise.errors import RankwiseError
from rankwise.lifecycle import init
from rankwise.torch_internals.models import ddp_bucket_order, ignored_by_ddp, set_ddp_bucket_order
from rankwise.training.frozen import FrozenDDP
from rankwise.wrappers import ddp_wrappers, unwrap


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


def _is_trainable(model: Module) -> bool:
    ignored = {*map(id, ignored_by_ddp(model).values())}
    return any(parameter.requires_grad and id(parameter) not in ignored for parameter in model.parameters())


def _wrapper_with_buckets(model: object) -> DistributedDataParallel | None:
    return next((wrapper for wrapper in ddp_wrappers(model) if wrapper.process_group.size() > 2), None)
