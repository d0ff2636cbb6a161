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
    """Every rank's tensor, stacked on a new first axis; with one rank, `x` itself.

    Only this rank's slot carries gradient, so under DDP whatever made `x` gets 1/N of the true gradient.
    `rankwise.all_gather` gives the true one.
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
        raise rw.MismatchError(f"all_gather stacks tensors of one shape, but {listed}.")
    if not x.numel():
        return torch.stack([x] * size)
    return torch.cat([slots[:rank], x[None], slots[rank + 1 :]])


def all_gather_objects(data: Value, group: Group | None = None) -> list[Value]:
    if get_world_size() == 1 or rw.world_size(group) == 1:
        return [data]
    return rw.all_gather_object(data, group=group)


def all_gather_batch(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor joined with the other ranks' on axis 0, without gradient. With one rank, `tensors` itself."""
    return tensors if get_world_size() == 1 else all_gather_batch_with_grad([each.detach() for each in tensors])


def all_gather_batch_with_grad(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """`all_gather_batch` with the true gradient."""
    return tensors if get_world_size() == 1 else list(rw.all_gather(tuple(tensors)))


def sync_tensor_across_gpus(t: torch.Tensor | None, dim: int = 0, cat: bool = True) -> Any:
    """Every rank's tensor without gradient, joined along `dim`, or as a list by rank. Lengths may differ."""
    if t is None or not is_dist_avail_and_initialized():
        return t
    joined, sizes = rw.all_gather(torch.atleast_1d(t.detach()), dim=dim, return_sizes=True)
    return joined if cat else list(joined.split(sizes, dim))


def sync_string_across_gpus(keys: Iterable[str], device: object = None, dim: int = 0) -> list[str]:
    """One list of every rank's `keys`, in rank order. `device` and `dim` have no effect."""
    if not is_dist_avail_and_initialized():
        return list(keys)
    return [key for own in rw.all_gather_object(list(keys)) for key in own]
