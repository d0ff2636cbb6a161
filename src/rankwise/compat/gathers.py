"""The copies' collectives. Without a default group they do not communicate, whatever the launcher says."""

from collections.abc import Iterable
from typing import Any

import torch

import rankwise as rw
from rankwise.compat.queries import get_dist_info, is_dist_avail_and_initialized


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
    # The shapes go along, since an empty tensor would otherwise pass for "no rows here".
    slots, shapes = rw.all_gather((x.detach()[None], [str(list(x.shape))]))
    if len(set(shapes)) > 1:
        listed = ", ".join(f"rank {shapes.index(shape)} has {shape}" for shape in dict.fromkeys(shapes))
        raise rw.MismatchError(f"all_gather stacks tensors of one shape, but {listed}.")
    if not x.numel():
        return torch.stack([x] * size)
    return torch.cat([slots[:rank], x[None], slots[rank + 1 :]])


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
