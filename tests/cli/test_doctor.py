import json
from dataclasses import replace

import pytest

from rankwise.cli.doctor import Claim, Collective, Facts, RankFacts, diagnose, render_text

COMMAND = "import runpy; runpy.run_module('rankwise', run_name='__main__')"


def job(size, per_node=2, **last):
    """Facts of a healthy job, but for what its last rank is given."""
    ranks = [
        RankFacts(rank, rank // per_node, "cpu", f"n{rank // per_node}", "eth0", [0, 1], {"torch": "2.6"}, {})
        for rank in range(size)
    ]
    ranks[-1] = replace(ranks[-1], **last)
    return Facts(Claim("slurm", 0, size, {}), [], ranks, {}, Collective("gloo", True, 0.3, 900))


def test_versions_that_differ_are_a_problem_and_the_report_stays_short():
    facts = job(4096, versions={"torch": "2.7"})
    assert diagnose(job(4096)).problems == []
    assert diagnose(facts).problems == [
        "The ranks have different versions of torch.\n  ranks 0-4094       2.6\n  rank 4095 (n2047)  2.7\n"
        "Use the same environment on every host."
    ]
    assert len(render_text(facts, diagnose(facts)).splitlines()) < 100


def test_a_wrong_sum_is_a_problem():
    [problem] = diagnose(replace(job(2), collective=Collective("nccl", False, 1, 1))).problems
    assert problem.startswith("An all_reduce over nccl gave a wrong sum.")


def test_too_few_cores_are_only_a_note():
    diagnosis = diagnose(job(6, per_node=3))
    assert (diagnosis.problems, diagnose(job(6)).notes) == ([], [])
    assert [note.partition(".")[0] for note in diagnosis.notes] == ["3 ranks share 2 core(s) on n0"]


def test_rank_0_reports_the_launcher_that_won_and_the_one_that_lost(jobs):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0}
    secrets = dict.fromkeys(["API_TOKEN", "SLURM_JWT", "NCCL_TOKEN", "RANKWISE_TOKEN"], "hunter2")
    first, second = jobs.run_ranks(COMMAND, 2, "doctor", "--json", env=step | secrets | {"TORCHELASTIC_RUN_ID": "a"})
    assert (first.returncode, second.returncode, first.stderr, second.stdout) == (0, 0, "", ""), first
    report = json.loads(first.stdout)
    assert (report["launcher"]["name"], report["launcher"]["variables"]["WORLD_SIZE"]) == ("torchrun", "2")
    assert [(claim["name"], claim["world_size"]) for claim in report["overruled"]] == [("slurm", 1)]
    assert [(rank["rank"], rank["interface"]) for rank in report["ranks"]] == [(0, "lo"), (1, "lo")]
    assert report["healthy"] is report["collective"]["correct"] is True
    assert "hunter2" not in first.stdout


def test_a_problem_fails_every_rank(jobs):
    source = f"import os, rankwise; rankwise.__version__ = os.environ['RANK']; {COMMAND}"
    ranks = jobs.run_ranks(source, 2, "doctor")
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "Problem: The ranks have different versions of rankwise." in ranks[0].stdout


@pytest.mark.parametrize(
    ("env", "launcher", "problem"),
    [
        ({"RANK": 1}, "unknown", "RANK=1 is set, but WORLD_SIZE is not."),
        ({"RANK": 1, "WORLD_SIZE": 2}, "env (rank 1 of 2)", "This is rank 1 of 2, but nothing tells where rank 0 is."),
        ({"RANKWISE_BACKEND": "pigeon"}, "none (rank 0 of 1)", "backend='pigeon' is not in this build of torch"),
    ],
)
def test_without_a_job_it_prints_what_this_process_knows(jobs, env, launcher, problem):
    process = jobs.start(COMMAND, "doctor", env=env).wait()
    assert (process.returncode, process.stderr) == (1, "")
    for part in f"Launcher: {launcher}\n", "Versions: python 3.", "Interfaces of ", f"Problem: {problem}":
        assert part in process.stdout


def test_a_platforms_job_specification_is_not_shown(jobs):
    spec = {"job": "hunter2", "cluster": {"workerpool0": ["localhost:2222"]}, "task": {"type": "workerpool0"}}
    process = jobs.start(COMMAND, "doctor", env={"CLUSTER_SPEC": json.dumps(spec)}).wait()
    assert "Launcher: vertex (rank 0 of 1)\n  CLUSTER_SPEC=(not shown)\n" in process.stdout
    assert "hunter2" not in process.stdout + process.stderr
