"""The Slurm and MPI cluster of cluster.sh: the `cluster` fixture."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from support.processes import Process, eventually, kill

SCRIPT = Path(__file__).with_name("cluster.sh")
NODES = ("gpu-a01", "gpu-a02", "gpu-b7")
SECONDS_TO_HANG = 300  # Beside the largest tests on two cores, a rank gets a tenth of a core.
PROGRAMS = (
    "slurmctld",
    "slurmd",
    "srun",
    "munged",
    "mpirun.openmpi",
    "mpiexec.mpich",
    "ip",
    "nft",
    "nsenter",
)


def why_unavailable():
    if os.geteuid() != 0:
        return "the cluster needs root"
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=path)]:
        return f"the cluster needs {', '.join(missing)}; on Debian, `make test` installs them"
    probe = subprocess.run(["unshare", "--pid", "--fork", "--net", "--mount", "true"], capture_output=True)
    return "the cluster needs the right to make namespaces" if probe.returncode else None


@contextlib.contextmanager
def boot(state):
    """Run a cluster whose files are in `state`, and give its first process."""
    log = state / "boot.log"
    with (
        open(log, "wb") as output,
        subprocess.Popen(
            [SCRIPT, "up", state], stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        ) as popen,
    ):
        eventually(lambda: log.read_text().endswith("ready\n") or popen.poll() is not None, 120)
        if not log.read_text().endswith("ready\n"):
            popen.kill()
            logs = (f"{path.name}: {path.read_text()[-1500:]}" for path in state.rglob("*.log"))
            pytest.fail("The cluster did not start.\n" + "\n".join(logs))
        yield psutil.Process(popen.pid).children()[0]


class _Entered(Process):
    def signal(self, number):
        """nsenter forks, and passes on no signal."""
        self._remember_descendants()
        for command in psutil.Process(self.pid).children():
            command.send_signal(number)


class Cluster:
    """One test's use of the cluster. Commands run in `jobs.folder`, where `jobs.script` writes.

    The pids that a job prints count within the cluster: signal them with `cluster.run("kill ...")`.
    """

    nodes = NODES

    def __init__(self, state, init, jobs):
        self.state, self.home = state, state / "home"
        self._init, self._jobs = init, jobs
        self._daemons = set(init.children(recursive=True))
        rsh = shlex.quote(str(state / "rsh"))
        # Add hosts to go across nodes: `-H gpu-a01:2,gpu-a02:2` and `-hosts gpu-a01:2,gpu-a02:2`.
        self.openmpi = f"mpirun.openmpi --mca plm_rsh_agent {rsh} --oversubscribe --bind-to none"
        self.mpich = f"mpiexec.mpich -launcher rsh -launcher-exec {rsh}"

    def start(self, command, *, host="login", env=None):
        """Start a shell command on a host."""
        env = {
            "HOME": self.home,
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
            # Clusters that are up at once share /tmp, host names and pids, and so would session folders.
            "OMPI_MCA_orte_tmpdir_base": "/dev/shm",
            **(env or {}),
        }
        enter = ["nsenter", "--target", self._init.pid, "--pid", "--mount", "--net"]
        shell = ["env", f"--chdir={self._jobs.folder}", SCRIPT, "on", host, "bash", "-c", command]
        return self._jobs.command([*enter, *shell], env=env, kind=_Entered)

    def run(self, command, *, host="login", env=None, timeout=SECONDS_TO_HANG):
        """`start`, waited for. The return code is the caller's to check."""
        return self.start(command, host=host, env=env).wait(timeout)

    def sbatch(self, script, *options, env=None, timeout=SECONDS_TO_HANG):
        """Run a batch script to its end. The Process has the job's stdout, stderr and return code."""
        job = Path(tempfile.mkdtemp(prefix="sbatch-", dir=self._jobs.folder)).name
        (self._jobs.folder / job / "job.sh").write_text("#!/bin/bash\n" + textwrap.dedent(script))
        # `sbatch --wait` would look only after 2, 10 and 42 s.
        command = f"""
            id=$(sbatch --parsable -o {job}/out -e {job}/err {" ".join(options)} {job}/job.sh) || exit
            while [[ $(squeue -h -j $id) ]]; do sleep 0.3; done
            cat {job}/out; cat {job}/err >&2
            [[ $(scontrol show job $id) =~ \\ ExitCode=([0-9]+):([0-9]+) ]]
            exit $((BASH_REMATCH[2] ? 128 + BASH_REMATCH[2] : BASH_REMATCH[1]))
        """
        return self.run(command, env=env, timeout=timeout)

    @contextlib.contextmanager
    def etc_hosts(self, host, text=None):
        """Replace a host's /etc/hosts; by default with Debian's, in which its own name is 127.0.1.1."""
        path = self.state / "hosts" / host
        original = path.read_text()
        others = [line for line in original.splitlines(keepends=True) if line.split()[1] != host]
        path.write_text("".join([f"127.0.1.1 {host}\n", *others]) if text is None else text)
        try:
            yield
        finally:
            path.write_text(original)

    def close(self):
        """Cancel the jobs that are left, then end what MPI launchers left on the nodes."""
        print(self.run("ps -e --forest -o etimes,time,stat,wchan:20,args").stdout)  # Shown if the test has failed.
        self.run("scancel --me --full --signal=KILL; scancel --me; while [[ $(squeue -h) ]]; do sleep 0.1; done")
        kill(set(self._init.children(recursive=True)) - self._daemons)
