import pytest
from support.probe import PROBE, check_job, noise

A, B = "gpu-a01", "gpu-a02"


@pytest.fixture(autouse=True)
def probe(jobs):
    jobs.script(PROBE, "probe.py")


def test_under_srun_with_one_task_per_node(cluster):
    with cluster.etc_hosts(A), cluster.etc_hosts(B):
        job = cluster.run("srun -N2 rankwise run -n 2 probe.py")
    check_job(job, "torchrun", [A, A, B, B])
    assert noise(job) == []


def test_on_a_platform_that_starts_one_process_per_node(cluster):
    platform = {"SKYPILOT_NUM_NODES": 2, "SKYPILOT_NODE_IPS": "10.77.0.11\n10.77.0.12", "SKYPILOT_TASK_ID": "sky-1"}
    nodes = [
        cluster.start(f"rankwise run -n {count} probe.py", host=host, env={**platform, "SKYPILOT_NODE_RANK": node})
        for node, (host, count) in enumerate([(A, 2), (B, 1)])
    ]
    check_job(nodes, "torchrun", [A, A, B])
