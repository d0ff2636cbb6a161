"""A healthy job raises no alarm, and every rank exits with 0."""

import os
import sys

import pytest
from monitor.matrix import alarms, script, side_by_side, thorough_except

pytestmark = pytest.mark.slow

BODIES = {
    "a rank holds the GIL": """
        import ctypes
        for holder in (0, 1):
            if rw.rank() == holder:
                ctypes.PyDLL(None).sleep(2)
            rw.barrier()
    """,
    "all ranks hold the GIL for longer than stall_warning": """
        import ctypes
        ctypes.PyDLL(None).sleep(7)
        rw.barrier()
    """,
    "rank 0 finishes first": """
        rw.barrier()
        if rw.rank() > 0:
            time.sleep(7)
    """,
    "rank 0 trains on alone": """
        model, end = rw.ddp(torch.nn.Linear(2, 2)), time.monotonic() + 7
        model(torch.ones(2)).sum().backward()
        while rw.is_main() and time.monotonic() < end:
            loss = rw.unwrap(model)(torch.ones(2)).sum()
            loss.register_hook(lambda _: time.sleep(1))
            loss.backward()
    """,
    "a subgroup works on after rank 0": """
        pair = dist.new_group([1, 2])
        for _ in range(5 if rw.rank() else 0):
            time.sleep(rw.rank() - 1)
            dist.all_reduce(torch.ones(1), group=pair)
            rw.barrier(group=pair)
    """,
    "a backward longer than stall_warning": """
        loss = rw.ddp(torch.nn.Linear(2, 2))(torch.ones(2)).sum()
        loss.register_hook(lambda _: time.sleep(7))
        loss.backward()
    """,
    "short waits at one line add up": """
        for _ in range(14):
            if rw.rank() == 1:
                time.sleep(0.5)
            dist.barrier()
    """,
    "forked children exit in every way": """
        for ending in (sys.exit, rw.shutdown, lambda: os.kill(os.getpid(), 9), lambda: 1 / 0):
            if (child := os.fork()) == 0:
                sys.stderr = open(os.devnull, "w")
                ending()
                sys.exit()
            os.waitpid(child, 0)
            dist.barrier()
            assert rw.all_reduce(1) == 3
    """,
    "a caught exception, and exit(0) in its handler": """
        rw.shutdown()
        try:
            with rw.init():
                try:
                    1 / 0
                except ZeroDivisionError:
                    sys.exit(0)
        finally:
            assert sys.excepthook is sys.__excepthook__
    """,
    "the monitor is off": """
        import threading
        rw.shutdown()
        rw.init(stall_warning=0)
        assert "rankwise-monitor" not in [thread.name for thread in threading.enumerate()]
        time.sleep(rw.rank())
        rw.barrier()
    """,
}


def start(jobs, name):
    return jobs.start_ranks(script("rw.init(stall_warning=5)\n", BODIES[name]), 3)


started, job = side_by_side(start, at_once=len(BODIES))


@pytest.mark.parametrize("name", BODIES)
def test_no_false_alarm(job, name):
    assert [(rank.wait().returncode, alarms(rank)) for rank in job] == [(0, "")] * 3, job


ENDINGS = [
    "assert len(rw.all_gather(torch.ones(1000, 100))) == 1000 * rw.world_size()",
    """
    model = rw.ddp(torch.nn.Linear(8, 8))
    for _ in range(3):
        model(torch.ones(8)).sum().backward()
    """,
    """
    workers = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
    batches = iter(torch.utils.data.DataLoader(range(64), **workers))
    rw.all_gather(next(batches))
    """,
    """
    rw.gather_object(torch.ones(100_000))
    rw.shutdown()
    """,
    "dist.broadcast(torch.ones(100_000), 0)",
]


@pytest.fixture
def busy_cores(jobs):
    for _ in range(2):
        jobs.command([sys.executable, "-c", "while True: pass"])


@pytest.mark.usefixtures("busy_cores")
@pytest.mark.parametrize("number", thorough_except([0], range(int(os.environ.get("SOAK_JOBS", len(ENDINGS))))))
def test_soak(jobs, number):
    """Every 20 jobs cover each ending at 2 to 5 ranks. SOAK_JOBS=200 is the long form."""
    size = 5 - number % 4
    ranks = jobs.run_ranks(script("rw.init()\n", ENDINGS[number % len(ENDINGS)]), size)
    assert [(rank.returncode, rank.stderr) for rank in ranks] == [(0, "")] * size, ranks
