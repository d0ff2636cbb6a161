"""Train a small network on scikit-learn's handwritten digits, and score every test image exactly once.

The script is the same under every launcher:

    python examples/train_digits.py
    rankwise run -n 2 examples/train_digits.py
    srun python examples/train_digits.py

SIGTERM or SIGUSR1 stops it, and the next run goes on at the next batch.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import rankwise as rw

parser = argparse.ArgumentParser(description="Train on the digits.")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--directory", default="runs/digits")
args = parser.parse_args()

world = rw.init(seed=0)
rw.configure_threads()

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
train_set, test_set = random_split(digits, [0.8, 0.2])
loader = rw.TrainLoader(train_set, global_batch_size=60)
test_loader = DataLoader(test_set, batch_size=64, sampler=rw.ShardSampler(test_set))

model = rw.ddp(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.87)

with rw.Checkpoints(args.directory, {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as checkpoints:
    for x, y in checkpoints.loop(loader, epochs=args.epochs):
        loss = nn.functional.cross_entropy(model(x.to(world.device)), y.to(world.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loader.ends_epoch:
            scheduler.step()
            rw.print(f"epoch {loader.epoch}: loss {rw.all_reduce(loss.item(), 'mean'):.3f}", flush=True)

with rw.evaluating(model) as net:
    batches = [{"guess": net(x.to(world.device)).argmax(1).cpu(), "label": y} for x, y in test_loader]
result = rw.all_gather(rw.concat_batches(batches))
correct, total = (result["guess"] == result["label"]).sum().item(), len(result["label"])
rw.print(f"accuracy {correct / total:.2%} ({correct} of {total}) after {loader.epoch} epochs on {world.size} rank(s)")
