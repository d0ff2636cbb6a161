import os

import torch
import torch.distributed as dist


def world_info_from_env():
    names = [("LOCAL_RANK", "SLURM_LOCALID"), ("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS")]
    found = [0, 0, 1]
    return tuple(int(os.getenv(a, os.getenv(b, default))) for (a, b), default in zip(names, found))  # noqa: B905


def init_distributed_device(args):
    args.local_rank, args.rank, args.world_size = world_info_from_env()
    args.distributed = args.world_size > 1
    if args.device == "cuda" and not torch.cuda.is_available():
        args.device = "cpu"
    if args.distributed:
        backend = "nccl" if args.device == "cuda" else "gloo"
        dist.init_process_group(backend, rank=args.rank, world_size=args.world_size)
        if args.device == "cuda":
            args.device = f"cuda:{args.local_rank}"
            torch.cuda.set_device(args.device)
    return torch.device(args.device)


def is_master(args, local=False):
    return (args.local_rank if local else args.rank) == 0


def broadcast_object(args, obj, src=0):
    box = [obj]
    dist.broadcast_object_list(box, src=src)
    return box[0]
