"""Timing the workloads. This runs on every rank."""

import copy
import os
import random
import re
import statistics
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import rankwise as rw

ROUNDS = 41
FEWEST_ROUNDS, SECONDS_PER_WORKLOAD = 7, 4
SECONDS_PER_SAMPLE = 0.02


@dataclass(frozen=True)
class Row:
    """Seconds for each call. Of the libraries and of the expert's versions, the fastest counts."""

    name: str
    ours: float
    library: float
    expert: float


def measure(same_scheduling: bool, only: str) -> list[Row]:
    from benchmarks import peers, workloads

    warnings.simplefilter("ignore", FutureWarning)  # The peers use calls that torch has renamed.
    warnings.filterwarnings("ignore", "OMP_NUM_THREADS")
    peers.prepare()
    if same_scheduling:
        give_every_gloo_thread_our_policy()
    return [_measure(each) for each in workloads.workloads() if re.search(only, each.name, re.IGNORECASE)]


def _measure(workload) -> Row:
    experts = {f"expert {number}": call for number, call in enumerate(workload.experts)}
    contenders = {"rankwise": workload.ours, **workload.libraries, **experts}
    for name, call in contenders.items():  # On a copy, as some write into their argument.
        assert _equal(call(copy.deepcopy(workload.value)), workload.expected), f"{name} is wrong in {workload.name}"
    seconds = interleaved({name: partial(call, workload.value) for name, call in contenders.items()})
    fastest = (min(seconds[name] for name in names) for names in (workload.libraries, experts))
    return Row(workload.name, seconds["rankwise"], *fastest)


def interleaved(calls: dict, *, singly: bool = False) -> dict[str, float]:
    """The median seconds per call on the slowest rank. Contenders take turns, in a new order each round."""
    least_seconds = 0 if singly else SECONDS_PER_SAMPLE
    repeats = {name: max(1, int(least_seconds / _sample(call, 2))) for name, call in calls.items()}
    samples = {name: [] for name in calls}
    give_up = time.monotonic() + SECONDS_PER_WORKLOAD
    for number in range(ROUNDS):
        if number >= FEWEST_ROUNDS and rw.any_rank(time.monotonic() > give_up):
            break
        for name in random.Random(number).sample(list(calls), len(calls)):
            samples[name].append(_sample(calls[name], repeats[name]))
    return {name: statistics.median(own) for name, own in samples.items()}


def _sample(call, repeats):
    rw.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return rw.all_reduce((time.perf_counter() - start) / repeats, "max")


def give_every_gloo_thread_our_policy():
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("gloo_tcp_loop"):
            os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


def _equal(got, expected):
    if isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_equal(got[key], item) for key, item in expected.items())
    if isinstance(expected, list):
        return len(got) == len(expected) and all(map(_equal, got, expected))
    return torch.equal(got, expected) if isinstance(expected, torch.Tensor) else got == expected
