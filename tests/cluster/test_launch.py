"""One unchanged script under each launcher, with no MASTER_ADDR."""

import re
from pathlib import Path

import pytest
from support.probe import PROBE, check_job, noise

A, B, C = "gpu-a01", "gpu-a02", "gpu-b7"
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


@pytest.fixture(autouse=True)
def probe(jobs):
    jobs.script(PROBE, "probe.py")


@pytest.mark.parametrize(
    ("options", "hosts"),
    [
        pytest.param(f"-n3 -m arbitrary -w {C},{A},{C}", [C, A, C], id="uneven, cyclic, rank 0 on the last host"),
        pytest.param("-N2 --ntasks-per-node=2", [A, A, B, B], id="even", marks=pytest.mark.thorough),
        pytest.param("-N2 -n3", [A, A, B], id="uneven", marks=pytest.mark.thorough),
        pytest.param("-N2 -n3 -m cyclic", [A, B, A], id="cyclic", marks=pytest.mark.thorough),
        pytest.param(f"-n3 -m arbitrary -w {C},{A},{B}", [C, A, B], id="three nodes", marks=pytest.mark.thorough),
    ],
)
def test_srun(cluster, options, hosts):
    job = cluster.run(f"srun {options} python probe.py")
    check_job(job, "slurm", hosts)
    assert noise(job) == []


def test_srun_on_part_of_the_allocation(cluster):
    check_job(cluster.sbatch(f"srun -N2 -n2 -w {B},{C} python probe.py", "-N3", "-n6"), "slurm", [B, C])


def test_two_steps_at_once_keep_apart(cluster):
    # No rank starts before both steps exist.
    task = "sh -c 'touch up-$ADD; until [ -e up-0 -a -e up-100 ]; do sleep 0.1; done; exec python probe.py'"
    script = f"""
        ADD=0 srun --overlap -N2 -n2 {task} >first & first=$!
        ADD=100 srun --overlap -N2 -n2 {task} >second && wait $first
    """
    job = cluster.sbatch(script, "-N2", "-n4")
    assert job.returncode == 0, job
    check_job(cluster.run("cat first"), "slurm", [A, B])
    check_job(cluster.run("cat second"), "slurm", [A, B], add=100)


def test_sbatch_without_srun_runs_alone_only_if_that_is_allowed(cluster):
    refused = cluster.sbatch("python probe.py", "-N2", "-n4")
    assert (refused.returncode, "RANKWISE_ALLOW=running-alone" in refused.stderr) == (1, True), refused
    job = cluster.sbatch("RANKWISE_ALLOW=running-alone python probe.py", "-N2", "-n4")
    check_job(job, "none", [A])
    assert job.stderr.count("so it runs alone. To use the allocation, put `srun` before the command") == 1


def test_srun_and_torchrun(cluster, jobs):
    torchrun = f"torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d --rdzv-endpoint={A}:{jobs.free_port()}"
    check_job(cluster.run(f"srun -N2 {torchrun} probe.py"), "torchrun", [A, B])


def test_open_mpi_across_nodes(cluster):
    check_job(cluster.run(f"{cluster.openmpi} -x PATH -n 2 -H {B},{C} python probe.py"), "openmpi", [B, C])
    assert [path.name for path in cluster.home.glob(".cache/rankwise/*")] == ["status"]


def test_mpich_across_nodes(cluster):
    check_job(cluster.run(f"{cluster.mpich} -n 2 -hosts {B},{C} python probe.py"), "mpich", [B, C])


@pytest.mark.parametrize(
    ("mpirun", "launcher"),
    [("mpirun.openmpi --bind-to none", "openmpi"), pytest.param("mpiexec.mpich", "mpich", marks=pytest.mark.thorough)],
)
def test_mpi_inside_sbatch(cluster, mpirun, launcher):
    check_job(cluster.sbatch(f"{mpirun} python probe.py", "-N2", "-n2"), launcher, [A, B])


def test_two_nodes_whose_own_names_are_loopback(cluster):
    with cluster.etc_hosts(A), cluster.etc_hosts(B):
        check_job(cluster.run("srun -N2 python probe.py"), "slurm", [A, B])


@pytest.mark.parametrize(
    "launcher",
    ["srun -N2", pytest.param(f"{{0.openmpi}} -x PATH -H {A},{B}", marks=pytest.mark.thorough)],
    ids=["srun", "mpirun"],
)
def test_the_example(cluster, launcher):
    job = cluster.run(f"{launcher.format(cluster)} python {EXAMPLE} --epochs 4", env={"OMP_NUM_THREADS": 1})
    assert job.returncode == 0, job
    [accuracy] = re.findall(r"accuracy (.*)% \(\d+ of 359\) after 4 epochs on 2 rank", job.stdout)
    assert float(accuracy) > 90
