import pickle

import numpy as np
import torch
import torch.distributed as dist

_LOCAL_PROCESS_GROUP = None


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_rank():
    return dist.get_rank(_LOCAL_PROCESS_GROUP) if dist.is_initialized() else 0


def synchronize():
    if get_world_size() > 1:
        dist.barrier()


def _as_bytes(data):
    return torch.frombuffer(bytearray(pickle.dumps(data)), dtype=torch.uint8)


def all_gather(data):
    if get_world_size() == 1:
        return [data]
    own = _as_bytes(data)
    lengths = [torch.zeros(1, dtype=torch.long) for _ in range(get_world_size())]
    dist.all_gather(lengths, torch.tensor([len(own)]))
    longest = int(max(lengths))
    slots = [own.new_empty(longest) for _ in lengths]
    dist.all_gather(slots, torch.cat([own, own.new_zeros(longest - len(own))]))
    return [pickle.loads(slot.numpy().tobytes()) for slot in slots]


def gather(data, dst=0, group=None):
    if get_world_size() == 1 or dist.get_world_size(group) == 1:
        return [data]
    is_receiver = dist.get_rank(group) == dst
    room = [None] * dist.get_world_size(group) if is_receiver else None
    dist.gather_object(data, room, dst=dst, group=group)
    return room if is_receiver else []


def shared_random_seed():
    return all_gather(np.random.randint(2**31))[0]


def reduce_sum(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def reduce_loss_dict(loss_dict):
    if get_world_size() == 1:
        return loss_dict
    means = {}
    for name, loss in loss_dict.items():
        total = loss.detach().clone()
        dist.reduce(total, dst=0)
        means[name] = total / get_world_size() if get_rank() == 0 else total
    return means
