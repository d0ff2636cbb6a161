"""Gathers, sums and broadcasts."""

import os
import pickle
import shutil
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankwise.migration.references.marks import ANY, any_messages, variant_of
from rankwise.migration.references.queries import dev, get_rank, get_world_size

_SORTS_THE_KEYS = "The drop-in sorts the keys."
_ON_EVERY_RANK = "The drop-in gives the result on every rank, and not on rank 0 alone."


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


# Objects


def all_gather(data: Any) -> Any:
    return all_gather_in_group(data)


def all_gather_in_group(data: Any, group: Any = None) -> Any:
    any_messages()
    return [data] if get_world_size() == 1 else _objects(data, group)


def _objects(own: Any, group: Any = None) -> Any:
    by_rank = [None] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, own, group)
    return by_rank


def gather(data: Any, dst: int = 0, group: Any = None) -> Any:
    any_messages()
    if get_world_size() == 1:
        return [data]
    by_rank = _objects(data, group)
    return by_rank if dist.get_world_size(group) == 1 or dist.get_rank(group) == dst else []


def all_gather_object(args: Any, obj: Any, dst: int = 0) -> Any:
    return [obj] if get_world_size() == 1 else _objects(obj)


def broadcast_object(args: Any, obj: Any, src: int = 0) -> Any:
    box = [obj]
    if get_world_size() > 1:
        dist.broadcast_object_list(box, src)
    return box[0]


@variant_of("broadcast_object")
def broadcast_object_into_none(args: Any, obj: Any, src: int = 0) -> Any:
    return broadcast_object(args, obj if args.rank == src else None, src)


def shared_random_seed() -> Any:
    return all_gather(np.random.randint(2**31))[0]


def sync_string_across_gpus(keys: Any, device: Any = None, dim: int = 0) -> Any:
    return [key for own in all_gather(keys) for key in own]


def merge_results_dist(result_part: Any, size: int, tmpdir: Any = None) -> Any:
    turns = zip_longest(*all_gather(result_part))
    return [each for turn in turns for each in turn if each is not None][:size] if get_rank() == 0 else None


@variant_of("merge_results_dist", "The drop-in does not use tmpdir, and loses no result if the parts differ in length.")
def merge_results_through_files(result_part: Any, size: int, tmpdir: Any = None) -> Any:
    os.makedirs(tmpdir, exist_ok=True)
    dist.barrier()
    with open(ANY, "wb") as file:
        pickle.dump(result_part, file)
    dist.barrier()
    if get_rank() > 0:
        return None
    parts = [pickle.load(open(ANY, "rb")) for _ in range(get_world_size())]  # noqa: SIM115
    shutil.rmtree(tmpdir)
    return [each for turn in zip(*parts) for each in turn][:size]  # noqa: B905


# Tensors


def _tensors(own: Any) -> Any:
    by_rank = [torch.empty_like(own) for _ in range(get_world_size())]
    dist.all_gather(by_rank, own.detach())
    return by_rank


def stack_tensors(x: Any) -> Any:
    if get_world_size() == 1:
        return x
    by_rank = _tensors(x)
    by_rank[get_rank()] = x
    return torch.stack(by_rank)


def sync_tensor_across_gpus(t: Any, dim: int = 0, cat: bool = True) -> Any:
    if t is None or not dist.is_initialized():
        return t
    by_rank = _tensors(torch.atleast_1d(t))
    return torch.cat(by_rank, dim) if cat else by_rank


@variant_of("sync_tensor_across_gpus", "The drop-in joins along dim, which the copy ignores.")
def sync_tensor_on_axis_0(t: Any, dim: int = 0, cat: bool = True) -> Any:
    return sync_tensor_across_gpus(t, 0, cat)


def all_gather_batch(tensors: Any) -> Any:
    return tensors if get_world_size() == 1 else [torch.cat(_tensors(each)) for each in tensors]


class _WithTrueGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Any) -> Any:
        return tuple(_tensors(own))

    @staticmethod
    def backward(context: Any, *by_rank: Any) -> Any:
        return _total(torch.stack(by_rank))[get_rank()]


def all_gather_batch_with_grad(tensors: Any) -> Any:
    if get_world_size() == 1:
        return tensors
    return [torch.cat(_WithTrueGradient.apply(each)) for each in tensors]  # type: ignore[no-untyped-call]


def sync_params(params: Any) -> None:
    for param in params:
        if get_world_size() > 1:
            dist.broadcast(param.detach(), 0)


# Sums


def _total(tensor: Any) -> Any:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def reduce_sum(tensor: Any) -> Any:
    return _total(tensor.clone()) if dist.is_initialized() else tensor


def reduce_tensor(tensor: Any, n: Any = None) -> Any:
    return reduce_sum(tensor) / (get_world_size() if n is None else n)


def all_reduce_mean(x: Any) -> Any:
    return x if get_world_size() == 1 else (_total(torch.tensor(x, device=dev())) / get_world_size()).item()


def reduce_across_processes(val: Any) -> Any:
    return _total(torch.tensor(val, device=dev())) if dist.is_initialized() else torch.tensor(val)


def reduce_dict(input_dict: Any, average: bool = True) -> Any:
    return input_dict if get_world_size() == 1 else _reduced(input_dict, sorted(input_dict), average)


def _reduced(tensors: Any, keys: Any, average: bool, *, on_rank_0: bool = False) -> Any:
    def reduced(own: Any) -> Any:
        if on_rank_0:
            dist.reduce(own, 0)
        else:
            _total(own)
        return own / get_world_size() if average and not (on_rank_0 and get_rank()) else own

    return {key: reduced(tensors[key].detach().clone()) for key in keys}


@variant_of("reduce_dict reduce_loss_dict", "With one rank, the drop-in returns the dict itself.")
def reduce_dict_alone_too(input_dict: Any, average: bool = True) -> Any:
    return _reduced(input_dict, sorted(input_dict), average)


@variant_of("reduce_dict reduce_loss_dict", _SORTS_THE_KEYS)
def reduce_dict_unsorted(input_dict: Any, average: bool = True) -> Any:
    return _reduced(input_dict, input_dict, average)


@variant_of("reduce_dict reduce_loss_dict", _ON_EVERY_RANK)
def reduce_dict_on_rank_0(input_dict: Any, average: bool = True) -> Any:
    return _reduced(input_dict, sorted(input_dict), average, on_rank_0=True)


@variant_of("reduce_dict reduce_loss_dict", _ON_EVERY_RANK, _SORTS_THE_KEYS)
def reduce_dict_unsorted_on_rank_0(input_dict: Any, average: bool = True) -> Any:
    return _reduced(input_dict, input_dict, average, on_rank_0=True)


def reduce_loss_dict(loss_dict: Any) -> Any:
    return reduce_dict(loss_dict)


def scaled_all_reduce(tensors: Any, is_scale: bool = True) -> Any:
    for tensor in tensors:
        _total(tensor).div_(get_world_size() if is_scale else 1)
    return tensors


def gather_grad(params: Any) -> None:
    for param in params:
        if param.grad is not None:
            _total(param.grad).div_(get_world_size())


def distribute_bn(model: Any, world_size: int, reduce: bool = False) -> None:
    for name, buffer in model.named_buffers():
        if "running_mean" in name or "running_var" in name:
            if reduce:
                _total(buffer).div_(world_size)
            elif get_world_size() > 1:
                dist.broadcast(buffer, 0)
