"""Platforms and executors. A platform starts one process per node: a rank, or a `rankwise run` that starts several."""

import json
from typing import Any

from rankwise.errors import LaunchError
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import Variables, host_and_port, host_name, json_hosts, port_number, whole_number


def _node(env: Variables, launcher: str, rank: int, world_size: int, **fields: Any) -> Placement:
    return env.place(
        launcher,
        rank=rank,
        world_size=world_size,
        local_rank=0,
        local_size=1,
        node_rank=rank,
        node_count=world_size,
        **fields,
    )


def kubeflow(env: Variables) -> Placement | None:
    if "PET_NODE_RANK" not in env:
        if env.text("PET_NNODES") not in (None, "1", "1:1"):
            raise LaunchError(
                f"PET_NNODES={env.text('PET_NNODES')} is set without PET_NODE_RANK, so each pod would run alone. "
                "Start an elastic job's script with torchrun, and give any other PyTorchJob a Master replica."
            )
        return None
    return _node(
        env,
        "kubeflow",
        **env.ranks("PET_NODE_RANK", "PET_NNODES"),
        host=env.parse("PET_MASTER_ADDR", host_name),
        port=env.parse("PET_MASTER_PORT", port_number),
    )


def sagemaker(env: Variables) -> Placement | None:
    if env.text("SM_CURRENT_HOST") is None and "SM_HOSTS" not in env:
        return None
    hosts = env.required("SM_HOSTS", json_hosts)
    node = env.required("SM_CURRENT_HOST", hosts.index)
    return _node(env, "sagemaker", node, len(hosts), host=hosts[0], job_id=env.text("TRAINING_JOB_NAME"))


def vertex(env: Variables) -> Placement | None:
    fields = env.parse("CLUSTER_SPEC", _vertex_fields)
    return None if fields is None else _node(env, "vertex", **fields)


def _vertex_fields(text: str) -> dict[str, Any] | None:
    """From {"cluster": {"workerpool0": ["w0:2222"], ...}, "task": {"type": "workerpool0", "index": 0}}."""
    spec = json.loads(text)
    pools, pool = dict(spec["cluster"]), spec["task"]["type"]
    if pool in ("workerpool2", "workerpool3"):  # These serve and evaluate; they do not train.
        return None
    if pool not in ("workerpool0", "workerpool1"):
        if sum(map(len, pools.values())) > 1:
            raise ValueError(f"the task type {pool!r} is not a worker pool. Set RANK and WORLD_SIZE")
        return None
    host, port = host_and_port(pools["workerpool0"][0])
    rank = 0 if pool == "workerpool0" else whole_number(str(spec["task"]["index"])) + 1
    return {"rank": rank, "world_size": 1 + len(pools.get("workerpool1", ())), "host": host, "port": port}


def aws_batch(env: Variables) -> Placement | None:
    if "AWS_BATCH_JOB_NODE_INDEX" not in env:
        return None
    nodes = env.ranks("AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")
    node, main = nodes["rank"], env.number("AWS_BATCH_JOB_MAIN_NODE_INDEX") or 0
    # The main node is the one that all can find, and its exit ends the job: it trades places with node 0.
    rank = {0: main, main: 0}.get(node, node)
    address = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"
    return _node(
        env,
        "aws-batch",
        rank,
        nodes["world_size"],
        host="0.0.0.0" if rank == 0 else env.required(address, host_name),  # It is not told its own address.
        job_id=env.parse("AWS_BATCH_JOB_ID", lambda text: text.partition("#")[0]),
    )


def skypilot(env: Variables) -> Placement | None:
    if "SKYPILOT_NODE_RANK" not in env:
        return None
    return _node(
        env,
        "skypilot",
        **env.ranks("SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
        host=env.parse("SKYPILOT_NODE_IPS", lambda lines: host_name(lines.split()[0])),
        job_id=env.text("SKYPILOT_TASK_ID"),
    )


# submitit's local executor. On Slurm it starts its tasks with srun, and needs nothing of its own.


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
