"""What a process makes of the variables that it has inherited, where no real launch can show it."""

import json
import os

import pytest

from rankwise.launchers import ancestry, parent

WORLD = {"rank": 1, "size": 2, "local_rank": 1, "local_size": 2, "node_rank": 0}
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
NEXT = {"SLURM_JOB_ID": "8", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(STEP))
    monkeypatch.setattr(ancestry, "origin", lambda variable: "task")
    return os.environ


def place():
    placement = parent.launcher_placement()
    return placement.launcher, placement.rank, placement.world_size


def test_a_task_of_the_next_job_may_have_the_pid_of_the_rank_that_submitted_it(env):
    env |= {"RANK": "1", "WORLD_SIZE": "2"}
    env |= parent.exports(WORLD, {}, corrects=True)
    assert place() == ("slurm", 1, 2)
    env |= NEXT
    assert place() == ("slurm", 3, 4)


def test_the_record_of_the_first_release_is_read(env):
    exported = {"RANK": "1", "WORLD_SIZE": "2"}
    marks = {**exported, "TORCHELASTIC_RUN_ID": None, "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    env |= {**exported, **NEXT, "RANKWISE_PARENT": json.dumps({"world": WORLD, "marks": marks, "exported": exported})}
    assert place() == ("slurm", 3, 4)


def test_an_error_file_that_the_script_exports_is_no_sign_of_torchrun(env, monkeypatch):
    env |= {"TORCHELASTIC_ERROR_FILE": "error.json", "MASTER_PORT": "1234"}
    monkeypatch.setattr(ancestry, "initial_environment", lambda pid: env)
    assert parent.launcher_placement().port == 1234
