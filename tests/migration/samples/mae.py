import builtins
import os
from datetime import datetime

import torch
import torch.distributed as dist


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def setup_for_distributed(is_master):
    plain = builtins.print

    def stamped(*values, **options):
        if options.pop("force", False) or is_master or get_world_size() > 8:
            plain("[" + str(datetime.now().time()) + "] ", end="")
            plain(*values, **options)

    builtins.print = stamped


def init_distributed_mode(args):
    args.distributed = "WORLD_SIZE" in os.environ and not getattr(args, "nodist", False)
    if args.distributed:
        args.gpu = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(args.gpu)
        dist.init_process_group("nccl")
    setup_for_distributed(get_rank() == 0)
