"""What seeing into a job costs, how fast `rankwise status` answers, and how well a slow rank is found."""

import contextlib
import dataclasses
import json
import math
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import rankwise as rw
from rankwise.monitor.overview import Job, summarize_job
from rankwise.monitor.protocol import Snapshot, Thread
from rankwise.monitor.step_timer import StepTimer, TorchHooks

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from monitor import slow_jobs
from monitor.traffic import STACK, training
from support import simulated_gpu
from support.processes import Jobs, Zygote
from support.status import status

JOBS = {"slow": 20, "nobody": 50, "anybody": 20}
_WORK, _STALL_WARNING = 0.05, 3


def measure_hooks(is_timed):
    """The CPU seconds that the hooks add to a DDP step that is timed, or to one that is not. This runs on every rank.

    They are lost in the noise of a real step, so the model is tiny, and blocks with and without them take turns.
    """
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model, optimizer, x = rw.ddp(net), torch.optim.SGD(net.parameters(), lr=0), torch.randn(4, 4)
    timer = StepTimer(torch.device("cpu"), interval=1e-9 if is_timed else math.inf)

    def train(steps):
        for _ in range(steps):
            model(x).sum().backward()
            optimizer.step()

    def block():
        train(2)  # New hooks settle in these. A job pays for that once.
        start = time.thread_time()
        train(20)
        return (time.thread_time() - start) / 20

    differences = []
    for _ in range(600):
        hooks = TorchHooks(timer, times_waits=True)
        hooks._watch_backward(net)
        with_hooks = block()
        hooks.remove()
        differences.append(with_hooks - block())
    assert bool(timer.take_times()) == is_timed
    return statistics.median(differences)


def measure_snapshot(size=16_384):
    """The seconds from the ranks' states to the text of the file, with the ranks at 500 places."""
    lines = random.Random(0)
    threads = ([Thread(1, STACK, site=f"train.py:{lines.randrange(500)}")] for _ in range(size))
    states = {rank: dataclasses.replace(training(rank), threads=own) for rank, own in enumerate(threads)}
    start = time.perf_counter()
    overview = summarize_job(Job("0123abcd", [], "train.py", size, size // 8, 0), Snapshot(size, states), 0, None)
    json.dumps(dataclasses.asdict(overview))
    return time.perf_counter() - start


def measure_answers():
    """The most seconds that the command has taken in five tries, by the job's state."""
    with _starter() as new_jobs, new_jobs() as jobs:
        ranks, seconds = slow_jobs.start(jobs, late="nobody"), {}
        ranks[0].wait_for("step 50")
        for name, stopped in {"a healthy job": [], "a stopped rank": [1], "a stopped rank 0": [0]}.items():
            for rank in stopped:
                ranks[rank].signal(signal.SIGSTOP)
            times = []
            for _ in range(5):
                start = time.perf_counter()
                assert ("not answering" in status(jobs)) == bool(stopped)
                times.append(time.perf_counter() - start)
            seconds[name] = max(times)
            for rank in stopped:
                ranks[rank].signal(signal.SIGCONT)
    return seconds


def measure_finding(*, on_simulation):
    """By kind of job: in how many somebody was named, in how many the right rank, and the errors of the cost."""

    def run(kind, number):
        size = 2 + number % 2
        late = number % size if kind == "slow" else kind
        model, where = ("ddp", "plain", "buffers")[number % 3], ("loader", "backward")[number // 2 % 2]
        with new_jobs({"SIMULATED_GPU_COUNT": size}) as jobs:
            ranks = slow_jobs.start(jobs, model, late, where, size=size, seconds=_WORK, stall_warning=_STALL_WARNING)
            ranks[0].wait_for("step 150", 120)  # That is `stall_warning` about three times.
            step = slow_jobs.finish(jobs, ranks)
            named = zip(ranks[0].blamed(), slow_jobs.REPORT.findall(ranks[0].stderr), strict=True)
            errors = [abs(int(cost) - 100 * 0.3 * _WORK / step) for culprits, (cost, _) in named if culprits == [late]]
            return "slows the job" in ranks[0].stderr, errors

    with _starter(on_simulation) as new_jobs, ThreadPoolExecutor(3) as pool:
        outcomes = {kind: [*pool.map(run, [kind] * count, range(count))] for kind, count in JOBS.items()}
    return {
        kind: (sum(is_named for is_named, _ in found), [error for _, errors in found for error in errors])
        for kind, found in outcomes.items()
    }


@contextlib.contextmanager
def _starter(on_simulation=False):
    with tempfile.TemporaryDirectory() as folder:
        base = simulated_gpu.environment(Path(folder)) if on_simulation else {}
        with contextlib.closing(Zygote(Path(folder), base)) as zygote:

            def new_jobs(env=None):
                return contextlib.closing(Jobs(Path(tempfile.mkdtemp(dir=folder)), lambda: zygote, base | (env or {})))

            yield new_jobs
