"""Replays the environment of every rank, as captured from real launchers."""

import json
from pathlib import Path

import pytest

from rankwise.launchers import detect

CAPTURES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("captures/*.json")}
# No environment tells this one from a real task, so test_current.py covers it.
DECIDABLE = sorted(CAPTURES.keys() - {"srun_pty_n4"})


def test_the_captures_are_there():
    assert len(CAPTURES) >= 49


@pytest.mark.parametrize("name", DECIDABLE)
def test_every_rank_finds_its_place(name):
    for rank in CAPTURES[name]["ranks"]:
        placement = detect(rank["env"])
        assert {field: getattr(placement, field) for field in rank["expected"]} == rank["expected"]


@pytest.mark.parametrize("name", DECIDABLE)
def test_the_ranks_of_a_job_agree_with_each_other_and_with_their_hosts(name):
    jobs = {}
    for rank in CAPTURES[name]["ranks"]:
        placement = detect(rank["env"])
        jobs.setdefault((placement.job_id, placement.host, placement.port), {})[placement] = rank["hostname"]
    assert len(jobs) == (2 if name == "srun_concurrent_steps" else 1)
    for job in jobs.values():
        hosts = list(job.values())
        for placement, host in job.items():
            assert placement.world_size == len(job)
            assert placement.local_size == hosts.count(host)
            assert placement.node_count in (None, len(set(hosts)))
        first = next(iter(job))
        if first.launcher == "slurm":
            assert [host for placement, host in job.items() if placement.opens_store] == [first.host]


def test_only_an_unused_allocation_gets_a_notice():
    notices = {name: detect(CAPTURES[name]["ranks"][0]["env"]).notice for name in DECIDABLE}
    assert {name for name, notice in notices.items() if notice and "put `srun` before" in notice} == {
        "salloc_interactive_step",
        "salloc_shell",
        "sbatch_no_srun",
        "sbatch_no_srun_2_nodes",
        "sbatch_ntasks_per_node_only",
    }
