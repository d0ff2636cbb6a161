"""What the watch costs a training step. This runs on every rank."""

import statistics
import threading
import time

import torch

import rankwise as rw

PAIRS = 20
SECONDS = 1.0


def measure(store_file: str) -> tuple[float, float, float]:
    """A step's seconds; its median ratio with the watch on to off; and the watch's share of one core."""
    placement = rw.Placement(rank=rw.rank(), world_size=2, local_size=2, launcher="bench", store_file=store_file)
    steps, shares = {0: [], 120: []}, []
    for pair in range(PAIRS):
        for stall_warning in sorted(steps, reverse=pair % 2 == 1):
            rw.shutdown()
            rw.init(placement=placement, stall_warning=stall_warning)
            step, share = _train()
            steps[stall_warning].append(step)
            shares += [share] if stall_warning else []
    ratios = [on / off for on, off in zip(steps[120], steps[0], strict=True)]
    return statistics.median(steps[0]), statistics.median(ratios), statistics.mean(shares)


def _train():
    model = rw.ddp(torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(2048, 256)
    count, start, used = 0, time.perf_counter(), _watch_seconds()
    while not rw.any_rank(time.perf_counter() - start > SECONDS):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        count += 1
    elapsed = time.perf_counter() - start
    return elapsed / count, (_watch_seconds() - used) / elapsed


def _watch_seconds():
    watchers = [thread for thread in threading.enumerate() if thread.name == "rankwise-watch"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in watchers)
