"""`rankwise status` from the login host, through the home folder."""

import functools
import re

import torch
from monitor.matrix import at, script
from support.probe import noise
from support.status import shown_with

IN_HOME = {"RANKWISE_STATUS_DIR": None}
SOURCE = script("""
    import ctypes
    def read_shard():
        while os.path.exists("stuck worker") and rw.rank() == 1:
            time.sleep(0.05)  # in the worker
        return torch.ones(2)

    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield read_shard()

    rw.init()
    model = rw.ddp(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    print(f"rank {rw.rank()} of job {os.environ['SLURM_JOB_ID']} has pid {os.getpid()}", flush=True)
    for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
        if rw.any_rank(os.path.exists("all stuck")):
            while os.path.exists("all stuck"): time.sleep(0.05)
        if os.path.exists("gil") and rw.rank() == 1:
            ctypes.PyDLL(None).system(b"while [ -e gil ]; do sleep 0.1; done")
        model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.05)
""")


def start(cluster, jobs, nodes):
    step = cluster.start(f"srun -N{nodes} -n3 python {jobs.script(SOURCE)}", env=IN_HOME).wait_for("has pid", 300, 3)
    found = re.findall(r"rank (\d) of job (\d+) has pid (\d+)", step.stdout)
    ask = functools.partial(cluster.run, f"rankwise status {found[0][1]}", env=IN_HOME)
    return found[0][1], {int(rank): pid for rank, _, pid in found}, ask


def test_each_state_of_a_job(cluster, jobs):
    job, pids, ask = start(cluster, jobs, 3)
    healthy = f"job {job}: train.py, 3 ranks on 3 nodes, running for", "\nSpeed: ", "steps/s", "are 0 s old"
    late = f"rank 1 (gpu-a02, pid {pids[1]})  "
    faults = {
        "stuck worker": [
            f"ranks 0, 2  waiting in any_rank at {at(SOURCE, 'any_rank')}",
            f"{late}waiting for its DataLoader at {at(SOURCE, 'for batch')}\n    worker 0 (pid ",
            f"{at(SOURCE, 'in the worker')} in read_shard",
        ],
        "all stuck": ["No progress for", "ranks 0-2 (gpu-a01, ", f"    {at(SOURCE, 'all stuck')} in <module>"],
        "gil": [f"{late}not answering (stopped, cut off, or holding the GIL); last seen at ", f"--pid {pids[1]}"],
    }
    for name, texts in faults.items():
        shown_with(ask, *healthy)
        (jobs.folder / name).touch()
        shown_with(ask, *texts)
        (jobs.folder / name).unlink()

    # A stop may leave the others in the backward pass, where only the flight recorder shows that they wait.
    others = ["waiting in"] if torch.__version__ >= "2.11" else []
    for rank, host in enumerate(cluster.nodes):  # The first and the last are the coordinators.
        cluster.run(f"kill -STOP {pids[rank]}")
        shown_with(ask, f"rank {rank} ({host}, pid {pids[rank]})  not answering", *others, "are 0 s old")
        cluster.run(f"kill -CONT {pids[rank]}")
    shown_with(ask, *healthy)

    cluster.run(f"kill -KILL {pids[0]}")
    shown_with(ask, "failed after", f"rank 0 (gpu-a01, pid {pids[0]}) was killed or crashed")


def test_a_job_on_one_node_that_is_killed_leaves_its_last_state(cluster, jobs):
    job, pids, ask = start(cluster, jobs, 1)
    (jobs.folder / "stuck worker").touch()
    shown_with(ask, "No progress for", "in read_shard")
    cluster.run(f"kill -STOP {' '.join(pids.values())}; scancel --signal=KILL {job}")
    shown_with(ask, "went silent", "Last seen:", "waiting for its DataLoader", "in read_shard")


def test_the_debugger_under_srun_gets_only_its_own_commands(cluster, jobs):
    source = script("""
        rw.init()
        own = 100 + rw.rank()
        rw.breakpoint(1)
        rw.breakpoint(2)
        rw.print("sum", rw.all_reduce(own))
    """)
    commands = r"p own\nown = 0\nc\np -own\nc\n"
    step = cluster.run(f"printf '{commands}' | srun -N3 -n3 python {jobs.script(source)}")
    answers = sorted(line for line in step.stdout.splitlines() if re.fullmatch(r"(sum )?-?\d+", line))
    assert (step.returncode, answers, noise(step)) == (0, ["-102", "101", "sum 202"], []), step
