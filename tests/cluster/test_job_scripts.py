"""Job scripts as people write them: each starts, or fails at once with the fix."""

import json
import random
import re

import pytest
from launchers.leftovers import exports_of, leftovers_of
from support.probe import PROBE, check_job, noise

A, B, C = "gpu-a01", "gpu-a02", "gpu-b7"
FOUR = ("-N2", "--ntasks-per-node=2")
MIRROR = "export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS"
PLACE = "import rankwise as rw; world = rw.init(); print(f'<{world.launcher} {world.rank}/{world.size}>\\n', end='')"

HASTY = """
    from unittest import mock
    mock.patch("rankwise.launchers.detection._SECONDS_OF_DOUBT", 8).start()
    import probe
"""


@pytest.fixture(autouse=True)
def probe(jobs):
    jobs.script(PROBE, "probe.py")
    jobs.script(PLACE, "place.py")
    jobs.script(HASTY, "hasty.py")
    jobs.env["RANKWISE_STARTUP_TIMEOUT"] = 120


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def places(text):
    return sorted(re.findall(r"<(.*?)>", text))


SAMPLE = [
    ("srun", 1),
    thorough("srun", 5),
    thorough("srun", 9),
    thorough("srun torchrun", 2),
    thorough("srun rankwise run", 3),
    thorough("mpirun", 4),
    thorough("mpirun", 6),
]


@pytest.mark.parametrize(("launch", "seed"), SAMPLE)
def test_a_sample_of_leftovers(cluster, jobs, launch, seed):
    chosen = leftovers_of(random.Random(seed))
    once, in_each_task = exports_of(launch, chosen)
    torchrun = f"torchrun --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint={A}:{jobs.free_port()}"
    start, program, launcher = {
        "srun": ("srun", "python", "slurm"),
        "srun torchrun": ("srun -n2 --ntasks-per-node=1", torchrun, "torchrun"),
        "srun rankwise run": ("srun -n2 --ntasks-per-node=1", "rankwise run -n 2", "torchrun"),
        "mpirun": ("mpirun.openmpi --bind-to none", "python", "openmpi"),
    }[launch]
    jobs.script(f"{in_each_task}\n{program} probe.py\nexit", "task.sh")
    job = cluster.sbatch(f"{once}\n{start} bash task.sh", *FOUR)
    if job.returncode:
        assert re.search(f"(?m)(^|: )({'|'.join(chosen)})=.*(Delete|Unset)", job.stderr), job
        assert (job.stdout, "startup_timeout)" in job.stderr) == ("", False), job
    else:
        check_job(job, launcher, [A, A, B, B])


def test_ranks_exported_once_give_way_to_slurms(cluster, jobs):
    jobs.script(f"import os\n{PLACE}\nassert os.environ['RANK'] == str(world.rank)", "train.py")
    job = cluster.sbatch(f"{MIRROR}; srun python train.py", "-N2", "-n2")
    assert (job.returncode, places(job.stdout)) == (0, ["slurm 0/2", "slurm 1/2"]), job
    (notice,) = noise(job)
    assert f"RANK=0 is set on rank 1 ({B}), but SLURM_PROCID=1. " in notice


def test_ranks_in_an_order_of_the_users_own_count(cluster):
    task = "export RANK=$((1 - SLURM_PROCID)) WORLD_SIZE=2; echo $RANK $(python place.py)"
    job = cluster.run(f"srun -N2 bash -c '{task}'", env={"MASTER_ADDR": A})
    assert (sorted(job.stdout.splitlines()), noise(job)) == (["0 <slurm 0/2>", "1 <slurm 1/2>"], []), job


