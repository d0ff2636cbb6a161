"""Which launcher started this process."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from rankwise.errors import LaunchError
from rankwise.launchers import leftovers, mpi, platforms, schedulers, slurm, submitit, torchrun
from rankwise.launchers.placement import Placement, on_one_host
from rankwise.launchers.variables import Variables, host_name, port_number

Launcher = Callable[[Variables], Placement | None]

# Launchers nest and children inherit every variable, so the one that can run inside the others comes first.
LAUNCHERS: tuple[Launcher, ...] = (
    torchrun.torchrun,
    torchrun.bare,
    submitit.submitit,
    mpi.jsrun,
    mpi.open_mpi,
    mpi.hydra,
    mpi.mvapich,
    mpi.flux,
    slurm.slurm,
    mpi.pals,  # After Slurm, whose MPI plugins set PALS_* and PMI_* too.
    mpi.other_pmi,
    platforms.kubeflow,
    platforms.sagemaker,
    platforms.vertex,
    platforms.aws_batch,
    platforms.skypilot,
)

ALONE = Placement(launcher="none", rank=0, world_size=1, local_rank=0, local_size=1, node_rank=0, node_count=1)

# Where no launcher gave a rank, these would make each of several processes a silent rank 0.
_SIZES_AND_THEIR_RANKS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_SIZE": "JSM_NAMESPACE_RANK",
    "AWS_BATCH_JOB_NUM_NODES": "AWS_BATCH_JOB_NODE_INDEX",
}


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
    return place(env, leftovers.Evidence())


def place(env: Mapping[str, str], evidence: leftovers.Evidence) -> Placement:
    """`detect`, for a process of which more may be known than its variables."""
    if "RANK" in Variables(env) and "TORCHELASTIC_RUN_ID" not in Variables(env):
        outer = next((claim for claim in claims(env) if claim.launcher != "env"), None)
        placement = leftovers.reconcile(env, outer, evidence)
    elif found := _innermost(env, LAUNCHERS):
        placement = found
    else:
        return _alone(Variables(env))
    if placement.launcher == "torchrun" and placement.node_count == 1 and placement.rank == 0:
        placement = leftovers.with_notice_of_separate_jobs(placement, task_claim(env), Variables(env))
    _check_exported_size(placement, Variables(env))
    placement = _with_explicit_address(placement, Variables(env))
    return _as_one_node(placement) if on_one_host(placement) else placement


def _as_one_node(placement: Placement) -> Placement:
    """Fill in what follows if all ranks share a host."""
    local_rank = placement.rank if placement.local_rank is None else placement.local_rank
    return replace(placement, local_rank=local_rank, local_size=placement.world_size, node_rank=0, node_count=1)


def claims(env: Mapping[str, str]) -> list[Placement]:
    """What each launcher whose variables are present would say, innermost first."""
    found = []
    for launcher in LAUNCHERS:
        with contextlib.suppress(LaunchError):  # Only the winner's variables have to make sense.
            found.append(launcher(Variables(env)))
    return [placement for placement in found if placement is not None]


def task_claim(env: Mapping[str, str]) -> Placement | None:
    """What the innermost launcher that starts tasks, such as srun or mpirun, would say."""
    return next((claim for claim in claims(env) if claim.launcher in leftovers.TASK_VARIABLES), None)


def task_variables(env: Mapping[str, str]) -> list[list[str]]:
    """For each launcher whose variables are present, those that are its own. torch's are not among them."""
    found = []
    for launcher in LAUNCHERS:
        if launcher in (torchrun.torchrun, torchrun.bare):
            continue
        variables = Variables(env)
        with contextlib.suppress(LaunchError):
            if launcher(variables) is None:
                continue
        shared: tuple[str, ...] = ("RANKWISE_", "WORLD_SIZE")
        if launcher is not slurm.slurm:
            shared += schedulers.PREFIXES
        found.append([name for name in variables.read if not name.startswith(shared)])
    return found


def _innermost(env: Mapping[str, str], launchers: Iterable[Launcher]) -> Placement | None:
    return next(filter(None, (launcher(Variables(env)) for launcher in launchers)), None)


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
    for size, rank in _SIZES_AND_THEIR_RANKS.items():
        if env.number(size) not in (None, 1):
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
