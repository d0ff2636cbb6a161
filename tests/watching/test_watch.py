"""`rankwise watch`: reports and status for a job with no edit, which otherwise runs as it would have."""

import functools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from monitor.matrix import script, thorough
from support.processes import eventually
from support.status import run_status, shown_with

import rankwise

pytestmark = pytest.mark.slow
PLAIN = Path(__file__).with_name("plain_ddp.py")
STUCK = next(number for number, line in enumerate(PLAIN.read_text().splitlines(), 1) if "# stuck" in line)
QUICK = {"RANKWISE_STALL_WARNING": 4}


def watch(jobs, *command, env=None):
    return jobs.command(["rankwise", "watch", *command], env=env)


def check_that_rank_1_is_named(job, folder, ask):
    """`ask` runs `rankwise status` with its arguments."""

    def told(name):
        return json.loads(ask("--json").stdout)[name]

    job.wait_for("slows the job down", 180)
    # The status judges only the last seconds, in which a busy machine may have held up any rank.
    assert eventually(lambda: (told("balance") or {}).get("rank") == 1, 120, longest_pause=1), job
    (folder / "hang").touch()
    job.wait_for(f"plain_ddp.py:{STUCK} in load")
    assert eventually(lambda: [each["ranks"] for each in told("places") if each["kind"] == "working"] == [[[1, 1]]]), (
        job
    )
    (folder / "crash").touch()
    (folder / "hang").unlink()
    shown_with(ask, "failed after", "raised ValueError: bad batch")
    assert "rankwise" not in job.stdout


@pytest.mark.parametrize(
    "command",
    [
        "watch torchrun --nproc-per-node=2 --master-port={port} {script}",
        thorough("watch python {script} spawn"),
        thorough("watch accelerate launch --multi_gpu --num_processes 2 --main_process_port {port} {script}"),
        thorough("watch torchrun --nproc-per-node=2 --master-port={port} {script.parent}/with_trainer.py"),
        thorough("run -n 2 {script}"),
    ],
)
def test_a_slow_rank_a_hang_and_a_death_are_named(jobs, command):
    port = jobs.free_port()
    words = command.format(port=port, script=PLAIN).split()
    job = jobs.command(["rankwise", *words], env=QUICK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port})
    check_that_rank_1_is_named(job, jobs.folder, functools.partial(run_status, jobs))
    assert job.wait().returncode == 1, job


@pytest.mark.parametrize("launcher", ["srun", thorough("mpirun")])
def test_they_are_named_on_three_nodes(cluster, jobs, launcher):
    mpirun = f"{cluster.openmpi} -x PATH -x MASTER_ADDR -x MASTER_PORT -x RANKWISE_STALL_WARNING -x RANKWISE_STATUS_DIR"
    start = "srun -N3" if launcher == "srun" else f"{mpirun} -H {','.join(cluster.nodes)}"
    env = QUICK | {"MASTER_ADDR": cluster.nodes[0], "MASTER_PORT": jobs.free_port()}
    job = cluster.start(f"{start} rankwise watch python {PLAIN}", env=env)
    check_that_rank_1_is_named(job, jobs.folder, functools.partial(run_status, jobs))


def test_they_are_named_on_gpus_that_the_script_selects_after_joining(simulated):
    simulated.use(2)
    job = watch(simulated, "torchrun", "--nproc-per-node=2", f"--master-port={simulated.free_port()}", PLAIN, env=QUICK)
    check_that_rank_1_is_named(job, simulated.folder, functools.partial(run_status, simulated))
    assert "Its GPU may be slower" in job.stderr or "Its extra time goes to" in job.stderr


def test_a_killed_rank_is_named_and_no_call_is_interrupted(watched):
    source = script("""
        dist.init_process_group("gloo")
        while "rankwise-monitor" not in str(__import__("threading").enumerate()):
            time.sleep(0.05)
        dist.barrier()
        if dist.get_rank():
            os.fork() or signal.pause()  # The child keeps gloo's sockets open, so plain torch waits.
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """)
    first, second = watched.start_ranks(source, 2)
    first.wait_for(f"pid {second.pid}) was killed or crashed")
    assert json.loads(run_status(watched, "--json").stdout)["places"][0]["kind"] == "waiting"
    assert first.returncode is None


def test_a_python_with_no_torch_sees_only_pythonpath_change(jobs):
    source = "import json, os, sys; print(json.dumps([dict(os.environ), sys.path, sorted(sys.modules), sys.own]))"
    jobs.script("import sys; sys.own = 'has run'", "sitecustomize.py")
    command, env = [sys.executable, "-c", source], {"PYTHONPATH": jobs.folder, "LC_CTYPE": "C.UTF-8"}
    both = jobs.command(command, env=env), watch(jobs, "rankwise", "watch", "--", *command, env=env)
    (before, *plain), (after, path, modules, own) = (json.loads(each.wait().stdout) for each in both)
    assert ([path, modules, own], own) == (plain, "has run")
    assert after | {"PYTHONPATH": after["PYTHONPATH"].partition(os.pathsep)[2]} == before


