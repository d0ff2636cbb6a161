"""Slurm: a task of an srun step is a rank; anything else in an allocation is one process."""

import os
import re
import signal

from rankwise.errors import LaunchError, RankwiseError
from rankwise.launchers.hostlist import expand_hostlist
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables, host_name
from rankwise.messages import summarize

_LAST_ORDINARY_STEP = 0xFFFFFFF0  # Above it, or negative: the batch script and interactive shells.


def slurm(env: Variables) -> Placement | None:
    if (step := step_of(env)) is None:
        return None
    hosts = env.parse("SLURM_STEP_NODELIST", expand_hostlist)
    node, local_rank = env.number("SLURM_NODEID"), env.number("SLURM_LOCALID")
    # At sites where a node's fast or reachable name is its Slurm name and a suffix.
    suffix = env.parse("RANKWISE_HOST_SUFFIX", host_name) or ""
    # Rank 0 can be on any host, but the first task of the first host is where everyone can find it.
    knows_first_task = hosts and None not in (node, local_rank)
    return env.place(
        "slurm",
        **env.ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        local_rank=local_rank,
        local_size=env.parse("SLURM_STEP_TASKS_PER_NODE", lambda counts: _tasks_on(node, counts)),
        node_rank=node,
        node_count=len(set(hosts)) if hosts else env.number("SLURM_STEP_NUM_NODES"),
        host=hosts[0] + suffix if hosts else None,
        opens_store=(node == local_rank == 0) if knows_first_task else None,
        job_id=f"slurm-{env.text('SLURM_JOB_ID')}.{step}",
    )


def step_of(env: Variables) -> int | None:
    """The number of the srun step that this process is in."""
    if "SLURM_STEP_NUM_TASKS" not in env:
        return None
    step = env.parse("SLURM_STEP_ID" if "SLURM_STEP_ID" in env else "SLURM_STEPID", int)
    if step is None or not 0 <= step <= _LAST_ORDINARY_STEP:
        return None
    hosts = env.parse("SLURM_STEP_NODELIST", expand_hostlist)
    return None if hosts and _inherited_from_another_job(env, hosts) else step


def first_node(step: Placement) -> str | None:
    """The one on which the ranks meet, whatever MASTER_ADDR says."""
    hosts = Variables(step.variables).parse("SLURM_STEP_NODELIST", expand_hostlist)
    return hosts[0] if hosts and step.launcher == "slurm" and step.opens_store is not None else None


def leaves_nodes(env: Variables, step: Placement) -> bool:
    """Whether the job has nodes on which another step may run."""
    job_hosts = env.parse("SLURM_JOB_NODELIST", expand_hostlist) or []
    return "SLURM_HET_SIZE" in env or len(set(job_hosts)) > (step.node_count or 0)


def _inherited_from_another_job(env: Variables, step_hosts: list[str]) -> bool:
    """sbatch passes on the SLURM_STEP_* variables of the step that called it."""
    if "SLURM_HET_SIZE" in env or env.number("SLURM_PROCID") != 0:
        return False
    job_hosts = env.parse("SLURM_JOB_NODELIST", expand_hostlist)
    return job_hosts is not None and not set(step_hosts) <= set(job_hosts)


def _tasks_on(node: int | None, counts: str) -> int | None:
    """One node's entry in a list such as 2(x3),1, which stands for 2,2,2,1."""
    if node is None:
        return None
    nodes = 0
    for item in counts.split(","):
        match = re.fullmatch(r"([0-9]+)(?:\(x([0-9]+)\))?", item)
        if match is None:
            raise ValueError("it is not a list of task counts")
        nodes += int(match[2] or 1)
        if node < nodes:
            return int(match[1])
    raise ValueError(f"it has no entry for SLURM_NODEID={node}")


def unused_allocation(env: Variables) -> str | None:
    """What to tell a process that is no task, if its allocation was made for several."""
    if env.number("SLURM_PROCID"):
        raise LaunchError(
            f"SLURM_PROCID={env.text('SLURM_PROCID')} is set, but SLURM_STEP_ID and SLURM_STEP_NUM_TASKS do "
            "not describe a step. If a container or a wrapper filters the environment, pass on SLURM_*."
        )
    for name in ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_JOB_NUM_NODES"):
        if env.text(name) not in (None, "1"):
            return (
                f"this Slurm allocation has {name}={env.text(name)}, but this process is not one of srun's "
                "tasks, so it runs alone. To use the allocation, put `srun` before the command."
            )
    return None


# Calling Slurm's controller


def scontrol(*arguments: str, limit: float) -> str:
    """Returns its output, in which times are seconds since 1970."""
    import subprocess  # Few jobs come here, and a query such as `rank()` should load little.

    # Slurm signals every process of the job, also when it requeues. scontrol inherits this mask, and so survives.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
    try:
        done = subprocess.run(
            ["scontrol", "--", *arguments],
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=limit,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RankwiseError(f"scontrol cannot be run ({summarize(error)})") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise RankwiseError(f"`scontrol {' '.join(arguments)}` has failed ({done.stderr.strip()})")
    return done.stdout
