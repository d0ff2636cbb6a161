"""A contrastive loss whose negatives come from every rank, with batches of uneven size.

    python examples/contrastive.py
    rankwise run -n 3 examples/contrastive.py

Both print the same losses: `all_gather` carries the gradient, so DDP's is that of one process on the whole batch.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import rankwise as rw

world = rw.init(seed=0)  # Every rank makes the same data, and takes its part of each batch.
rw.configure_threads()

items = torch.randn(902, 16)
pairs = items[:, None] + 0.3 * torch.randn(902, 2, 16)  # Two noisy views of each item.
model = rw.ddp(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 8)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for epoch in range(1, 6):
    total = 0.0
    for batch in pairs.split(100):  # Three ranks get 34, 33 and 33 pairs; of the last batch, 1, 1 and none.
        own = normalize(model(rw.shard(batch).to(world.device)), dim=-1)
        left, right = rw.all_gather(own).unbind(1)
        loss = cross_entropy(left @ right.T / 0.1, torch.arange(len(left), device=world.device))
        optimizer.zero_grad()
        loss.backward()  # Each rank has the whole loss, and needs no factor for the world size.
        optimizer.step()
        total += loss.item() * len(batch)
    rw.print(f"epoch {epoch}: loss {total / len(pairs):.4f}")
