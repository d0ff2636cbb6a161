"""The copies' gathers and reductions."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.collectives.accelerator import meet_first
from rankwise.collectives.dispatch import Group
from rankwise.compat._queries import dev, get_dist_info, get_world_size, is_dist_avail_and_initialized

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
    """Join each tensor with the other ranks' along axis 0, without gradient. Every rank must call this."""
    return tensors if get_world_size() == 1 else all_gather_batch_with_grad([each.detach() for each in tensors])


def all_gather_batch_with_grad(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """`all_gather_batch` with the true gradient. Every rank must call this, and run the backward pass."""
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
    """The strings of all ranks in one flat list. `device` and `dim` are not used. Every rank must call this."""
    if not is_dist_avail_and_initialized():
        return list(keys)
    return [key for own in rw.all_gather_object(list(keys)) for key in own]


# The copies' sums and means. Without a default group they do not communicate, whatever the launcher says.


def reduce_dict(input_dict: dict[str, torch.Tensor], average: bool = True) -> dict[str, torch.Tensor]:
    """Average or sum each tensor over the ranks, without gradient. Every rank must call this.

    Floats get the widest dtype among them. Dtypes that differ between the ranks are promoted.

    Args:
        input_dict: Tensors by name.
        average: If False, sum them.

    Returns:
        On every rank, a new dict with sorted keys. With one rank, `input_dict` itself.

    Raises:
        MismatchError: The keys or shapes differ between the ranks.
    """
    if get_world_size() == 1:
        return input_dict
    meet_first("reduce_dict", None)
    keys = sorted(input_dict, key=lambda key: (type(key).__name__, key))
    return _reduce_promoting(_in_one_float_dtype({key: input_dict[key] for key in keys}), average)


def reduce_loss_dict(loss_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Average each tensor over the ranks, as `reduce_dict` does. Every rank must call this."""
    return reduce_dict(loss_dict)


def reduce_across_processes(val: float | Sequence[float]) -> torch.Tensor:
    """The sum of a number or a list over the ranks, as a tensor on this rank's device. Every rank must call this."""
    own = torch.as_tensor(val).detach()
    if not is_dist_avail_and_initialized():
        return own.clone()
    return _reduce_promoting({"val": own}, average=False)["val"].to(dev())


def reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks in a new tensor. Without a group, `tensor` itself. Every rank must call this."""
    if not is_dist_avail_and_initialized():
        return tensor
    meet_first("reduce_sum", None)
    total = tensor.clone()
    sum_in_place([total])
    return total


def scaled_all_reduce(tensors: list[torch.Tensor], is_scale: bool = True) -> list[torch.Tensor]:
    """Replace each tensor by its mean over the ranks, or by its sum, in place. Every rank must call this."""
    size = get_world_size()
    sum_in_place(tensors)
    if is_scale and size > 1:
        for tensor in tensors:
            tensor.mul_(1 / size)
    return tensors


def gather_grad(params: Iterable[torch.Tensor]) -> None:
    """Replace each gradient by its mean over the ranks, in place. Every rank must call this."""
    gradients = [param.grad.detach() for param in params if param.grad is not None]
    for gradient in _checked(gradients):
        dist.all_reduce(gradient)
        gradient.div_(get_world_size())


def sync_params(params: Iterable[torch.Tensor]) -> None:
    """Give each tensor rank 0's values, in place. Every rank must call this."""
    for tensor in _checked([param.detach() for param in params]):
        dist.broadcast(tensor, 0)


def _checked(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors, once all ranks agree on their shapes and dtypes. With one rank none, as there is nothing to send.

    The callers use torch's own collectives, which work in place and so need no second copy of a model.
    """
    if get_world_size() == 1:
        return []
    rw.assert_same([(tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors])
    return tensors


def sum_in_place(tensors: Sequence[torch.Tensor]) -> None:
    """Autograd does not see it, as with `dist.all_reduce`: a gradient passes through to this rank's tensor alone."""
    if get_world_size() > 1:
        for tensor, total in zip(tensors, rw.all_reduce(tuple(each.detach() for each in tensors)), strict=True):
            tensor.data.copy_(total)


def _in_one_float_dtype(values: dict[str, Any]) -> dict[str, Any]:
    """As the copies do by stacking them, so that a sum of halves beside floats does not overflow."""
    floats = {key: each for key, each in values.items() if isinstance(each, torch.Tensor) and each.is_floating_point()}
    if len(dtypes := {each.dtype for each in floats.values()}) < 2:
        return values
    widest = functools.reduce(torch.promote_types, dtypes)
    return values | {key: each.to(widest) for key, each in floats.items()}


def _reduce_promoting(values: dict[str, Any], average: bool) -> dict[str, torch.Tensor]:
    def reduce(operands: dict[str, Any]) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return dict(rw.all_reduce(operands, "mean" if average else "sum"))

    try:
        return reduce(values)
    except rw.MismatchError as error:  # All ranks get it. Asking for the dtypes first would slow every call.
        if error.kind != "dtypes":
            raise
    dtypes = {key: value.dtype for key, value in values.items() if isinstance(value, torch.Tensor)}
    by_rank = rw.all_gather_object(dtypes)
    common = {key: functools.reduce(torch.promote_types, (own[key] for own in by_rank if key in own)) for key in dtypes}
    return reduce({key: value.to(common[key]) if key in common else value for key, value in values.items()})
