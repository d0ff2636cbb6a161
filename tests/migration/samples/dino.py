import builtins
import os
from collections import deque

import torch
import torch.distributed as dist


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


class SmoothedValue:
    def __init__(self, window_size=20, fmt=None):
        self.deque, self.total, self.count = deque(maxlen=window_size), 0.0, 0
        self.fmt = fmt or "{median:.6f} ({global_avg:.6f})"


def setup_for_distributed(is_master):
    plain = print

    def quiet(*values, force=False, **options):
        if force or is_master:
            plain(*values, **options)

    builtins.print = quiet


def init_distributed_mode(args):
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    args.rank = int(os.environ.get("RANK", 0))
    args.world_size = int(os.environ.get("WORLD_SIZE", 1))
    args.gpu = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(args.gpu)
    dist.init_process_group(backend="nccl", rank=args.rank, world_size=args.world_size)
    setup_for_distributed(args.rank == 0)
