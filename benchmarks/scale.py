"""What large jobs cost, counted on the real code with the stand-ins for other ranks that the tests use."""

import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

import rankwise as rw
from rankwise.monitor.times import beat as beat_interval
from rankwise.rendezvous.assignment import JoinRequest, arrange
from rankwise.rendezvous.devices import DeviceRequest

SIZES = (1024, 16384)


def measure() -> dict[str, list[str]]:
    """For each quantity, its value at each size."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from collectives.in_memory import run_among_twins
    from monitor.traffic import traffic_per_beat

    beat = traffic_per_beat(SIZES[0])  # Each rank needs two sockets here, so larger sizes are scaled from this.
    metrics = {f"metric {number}": number / 7 for number in range(20)}
    calls = {
        "`barrier`": lambda _, group: rw.barrier(group=group),
        "`all_gather` of one float": lambda _, group: rw.all_gather(torch.ones(1), group=group),
        "`all_reduce` of one float": lambda _, group: rw.all_reduce(torch.ones(1), group=group),
        "`broadcast` of a name": lambda _, group: rw.broadcast("name", 1, group=group),
        "`average_metrics` of 20 floats": lambda _, group: rw.average_metrics(metrics, group=group),
    }
    columns = []
    for size in SIZES:
        device_request = DeviceRequest("cuda", "nccl", None, [f"{gpu:036}" for gpu in range(8)])
        requests = [
            JoinRequest(rank, size, f"gpu-{rank // 8:04}", 400_000 + rank, device_request) for rank in range(size)
        ]
        column = {
            "Start-up: join requests that rank 0 reads": _kb(
                sum(len(json.dumps(asdict(request))) for request in requests)
            ),
            "Start-up: assigning the ranks, on rank 0": _timed(arrange, requests)[1],
        }
        for name, call in calls.items():
            (_, traffic), took = _timed(run_among_twins, size, call)
            column["Small call: rounds, and messages that a rank sends"] = f"{traffic.rounds}, {traffic.messages}"
            column["Small call: ranks that a rank is connected to"] = str(len(traffic.peers))
            column[f"{name}: a rank's bytes in, and its own work"] = f"{_kb(traffic.bytes_received)}, {took}"
        interval = beat_interval(size, 120)
        column["Heartbeat: seconds between a rank's beats"] = f"{interval:.1f}"
        per_second = size / interval / SIZES[0]
        column["Heartbeat: at each coordinator, per second"] = (
            f"{beat.messages * per_second:.0f} messages, {_kb(beat.bytes * per_second)}"
        )
        columns.append(column)
    return {name: [column[name] for column in columns] for name in columns[0]}


def _timed(call, *arguments):
    """The result, and the best time of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = call(*arguments)
        times.append(time.perf_counter() - start)
    return result, f"{min(times) * 1000:.1f} ms"


def _kb(count):
    return f"{count / 1000:,.0f} kB"
