import torch
import torch.distributed as dist


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather(x):
    if get_world_size() == 1:
        return x
    slots = [torch.empty_like(x) for _ in range(get_world_size())]
    dist.all_gather(slots, x)
    slots[get_rank()] = x
    return torch.stack(slots)
