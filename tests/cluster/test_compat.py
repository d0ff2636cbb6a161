import json
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[2] / "examples/research_style.py"
# A cold start costs seconds, so one job joins in several ways, one after the other.
FORMS = """
    import json, os, socket, types
    import rankwise as rw
    from rankwise.compat import *

    def report(name, args=None):
        own = [socket.gethostname(), *map(os.getenv, ["RANK", "LOCAL_RANK", "WORLD_SIZE"]), get_local_size()]
        meeting = [os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]]
        ranks = rw.all_gather_object([*own, *meeting, args and [args.rank, args.gpu, args.dist_url]])
        rw.print(json.dumps({name: ranks}), flush=True)
        rw.shutdown()

    def join(name, variables={}, **fields):
        os.environ.update(variables)
        args = types.SimpleNamespace(world_size=1, **fields)
        init_distributed_mode(args)
        report(name, args)
        for variable in variables:
            del os.environ[variable]
"""
# Uneven, so that node x tasks per node + local rank would be wrong.
PLACES = [("gpu-a01", 0, 2), ("gpu-a01", 1, 2), ("gpu-a02", 0, 1)]


def results(process):
    assert process.returncode == 0, process
    return {name: ranks for line in process.stdout.splitlines() for name, ranks in json.loads(line).items()}


def expected(host, port, *, has_args=True):
    url = f"tcp://{host}:{port}"
    return [
        [node, str(rank), str(local), "3", size, host, str(port), [rank, local, url] if has_args else None]
        for rank, (node, local, size) in enumerate(PLACES)
    ]


def test_the_slurm_forms(cluster, jobs):
    script = jobs.script(
        FORMS
        + """
    join("derived", dist_url="tcp://127.0.0.1:23456")
    join("shifted", {"FIX_DISTRIBUTED_PORT_NUMBER": "7"})
    join("by hand", {"HAND_DEFINE_DIST_URL": "1"}, dist_url="tcp://10.77.0.11:12345")
    setup_slurm("gloo", "12346")
    report("setup_slurm")
    """
    )
    found = results(cluster.run(f"srun -w gpu-a01,gpu-a02 -n3 -m plane=2 python {script}"))
    port = int(found["derived"][0][6])
    assert found == {
        "derived": expected("gpu-a01", port),
        "shifted": expected("gpu-a01", port + 7),
        "by hand": expected("10.77.0.11", 12345),
        "setup_slurm": expected("gpu-a01", 12346, has_args=False),
    }


def test_dist_on_itp_under_open_mpi(cluster, jobs):
    script = jobs.script(FORMS + '\n    join("itp", dist_on_itp=True, dist_url="env://")\n')
    options = "-H gpu-a01:2,gpu-a02:1 -x PATH -x MASTER_ADDR=gpu-a01 -x MASTER_PORT=12347"
    assert results(cluster.run(f"{cluster.openmpi} {options} python {script}")) == {"itp": expected("gpu-a01", 12347)}


def test_the_example_runs_under_srun(cluster, jobs):
    process = cluster.run(f"srun -N2 python {EXAMPLE}")
    assert process.returncode == 0, process
    assert process.stdout.count("Averaged loss of epoch 2 on 2 rank(s)") == 1
    weight = torch.load(jobs.folder / "output/checkpoint.pth")["model"]["weight"]
    torch.testing.assert_close(weight, torch.tensor([[1.0, -2.0, 3.0]]), atol=0.02, rtol=0)
