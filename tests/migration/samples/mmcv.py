import functools
import os
import subprocess

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _under_slurm(backend, port=29500):
    first_node = subprocess.getoutput("scontrol show hostnames " + os.environ["SLURM_NODELIST"]).split()[0]
    os.environ.update({"MASTER_ADDR": first_node, "MASTER_PORT": str(port)})
    os.environ["RANK"], os.environ["WORLD_SIZE"] = os.environ["SLURM_PROCID"], os.environ["SLURM_NTASKS"]
    dist.init_process_group(backend)


def init_dist(launcher, backend="nccl", **kwargs):
    if launcher not in ("slurm", "pytorch"):
        raise ValueError(launcher)
    if mp.get_start_method(allow_none=True) is None:
        mp.set_start_method("spawn")
    if launcher == "slurm":
        _under_slurm(backend, **kwargs)
    else:
        dist.init_process_group(backend, **kwargs)
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())


def get_dist_info():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def master_only(func):
    @functools.wraps(func)
    def guarded(*args, **kwargs):
        if get_dist_info()[0] != 0:
            return None
        return func(*args, **kwargs)

    return guarded
