"""A script for each way in which a family of pasted files joins a job."""

import pytest

JOINS = {
    "detr.init_distributed_mode": "args",
    "mae.init_distributed_mode": "args",
    "dino.init_distributed_mode": "args",
    "comm.setup_slurm": "BACKEND, None",
    "mmcv.init_dist": "'pytorch', BACKEND",
    "mmcv.with_options": "'pytorch', BACKEND, rank=rw.rank(), world_size=rw.world_size(), init_method=FILE",
    "mmcv.setup_distributed": "BACKEND",
    "mmcv.init_dist_slurm": "os.environ.get('MASTER_PORT', 1), 0, BACKEND",
    "mmcv.init_dist_pytorch": "1, 0, BACKEND",
    "open_clip.init_distributed_device": "args",
    "timm.init_distributed_device": "args",
    "guided_diffusion.setup_dist": "",
    "dinov2.enable": "",
    "edm.init": "",
}


def cases(*, alone, together):
    """Each way to join, with one rank and with two. `make test` runs the ways that are named for that size."""
    assert {*alone, *together} <= JOINS.keys()
    usual = {1: alone, 2: together}
    return [
        pytest.param(name, size, marks=() if name in usual[size] else pytest.mark.thorough)
        for name in JOINS
        for size in usual
    ]


def joining(name, device, **fields):
    """It prints "hello", and then on stderr what it sees, as JSON."""
    return f"""
        import json, multiprocessing, os, sys, types, torch, rankwise as rw
        from rankwise import compat
        from rankwise.compat import {name.partition(".")[0]}, guided_diffusion

        BACKEND, FILE = {"gloo" if device == "cpu" else "nccl"!r}, f"file://{{os.getcwd()}}/store"
        multiprocessing.set_start_method(None, force=True)
        args = types.SimpleNamespace(device={device!r}, **{fields!r})
        result = {name.replace("with_options", "init_dist")}({JOINS[name]})
        print("hello")
        group, ones = compat.is_dist_avail_and_initialized(), torch.ones(1, device=guided_diffusion.dev())
        if group:
            torch.distributed.all_reduce(ones)
        variables = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
        seen = dict(args=vars(args), result=result, group=group, exported=[*map(os.environ.get, variables)])
        seen |= dict(place=[compat.get_rank(), ones.item()], device=str(ones.device))
        seen |= dict(start=multiprocessing.get_start_method(allow_none=True))
        sys.stderr.write(json.dumps(seen, default=repr) + "\\n")
    """
