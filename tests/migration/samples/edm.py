import os

import torch.distributed as dist


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def init():
    for name, value in [("MASTER_ADDR", "localhost"), ("MASTER_PORT", "29500"), ("RANK", "0"), ("WORLD_SIZE", "1")]:
        if name not in os.environ:
            os.environ[name] = value
    dist.init_process_group("nccl", init_method="env://")


def print0(*args, **kwargs):
    if not get_rank():
        print(*args, **kwargs)


def should_stop():
    return False
