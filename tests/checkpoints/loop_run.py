"""A run in `checkpoints.loop` with all that can make a resume inexact. An epoch ends inside an accumulation."""

import io
import random
import signal
import warnings
from contextlib import redirect_stderr

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, random_split

import rankwise as rw

EPOCHS, STEPS = 2, 6


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.tensor([index / 48, random.random(), np.random.rand(), torch.rand(())], dtype=torch.float32)


def mesh_for(kind):
    parts = 2 if kind == "tensor parallel" else 1
    return init_device_mesh(rw.device().type, (rw.world_size() // parts, parts), mesh_dim_names=("dp", "tp"))


def build(kind, mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    if kind == "ddp":
        return rw.ddp(model.append(nn.BatchNorm1d(4)))
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if kind == "tensor parallel":
        parallelize_module(model, mesh["tp"], {"2": ColwiseParallel(), "4": RowwiseParallel()}, src_data_rank=None)
    return fully_shard(model.append(nn.Tanh()), mesh=mesh["dp"])


def train(kind, mesh, folder, signal_at=None, workers=1):
    """One start of the job."""
    device, group = rw.init(seed=0).device, mesh["dp"]
    train_set, test_set = random_split(Augmented(), [36, 12])
    model = build(kind, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = rw.TrainLoader(train_set, 12, group=group, **options)
    test_loader = DataLoader(test_set, 12, sampler=rw.ShardSampler(test_set, group=group))
    with rw.Checkpoints(folder, {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as checkpoints:
        for batch in checkpoints.loop(loader, epochs=EPOCHS):
            batch = batch.to(device)
            (model(batch) - batch).square().mean().backward()
            if loader.step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if loader.step == signal_at and rw.rank() == rw.world_size() - 1:
                signal.raise_signal(signal.SIGUSR1)
            if loader.ends_epoch:
                scheduler.step()
                with rw.evaluating(model) as net:
                    checkpoints.save(loss=sum(net(each.to(device)).sum() for each in test_loader))
    return rw.load_checkpoint(f"{folder}/step-{STEPS:08}"), checkpoints.best, torch.rand(2, device=device)


def check_every_stop(kind, folder):
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")  # Its optimizer has stepped before the stop.
    mesh = mesh_for(kind)
    unbroken = train(kind, mesh, f"{folder}/unbroken")
    for step in range(1, STEPS + 1):
        with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)), redirect_stderr(io.StringIO()):  # noqa: PT012
            train(kind, mesh, f"{folder}/{step}", step)
            train(kind, mesh, f"{folder}/next-{step}")  # If the next optimizer step was the last, the next loop stops.
        assert rw.Checkpoints(f"{folder}/{step}", {}).steps[-1] == step + step % 2
        state, *rest = train(kind, mesh, f"{folder}/{step}", workers=step % 2)
        for name in "model", "scheduler", "loader":
            torch.testing.assert_close(state[name], unbroken[0][name], rtol=0, atol=0)
        torch.testing.assert_close(rest, [*unbroken[1:]], rtol=0, atol=0)
