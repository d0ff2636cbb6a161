"""What a scheduler says of the job: its hosts, its id, and which attempt this is.

PBS, LSF and Grid Engine start no ranks, but supply these to the MPI inside them.
"""

from collections.abc import Mapping

from rankwise.attempt import RESTART_COUNT
from rankwise.launchers.hostlist import expand_hostlist
from rankwise.launchers.variables import Variables, host_name, json_hosts

# The first word of each line of these files is a host. `detect` opens no file, so `current_placement`
# reads them for it into RANKWISE_HOSTS.
HOST_FILES = ("PBS_NODEFILE", "LSB_DJOB_RANKFILE", "PE_HOSTFILE")
PREFIXES = ("SLURM_", "PBS_", "LSB_", "SGE_", "JOB_ID")
"""Of the variables that every launcher in a job may read."""


def scheduler_hosts(env: Variables) -> list[str]:
    """The job's hosts, each once, in the scheduler's order."""
    hosts = (
        env.parse("RANKWISE_HOSTS", expand_hostlist)
        or env.parse("LSB_MCPU_HOSTS", lambda pairs: [*map(host_name, pairs.split()[::2])])  # n1 4 n2 4
        or env.parse("LSB_HOSTS", expand_hostlist)  # n1 n1 n2 n2
        or env.parse("SM_HOSTS", json_hosts)  # SageMaker, in the modes in which it runs mpirun
    )
    return list(dict.fromkeys(hosts or ()))


def first_host(env: Variables) -> str | None:
    return next(iter(scheduler_hosts(env)), None)


def scheduler_job(env: Variables) -> str | None:
    if "SGE_ROOT" in env or "PE_HOSTFILE" in env:  # JOB_ID alone could be anybody's
        return _with_array_index(env.text("JOB_ID"), env.text("SGE_TASK_ID"))
    return (
        env.text("PBS_JOBID")
        or _with_array_index(env.text("LSB_JOBID"), env.text("LSB_JOBINDEX"))
        or env.text("SLURM_JOB_ID")
    )


def job_names(env: Variables) -> list[str]:
    """All that a user may call this job, Slurm's included. The usual name comes first."""
    job, array, task = scheduler_job(env), env.text("SLURM_ARRAY_JOB_ID"), env.text("SLURM_ARRAY_TASK_ID")
    if job is None:
        return []
    step = env.text("SLURM_STEP_ID")
    names = [array and task and f"{array}_{task}", job, array, step and f"{job}.{step}", job.partition(".")[0]]
    return [*dict.fromkeys(filter(None, names))]


def _with_array_index(job: str | None, index: str | None) -> str | None:
    return f"{job}.{index}" if job and index else job


def unused_allocation(env: Variables) -> str | None:
    """What to tell a job script that runs once, if it was given several hosts."""
    if scheduler_job(env) and len(hosts := scheduler_hosts(env)) > 1:
        return (
            f"this job has {len(hosts)} hosts, but no launcher started this process, so it runs alone. "
            "To use them, put `mpiexec` before the command."
        )
    return None


# Which attempt of its launch a process belongs to. Slurm requeues a job, and torchrun or `rankwise run` restarts it.

Attempt = Mapping[str, tuple[str, int]]
"""For each of them: what identifies the launch, and how often it has been started again."""


def attempt_of(env: Mapping[str, str]) -> Attempt:
    job = f"{env.get('SLURM_CLUSTER_NAME', '')}/{env.get('SLURM_JOB_ID', '')}"
    # Two launches may have one run id, but each torchrun has a folder of its own.
    agent = env.get("TORCHELASTIC_RUN_ID", "") + env.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
    return {
        "slurm": (job, _count(env, "SLURM_RESTART_COUNT")),
        "torchrun": (f"{job}/{agent}", _count(env, "TORCHELASTIC_RESTART_COUNT")),
        "rankwise": (f"{job}/{env.get('TORCHELASTIC_RUN_ID', '')}", _count(env, RESTART_COUNT)),
    }


def follows(later: Attempt, earlier: Attempt) -> bool:
    """Whether both are attempts of one launch, and in this order."""
    return any(
        later[kind][0] == name and later[kind][1] > count for kind, (name, count) in earlier.items() if kind in later
    )


def _count(env: Mapping[str, str], name: str) -> int:
    return int(env[name]) if env.get(name, "").isdecimal() else 0
