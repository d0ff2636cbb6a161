"""Peak memory and time of a large gather, and of one ten times as large. This runs on every rank."""

import re
import statistics
import time
from pathlib import Path

import torch

import rankwise as rw


def measure() -> list[tuple[int, float, float]]:
    """For each size: its MB, the peak extra memory as a multiple of the output, and the seconds."""
    rw.all_gather(torch.ones(100_000))
    return [(megabytes, *_gather(megabytes)) for megabytes in (64, 640)]


def _gather(megabytes):
    x = torch.ones(int((megabytes << 18) * (0.4, 0.6)[rw.rank()]))
    peaks, times = [], []
    for _ in range(5):
        before = _reset_peak()
        rw.barrier()
        start = time.perf_counter()
        output = rw.all_gather(x)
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
