"""What the monitor costs a training step. This runs on every rank.

Whole runs differ by more than the monitor costs. So within one run, each step during which a rank's monitor or
status thread ran is compared with the step at a moment just after. Picking by a moment favours long steps in both.
"""

import threading
import time

import torch

import rankwise as rw

SECONDS = 120
_SECONDS_LATER = 0.1


def measure() -> tuple[float, float, float]:
    """A step's seconds; the ratio of the run to one without the monitor; and the monitor's share of one core."""
    model = rw.ddp(torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)))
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
