"""DDP around a model with no trainable parameter, which torch's own refuses."""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankwise.torch_internals.models import pass_on_ignored


class FrozenDDP(DistributedDataParallel):
    """It is set up around the model and one trainable number, which then takes no part in anything."""

    def __init__(self, model: Module, device: torch.device, options: dict[str, Any]) -> None:
        options = options | {"find_unused_parameters": False, "static_graph": False}
        super().__init__(_with_a_trainable_number(model, device), **options)
        self.module = model

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is set up anew."""
        model = state["_modules"]["module"]
        holder = _with_a_trainable_number(model, state["device"])
        super().__setstate__(state | {"_modules": {"module": holder}})  # type: ignore[no-untyped-call]
        self.module = model


def _with_a_trainable_number(model: Module, device: torch.device) -> Module:
    holder = Module()
    holder.model, holder.unused = model, torch.nn.Parameter(torch.zeros(1, device=device))
    pass_on_ignored(model, holder, "model.")
    return holder
