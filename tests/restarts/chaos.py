"""A run that meets one planned fault in each attempt: python chaos.py FOLDER STEPS [FAULT ...]."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rankwise as rw

folder, steps, *faults = sys.argv[1:]
world = rw.init(seed=0)
model = rw.ddp(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters())
loader = rw.TrainLoader(torch.randn(96, 4), 12, num_workers=1, multiprocessing_context="fork")
other_group = dist.new_group()

number = len([*Path().glob(f"{folder}.fault-*")])
fault, plan = [*faults, None][number], random.Random(number)
victim, passes = plan.randrange(world.size), plan.randrange(6, 10)


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def strike():
    if fault == "all hang":
        time.sleep(600)
    if world.rank != victim:
        return
    match fault:
        case "kill":
            kill()
        case "raise":
            raise ValueError("planted")
        case "hang":
            time.sleep(600)
        case "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "kill in a save":
            os.fsync = kill
        case "leave":
            sys.exit()
        case "deadlock":
            dist.all_reduce(torch.ones(1, device=world.device), group=other_group)
        case "preempt":
            subprocess.run("sbatch -p urgent -N3 --exclusive -o /dev/null --wrap true", shell=True, check=True)
            time.sleep(10)


with rw.Checkpoints(folder, {"model": model, "optimizer": optimizer}) as checkpoints:
    for done, batch in enumerate(checkpoints.loop(loader, steps=int(steps), save_steps=4)):
        if fault and done == passes:
            checkpoints.wait()
            Path(f"{folder}.fault-{number}").touch()
            strike()
        optimizer.zero_grad()
        model(batch.to(world.device)).square().mean().backward()
        optimizer.step()
rw.print("done", number, [each.tolist() for each in model.parameters()])
