"""Launchers that CI does not install. `make test-launchers` runs this file. CAPTURE=1 rewrites their captures."""

import functools
import json
import os
import re
from pathlib import Path

import pytest
from support.probe import PROBE, check_job
from support.status import run_status
from watching.test_watch import PLAIN, QUICK, check_that_rank_1_is_named, watch

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / ".venv-launchers"
A, B = "gpu-a01", "gpu-a02"
HYDRA = f"-launcher rsh -launcher-exec {{rsh}} -n 3 -hosts {A}:2,{B}:1 python"
# The command, the one that tells its version, `world.launcher`, and the host of each rank.
LAUNCHERS = {
    "openmpi5": (
        f"{{bin}}/mpirun --mca plm_ssh_agent {{rsh}} --bind-to none -x PATH -n 3 -H {A}:2,{B}:1 python",
        *("{bin}/mpirun --version", "openmpi", [A, A, B]),
    ),
    "intel": (
        f"{{bin}}/mpiexec -bootstrap rsh -bootstrap-exec {{rsh}} -n 3 -ppn 2 -hosts {A},{B} python",
        *("{bin}/mpiexec --version", "mpich", [A, A, B]),
    ),
    "mvapich": (f"{{bin}}/mpiexec {HYDRA}", "{bin}/mpiexec --version | grep Version", "mpich", [A, A, B]),
    "deepspeed": (
        "DS_ACCELERATOR=cpu PYTHONPATH={bin}/.. {bin}/deepspeed --num_accelerators 2",
        *("basename {bin}/../deepspeed-*.dist-info .dist-info", "env", [A, A]),
    ),
    "accelerate": (
        "accelerate launch --multi_gpu --num_processes 2",
        *("pip show accelerate | grep Version", "torchrun", [A, A]),
    ),
}
KEPT = re.compile(
    r"(OMPI_COMM|PMIX_(NAMESPACE|RANK)|PRTE_LAUNCHED|PMI_|MPI_LOCAL|MV2_|MVP_|I_MPI_HYDRA_UUID|ACCELERATE_|CROSS_|MASTER_"
    r"|TORCHELASTIC_(RUN|USE|RESTART)|LOCAL_|GROUP_|ROLE_).*|RANK|WORLD_SIZE"
)
DUMP = """
    import json, os, socket
    open(f"env-{socket.gethostname()}-{os.getpid()}", "w").write(json.dumps(dict(os.environ)))
"""


@pytest.mark.parametrize("name", LAUNCHERS)
def test_launcher(cluster, jobs, name):
    command, version, launcher, hosts = LAUNCHERS[name]
    paths = {"bin": INSTALLED / name / "bin", "rsh": cluster.state / "rsh"}
    keep_own = """
    os.rename(f"env-{socket.gethostname()}-{os.getpid()}", f"rank-{world.rank}")
    open(f"told-{world.rank}", "w").write(json.dumps(told) + "\\n")
    """
    jobs.script(DUMP + PROBE + keep_own, "probe.py")
    job = cluster.run(f"{command.format(**paths)} probe.py >&2 && cat told-*", host=A)  # Some also write to stdout.
    check_job(job, launcher, hosts)
    if os.environ.get("CAPTURE"):
        ranks = [captured(jobs.folder / f"rank-{rank}", rank, hosts) for rank in range(len(hosts))]
        capture = {
            "launcher_version": f"{name}: "
            + " ".join(cluster.run(version.format(**paths)).stdout.split("\n")[0].split()),
            "command": command.format(bin="bin", rsh="rsh") + " train.py",
            "ranks": ranks,
        }
        (ROOT / f"tests/launchers/captures/{name}_launch.json").write_text(json.dumps(capture, indent=1) + "\n")


@pytest.mark.parametrize("name", ["deepspeed", "lightning"])
def test_watch(jobs, name):
    env = QUICK | {"DS_ACCELERATOR": "cpu", "PYTHONPATH": INSTALLED / name, "MASTER_PORT": jobs.free_port()}
    deepspeed = [INSTALLED / name / "bin/deepspeed", "--num_accelerators=2", f"--master_port={jobs.free_port()}", PLAIN]
    command = deepspeed if name == "deepspeed" else ["python", PLAIN.with_name("with_lightning.py")]
    job = watch(jobs, *command, env=env)
    check_that_rank_1_is_named(job, jobs.folder, functools.partial(run_status, jobs))
    assert job.wait().returncode != 0, job


def captured(file, rank, hosts):
    env = {name: value for name, value in sorted(json.loads(file.read_text()).items()) if KEPT.fullmatch(name)}
    expected = {"rank": rank, "world_size": len(hosts), "local_rank": hosts[:rank].count(hosts[rank])}
    return {"hostname": hosts[rank], "expected": expected, "env": env}
