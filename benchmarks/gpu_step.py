"""A DDP step with a contrastive loss: `rw.all_gather` against the layer that repos paste. Use `rankwise run`."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw

ROUNDS, STEPS = 5, 10


class PastedGather(torch.autograd.Function):
    """Unchecked, and for equal batches only."""

    @staticmethod
    def forward(ctx, own):
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def main(width):
    world = rw.init()
    model = rw.ddp(nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128)))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(256, width, device=world.device)

    def seconds_per_step(gather):
        rw.barrier()
        start = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            own = nn.functional.normalize(model(x))
            (own @ gather(own).T).logsumexp(1).mean().backward()
            optimizer.step()
        torch.accelerator.synchronize()
        return (time.perf_counter() - start) / STEPS

    _warm_up, *rounds = [[*map(seconds_per_step, (rw.all_gather, PastedGather.apply))] for _ in range(1 + ROUNDS)]
    ours, pasted = map(statistics.median, zip(*rounds, strict=True))
    is_shared = world.size > torch.accelerator.device_count()
    rw.print(
        f"DDP step at {world.size} rank(s): {1000 * ours:.2f} ms with rw.all_gather, {1000 * pasted:.2f} ms with the "
        f"pasted layer, {ours / pasted:.2f} times as long."
        + " The ranks share a card, so this says little."
        * is_shared
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    main(parser.parse_args().width)
