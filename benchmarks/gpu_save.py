"""The pause of a save on a GPU: `Checkpoints.save` against `dcp.async_save`. Use `rankwise run`."""

import argparse
import itertools
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import rankwise as rw

ROUNDS, LAYERS = 3, 24


def pause_of(start_saving):
    """`start_saving` returns the call that waits for the write, which is not timed."""
    torch.accelerator.synchronize()
    rw.barrier()
    start = time.perf_counter()
    wait = start_saving()
    seconds = rw.all_reduce(time.perf_counter() - start, "max")
    wait()
    return seconds


def main(width, folder):
    world = rw.init()
    model = rw.ddp(nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS))))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, width, device=world.device)).sum().backward()
    optimizer.step()
    folder, group, steps = rw.broadcast(folder), dist.new_group(backend="gloo"), itertools.count()

    def torchs():
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        return dcp.async_save(state, checkpoint_id=f"{folder}/dcp", process_group=group).result

    def ours():
        checkpoints.save(next(steps))
        return checkpoints.wait

    with rw.Checkpoints(f"{folder}/ours", {"model": model, "optimizer": optimizer}, keep=1) as checkpoints:
        _warm_up, *rounds = [[*map(pause_of, (ours, torchs))] for _ in range(1 + ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    megabytes = 3 * sum(each.nbytes for each in model.parameters()) / 1e6
    rw.print(
        f"Saving {megabytes:.0f} MB at {world.size} rank(s): a pause of {1000 * own:.0f} ms with Checkpoints, "
        f"{1000 * other:.0f} ms with dcp.async_save, {own / other:.2f} times as long."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().width, scratch)
