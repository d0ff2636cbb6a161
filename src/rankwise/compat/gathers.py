"""The copies' collectives. Without a default group they do not communicate, whatever the launcher says."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

import rankwise as rw
from rankwise.collectives.groups import Group
from rankwise.compat.queries import get_dist_info, get_world_size, is_dist_avail_and_initialized

Value = TypeVar("Value")


def barrier() -> None:
    """Wait for every rank. Without a group it does nothing."""
    if is_dist_avail_and_initialized():
        rw.barrier()


def all_gather(x: torch.Tensor) -> torch.Tensor:
    """Stack the ranks' tensors on a new first axis. Every rank must call this.

    Only this rank's own part carries gradient, so under DDP whatever made `x` gets 1/N of the true gradient.
    `rankwise.all_gather` gives the true one.

    Args:
        x: A tensor with the same shape and dtype on every rank.

    Returns:
        On every rank, the stack. With one rank, `x` itself.

    Raises:
        TypeError: There are several ranks, and `x` is no tensor.
        MismatchError: The shapes or dtypes differ.
    """
    rank, size = get_dist_info()
    if size == 1:
        return x
    if not isinstance(x, torch.Tensor):
        raise TypeError(
            f"rankwise.compat.all_gather stacks tensors, but got {type(x).__name__}. For a list of every rank's "
            "object, import all_gather from rankwise.compat.detr or rankwise.compat.comm."
        )
    # The shapes go along, since an empty tensor would otherwise pass for "no rows here".
    slots, shapes = rw.all_gather((x.detach()[None], [str(list(x.shape))]))
    if len(set(shapes)) > 1:
        listed = ", ".join(f"rank {shapes.index(shape)} has {shape}" for shape in dict.fromkeys(shapes))
        raise rw.MismatchError(
            f"all_gather stacks tensors of one shape, but {listed}. For different lengths, use rankwise.all_gather."
        )
    if not x.numel():
        return torch.stack([x] * size)
    return torch.cat([slots[:rank], x[None], slots[rank + 1 :]])


def all_gather_objects(data: Value, group: Group | None = None) -> list[Value]:
    if get_world_size() == 1 or rw.world_size(group) == 1:
        return [data]
    return rw.all_gather_object(data, group=group)


def all_gather_batch(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Concatenate each tensor with those of the other ranks, without gradient. Every rank must call this.

    Args:
        tensors: As many on every rank.

    Returns:
        On every rank, the tensors joined along axis 0. With one rank, `tensors` itself.
    """
    return tensors if get_world_size() == 1 else all_gather_batch_with_grad([each.detach() for each in tensors])


def all_gather_batch_with_grad(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """`all_gather_batch` with the true gradient. Every rank must call this, and run the backward pass.

    Args:
        tensors: As many on every rank.

    Returns:
        On every rank, the tensors joined along axis 0. With one rank, `tensors` itself.
    """
    return tensors if get_world_size() == 1 else list(rw.all_gather(tuple(tensors)))


def sync_tensor_across_gpus(t: torch.Tensor | None, dim: int = 0, cat: bool = True) -> Any:
    """Gather the ranks' tensors, without gradient. Every rank must call this.

    Args:
        t: A tensor, or None on every rank.
        dim: The axis to join along. Its length may differ between the ranks.
        cat: If False, the tensors are not joined.

    Returns:
        On every rank, the joined tensor or a list by rank. For None, or without a group, `t` itself.
    """
    if t is None or not is_dist_avail_and_initialized():
        return t
    joined, sizes = rw.all_gather(torch.atleast_1d(t.detach()), dim=dim, return_sizes=True)
    return joined if cat else list(joined.split(sizes, dim))


def sync_string_across_gpus(keys: Iterable[str], device: object = None, dim: int = 0) -> list[str]:
    """Gather the ranks' strings. Every rank must call this.

    Args:
        keys: This rank's strings.
        device, dim: Not used.

    Returns:
        On every rank, one flat list in rank order.
    """
    if not is_dist_avail_and_initialized():
        return list(keys)
    return [key for own in rw.all_gather_object(list(keys)) for key in own]
