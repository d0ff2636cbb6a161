"""Launchers that speak torch's own variables, such as RANK and WORLD_SIZE."""

from rankwise.errors import LaunchError
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK")
OF_TORCHRUN = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RESTART_COUNT",
)
VARIABLES = (*PLACE, "GROUP_WORLD_SIZE", "CROSS_RANK", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT", *OF_TORCHRUN)


def torchrun(env: Variables) -> Placement | None:
    run_id = env.text("TORCHELASTIC_RUN_ID")
    if run_id is None:
        return None
    return env.place(
        "torchrun",
        **env.ranks("RANK", "WORLD_SIZE"),
        local_rank=env.number("LOCAL_RANK"),
        local_size=env.number("LOCAL_WORLD_SIZE"),
        node_rank=env.number("GROUP_RANK"),
        node_count=env.number("GROUP_WORLD_SIZE"),
        job_id=None if run_id == "none" else run_id,
        opens_store=False if env.text("TORCHELASTIC_USE_AGENT_STORE") == "True" else None,
    )


def bare(env: Variables) -> Placement | None:
    """RANK and WORLD_SIZE from anyone: deepspeed, Ray, Azure ML, a PyTorchJob, a shell loop."""
    if "RANK" not in env:
        return None
    ranks = env.ranks("RANK", "WORLD_SIZE")
    if "LOCAL_RANK" not in env and (env.text("PET_NPROC_PER_NODE") or "").isdigit():
        # A PyTorchJob counts pods in RANK, but processes in WORLD_SIZE.
        pods = env.text("PET_NNODES") or ""
        if pods.isdigit() and int(pods) < ranks["world_size"]:
            raise LaunchError(
                f"WORLD_SIZE={ranks['world_size']} counts processes that nothing starts: this job has "
                f"PET_NNODES={pods} pods. Start the script with `rankwise run`."
            )
    deepspeed = "CROSS_RANK" in env
    return env.place(
        "env",
        **ranks,
        local_rank=env.number("LOCAL_RANK"),
        local_size=env.number("LOCAL_SIZE" if deepspeed else "LOCAL_WORLD_SIZE"),
        node_rank=env.number("CROSS_RANK" if deepspeed else "NODE_RANK"),
    )