@pytest.mark.parametrize(
    ("exports", "tasks", "program"),
    [
        (f"WORLD_SIZE=8 MASTER_ADDR={A}", 2, "hasty.py"),
        thorough(f"WORLD_SIZE=8 MASTER_ADDR={A}", 2, "probe.py"),
        thorough(f"WORLD_SIZE=8 MASTER_ADDR={A} STALE=3", 2, "hasty.py"),
        thorough("WORLD_SIZE=8", 2, "probe.py"),
        thorough("WORLD_SIZE=2", 3, "probe.py"),
    ],
)
def test_a_stale_size_fails_on_every_task(cluster, exports, tasks, program):
    task = f"RANK=${{STALE:-$SLURM_PROCID}} python {program} | tee /dev/null"
    job = cluster.sbatch(f"export {exports}; srun bash -c '{task}'", "-N2", f"-n{tasks}")
    conflict = f"is set, but slurm started {tasks} process(es) (SLURM_STEP_NUM_TASKS={tasks}). Delete"
    errors = "\n".join(noise(job))
    assert (
        errors.count(conflict),
        job.stdout,
        "(startup_timeout)" in errors or "startup_timeout passed" in errors,
    ) == (tasks, "", False), job


def test_the_user_can_say_that_the_launcher_counts(cluster):
    job = cluster.run("srun -N2 python probe.py", env={"RANK": 3, "WORLD_SIZE": 8, "RANKWISE_LAUNCHER": "slurm"})
    check_job(job, "slurm", [A, B])


def test_two_steps_on_the_same_nodes_can_form_one_job(cluster, jobs):
    task = "touch up-$1; until [ -e up-0 -a -e up-2 ]; do sleep 0.1; done; RANK=$((SLURM_PROCID + $1)) python place.py"
    jobs.script(task, "task.sh")
    script = f"""
        export MASTER_ADDR={A} MASTER_PORT={jobs.free_port()} WORLD_SIZE=4
        for first in 0 2; do srun --overlap -N2 -n2 --ntasks-per-node=1 bash task.sh $first & done; wait
    """
    job = cluster.sbatch(script, *FOUR)
    assert places(job.stdout) == [f"env {rank}/4" for rank in range(4)], job


@pytest.mark.parametrize("address", ["", thorough(f"MASTER_ADDR={A}")])
def test_a_batch_script_that_forgets_srun_fails(cluster, address):
    job = cluster.sbatch(f"{MIRROR} {address}; python hasty.py", "-N2", "-n2")
    assert (job.returncode, "Put `srun` before the command" in noise(job)[-1]) == (1, True), job


@pytest.mark.parametrize("how", ["python", thorough("shell")])
def test_workers_that_each_task_starts_itself_keep_working(cluster, jobs, how):
    spawning = """
        import os, subprocess, sys, time
        ranks = [str(2 * int(os.environ["SLURM_PROCID"]) + local) for local in (0, 1)]
        ranks[0] == "0" or time.sleep(10)  # That is longer than the doubt lasts.
        workers = [subprocess.Popen([sys.executable, "hasty.py"], env=os.environ | {"RANK": rank}) for rank in ranks]
        sys.exit(max(worker.wait() for worker in workers))
    """
    loop = "for local in 0 1; do RANK=$((2 * SLURM_PROCID + local)) python probe.py & done; wait"
    task = f"python {jobs.script(spawning)}" if how == "python" else f"bash -c '{loop}'"
    job = cluster.run(f"srun -N2 {task}", env={"WORLD_SIZE": 4, "MASTER_ADDR": A, "MASTER_PORT": jobs.free_port()})
    check_job(job, "env", [A, A, B, B])
    assert noise(job) == []


@pytest.mark.parametrize("address", [thorough("localhost"), "$(hostname)"])
def test_a_job_of_each_tasks_own_with_as_many_workers_as_there_are_tasks_needs_a_word(cluster, jobs, address):
    loop = f"export MASTER_ADDR={address}; for rank in 0 1; do RANK=$rank python place.py & done; wait"
    env = {"WORLD_SIZE": 2, "MASTER_PORT": jobs.free_port()}
    job = cluster.run(f"srun -N2 bash -c '{loop}'", env=env | {"RANKWISE_STARTUP_TIMEOUT": 15})
    assert (places(job.stdout), "set RANKWISE_LAUNCHER=env" in job.stderr) == ([], True), job
    job = cluster.run(f"srun -N2 bash -c '{loop}'", env=env | {"RANKWISE_LAUNCHER": "env"})
    assert places(job.stdout) == ["env 0/2", "env 0/2", "env 1/2", "env 1/2"], job


