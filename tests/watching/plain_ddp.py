"""A job that has never heard of rankwise. Its rank 1 is slow. It hangs while `hang` exists, and raises on `crash`.

python plain_ddp.py [spawn]
"""

import os
import sys
import time

import torch
import torch.distributed as dist


def load(rank):
    time.sleep(0.1 + 0.06 * (rank == 1))
    while rank == 1 and os.path.exists("hang"):
        time.sleep(0.05)  # stuck
    if rank == 1 and os.path.exists("crash"):
        raise ValueError("bad batch")
    return torch.ones(2)


def train(rank, size):
    has_gpus = torch.cuda.is_available()
    dist.init_process_group("nccl" if has_gpus else "gloo", rank=rank, world_size=size)
    if has_gpus:
        torch.cuda.set_device(rank)
    device = torch.device("cuda", rank) if has_gpus else "cpu"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    while True:
        model(load(rank).to(device)).sum().backward()
        optimizer.step()
        model.module.bias.item()


def first_of(*names):
    return int(next(os.environ[name] for name in names if name in os.environ))


if __name__ == "__main__":
    if sys.argv[1:] == ["spawn"]:
        torch.multiprocessing.spawn(train, [2], nprocs=2)
    else:
        rank = first_of("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        train(rank, first_of("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"))
