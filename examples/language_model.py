"""Train a small language model with FSDP2, on a cluster that may preempt it. It resumes on any number of ranks.

    rankwise run -n 2 examples/language_model.py
    sbatch examples/language_model.sbatch

The text is sums such as "12+7=19;", whose lengths differ. So the loss is a mean over all tokens of the global batch,
and not a mean of the ranks' or the micro-batches' means.
"""

import argparse

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rankwise as rw

ALPHABET, LENGTH, PADDING = "_0123456789+=;", 10, 0


class Sums(torch.utils.data.Dataset):
    def __len__(self):
        return 100 * 100

    def __getitem__(self, index):
        first, second = divmod(index, 100)
        return torch.tensor(
            [ALPHABET.index(letter) for letter in f"{first}+{second}={first + second};".ljust(LENGTH, "_")]
        )


class Transformer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(ALPHABET), width), nn.Embedding(LENGTH - 1, width)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True) for _ in range(2))
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1, device=x.device)
        for block in self.blocks:
            x = block(x, future, is_causal=True)
        return self.head(x).flatten(0, 1).clone()  # FSDP2 warns of an output that is a view.


def train_step(model, optimizer, batch, micro_batches):
    """Returns this rank's part of the loss."""
    all_tokens = rw.all_reduce(int((batch[:, 1:] != PADDING).sum()))
    loss = 0
    for rows in batch.to(rw.device()).tensor_split(micro_batches):
        total = nn.functional.cross_entropy(
            model(rows[:, :-1]), rows[:, 1:].flatten(), ignore_index=PADDING, reduction="sum"
        )
        (total * rw.world_size() / all_tokens).backward()  # FSDP2 divides the gradient by the number of ranks.
        loss += total.detach() / all_tokens
    optimizer.step()
    optimizer.zero_grad()
    return loss


def main(args):
    world = rw.init(seed=0)
    rw.configure_threads()
    model, mesh = Transformer(), init_device_mesh(world.device.type, (world.size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    loader = rw.TrainLoader(Sums(), global_batch_size=96)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with rw.Checkpoints(args.directory, state) as checkpoints:
        rw.print(f"starting from step {checkpoints.restore()} on {world.size} rank(s)", flush=True)
        for batch in checkpoints.loop(loader, steps=args.steps):
            loss = train_step(model, optimizer, batch, args.micro_batches)
            scheduler.step()
            if loader.step % 10 == 0:
                rw.print(f"step {loader.step}: loss {rw.all_reduce(loss.item()):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a language model on sums.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--micro-batches", type=int, default=2)
    parser.add_argument("--directory", default="runs/language_model")
    main(parser.parse_args())
