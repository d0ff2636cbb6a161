"""A program as the manual of 0.1 taught it: two seeds, torch's loader, a StopSignal and one file."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import rankwise as rw

parser = argparse.ArgumentParser(description="Train on the digits.")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="resume from this file if it exists, and save to it")
args = parser.parse_args()

world = rw.init()
rw.configure_threads()
rw.seed(0, per_rank=False)  # Set-up: one split, one model.

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train_set, test_set = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
sampler = DistributedSampler(train_set)
train_loader = DataLoader(train_set, batch_size=max(1, 64 // world.size), sampler=sampler)
test_loader = DataLoader(test_set, batch_size=64, sampler=rw.ShardSampler(test_set))

net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
model = rw.ddp(net)
optimizer = torch.optim.Adam(model.parameters())
rw.seed(0)  # Training: dropout of its own on each rank.
# DDP adds up its first gradients in another order than later ones. Get that over with, so that a resume is exact.
model(torch.zeros(1, 64, device=world.device)).sum().backward()

epoch = 0
if args.checkpoint and rw.run_on_main(args.checkpoint.exists):
    state = rw.load_checkpoint(args.checkpoint)
    net.load_state_dict(state["net"])
    optimizer.load_state_dict(state["optimizer"])
    epoch = state["epoch"]

with rw.StopSignal() as stop:
    while epoch < args.epochs and not stop.requested():
        sampler.set_epoch(epoch)
        optimizer.param_groups[0]["lr"] = 0.02 * 0.87**epoch
        for x, y in train_loader:
            loss = nn.functional.cross_entropy(model(x.to(world.device)), y.to(world.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        epoch += 1
        rw.print(f"epoch {epoch}: loss {rw.all_reduce(loss.item(), 'mean'):.3f}", flush=True)
    if args.checkpoint:
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        rw.save_checkpoint(state, args.checkpoint)

with rw.evaluating(model):
    batches = [{"guess": net(x.to(world.device)).argmax(1).cpu(), "label": y} for x, y in test_loader]
result = rw.all_gather(rw.concat_batches(batches))
correct, total = (result["guess"] == result["label"]).sum().item(), len(result["label"])
rw.print(f"accuracy {correct / total:.2%} ({correct} of {total}) after {epoch} epochs on {world.size} rank(s)")
