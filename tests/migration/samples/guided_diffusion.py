import os
import socket

import torch
import torch.distributed as dist
from mpi4py import MPI


def setup_dist():
    if not dist.is_initialized():
        os.environ["MASTER_ADDR"] = MPI.COMM_WORLD.bcast(socket.gethostname())
        os.environ["MASTER_PORT"] = "29511"
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, rank=MPI.COMM_WORLD.Get_rank(), world_size=MPI.COMM_WORLD.Get_size())


def dev():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_state_dict(path, **kwargs):
    return torch.load(path, **kwargs)


def sync_params(params):
    for param in params:
        dist.broadcast(param.data, 0)
