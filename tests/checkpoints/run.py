"""A training run with all that makes resuming hard. As a script, it runs until it is done or signalled."""

import random
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rankwise as rw

BATCH = 12
RUNS_FSDP = torch.__version__ >= "2.7"  # Before, FSDP2 cannot run a forward pass on the CPU.


class Augmented:
    def __init__(self, dtype):
        self.rows = torch.randn(50, 6, generator=torch.Generator().manual_seed(0), dtype=dtype)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row * random.uniform(0.9, 1.1) + 0.1 * np.random.rand() + 0.1 * torch.randn_like(row), row.sum(0, True)


def sharded(net):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.device_mesh.init_device_mesh(rw.device().type, (rw.world_size(),))
    for module in (net[0], net):
        fully_shard(module, mesh=mesh)
    return net


def build(kind, *, workers=0, is_smooth=False, seed=0):
    """A smooth run has no dropout and no BatchNorm, and is in float64, so that it is the same at any size."""
    rw.seed(seed, per_rank=False)
    dtype = torch.float64 if is_smooth else torch.float32
    noisy = [] if is_smooth else [nn.BatchNorm1d(37), nn.Dropout(0.3)]
    net = nn.Sequential(nn.Linear(6, 37), *noisy, nn.Tanh(), nn.Linear(37, 29), nn.Tanh(), nn.Linear(29, 1)).to(dtype)
    model = rw.ddp(net) if kind == "ddp" else sharded(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    context = {"multiprocessing_context": "fork"} if workers else {}
    rw.seed(seed, per_rank=True)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7, 11], 0.7),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=3, enabled=rw.device().type == "cpu"),
        "loader": rw.TrainLoader(Augmented(dtype), BATCH, num_workers=workers, **context),
    }


def train_step(state, batch):
    x, y = (each.to(rw.device()) for each in batch)
    state["optimizer"].zero_grad()
    state["scaler"].scale((state["model"](x) - y).square().mean()).backward()
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()
    state["scheduler"].step()


def train(state, folder, last_step):
    loader = state["loader"]
    with rw.Checkpoints(folder, state) as checkpoints:
        checkpoints.restore()
        while loader.step < last_step:
            for batch in loader:
                train_step(state, batch)
                if loader.step == last_step:
                    break
        checkpoints.save(loader.step)
    return rw.load_checkpoint(Path(folder, f"step-{last_step:08}"))


def main(folder):
    """Its first run waits at step 6 for a signal, unless the file `go` is there."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rw.init()
    state = build("ddp", workers=1)
    loader = state["loader"]
    with rw.StopSignal(requeue=True) as stop, rw.Checkpoints(folder, state) as checkpoints:
        rw.print("from step", checkpoints.restore(), flush=True)
        while loader.epoch < 3:
            for batch in loader:
                train_step(state, batch)
                if loader.step == 6 and not Path("go").exists():
                    rw.print("waiting", flush=True)
                    while not rw.any_rank(stop.signalled):
                        time.sleep(0.05)
                    continue  # The workers must deliver after the signal too.
                if stop.requested():
                    checkpoints.save(loader.step)
                    rw.print("stopped:", stop.reason, flush=True)
                    return
        checkpoints.save(loader.step)
    rw.print("done")


if __name__ == "__main__":
    main(sys.argv[1])
