"""What the checks and the loops over uneven data cost. This runs on every rank."""

import itertools
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from benchmarks.collectives import give_every_gloo_thread_our_policy
from benchmarks.memory import peak_while

ROUNDS, ITEMS = 9, 300


def measure_replicas(tensors, megabytes):
    """The seconds of `check_replicas` and of one copy, for 100 MB, on one thread; and the check's extra bytes."""
    torch.set_num_threads(1)
    rw.seed(0, per_rank=False)
    model = nn.ParameterList(torch.randn(megabytes * 250 // tensors, 1000) for _ in range(tensors))
    model.requires_grad_(False)
    room = [each.clone() for each in model]
    rw.check_replicas(nn.Linear(100, 100))
    extra = peak_while(lambda: rw.check_replicas(model))
    seconds = _in_turns(lambda: rw.check_replicas(model), lambda: [*map(torch.Tensor.copy_, room, model)])
    return *(each * 100 / megabytes for each in seconds), rw.all_reduce(extra, "max")


def measure_loop():
    """The seconds for an item of `until_shortest`, and of the same loop over one all-reduce of torch's."""

    def by_hand():
        for _ in range(ITEMS):
            dist.all_reduce(torch.ones(1), dist.ReduceOp.MIN)

    give_every_gloo_thread_our_policy()
    return [each / ITEMS for each in _in_turns(lambda: [*rw.until_shortest(range(ITEMS))], by_hand)]


def measure_checkpoints_loop(folder):
    """The seconds for a batch of `checkpoints.loop`, and of the loader alone."""
    loader = rw.TrainLoader(range(2 * ITEMS), 2)
    with rw.Checkpoints(folder, {}) as checkpoints:
        batches = checkpoints.loop(rw.TrainLoader(range(2 * ITEMS), 2))
        return [each / ITEMS for each in _in_turns(lambda: [*itertools.islice(batches, ITEMS)], lambda: [*loader])]


def _in_turns(*calls):
    def seconds(call):
        rw.barrier()
        start = time.perf_counter()
        call()
        return rw.all_reduce(time.perf_counter() - start, "max")

    return [*map(statistics.median, zip(*([*map(seconds, calls)] for _ in range(ROUNDS)), strict=True))]
