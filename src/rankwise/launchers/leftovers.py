"""RANK and WORLD_SIZE beside the variables of a launcher that starts tasks. Pure.

They may be copies of the launcher's, leftovers in a job script, or those of workers that a task has started itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from rankwise.errors import LaunchError
from rankwise.launchers import slurm, torchrun
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables

Origin = Literal["task", "spawned", "unknown"]
"""Who has started a process.

"task": the launcher, and the task has no other worker. "spawned": a program in the task that starts several workers.
"""


class Evidence(NamedTuple):
    """What may be known of a process beside its variables. Each is asked only when it matters."""

    origin: Callable[[str], Origin] = lambda rank_variable: "unknown"
    has_other_steps: Callable[[], bool] = lambda: False
    """Whether its Slurm job runs more steps than this one."""


class TaskVariables(NamedTuple):
    """The names of the variables in which a launcher gives each task its rank and the job's size."""

    rank: str
    size: str


TASK_VARIABLES = {
    "slurm": TaskVariables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "openmpi": TaskVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "mpich": TaskVariables("PMI_RANK", "PMI_SIZE"),
    "pmi": TaskVariables("PMI_RANK", "PMI_SIZE"),
    "mvapich": TaskVariables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    "pals": TaskVariables("PALS_RANKID", "PMI_SIZE"),
    "jsrun": TaskVariables("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    "flux": TaskVariables("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
}
DELETE = "Delete the lines that set RANK and WORLD_SIZE from the job script: rankwise needs neither."


def reconcile(env: Mapping[str, str], outer: Placement | None, evidence: Evidence) -> Placement:
    """The placement of a process that has RANK, and no torchrun. `outer` is what another launcher says of it."""
    if outer is None:
        _refuse_a_batch_script_without_srun(Variables(env), evidence)
    elif outer.launcher in TASK_VARIABLES and outer.world_size > 1 and "CROSS_RANK" not in Variables(env):
        origin = evidence.origin(TASK_VARIABLES[outer.launcher].rank)
        if origin != "spawned" and (task := _as_a_task(Variables(env), outer, origin, evidence)):
            return task
    bare = torchrun.bare(Variables(env))
    assert bare is not None
    return bare if outer is None else _inside(bare, outer, Variables(env))


def with_notice_of_separate_jobs(placement: Placement, outer: Placement | None, env: Variables) -> Placement:
    """For rank 0 of a torchrun on one node, whose `--standalone` is often left from a script for one node."""
    if outer is None and env.text("ENVIRONMENT") == "BATCH" and (nodes := env.number("SLURM_JOB_NUM_NODES") or 1) > 1:
        notice = (
            f"this Slurm job has {nodes} nodes, but its torchrun runs on one. Use `srun rankwise run` in its place."
        )
        return replace(placement, notice=notice)
    if outer is None or outer.world_size == 1:
        return placement
    notice = (
        f"{outer.launcher} started {outer.world_size} processes, but each has a torchrun for one node, so they are "
        "separate jobs. To form one, use `rankwise run` in the place of torchrun."
    )
    return replace(placement, notice=notice)


def notice_before_meeting(placement: Placement) -> str | None:
    """None for a RANK that differs from the launcher's: rank 0 reports that once, when all ranks have met."""
    return None if placement.launcher in TASK_VARIABLES and "RANK" in placement.variables else placement.notice


def conflict_of_sizes(size: int, outer: Placement) -> str:
    names = TASK_VARIABLES.get(outer.launcher)
    source = f" ({names.size}={outer.world_size})" if names else ""
    return f"WORLD_SIZE={size} is set, but {outer.launcher} started {outer.world_size} process(es){source}."


def _as_a_task(env: Variables, outer: Placement, origin: Origin, evidence: Evidence) -> Placement | None:
    """None if the variables may be those of another job than the launcher's."""
    rank_variable, size_variable = TASK_VARIABLES[outer.launcher]
    rank, size = env.number("RANK"), env.number("WORLD_SIZE") or outer.world_size
    if size == outer.world_size:
        # Each task has one process, so the launcher's ranks are sure to be right. Only the roll call can tell whether
        # the user's are too, in another order.
        notice = f"RANK={rank} is set, but {rank_variable}={outer.rank}. {DELETE}" if rank != outer.rank else None
        return replace(outer, variables={**outer.variables, **env.read}, notice=notice)
    if origin != "task" or (rank, size) == (0, 1):
        return None
    may_span_steps = size > outer.world_size and outer.launcher == "slurm"
    if may_span_steps and (slurm.leaves_nodes(env, outer) or evidence.has_other_steps()):
        return None
    raise LaunchError(
        f"{conflict_of_sizes(size, outer)} {DELETE} If these processes are meant to form other jobs than "
        f"{outer.launcher}'s, unset {size_variable} inside each task."
    )


def _inside(bare: Placement, outer: Placement, env: Variables) -> Placement:
    """The placement of a process whose own RANK and WORLD_SIZE (`bare`) count, inside a task of `outer`."""
    if outer.world_size == bare.world_size:
        is_copied = outer.rank == bare.rank and "MASTER_ADDR" not in env
        return outer if is_copied else replace(bare, job_id=outer.job_id)
    if bare.world_size == 1:
        notice = (
            f"{outer.launcher} started {outer.world_size} processes, but RANK=0 and WORLD_SIZE=1 are set, "
            "so each runs alone. Unset them to form one job."
        )
        return replace(bare, notice=notice)
    return bare


def _refuse_a_batch_script_without_srun(env: Variables, evidence: Evidence) -> None:
    size = env.text("WORLD_SIZE")
    is_copied = size not in (None, "1") and (env.text("SLURM_PROCID"), env.text("SLURM_NTASKS")) == ("0", size)
    if is_copied and env.text("RANK") == "0" and evidence.origin("SLURM_PROCID") == "task":
        raise LaunchError(
            f"RANK=0 and WORLD_SIZE={size} are set, as is SLURM_NTASKS={size}, but the batch script has started only "
            f"this one process. Start it with `srun python ...`. {DELETE}"
        )
