"""The real start-up at sizes that a laptop can only reach with threads, and a real job of 16 ranks."""

import json

import pytest
import torch

import rankwise as rw

# Task 0 is rank 0 alone, as it would be in a job. Each other task holds a quarter of the ranks, as threads.
ROLL_CALL = """
    import json, os, resource, sys, time
    from concurrent.futures import ThreadPoolExecutor

    from rankwise import Placement
    from rankwise.rendezvous import devices, meeting, roll_call, store

    size, task = int(sys.argv[1]), int(os.environ["SLURM_PROCID"])
    resource.setrlimit(resource.RLIMIT_NOFILE, (size, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))  # 1,024 is usual.
    requests, real_round, real_serve = [], roll_call._round, store.serve

    class Counted:
        def __init__(self, store, number):
            self.store = real_round(store, number)

        def __getattr__(self, name):
            requests.append(name)
            return getattr(self.store, name)

    def serve(*arguments, **options):
        connection = real_serve(*arguments, **options)
        open("serving", "w").close()
        return connection

    def join(rank):
        placement = Placement(rank=rank, world_size=size, launcher="test", host="gpu-a01", job_id="large")
        return meeting.meet(placement, devices.DeviceRequest("cpu", "gloo"), 100)

    from unittest import mock
    mock.patch.object(roll_call, "_round", Counted).start(), mock.patch.object(store, "serve", serve).start()
    while task and not os.path.exists("serving"):  # 1,000 threads that connect would leave rank 0 no core to start.
        time.sleep(0.05)
    ranks = range(task, size, 4) if task else [0]
    with ThreadPoolExecutor(len(ranks)) as pool:
        meetings = list(pool.map(join, ranks))  # All stay connected.
    assignments = [[each.node_rank, each.local_rank, each.local_size] for each in (met.assignment for met in meetings)]
    json.dump({"assignments": assignments, "requests": len(requests)}, open(f"task-{task}.json", "w"))
    keys = meetings[0].store.store
    keys.set(f"done/{task}", "")
    if task == 0:
        keys.wait([f"done/{other}" for other in range(5)])
"""


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it can abort when many threads each make a TCPStore")
@pytest.mark.parametrize("size", [128, pytest.param(1024, marks=pytest.mark.thorough)])
def test_the_roll_call_assigns_as_many_ranks_as_the_limit_on_open_files(cluster, jobs, size):
    job = cluster.run(f"srun -N3 -n5 -m block python {jobs.script(ROLL_CALL)} {size}")
    assert job.returncode == 0, job
    tasks = [json.loads((jobs.folder / f"task-{task}.json").read_text()) for task in range(5)]
    assignments = sorted(assignment for task in tasks for assignment in task["assignments"])
    sizes = {node: local_size for node, _, local_size in assignments}
    assert sum(sizes.values()) == size
    assert assignments == [[node, local, sizes[node]] for node in range(3) for local in range(sizes[node])]
    assert sum(task["requests"] for task in tasks[1:]) == 5 * (size - 1)
    assert tasks[0]["requests"] < 3 * 1024  # It polls for as long as it waits, and reads the requests in batches.


@pytest.mark.ranks(16, timeout=180)
def test_a_job_of_16_ranks():
    rank = rw.rank()
    model = rw.ddp(torch.nn.Linear(1, 1, bias=False))
    rw.all_gather(model(torch.ones(rank, 1))).sum().backward()
    assert model.module.weight.grad.item() == sum(range(16))
    assert rw.all_reduce(torch.full((100_000,), rank)).unique().tolist() == [sum(range(16))]
    gathered = rw.gather_object(torch.full((20_000,), rank), 3)
    if rank == 3:
        assert [each.tolist() for each in gathered] == [[source] * 20_000 for source in range(16)]
    else:
        assert gathered is None
    assert rw.run_on_main(rw.local_size) == 16
