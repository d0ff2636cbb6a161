"""RANK and WORLD_SIZE beside the variables of a launcher that starts tasks. Pure.

They may be copies of the launcher's, leftovers in a job script, or those of workers that a task has started itself.
If their size is the launcher's, the launcher counts. If it is larger, they count. If it is smaller, that is an error.
RANKWISE_LAUNCHER overrides this, and a child from multiprocessing goes by its own variables.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rankwise.errors import LaunchError
from rankwise.launchers import registry, slurm, torchrun
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables

CHOICE = "RANKWISE_LAUNCHER"
DELETE = "Delete the lines that set RANK and WORLD_SIZE from the job script: rankwise needs neither."
IF_MEANT = f"If the job starts these ranks by its own means, set {CHOICE}=env instead."

_SECONDS_OF_DOUBT = 40.0


class Doubt(NamedTuple):
    """The variables describe more ranks than the launcher has started, so the others may never come."""

    text: str
    task_rank: int
    seconds: float
    """How long to wait for a sign that something starts the others."""


def chosen_launcher(env: Mapping[str, str]) -> str | None:
    def known(text: str) -> str:
        names = ["env", *(each.name for each in registry.LAUNCHERS if each.starts_tasks)]
        if text.lower() not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        return text.lower()

    return Variables(env).parse(CHOICE, known)


def reconcile(env: Mapping[str, str], outer: Placement | None, *, is_spawned: bool) -> Placement:
    """The placement of a process that has RANK, and no torchrun. `outer` is what another launcher says of it."""
    task = outer if outer and registry.named(outer.launcher).starts_tasks else None
    is_doubted = task is not None and task.world_size > 1 and not _are_meant(env, is_spawned=is_spawned)
    is_chosen = task is not None and chosen_launcher(env) == task.launcher
    if task and (is_chosen or is_doubted) and (found := _as_a_task(Variables(env), task, is_chosen=is_chosen)):
        return found
    try:
        bare = torchrun.bare(Variables(env))
    except LaunchError as error:
        if task and is_doubted:
            raise LaunchError(f"{_advice(Variables(env).number('WORLD_SIZE') or 1, task)}\n{error}") from None
        raise
    assert bare is not None
    return bare if outer is None else _inside(bare, outer, Variables(env))


def doubt_about(placement: Placement, env: Mapping[str, str], *, is_spawned: bool, task_had_rank: bool) -> Doubt | None:
    """`task_had_rank` says that this RANK was set before the launcher ran, and so not for a worker."""
    rank, size, outer = placement.rank, placement.world_size, registry.task_claim(env)
    if placement.launcher != "env" or size == 1 or _are_meant(env, is_spawned=is_spawned):
        return None
    if outer is None and (rank, env.get("SLURM_PROCID"), env.get("SLURM_NTASKS")) == (0, "0", str(size)):
        text = (
            f"RANK=0 and WORLD_SIZE={size} are set, as is SLURM_NTASKS={size}, but srun has not started this process."
        )
        return Doubt(f"{text} Put `srun` before the command. {DELETE} {IF_MEANT}", 0, _SECONDS_OF_DOUBT)
    if outer is None or outer.world_size >= size:
        return None
    # Those who may have to wait long: ranks of several steps, and a later task's workers, which wait for another host.
    may_span_steps = outer.world_size == 1 or (outer.launcher == "slurm" and slurm.leaves_nodes(Variables(env), outer))
    may_be_a_later_worker = 0 < outer.rank == rank * outer.world_size // size and not task_had_rank
    seconds = math.inf if may_span_steps or may_be_a_later_worker else _SECONDS_OF_DOUBT
    return Doubt(_advice(size, outer), outer.rank, seconds)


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
    return None if is_task_with_rank(placement) else placement.notice


def is_task_with_rank(placement: Placement) -> bool:
    """Whether the launcher's rank counts, though RANK is set."""
    return registry.named(placement.launcher).starts_tasks and "RANK" in placement.variables


def conflict_of_sizes(size: int, outer: Placement) -> str:
    launcher = registry.named(outer.launcher)
    source = f" ({launcher.size_variable}={outer.world_size})" if launcher.starts_tasks else ""
    return f"WORLD_SIZE={size} is set, but {outer.launcher} started {outer.world_size} process(es){source}."


def _advice(size: int, outer: Placement) -> str:
    return f"{conflict_of_sizes(size, outer)} {DELETE} {IF_MEANT}"


def _are_meant(env: Mapping[str, str], *, is_spawned: bool) -> bool:
    """Whether RANK and WORLD_SIZE are known to be this process's own. CROSS_RANK is deepspeed's."""
    return is_spawned or "CROSS_RANK" in Variables(env) or chosen_launcher(env) == "env"


def _as_a_task(env: Variables, outer: Placement, *, is_chosen: bool) -> Placement | None:
    """None if the variables may be those of another job than the launcher's."""
    rank, size = env.number("RANK"), env.number("WORLD_SIZE") or outer.world_size
    if size == outer.world_size or is_chosen:
        # The launcher's ranks are sure to be right. Only the roll call can tell whether the user's are too, reordered.
        notice = f"RANK={rank} is set, but {registry.named(outer.launcher).rank_variable}={outer.rank}. {DELETE}"
        return replace(outer, variables={**outer.variables, **env.read}, notice=notice if rank != outer.rank else None)
    if size < outer.world_size and (rank, size) != (0, 1):  # Some of the tasks would form a job, and train.
        raise LaunchError(_advice(size, outer))
    return None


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
