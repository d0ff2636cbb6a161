"""Drop-ins for timm's `utils/distributed.py`."""

from typing import Any

import torch

import rankwise as rw
from rankwise.compat import _collectives, _join, get_world_size, is_rank_zero
from rankwise.compat._join import is_distributed_env, is_local_primary, is_primary, world_info_from_env

__all__ = [
    "distribute_bn",
    "init_distributed_device",
    "is_distributed_env",
    "is_global_primary",
    "is_local_primary",
    "is_primary",
    "reduce_tensor",
    "world_info_from_env",
]

is_global_primary = is_rank_zero


def init_distributed_device(args: Any) -> torch.device:
    """Join the job. Every rank must call this.

    Args:
        args: It may have `device` (by default "cuda"), `dist_backend` and `dist_url`. It gets `distributed`, `rank`,
            `world_size`, `local_rank`, and `device` as a string.

    Returns:
        This rank's device.

    Raises:
        LaunchError: There is no such device, or the job cannot start.
    """
    device = str(getattr(args, "device", None) or "cuda")
    if not torch.get_device_module(torch.device(device)).is_available():
        raise rw.LaunchError(f"args.device is {device!r}, but this process sees no such device. Set it to 'cpu'.")
    return _join.join_on_device(args, device)


def reduce_tensor(tensor: torch.Tensor, n: int | None = None) -> torch.Tensor:
    """The sum over the ranks divided by `n`, or by their number, in a new tensor. Every rank must call this."""
    return _collectives.reduce_sum(tensor) / (get_world_size() if n is None else n)


def distribute_bn(model: Any, world_size: int, reduce: bool = False) -> None:
    """Make the batch norms' running means and variances the same on all ranks, in place. Every rank must call this.

    Args:
        model: A module, or timm's `ModelEma`.
        world_size: With `reduce`, what the sums are divided by.
        reduce: Average the ranks' values. By default, all get those of rank 0.
    """
    module = model if isinstance(model, torch.nn.Module) else model.ema  # timm's first ModelEma is no Module.
    buffers = [each for name, each in module.named_buffers() if "running_mean" in name or "running_var" in name]
    if reduce:
        _collectives.sum_in_place(buffers)
        for buffer in buffers:
            buffer.div_(world_size)
    else:
        _collectives.sync_params(buffers)
