"""What the monitor costs a training step. This runs on every rank.

Whole runs differ by more than the monitor costs. So within one run, each step during which a rank's monitor or
status thread ran is compared with the step at a moment just after. Picking by a moment favours long steps in both.
"""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
import timeit
from unittest import mock

import torch

import rankwise as rw
from rankwise.watching import watch_children

SECONDS = 120
_SECONDS_LATER = 0.1


def measure(wrap=rw.ddp) -> tuple[float, float, float]:
    """A step's seconds; the ratio of the run to one without the monitor; and the monitor's share of one core."""
    model = wrap(torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(512, 256)
    ours = (thread for thread in threading.enumerate() if thread.name in ("rankwise-monitor", "rankwise-status"))
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in ours]
    marks = []
    while len(marks) % 100 or not rw.any_rank(marks and marks[-1][0] - marks[0][0] > SECONDS):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        marks.append((time.perf_counter(), sum(map(time.clock_gettime, clocks))))
    seconds, monitored = torch.tensor(marks[50:], dtype=torch.float64).diff(dim=0).T
    ends, total = seconds.cumsum(0), seconds.sum()
    is_disturbed = rw.all_reduce(monitored) > 0
    later = torch.searchsorted(ends, ends[is_disturbed] + _SECONDS_LATER).clamp(max=len(ends) - 1)
    usual = seconds[later][~is_disturbed[later]].mean()
    added = (seconds[is_disturbed] - usual).sum()
    return seconds.mean().item(), (total / (total - added)).item(), (monitored.sum() / total).item()


def measure_watched():
    """The same for a script that never calls `init`."""
    command = [sys.executable, "-m", "rankwise", "run", "-n", "2", "-m", "benchmarks.monitor"]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_bare_python():
    """The seconds that `rankwise watch` adds to each Python under it."""
    with mock.patch.dict(os.environ):
        plain = dict(os.environ)
        watch_children()
        watched = dict(os.environ)

    def seconds(env):
        return timeit.timeit(lambda: subprocess.run([sys.executable, "-c", "pass"], env=env, check=True), number=1)

    return statistics.median(seconds(watched) - seconds(plain) for _ in range(100))


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    time.sleep(2)  # The monitors meet in the background.
    rw.print(json.dumps(measure(torch.nn.parallel.DistributedDataParallel)))
    torch.distributed.destroy_process_group()
