"""PBS, LSF and Grid Engine: they start no ranks, but supply hosts and a job id to the MPI inside them."""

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