def test_a_group_with_ranks_in_another_order_is_adopted(cluster, jobs):
    source = f"import torch.distributed as dist\ndist.init_process_group('gloo')\n{PLACE}"
    task = f"RANK=$(((3 - SLURM_PROCID) % 3)) python {jobs.script(source)}"
    env = {"WORLD_SIZE": 3, "MASTER_ADDR": A, "MASTER_PORT": jobs.free_port()}
    job = cluster.run(f"srun -N1 -n3 -w {A} bash -c '{task}'", env=env)
    assert places(job.stdout) == ["adopted 1/3", "adopted 2/3", "slurm 0/3"], job


def test_the_workers_of_a_program_that_a_rank_starts_are_alone_too(cluster, jobs):
    evaluation = """
        import multiprocessing, rankwise as rw
        print(f'<{rw.rank()}/{rw.world_size()}>\\n', end='')
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=int)
            worker.start()
            worker.join()
    """
    jobs.script(evaluation, "evaluate.py")
    source = "import os, rankwise as rw\nif rw.init().rank:\n    os.system('python evaluate.py')\nrw.barrier()"
    job = cluster.run(f"srun -N2 python {jobs.script(source)}")
    assert (places(job.stdout), noise(job)) == (["0/1"] * 2, []), job


def test_mirrored_ranks_keep_what_slurm_knows(cluster):
    task = f"bash -c '{MIRROR}; python probe.py'"
    check_job(cluster.run(f"srun -n2 -m arbitrary -w {C},{A} {task}", env={"MASTER_ADDR": A}), "slurm", [C, A])
    job = cluster.run(f"srun -N2 {task}", env={"MASTER_ADDR": "localhost"})
    assert job.stderr.count("MASTER_ADDR=localhost is a loopback address") == 2, job


@pytest.mark.parametrize("program", ["python", thorough("rankwise run")])
def test_under_slurm_an_address_that_runs_no_task_is_gone_around(cluster, program):
    job = cluster.run(f"MASTER_ADDR=$(hostname) srun -N2 {program} probe.py")
    check_job(job, "slurm" if program == "python" else "torchrun", [A, B])
    (notice,) = noise(job)
    assert f"MASTER_ADDR=login does not lead to this job's first host, so the ranks have met at {A}." in notice


@pytest.mark.parametrize(
    ("mpi", "address", "words"),
    [
        thorough("openmpi", "login", f"MASTER_ADDR=login does not lead to {A}, where rank 0 runs"),
        ("mpich", "login", f"MASTER_ADDR=login does not lead to {A}, where rank 0 runs"),
        thorough("mpich", "$(hostname)", f"MASTER_ADDR={B} is the host of rank 1, and not of rank 0"),
    ],
)
def test_under_mpi_such_an_address_ends_the_job(cluster, mpi, address, words):
    start = f"{cluster.openmpi} -x PATH -H" if mpi == "openmpi" else f"{cluster.mpich} -hosts"
    job = cluster.run(f"{start} {A},{B} -n 2 bash -c 'MASTER_ADDR={address} python probe.py'")
    assert (job.returncode != 0, f"LaunchError: {words}" in job.stderr) == (True, True), job
    assert "startup_timeout)" not in job.stderr, job


def test_the_error_shows_though_hydra_is_slow_to_read_it(cluster, jobs):
    source = """
        import fcntl, os, signal, subprocess, rankwise as rw
        rw.is_main() or signal.pause()
        try:
            rw.init(startup_timeout=0.1)
        finally:
            os.kill(proxy := os.getppid(), signal.SIGSTOP)
            subprocess.Popen(f"sleep 1; kill -CONT {proxy}", shell=True)
            fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 2**20)
            os.write(2, b"noise\\n" * 150_000)  # Hydra needs many reads to get to the error.
    """
    job = cluster.run(f"{cluster.mpich} -hosts {A} -n 2 python {jobs.script(source)}")
    assert (job.returncode, job.stderr.count("LaunchError: The startup_timeout passed")) == (1, 1)


