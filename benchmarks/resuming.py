"""What saving, restoring and the loader cost. `measure_checkpoints` runs on every rank."""

import itertools
import statistics
import time
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.data import DataLoader

import rankwise as rw
from benchmarks.memory import peak_while

REPEATS = 3
ROW = 1000  # floats
TENSORS = 100


def measure_checkpoints(megabytes, is_sharded, folder):
    """Seconds, on the slowest rank; and the most extra memory, over the bytes that a rank writes."""
    size, folder = rw.world_size(), Path(folder)
    rows = megabytes * 10**6 // (4 * ROW * TENSORS) // (size if is_sharded else 1)
    torch.manual_seed(0)
    local = [torch.rand(rows, ROW) for _ in range(TENSORS)]
    mesh = init_device_mesh("cpu", (size,))
    state = {
        f"w{at}": DTensor.from_local(each, mesh, [Shard(0)]) if is_sharded else each for at, each in enumerate(local)
    }
    share, room = megabytes * 10**6 / size, [each.clone() for each in local]
    rw.Checkpoints(folder / "warm", {"model": {"w": torch.ones(1)}}, background=False).save(0)
    checkpoints, group = rw.Checkpoints(folder / "ours", {"model": state}, keep=1), dist.new_group()

    checkpoints.__enter__()  # Only inside its block does it write in the background.

    def save_and_wait():
        checkpoints.save(0)
        checkpoints.wait()

    found = {
        "save memory": peak_while(save_and_wait) / share,
        "restore memory": peak_while(checkpoints.restore) / share,
    }
    numbers = itertools.count()
    rivals = {
        "copy": lambda: [to.copy_(each) for to, each in zip(room, local, strict=True)] and None,
        "pause": lambda: checkpoints.save(1) or checkpoints.wait,
        "whole save": save_and_wait,
        "restore": lambda: checkpoints.restore() and None,
        "torch.save": lambda: torch.save(local, folder / f"{rw.rank()}.pt") if is_sharded or rw.is_main() else None,
        "async_save": lambda: (
            dcp.async_save(state, checkpoint_id=folder / f"dcp-{next(numbers)}", process_group=group).result
        ),
    }
    rounds = [{name: _seconds(call) for name, call in rivals.items()} for _ in range(REPEATS)]
    return rw.all_reduce(found, "max") | {name: statistics.median(each[name] for each in rounds) for name in rivals}


def _seconds(call):
    """If the call returns a function, that waits for its background work, and is not timed."""
    rw.barrier()
    start = time.perf_counter()
    wait = call()
    seconds = rw.all_reduce(time.perf_counter() - start, "max")
    if wait:
        wait()
    return seconds


def measure_loader():
    """The extra seconds for a sample, by batch size; and the seconds to the first batch deep in a long epoch."""
    data, extra = range(20_000), {}
    for batch_size in (256, 8, 1):
        loaders = rw.TrainLoader(data, batch_size), DataLoader(data, batch_size, shuffle=True, drop_last=True)
        ours, stock = (
            min(timeit.repeat(lambda each=each: sum(1 for _ in each), number=1, repeat=3)) for each in loaders
        )
        extra[batch_size] = (ours - stock) / len(data)

    def resume():
        loader = rw.TrainLoader(range(10_000_000), 256)
        loader.load_state_dict(loader.state_dict() | {"position": 9_000_000})
        next(iter(loader))

    return extra, timeit.timeit(resume, number=1)
