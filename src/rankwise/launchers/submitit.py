"""submitit's local executor. On Slurm it starts its tasks with srun, and needs nothing of its own."""

from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables


def submitit(env: Variables) -> Placement | None:
    if "SUBMITIT_LOCAL_GLOBALID" not in env or env.text("SUBMITIT_EXECUTOR") != "local":
        return None
    ranks = env.ranks("SUBMITIT_LOCAL_GLOBALID", "SUBMITIT_LOCAL_NTASKS")
    return env.place(
        "submitit",
        **ranks,
        local_rank=env.number("SUBMITIT_LOCAL_LOCALID"),
        local_size=ranks["world_size"],
        job_id=env.text("SUBMITIT_LOCAL_JOB_ID"),
    )
