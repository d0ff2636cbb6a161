"""Which launcher started this process."""

from collections.abc import Mapping
from dataclasses import replace

from rankwise.errors import LaunchError
from rankwise.launchers import leftovers, registry, schedulers, slurm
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
    chosen = leftovers.chosen_launcher(env)
    if "RANK" in Variables(env) and "TORCHELASTIC_RUN_ID" not in Variables(env):
        outer = next((claim for claim in registry.claims(env) if claim.launcher != "env"), None)
        placement = leftovers.reconcile(env, outer, is_spawned=is_spawned)
    elif found := next(filter(None, (each.place(Variables(env)) for each in registry.LAUNCHERS)), None):
        placement = found
    else:
        return _alone(Variables(env))
    if placement.launcher == "torchrun" and placement.node_count == 1 and placement.rank == 0:
        placement = leftovers.with_notice_of_separate_jobs(placement, registry.task_claim(env), Variables(env))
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
        raise LaunchError(f"{leftovers.conflict_of_sizes(size, placement)} Unset it, or start one process per rank.")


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
