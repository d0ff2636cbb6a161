"""Each task in a few lines of plain torch, as fast as we could write it. Nothing is checked."""

import torch
import torch.distributed as dist


def _stacked(x):
    output = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
    dist.all_gather_single(output, x)
    return output


def gather_padded(x):
    sizes = _stacked(torch.tensor([len(x)])).tolist()
    padded = x if len(x) == max(sizes) else torch.cat([x, x.new_empty(max(sizes) - len(x), *x.shape[1:])])
    return torch.cat([part[:size] for part, size in zip(_stacked(padded).chunk(len(sizes)), sizes, strict=True)])


def gather_by_broadcasts(x):
    sizes = _stacked(torch.tensor([len(x)])).tolist()
    output = x.new_empty(sum(sizes), *x.shape[1:])
    parts = output.split(sizes)
    parts[dist.get_rank()].copy_(x)
    for work in [dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(parts)]:
        work.wait()
    return output


def gather_objects(value):
    output = [None] * dist.get_world_size()
    dist.all_gather_object(output, value)
    return output


def gather_dict(tensors):
    by_rank = gather_objects({key: x.numpy() for key, x in tensors.items()})
    return {key: torch.cat([torch.from_numpy(own[key]) for own in by_rank]) for key in tensors}


def gather_tensor_lists(tensors):
    """All ranks' tensors have the shapes of this rank's."""
    by_tensor = [_stacked(x).chunk(dist.get_world_size()) for x in tensors]
    return [list(own) for own in zip(*by_tensor, strict=True)]


def reduce_a_copy(x):
    total = x.clone()
    dist.all_reduce(total)
    return total


def average(metrics):
    stack = torch.tensor(list(metrics.values()), dtype=torch.float64)
    dist.all_reduce(stack)
    return dict(zip(metrics, (stack / dist.get_world_size()).tolist(), strict=True))


class PastedGather(torch.autograd.Function):
    """The layer that contrastive-learning repos carry. It takes even sizes only."""

    @staticmethod
    def forward(ctx, x):
        return _stacked(x)

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.contiguous()
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def broadcast_flat(tensors):
    """The receivers know the shapes, and get views of one buffer."""
    sizes = [x.numel() for x in tensors.values()]
    flat = torch.cat([x.view(-1) for x in tensors.values()]) if dist.get_rank() == 0 else torch.empty(sum(sizes))
    dist.broadcast(flat, 0)
    return {key: part.view(x.shape) for (key, x), part in zip(tensors.items(), flat.split(sizes), strict=True)}


def broadcast_in_place(tensors):
    """The receivers know the shapes, and write into memory that they already have."""
    for work in [dist.broadcast(x, 0, async_op=True) for x in tensors.values()]:
        work.wait()
    return tensors
