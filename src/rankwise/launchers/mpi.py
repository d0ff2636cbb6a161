"""MPI launchers and their relatives. None of them names rank 0's host, though the scheduler around may."""

from rankwise.errors import LaunchError
from rankwise.launchers.placement import Placement
from rankwise.launchers.schedulers import first_host, scheduler_hosts, scheduler_job
from rankwise.launchers.variables import Variables, host_and_port, host_name


def open_mpi(env: Variables) -> Placement | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    # Such as 10.0.0.4:6000. The port is Azure's own.
    azure_host, _ = env.parse("AZ_BATCH_MASTER_NODE", host_and_port) or (None, None)
    return env.place(
        "openmpi",
        **env.ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        local_rank=env.number("OMPI_COMM_WORLD_LOCAL_RANK"),
        local_size=env.number("OMPI_COMM_WORLD_LOCAL_SIZE"),
        host=azure_host or env.parse("AZ_BATCHAI_MPI_MASTER_NODE", host_name) or first_host(env),
        job_id=env.text("PMIX_NAMESPACE") or env.text("OMPI_MCA_ess_base_jobid") or scheduler_job(env),
    )


def hydra(env: Variables) -> Placement | None:
    """The mpiexec of MPICH and Intel MPI."""
    if "MPI_LOCALRANKID" not in env or _is_not_hydras_task(env):
        return None
    if "PMI_PORT" in env and "PMI_RANK" not in env:
        raise LaunchError(
            f"PMI_PORT={env.text('PMI_PORT')} is set, but mpiexec has given no rank. Run mpiexec without -pmi-port."
        )
    env.text("MPI_LOCALRANKID")  # So that an error about PMI_RANK shows why it was expected.
    return _pmi(env, "mpich")


def _is_not_hydras_task(env: Variables) -> bool:
    """Scripts under PALS export MPI_LOCALRANKID for Intel's libraries, and Flux's tasks inherit it from an mpiexec."""
    if "PALS_RANKID" in env and "MPI_LOCALNRANKS" not in env:
        return True
    return "FLUX_TASK_RANK" in env and env.text("PMI_SIZE") in (None, env.text("FLUX_JOB_SIZE"))


def other_pmi(env: Variables) -> Placement | None:
    return _pmi(env, "pmi") if "PMI_RANK" in env else None


def _pmi(env: Variables, launcher: str) -> Placement:
    return env.place(
        launcher,
        **env.ranks("PMI_RANK", "PMI_SIZE"),
        local_rank=env.number("MPI_LOCALRANKID"),
        local_size=env.number("MPI_LOCALNRANKS"),
        host=first_host(env),
        job_id=scheduler_job(env),
    )


def mvapich(env: Variables) -> Placement | None:
    if "MV2_COMM_WORLD_RANK" not in env:
        return None
    return env.place(
        "mvapich",
        **env.ranks("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        local_rank=env.number("MV2_COMM_WORLD_LOCAL_RANK"),
        local_size=env.number("MV2_COMM_WORLD_LOCAL_SIZE"),
        host=first_host(env),
        job_id=scheduler_job(env),
    )


def pals(env: Variables) -> Placement | None:
    """Cray's PALS. It may give no size. A job's hosts do not tell it, as mpiexec may use only some of them."""
    if "PALS_RANKID" not in env:
        return None
    local_size, hosts = env.number("PALS_LOCAL_SIZE"), scheduler_hosts(env)
    size = env.number("PMI_SIZE") or env.number("WORLD_SIZE") or (local_size if len(hosts) == 1 else None)
    if not size:
        raise LaunchError(
            f"PALS_RANKID={env.text('PALS_RANKID')} is set, but nothing gives the number of ranks. "
            "Export WORLD_SIZE with the value of mpiexec's -n."
        )
    return env.place(
        "pals",
        rank=env.number("PALS_RANKID"),
        world_size=size,
        local_rank=env.number("PALS_LOCAL_RANKID"),
        local_size=local_size,
        node_rank=env.number("PALS_NODEID"),
        host=first_host(env),
        job_id=env.text("PALS_APID") or scheduler_job(env),
    )


def jsrun(env: Variables) -> Placement | None:
    if "JSM_NAMESPACE_RANK" not in env:
        return None
    # The first host is usually a launch node, with no rank. If not, the meeting file still finds rank 0.
    hosts = scheduler_hosts(env)
    return env.place(
        "jsrun",
        **env.ranks("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
        local_rank=env.number("JSM_NAMESPACE_LOCAL_RANK"),
        host=hosts[1] if len(hosts) > 1 else first_host(env),
        job_id=env.text("PMIX_NAMESPACE") or scheduler_job(env),
    )


def flux(env: Variables) -> Placement | None:
    if "FLUX_TASK_RANK" not in env:
        return None
    return env.place(
        "flux",
        **env.ranks("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
        local_rank=env.number("FLUX_TASK_LOCAL_ID"),
        node_count=env.number("FLUX_JOB_NNODES"),
        job_id=env.text("FLUX_JOB_ID"),
    )
