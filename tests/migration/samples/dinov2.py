import builtins
import os

import torch
import torch.distributed as dist


def is_enabled():
    return dist.is_initialized()


def get_global_rank():
    return dist.get_rank() if is_enabled() else 0


def enable(*, set_cuda_current_device=True, overwrite=False):
    for name, value in {"MASTER_ADDR": "localhost", "MASTER_PORT": "29400", "RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)
    if set_cuda_current_device:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl")
    plain = builtins.print

    def on_rank_0(*values, force=False, **options):
        if force or get_global_rank() == 0:
            plain(*values, **options)

    builtins.print = on_rank_0
