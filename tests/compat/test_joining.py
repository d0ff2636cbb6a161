import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rankwise as rw
from rankwise import compat

EXAMPLE = Path(__file__).parents[2] / "examples/research_style.py"
JOIN = """
    import json, os, sys, types, torch
    from rankwise.compat import *

    args = types.SimpleNamespace(**json.loads(sys.argv[1]))
    init_distributed_mode(args)
    print("main only", file=sys.stderr)
    seen = {"group": is_dist_avail_and_initialized(), "ranks": sync_string_across_gpus([get_rank()], "cpu")}
    exported = [os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")]
    print(json.dumps({**vars(args), **seen, "exported": exported}, default=repr), force=True)
"""
DEVICE_FIELDS = {"device": "device(type='cpu')", "n_gpu": 0, "cpu_cont": os.cpu_count(), "dist_backend": "gloo"}
STEP = {"SLURM_JOB_ID": 41001, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0, "SLURM_NTASKS": 1}


def start(jobs, env=None, **args):
    return jobs.start(JOIN, json.dumps(args), env=env)


def seen(process):
    assert process.wait().returncode == 0, process
    return json.loads(process.stdout)


def fields(rank, size, url, address):
    place = {"rank": rank, "world_size": size, "local_rank": rank, "gpu": rank, "dist_url": url}
    exported = [str(rank), str(rank), str(size), address]
    return DEVICE_FIELDS | place | {"distributed": True, "group": True, "ranks": [*range(size)], "exported": exported}


@pytest.mark.parametrize("env", [{}, {"WORLD_SIZE": ""}], ids=["plain", "empty size"])
def test_plain_python_gets_every_field_and_no_group(jobs, env):
    alone = {"distributed": False, "group": False, "exported": [None, None, env.get("WORLD_SIZE"), None]}
    assert seen(start(jobs, env, world_size=1, dist_url="env://")) == fields(0, 1, "env://", None) | alone


def test_torchs_variables_form_the_job_and_only_rank_0_prints(jobs):
    ranks = jobs.run_ranks(JOIN, 2, json.dumps({"world_size": 8, "local_rank": -1}), env={"API_TOKEN": "hunter2"})
    assert [*map(seen, ranks)] == [fields(rank, 2, "env://", "127.0.0.1") for rank in range(2)]
    assert [rank.stderr for rank in ranks] == ["main only\n", ""]  # So no environment was printed either.


@pytest.mark.parametrize(
    ("scheme", "size"), [("tcp", 1), ("tcp", 2), pytest.param("file", 1, marks=pytest.mark.thorough), ("file", 2)]
)
def test_args_alone_form_a_job(jobs, scheme, size):
    url = f"tcp://127.0.0.1:{jobs.free_port()}" if scheme == "tcp" else f"file://{jobs.folder}/store"
    ranks = [start(jobs, world_size=size, dist_url=url, **({"rank": r} if size > 1 else {})) for r in range(size)]
    address = "127.0.0.1" if scheme == "tcp" and size > 1 else None
    assert [*map(seen, ranks)] == [fields(rank, size, url, address) for rank in range(size)]


def test_the_rank_may_come_from_the_environment_and_the_rest_from_args(jobs):
    url = f"tcp://127.0.0.1:{jobs.free_port()}"
    ranks = [start(jobs, {"RANK": rank}, world_size=2, dist_url=url) for rank in range(2)]
    assert [*map(seen, ranks)] == [fields(rank, 2, url, "127.0.0.1") for rank in range(2)]


