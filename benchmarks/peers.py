"""Each task as a user of another library would write it, in its fastest form that gives the right result."""

import accelerate.utils as accelerate
import ignite.distributed as ignite
import mmengine.dist as mmengine
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from accelerate import PartialState
from torchmetrics.utilities.distributed import gather_all_tensors


def prepare():
    PartialState(cpu=True)
    ignite.sync()


def _padded(x, length):
    return x if len(x) == length else torch.cat([x, x.new_empty(length - len(x), *x.shape[1:])])


def _trimmed(parts, sizes):
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


def _gather_accelerate(x):
    sizes = accelerate.gather(torch.tensor([len(x)])).tolist()
    return _trimmed(accelerate.gather(_padded(x, max(sizes))).chunk(len(sizes)), sizes)


def _gather_ignite(x):
    sizes = ignite.all_gather(torch.tensor([len(x)])).tolist()
    return _trimmed(ignite.all_gather(_padded(x, max(sizes))).chunk(len(sizes)), sizes)


def _gather_mmengine(x):
    sizes = torch.cat(mmengine.all_gather(torch.tensor([len(x)]))).tolist()
    return _trimmed(mmengine.all_gather(_padded(x, max(sizes))), sizes)


GATHER = {
    "accelerate": _gather_accelerate,
    "torchmetrics": lambda x: torch.cat(gather_all_tensors(x)),
    "ignite": _gather_ignite,
    "mmengine": _gather_mmengine,
}


GATHER_OBJECT = {
    "accelerate": lambda value: accelerate.gather_object([value]),
    "ignite": lambda value: ignite.all_gather(value),
    "mmengine": mmengine.all_gather_object,
}


def _average_accelerate(metrics):
    means = accelerate.reduce({name: torch.tensor(value) for name, value in metrics.items()}, "mean")
    return {name: mean.item() for name, mean in means.items()}


def _average_mmengine(metrics):
    tensors = {name: torch.tensor(value) for name, value in metrics.items()}
    mmengine.all_reduce_dict(tensors, "mean")
    return {name: mean.item() for name, mean in tensors.items()}


def _reduce_mmengine(x):
    total = x.clone()
    mmengine.all_reduce(total)
    return total


REDUCE = {
    "accelerate": lambda x: accelerate.reduce(x, "sum"),
    "ignite": lambda x: ignite.all_reduce(x.clone()),
    "mmengine": _reduce_mmengine,
}
AVERAGE = {
    "accelerate": _average_accelerate,
    "ignite": lambda metrics: {k: ignite.all_reduce(v) / dist.get_world_size() for k, v in metrics.items()},
    "mmengine": _average_mmengine,
}


# The other libraries' gathers drop the other ranks' part of the gradient.
DIFFERENTIABLE_GATHER = {"torch": lambda x: torch.cat(differentiable.all_gather(x))}


def _broadcast_each(broadcast):
    def run(tensors):
        for tensor in tensors.values():
            broadcast(tensor, 0)
        return tensors

    return run


def _broadcast_pickled(tensors):
    box = [tensors]
    dist.broadcast_object_list(box)
    return box[0]


# All but the last need the receivers to know the shapes, and write into memory that they already have.
BROADCAST = {
    "accelerate": accelerate.broadcast,
    "ignite": _broadcast_each(ignite.broadcast),
    "mmengine": _broadcast_each(mmengine.broadcast),
    "torch": _broadcast_each(dist.broadcast),
    "torch objects": _broadcast_pickled,
}
