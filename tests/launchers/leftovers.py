"""Job scripts with leftovers of an old `distributed.py`, for four ranks on two nodes."""

import json
from pathlib import Path
from typing import NamedTuple

HOSTS = ["gpu-a01", "gpu-a02"]
LAUNCHES = {
    "srun": "sbatch_srun",
    "srun torchrun": "srun_torchrun",
    "srun rankwise run": "srun_torchrun",
    "mpirun": "openmpi_in_sbatch",
}
"""With the capture that has their variables."""
# Exported once in the batch script, stale values, and what mirrors it in a task under Slurm and under Open MPI.
VALUES = {
    "RANK": ("0", ["3", "7"], "$SLURM_PROCID", "$OMPI_COMM_WORLD_RANK"),
    "WORLD_SIZE": ("4", ["2", "8"], "$SLURM_NTASKS", "$OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("0", ["3"], "$SLURM_LOCALID", "$OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("2", ["1", "8"], "2", "$OMPI_COMM_WORLD_LOCAL_SIZE"),
    "NODE_RANK": ("0", ["5"], "$SLURM_NODEID", "$((OMPI_COMM_WORLD_RANK / 2))"),
    "MASTER_ADDR": (HOSTS[0], ["localhost", "login"], "$(hostname)", "$(hostname)"),
}
_FROM_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


class Mode(str):
    """How a variable is set. `value` is its text, unless it is mirrored."""

    value = None


class Task(NamedTuple):
    rank: int
    host: str
    env: dict


def leftovers_of(rng):
    chosen = {}
    for name, (once, stale, _, _) in VALUES.items():
        if mode := rng.choice(["once", "mirrored", "stale", None]):
            chosen[name] = Mode(mode)
            chosen[name].value = {"once": once, "stale": rng.choice(stale)}.get(mode)
    return chosen


def tasks_of(launch, chosen):
    """The processes that call `init`; under `rankwise run`, the one of each node."""
    capture = json.loads(Path(__file__).with_name("captures").joinpath(f"{LAUNCHES[launch]}.json").read_text())
    tasks = []
    for each in sorted(capture["ranks"], key=lambda each: each["expected"]["rank"]):
        rank, local_rank, host = each["expected"]["rank"], each["expected"]["local_rank"], each["hostname"]
        own, size = each["env"], 4
        if launch == "srun rankwise run":
            if local_rank:
                continue
            rank, size = rank // 2, 2
            own = {name: value for name, value in own.items() if not name.startswith(_FROM_TORCHRUN)}
        mirrored = dict(zip(VALUES, (rank, size, local_rank, 2, HOSTS.index(host), host), strict=True))
        tasks.append(Task(rank, host, {name: mode.value or str(mirrored[name]) for name, mode in chosen.items()} | own))
    return tasks


def exports_of(launch, chosen):
    """The same as shell code: for the batch script, and for each task."""
    mirror = 3 if launch == "mpirun" else 2
    once = [f"export {name}={mode.value}" for name, mode in chosen.items() if mode.value]
    return "\n".join(once), "\n".join(
        f"export {name}={VALUES[name][mirror]}" for name in chosen if not chosen[name].value
    )
