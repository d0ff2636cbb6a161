"""The launchers that rankwise knows. A new one is a function that reads its variables, and an entry here."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from rankwise.errors import LaunchError
from rankwise.launchers import mpi, platforms, schedulers, slurm, torchrun
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables


@dataclass(frozen=True)
class Launcher:
    name: str
    place: Callable[[Variables], Placement | None]
    """Returns None unless its variables are present."""
    kind: Literal["torch", "slurm", "mpi", "other"] = "other"
    rank_variable: str = ""
    size_variable: str = ""
    prefixes: tuple[str, ...] = ()
    """Of the variables from which other libraries take a rank. `spawn` hides these from its ranks."""
    speaks_pmi: bool = False
    is_private: bool = False
    """Whether its jobs run in a network of the user's own, and so need no key."""
    how_to_give_address: str = "Set MASTER_ADDR=<rank 0's host> for every rank."

    @property
    def starts_tasks(self) -> bool:
        """Whether it starts a job script's command once for each rank."""
        return self.kind in ("slurm", "mpi")


# Launchers nest and children inherit every variable, so the one that can run inside the others comes first.
LAUNCHERS = (
    Launcher("torchrun", torchrun.torchrun, "torch", prefixes=("TORCHELASTIC_",)),
    Launcher("env", torchrun.bare, "torch", prefixes=("MASTER_", "CROSS_")),
    Launcher("submitit", platforms.submitit),
    Launcher(
        "jsrun",
        mpi.jsrun,
        "mpi",
        "JSM_NAMESPACE_RANK",
        "JSM_NAMESPACE_SIZE",
        how_to_give_address="Add `-E MASTER_ADDR=<rank 0's host>` to jsrun.",
    ),
    Launcher(
        "openmpi",
        mpi.open_mpi,
        "mpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("OMPI_COMM_WORLD_",),
        how_to_give_address="Add `-x MASTER_ADDR=<rank 0's host>` to mpirun.",
    ),
    Launcher(
        "mpich",
        mpi.hydra,
        "mpi",
        "PMI_RANK",
        "PMI_SIZE",
        ("MPI_LOCAL",),
        speaks_pmi=True,
        how_to_give_address="Add `-genv MASTER_ADDR <rank 0's host>` to mpiexec.",
    ),
    Launcher("mvapich", mpi.mvapich, "mpi", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ("MV2_COMM_WORLD_",)),
    Launcher(
        "flux",
        mpi.flux,
        "mpi",
        "FLUX_TASK_RANK",
        "FLUX_JOB_SIZE",
        speaks_pmi=True,
        how_to_give_address="Add `--env=MASTER_ADDR=<rank 0's host>` to flux run.",
    ),
    Launcher("slurm", slurm.slurm, "slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    # These two come after Slurm, whose MPI plugins set PALS_* and PMI_* too.
    Launcher(
        "pals",
        mpi.pals,
        "mpi",
        "PALS_RANKID",
        "PMI_SIZE",
        how_to_give_address="Add `--env MASTER_ADDR=<rank 0's host>` to mpiexec.",
    ),
    Launcher("pmi", mpi.other_pmi, "mpi", "PMI_RANK", "PMI_SIZE", ("PMI_",)),
    Launcher("kubeflow", platforms.kubeflow, prefixes=("PET_",)),
    Launcher("sagemaker", platforms.sagemaker, is_private=True),
    Launcher("vertex", platforms.vertex, is_private=True),
    Launcher(
        "aws-batch",
        platforms.aws_batch,
        "other",
        "AWS_BATCH_JOB_NODE_INDEX",
        "AWS_BATCH_JOB_NUM_NODES",
        is_private=True,
    ),
    Launcher("skypilot", platforms.skypilot, is_private=True),
)


def named(name: str) -> Launcher:
    """Any name will do, as a Placement may be the user's own."""
    return next((each for each in LAUNCHERS if each.name == name), Launcher(name, lambda env: None))


def claims(env: Mapping[str, str]) -> list[Placement]:
    """What each launcher whose variables are present would say, innermost first."""
    found = []
    for launcher in LAUNCHERS:
        with contextlib.suppress(LaunchError):  # Only the winner's variables have to make sense.
            found.append(launcher.place(Variables(env)))
    return [placement for placement in found if placement is not None]


def task_claim(env: Mapping[str, str]) -> Placement | None:
    """What the innermost launcher that starts tasks, such as srun or mpirun, would say."""
    return next((claim for claim in claims(env) if named(claim.launcher).starts_tasks), None)


def own_variables(env: Mapping[str, str]) -> list[dict[str, str]]:
    """For each launcher whose variables are present, those that are its own. torch's are not among them."""
    found = []
    for launcher in (each for each in LAUNCHERS if each.kind != "torch"):
        variables = Variables(env)
        with contextlib.suppress(LaunchError):
            if launcher.place(variables) is None:
                continue
        shared = ("RANKWISE_", "WORLD_SIZE", *(() if launcher.kind == "slurm" else schedulers.PREFIXES))
        found.append({name: value for name, value in variables.read.items() if not name.startswith(shared)})
    return found