def test_dist_on_itp_beats_variables_that_count_nodes(jobs):
    env = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    env |= {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
    own = [{"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank} for rank in range(2)]
    ranks = [start(jobs, env | variables, dist_on_itp=True) for variables in own]
    assert [seen(rank)["exported"] for rank in ranks] == [["0", "0", "2", "127.0.0.1"], ["1", "1", "2", "127.0.0.1"]]


def test_torchrun_inside_a_slurm_task_gives_no_duplicate_ranks(jobs):
    ranks = jobs.run_ranks(JOIN, 2, "{}", env=STEP | {"TORCHELASTIC_RUN_ID": "a"})
    assert [seen(rank)["ranks"] for rank in ranks] == [[0, 1], [0, 1]]


def test_sbatch_without_srun_runs_alone_only_if_that_is_allowed(jobs):
    env = {"SLURM_JOB_ID": 41001, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    assert start(jobs, env).wait().returncode == 1
    process = start(jobs, env | {"RANKWISE_ALLOW": "running-alone"})
    assert seen(process)["distributed"] is False
    assert process.stderr.count("put `srun` before") == 1


def test_a_node_list_never_reaches_a_shell(jobs):
    process = start(jobs, STEP | {"SLURM_STEP_NODELIST": "cn01; touch ran"}).wait()
    assert "SLURM_STEP_NODELIST='cn01; touch ran' cannot be used" in process.stderr
    assert not (jobs.folder / "ran").exists()


@pytest.mark.parametrize(("env", "seconds"), [({}, 4800), ({"RANKWISE_TIMEOUT": 77}, 77)])
def test_without_args_print_is_left_alone_and_the_timeout_is_long(jobs, env, seconds):
    source = """
        import torch
        from rankwise.compat import *

        init_distributed_mode()
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        print(get_dist_info(), backend.options._timeout.seconds, type(print).__name__)
    """
    ranks = jobs.run_ranks(source, 2, env=env | {"LOCAL_RANK": None})
    assert [rank.stdout for rank in ranks] == [f"({r}, 2) {seconds} builtin_function_or_method\n" for r in range(2)]


@pytest.mark.ranks(2)
def test_an_existing_device_keeps_its_type(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for given, wanted in (("cpu", "cpu"), (torch.device("cpu"),) * 2, ("cuda:0", "cpu"), (None, torch.device("cpu"))):
        args = SimpleNamespace(device=given)
        compat.init_distributed_mode(args)
        assert (args.device, args.distributed, args.rank, args.gpu) == (wanted, True, rw.rank(), rw.rank())


def test_a_default_of_cuda_falls_back_with_one_notice(jobs):
    ranks = jobs.run_ranks(JOIN, 2, json.dumps({"device": "cuda"}))
    assert [seen(rank)["device"] for rank in ranks] == ["cpu", "cpu"]
    assert [rank.stderr.count("args.device is 'cuda', but this process sees no GPU") for rank in ranks] == [1, 0]


@pytest.mark.parametrize(("port", "env", "wanted"), [(None, {}, 29500), (None, {"MASTER_PORT": 7}, 7), ("9", {}, 9)])
def test_setup_slurm_exports_the_job_even_for_one_task(jobs, port, env, wanted):
    source = f"""
        import os
        from rankwise.compat import *

        setup_slurm(backend="gloo", port={port!r})
        print(is_dist_avail_and_initialized())
        print(*map(os.getenv, ["MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"]))
    """
    assert jobs.start(source, env=STEP | env).wait().stdout == f"True\n127.0.0.1 {wanted} 1 0 0\n"


def test_setup_slurm_refuses_a_bad_port():
    with pytest.raises(rw.LaunchError, match="port='70000' cannot be used"):
        compat.setup_slurm("gloo", 70000)


def test_everything_works_on_the_users_own_group(jobs):
    source = """
        import sys, types, torch, torch.distributed as dist
        from rankwise.compat import *
        from rankwise.compat import detr

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
        barrier()
        print(all_gather(torch.tensor(rank)).tolist(), detr.all_gather(rank), detr.all_reduce_mean(rank))
        print(get_local_rank(), get_local_size())
        args = types.SimpleNamespace()
        init_distributed_mode(args)
        print(args.distributed, args.rank, args.world_size, force=True)
        dist.destroy_process_group()
    """
    ranks = [jobs.start(source, rank, f"file://{jobs.folder}/store") for rank in range(2)]
    for rank, process in enumerate(ranks):
        assert process.wait().stdout == f"[0, 1] [0, 1] 0.5\n{rank} 2\nTrue {rank} 2\n", process
        assert process.returncode == 0, process


@pytest.mark.parametrize("launcher", ["env", pytest.param("torchrun", marks=[pytest.mark.slow, pytest.mark.thorough])])
def test_the_example_learns_the_same_on_one_rank_and_on_two(jobs, launcher):
    alone = [jobs.start(EXAMPLE, "--output_dir", "one")]
    if launcher == "torchrun":
        torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}"]
        together = [jobs.command([*torchrun, EXAMPLE, "--output_dir", "two"])]
    else:
        together = jobs.start_ranks(EXAMPLE, 2, "--output_dir", "two")
    for processes, size in ((alone, 1), (together, 2)):
        assert [process.wait(120).returncode for process in processes] == [0] * len(processes), processes
        output = "".join(process.stdout for process in processes)
        assert output.count(f"Averaged loss of epoch 2 on {size} rank(s)") == 1
    one, two = (torch.load(jobs.folder / name / "checkpoint.pth")["model"] for name in ("one", "two"))
    torch.testing.assert_close(one, two)
    torch.testing.assert_close(two["weight"], torch.tensor([[1.0, -2.0, 3.0]]), atol=0.02, rtol=0)
