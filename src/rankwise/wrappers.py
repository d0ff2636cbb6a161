"""The wrappers around a model: DDP's, and that of `torch.compile`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from rankwise.torch_internals.models import is_compiled

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def unwrap(model: Module) -> Module:
    """Remove the DDP and `torch.compile` wrappers around a model, in either order. It communicates nothing.

    Args:
        model: Any module. Wrappers around its submodules stay.

    Returns:
        The model inside, or `model` itself if it has no wrapper.

    Raises:
        TypeError: If `model` is no module.
    """
    return _layers(model)[-1]


def group_of(model: object) -> ProcessGroup | None:
    """The group of the model's DDP wrapper, if it has one."""
    return next((wrapper.process_group for wrapper in ddp_wrappers(model)), None)


def ddp_wrappers(model: object) -> list[DistributedDataParallel]:
    layers = _layers(model) if isinstance(model, Module) else ()
    return [layer for layer in layers if isinstance(layer, DistributedDataParallel)]


def _layers(model: Module) -> list[Module]:
    """The model, and then what each wrapper holds."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel | DataParallel):
        return [model, *_layers(model.module)]
    if is_compiled(model):
        return [model, *_layers(next(model.children()))]
    return [model]