def test_signals_and_exit_codes_are_the_commands(jobs):
    job = watch(jobs, "sh", "-c", 'trap "exit 9" USR1; yes | head -1; while :; do sleep 0.1; done').wait_for("y")
    job.signal(signal.SIGUSR1)
    assert (job.wait().returncode, job.stderr) == (9, "")


def test_a_command_that_cannot_start_gets_a_shells_code(jobs):
    missing, no_program = watch(jobs, "no\x1bsuch").wait(), watch(jobs, jobs.script("")).wait()
    assert (missing.returncode, r"no\x1bsuch cannot be started" in missing.stderr) == (127, True)
    assert (no_program.returncode, "rankwise watch python train.py" in no_program.stderr) == (126, True)


SUM = """
    import sys, torch, torch.distributed as dist
    if sys.argv[1:]:
        sys.modules["rankwise"] = None
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print(int(total))
    dist.destroy_process_group()
"""


def test_a_python_that_lacks_rankwise_runs_the_job_with_one_notice(watched):
    ranks = watched.run_ranks(SUM, 2, "without")
    assert [(rank.returncode, rank.stdout) for rank in ranks] == [(0, "2\n")] * 2
    assert [rank.stderr.count("cannot watch this job") for rank in ranks] == [1, 0]


@pytest.mark.parametrize("unwatched", [thorough(0), 2])
def test_if_only_some_ranks_are_watched_the_job_runs_with_one_notice(jobs, watched, unwatched):
    env = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    # Rank 0 has the store, so it outlasts the notice.
    pause = (
        "    import time; time.sleep(3)\n    while not dist.get_rank() and not os.path.exists('go'): time.sleep(0.1)\n"
    )
    source = SUM.replace("    dist.destroy", f"{pause}    dist.destroy").replace("import sys", "import os, sys")
    ranks = [(jobs if rank == unwatched else watched).start(source, env=env | {"RANK": rank}) for rank in range(3)]
    ranks[1].wait(), ranks[2].wait(), (jobs.folder / "go").touch()
    assert [(rank.wait().returncode, rank.stdout) for rank in ranks] == [(0, "3\n")] * 3
    (notice,) = "".join(rank.stderr for rank in ranks).splitlines()
    assert "only 2 of 3 ranks are watched" in notice


@pytest.mark.parametrize(
    "joining",
    [
        "rw.init()",
        "dist.init_process_group('gloo'); rw.init()",
        "for name in 'ab': dist.is_initialized() and dist.destroy_process_group(); "
        "dist.init_process_group('gloo', f'file://{os.getcwd()}/{name}', rank=int(os.environ['RANK']), world_size=2)",
    ],
)
def test_a_process_has_one_monitor(watched, joining):
    source = script(f"""
        import threading
        {joining}
        names = lambda: [thread.name for thread in threading.enumerate()]
        while "rankwise-meeting" in names():
            time.sleep(0.05)
        print(names().count("rankwise-monitor"), rw.all_reduce(1))
        rw.shutdown()
        dist.is_initialized() and dist.destroy_process_group()
    """)
    assert [(rank.returncode, rank.stdout, rank.stderr) for rank in watched.run_ranks(source, 2)] == [
        (0, "1 2\n", "")
    ] * 2


def test_a_job_that_ends_at_once_prints_nothing(watched):
    for _ in range(3):
        assert [(rank.returncode, rank.stderr) for rank in watched.run_ranks(SUM, 4)] == [(0, "")] * 4


@pytest.mark.skipif(not hasattr(torch.distributed.Store, "clone"), reason="a store has one client")
def test_a_rank_that_waits_in_the_store_from_the_start_is_watched(watched):
    """So does nccl's first collective, until rank 0 comes."""
    source = script("""
        dist.init_process_group("gloo")
        dist.group.WORLD.get_group_store().get("never") if dist.get_rank() else until("never")
    """)
    watched.start_ranks(source, 2)
    shown_with(functools.partial(run_status, watched), "2 ranks on 1 node, running", "at train.py:")


def test_two_installations_wrap_torch_once(jobs):
    site = Path(rankwise.__file__).with_name("watching") / "site"
    shutil.copytree(site, jobs.folder / "other")
    source = "import torch.distributed as dist; print(hasattr(dist.init_process_group.__wrapped__, 'is_watched'))"
    assert (
        watch(jobs, sys.executable, "-c", source, env={"PYTHONPATH": jobs.folder / "other"}).wait().stdout == "False\n"
    )