@pytest.mark.parametrize("program", ["python", thorough("rankwise run")])
def test_node_names_that_do_not_resolve(cluster, program):
    with cluster.etc_hosts(A, "127.0.0.1 localhost\n"), cluster.etc_hosts(B, "127.0.0.1 localhost\n"):
        job = cluster.run(f"srun -N2 {program} probe.py")
    check_job(job, "slurm" if program == "python" else "torchrun", [A, B])


def test_under_mpi_a_name_that_does_not_resolve_ends_the_job(cluster):
    with cluster.etc_hosts(B, f"127.0.0.1 localhost\n10.77.0.12 {B}\n10.77.0.10 login\n"):
        job = cluster.run(f"{cluster.openmpi} -x PATH -x MASTER_ADDR={A} -H {A},{B} -n 2 python probe.py")
    assert f"LaunchError: The name {A} does not resolve on {B}. Set MASTER_ADDR to the IP" in job.stderr, job


@pytest.mark.parametrize(
    "hint", [{"KUBERNETES_SERVICE_HOST": "10.77.0.10"}, thorough({"LOCAL_WORLD_SIZE": 1})], ids=["pod", "size"]
)
def test_a_master_that_knows_itself_as_localhost(cluster, jobs, hint):
    env = {"WORLD_SIZE": 2, "MASTER_PORT": jobs.free_port(), **hint}
    pods = [
        cluster.start("python probe.py", host=host, env={**env, "RANK": rank, "MASTER_ADDR": address})
        for rank, (host, address) in enumerate([(A, "localhost"), (B, A)])
    ]
    check_job(pods, "env", [A, B])


@pytest.mark.parametrize(
    "start", ["srun -N2 python", thorough("mpiexec.mpich -n 2 python"), thorough("srun -N1 -n1 rankwise run -n 2")]
)
def test_a_program_that_a_rank_starts_runs_alone(cluster, jobs, start):
    source = """
        import subprocess, sys, rankwise as rw
        rw.init()
        child = "import rankwise as rw; print('<%d>\\\\n' % len(rw.shard(range(10))), end=''); "
        subprocess.run([sys.executable, "-c", child + "rw.init(); rw.shutdown(); import place"], check=True)
        rw.barrier()
    """
    job = cluster.sbatch(f"{start} {jobs.script(source)}", "-N2", "-n2")
    assert (job.returncode, places(job.stdout), noise(job)) == (0, ["10", "10", "none 0/1", "none 0/1"], []), job


@pytest.mark.parametrize(
    ("start", "joins", "then", "expected"),
    [
        thorough(
            "rankwise run -n 2", True, "export MASTER_PORT=12345; RANKWISE_ALLOW=running-alone python", ["none 0/1"]
        ),
        ("rankwise run -n 2", False, "srun python", ["slurm 0/2", "slurm 1/2"]),
        ("srun -n2 python", True, "srun python", ["slurm 0/2", "slurm 1/2"]),
        thorough(
            "mpiexec.mpich -n 2 python", True, "unset HYDI_CONTROL_FD; mpiexec.mpich python", ["mpich 0/2", "mpich 1/2"]
        ),
    ],
)
def test_a_job_that_a_rank_submits_is_a_new_job(cluster, jobs, start, joins, then, expected):
    source = f"""
        import subprocess, rankwise as rw
        if {joins}:
            rw.init()
        if rw.is_main():
            subprocess.run(["sbatch", "-n2", "-w", "{C}", "-o", "next", "--wrap", "{then} place.py"], check=True)
    """
    job = cluster.run(f"{start} {jobs.script(source)} && while [[ $(squeue -h) ]]; do sleep 0.1; done; cat next")
    assert places(job.stdout) == expected, job


def test_the_doctor_reports_leftovers(cluster):
    job = cluster.sbatch(f"{MIRROR} LOCAL_RANK=3 MASTER_ADDR=login; srun rankwise doctor --json", "-N2", "-n2")
    problems = json.loads(job.stdout)["problems"]
    assert sorted(problem.partition("=")[0] for problem in problems) == ["LOCAL_RANK", "MASTER_ADDR", "RANK"], job
