"""Which launcher has started a process, by its variables alone. Pure."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rankwise.errors import LaunchError
from rankwise.launchers import registry, schedulers, slurm, torchrun
from rankwise.launchers.placement import Placement, on_one_host
from rankwise.launchers.variables import Variables, host_name, port_number

ALONE = Placement(launcher="none", rank=0, world_size=1, local_rank=0, local_size=1, node_rank=0, node_count=1)


def detect(env: Mapping[str, str]) -> Placement:
    """Work out a process's place in its job from environment variables. It reads nothing else, and needs no job.

    If launchers are nested, as torchrun is inside srun, all values come from the innermost one.

    Args:
        env: The variables, such as `os.environ`.

    Returns:
        The placement. If no launcher has set variables, it is rank 0 of 1, with the launcher "none".

    Raises:
        LaunchError: If a value is malformed, if values contradict each other, or if only one of a pair is set.

    >>> placement = detect({"RANK": "3", "WORLD_SIZE": "4"})
    >>> placement.rank, placement.world_size, placement.local_rank
    (3, 4, None)
    """
    return place(env, is_spawned=False)


def place(env: Mapping[str, str], *, is_spawned: bool) -> Placement:
    """`detect`, for a process of which it is known whether multiprocessing has started it."""
    chosen = chosen_launcher(env)
    if "RANK" in Variables(env) and "TORCHELASTIC_RUN_ID" not in Variables(env):
        outer = next((claim for claim in registry.claims(env) if claim.launcher != "env"), None)
        placement = reconcile(env, outer, is_spawned=is_spawned)
    elif found := next(filter(None, (each.place(Variables(env)) for each in registry.LAUNCHERS)), None):
        placement = found
    else:
        return _alone(Variables(env))
    if placement.launcher == "torchrun" and placement.node_count == 1 and placement.rank == 0:
        placement = with_notice_of_separate_jobs(placement, registry.task_claim(env), Variables(env))
    if chosen != placement.launcher:
        _check_exported_size(placement, Variables(env))
    placement = _with_explicit_address(placement, Variables(env))
    return _as_one_node(placement) if on_one_host(placement) else placement


def _as_one_node(placement: Placement) -> Placement:
    """Fill in what follows if all ranks share a host."""
    local_rank = placement.rank if placement.local_rank is None else placement.local_rank
    return replace(placement, local_rank=local_rank, local_size=placement.world_size, node_rank=0, node_count=1)


def _check_exported_size(placement: Placement, env: Variables) -> None:
    size = env.number("WORLD_SIZE")
    if size is not None and size != placement.world_size:
        raise LaunchError(f"{conflict_of_sizes(size, placement)} Unset it, or start one process per rank.")


def _with_explicit_address(placement: Placement, env: Variables) -> Placement:
    if placement.world_size == 1:
        return placement
    host, port = env.parse("MASTER_ADDR", host_name), env.parse("MASTER_PORT", port_number)
    return replace(
        placement,
        host=host or placement.host,
        port=port or placement.port,
        variables={**placement.variables, **env.read},
    )


def _alone(env: Variables) -> Placement:
    # A size with no rank would make each of several processes a silent rank 0. Only Slurm's outlives its step.
    for size, rank in ((each.size_variable, each.rank_variable) for each in registry.LAUNCHERS if each.kind != "slurm"):
        if size and env.number(size) not in (None, 1):
            raise LaunchError(f"{size}={env.text(size)} is set, but {rank} is not. Set both, or neither.")
    if env.number("PMIX_RANK"):
        raise LaunchError(
            f"PMIX_RANK={env.text('PMIX_RANK')} is set, but nothing gives the number of ranks. "
            "Set RANK and WORLD_SIZE for each process."
        )
    notice = slurm.unused_allocation(env) or schedulers.unused_allocation(env)
    if notice is None:
        for name, harmless in (("WORLD_SIZE", 1), ("LOCAL_RANK", 0)):
            if env.number(name) not in (None, harmless):
                raise LaunchError(f"{name}={env.text(name)} is set, but RANK is not. Set both, or neither.")
    return replace(ALONE, variables=env.read, notice=notice)


# RANK and WORLD_SIZE beside the variables of a launcher that starts tasks
#
# They may be copies of the launcher's, leftovers in a job script, or those of workers that a task has started itself.
# If their size is the launcher's, the launcher counts. If it is larger, they count. If it is smaller, that is an error.
# RANKWISE_LAUNCHER overrides this, and a child from multiprocessing goes by its own variables.

LAUNCHER_VARIABLE = "RANKWISE_LAUNCHER"
_DELETE = "Delete the lines that set RANK and WORLD_SIZE from the job script: rankwise needs neither."
OWN_RANKS_ADVICE = f"If the job starts these ranks by its own means, set {LAUNCHER_VARIABLE}=env instead."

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

    return Variables(env).parse(LAUNCHER_VARIABLE, known)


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
        return Doubt(f"{text} Put `srun` before the command. {_DELETE} {OWN_RANKS_ADVICE}", 0, _SECONDS_OF_DOUBT)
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
    return f"{conflict_of_sizes(size, outer)} {_DELETE} {OWN_RANKS_ADVICE}"


def _are_meant(env: Mapping[str, str], *, is_spawned: bool) -> bool:
    """Whether RANK and WORLD_SIZE are known to be this process's own. CROSS_RANK is deepspeed's."""
    return is_spawned or "CROSS_RANK" in Variables(env) or chosen_launcher(env) == "env"


def _as_a_task(env: Variables, outer: Placement, *, is_chosen: bool) -> Placement | None:
    """None if the variables may be those of another job than the launcher's."""
    rank, size = env.number("RANK"), env.number("WORLD_SIZE") or outer.world_size
    if size == outer.world_size or is_chosen:
        # The launcher's ranks are sure to be right. Only the roll call can tell whether the user's are too, reordered.
        notice = f"RANK={rank} is set, but {registry.named(outer.launcher).rank_variable}={outer.rank}. {_DELETE}"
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
