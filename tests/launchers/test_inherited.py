"""What a process makes of the variables that it has inherited, where no real launch can show it."""

import os

import pytest

from rankwise.launchers import inherited

WORLD = {"rank": 1, "size": 2, "local_rank": 1, "local_size": 2, "node_rank": 0, "launcher": "slurm"}
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
NEXT = {"SLURM_JOB_ID": "8", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(STEP))
    return os.environ


def place():
    placement = inherited.launcher_placement()
    return placement.launcher, placement.rank, placement.world_size


def test_a_task_of_the_next_job_may_have_the_pid_of_the_rank_that_submitted_it(env):
    env |= {"RANK": "1", "WORLD_SIZE": "2"}
    env |= inherited.exports(WORLD, {}, corrects=True)
    assert place() == ("slurm", 1, 2)
    env |= NEXT
    assert place() == ("slurm", 3, 4)


def test_the_users_choice_keeps_the_ranks_variables_in_the_next_job(env):
    env |= {"RANK": "1", "WORLD_SIZE": "2"}
    env |= inherited.exports(WORLD, {}, corrects=True) | NEXT | {"RANKWISE_LAUNCHER": "env"}
    assert place() == ("env", 1, 2)


BY_HAND = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "n1", "MASTER_PORT": "1234"}


@pytest.mark.parametrize(
    ("launcher", "is_spawned", "again", "expected"),
    [
        ("env", True, {}, ("env", 0, 8)),
        ("env", False, {}, ("env", 0, 8)),
        ("env", False, {"SLURM_TASK_PID": str(os.getpid())}, ("slurm", 3, 4)),
        ("torchrun", False, {}, ("slurm", 3, 4)),
        ("torchrun", False, {"CROSS_RANK": "0"}, ("env", 0, 8)),
    ],
)
def test_a_job_that_a_rank_submits_may_give_a_worker_the_very_same_variables(
    env, monkeypatch, launcher, is_spawned, again, expected
):
    monkeypatch.setattr(inherited, "is_spawned", lambda: is_spawned)
    env |= BY_HAND | {"RANKWISE_LAUNCHER": "env"}
    env |= inherited.exports(WORLD | {"launcher": launcher, "rank": 0, "size": 8}, {}, corrects=True) | NEXT | again
    monkeypatch.setattr(inherited, "_family", lambda: "of another program")
    assert place() == expected


def test_an_error_file_that_the_script_exports_is_no_sign_of_torchrun(env, monkeypatch):
    env |= {"TORCHELASTIC_ERROR_FILE": "error.json", "MASTER_PORT": "1234"}
    monkeypatch.setattr(inherited, "about_slurms_task", lambda env, file: [*map("=".join, env.items())])
    assert inherited.launcher_placement().port == 1234
