"""Peak memory and time of large gathers. This runs on every rank."""

import re
import statistics
import time
from pathlib import Path

import torch

import rankwise as rw


def measure() -> dict[str, list[float]]:
    """For each gather: the peak extra memory as a multiple of the output, and the seconds."""
    rw.all_gather(torch.ones(100_000))
    return {
        f"{megabytes} MB along `dim={dim}`": _gather(megabytes, dim) for megabytes, dim in ((64, 0), (640, 0), (64, 1))
    }


def measure_leaves() -> float:
    """The first call, which has no plan yet."""
    value = {f"leaf {number}": torch.ones(1 + rw.rank()) for number in range(100_000)}
    start = time.perf_counter()
    rw.all_gather(value)
    return rw.all_reduce(time.perf_counter() - start, "max")


def _gather(megabytes, dim):
    shape = [512, 512]
    shape[dim] = int(megabytes * 512 * (0.4, 0.6)[rw.rank()])
    x = torch.ones(shape)
    peaks, times = [], []
    for _ in range(5):
        before = _reset_peak()
        rw.barrier()
        start = time.perf_counter()
        output = rw.all_gather(x, dim=dim)
        times.append(time.perf_counter() - start)
        peaks.append((_status("VmHWM") - before) / output.nbytes)
        del output
    return rw.all_reduce([max(peaks), statistics.median(times)], "max")


def peak_while(call):
    """The most bytes that the process has held during the call, beyond those that it held before."""
    before = _reset_peak()
    call()
    return _status("VmHWM") - before


def _reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
