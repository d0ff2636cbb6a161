"""The usual leftovers of a job script, in every combination: the right placement, or an error that names one."""

import math
import os
import random
import re

import pytest
from launchers.leftovers import HOSTS, LAUNCHES, leftovers_of, tasks_of

from rankwise import LaunchError
from rankwise.cli import run
from rankwise.launchers import current, detect, inherited, slurm, torchrun
from rankwise.launchers.current import current_doubt
from rankwise.rendezvous import assignment, network, routes
from rankwise.rendezvous.address import choose_address
from rankwise.rendezvous.assignment import JoinRequest, arrange
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.store import StoreConnection


def outcome_of(task, launch, monkeypatch):
    """What one process decides before it meets the others: its placement, or its error."""
    monkeypatch.setattr(os, "environ", dict(task.env))
    monkeypatch.setattr(current, "about_slurms_task", lambda env, file: [*map("=".join, task.env.items())])
    try:
        placement = run._placement_of_node() if launch == "srun rankwise run" else inherited.launcher_placement()
        if doubt := current_doubt(placement):  # Rank 0 gives up, and tells the ranks that find it.
            assert doubt.seconds < 60 or launch == "mpirun"  # That ends all ranks once one has failed.
            raise LaunchError(doubt.text)
        choose_address(placement, has_pmi=False)
    except LaunchError as error:
        return error
    return placement


def error_after_the_first_notice(tasks, placements, monkeypatch):
    """Under MPI, one rank's error ends the job."""
    monkeypatch.setattr(routes.store, "try_address", lambda *address: None)
    monkeypatch.setattr(network, "resolves", lambda host: True)
    for task, placement in zip(tasks, placements, strict=True):
        monkeypatch.setattr(network, "is_own", task.host.__eq__)
        connection = StoreConnection(None, placement.host, 1, served_here=not task.rank)
        hint = routes.why_ranks_are_missing(placement, connection)
        if error := hint.text if hint and hint.is_certain else routes.why_rank_0_cannot_be_found(placement):
            return error
    return None


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("seeds", [150, pytest.param(500, marks=pytest.mark.thorough)])
def test_every_combination_starts_or_names_the_variable(launch, seeds, monkeypatch):
    started = 0
    for seed in range(seeds):
        chosen = leftovers_of(random.Random(seed))
        tasks = tasks_of(launch, chosen)
        outcomes = [outcome_of(task, launch, monkeypatch) for task in tasks]
        if any(isinstance(outcome, LaunchError) for outcome in outcomes):
            assert all(re.match(f"({'|'.join(chosen)})=.*(Delete|Unset)", str(each)) for each in outcomes), chosen
            continue
        assert [(each.rank, each.world_size) for each in outcomes] == [(task.rank, len(tasks)) for task in tasks], (
            chosen
        )
        if launch == "mpirun" and {each.host for each in outcomes} not in ({None}, {HOSTS[0]}):
            assert error_after_the_first_notice(tasks, outcomes, monkeypatch).startswith("MASTER_ADDR="), chosen
            continue
        if outcomes[0].launcher == "slurm":
            assert [task.host for task, each in zip(tasks, outcomes, strict=True) if each.opens_store] == [HOSTS[0]]
            assert {slurm.first_node(each) for each in outcomes} == {HOSTS[0]}
        started += 1
        if launch in ("srun", "mpirun"):
            check_the_roll_call(tasks, outcomes, chosen)
    assert started >= seeds // 5


def check_the_roll_call(tasks, placements, chosen):
    requests = [
        JoinRequest(
            *(each.rank, each.world_size, task.host, 1, DeviceRequest("cpu", "gloo")),
            local_rank=each.local_rank,
            variables={name: task.env[name] for name in torchrun.PLACE if name in task.env},
        )
        for task, each in zip(tasks, placements, strict=True)
    ]
    requests = assignment.in_the_users_order(requests)
    assignments = arrange(requests).assignments
    assert [(each.rank, assignments[each.rank].local_rank) for each in requests] == [(0, 0), (1, 1), (2, 0), (3, 1)]
    named = {
        notice.partition("=")[0]
        for notice in assignment.notices_of_leftovers(requests, assignments, placements[0].launcher)
    }
    wrong = {name for name in ("RANK", "LOCAL_RANK", "NODE_RANK") if chosen.get(name, "mirrored") != "mirrored"}
    assert named == wrong | {name for name in ["LOCAL_WORLD_SIZE"] if chosen.get(name) == "stale"}, chosen


STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "n[1-2]"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_PROCID=1 RANK=0 WORLD_SIZE=2", ("slurm", 1, 2, None)),
        ("SLURM_PROCID=1 RANK=0 WORLD_SIZE=2 RANKWISE_LAUNCHER=env", ("env", 0, 2, None)),
        ("SLURM_PROCID=1 RANK=1 WORLD_SIZE=8", ("env", 1, 8, 40)),
        ("SLURM_PROCID=1 RANK=1 WORLD_SIZE=8 RANKWISE_LAUNCHER=Slurm", ("slurm", 1, 2, None)),
        ("SLURM_PROCID=1 RANK=1 WORLD_SIZE=8 RANKWISE_LAUNCHER=env", ("env", 1, 8, None)),
        ("SLURM_PROCID=1 RANK=5 WORLD_SIZE=8", ("env", 5, 8, math.inf)),
        ("SLURM_PROCID=1 RANK=1 WORLD_SIZE=8 SLURM_JOB_NODELIST=n[1-8]", ("env", 1, 8, math.inf)),
        ("SLURM_PROCID=1 WORLD_SIZE=8 RANKWISE_LAUNCHER=slurm", ("slurm", 1, 2, None)),
        ("SLURM_PROCID=1 RANKWISE_LAUNCHER=env", ("slurm", 1, 2, None)),
    ],
)
def test_whose_ranks_count_and_how_long_they_are_doubted(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", STEP | dict(each.split("=") for each in variables.split()))
    found = inherited.launcher_placement()
    doubt = current_doubt(found)
    assert (found.launcher, found.rank, found.world_size, doubt and doubt.seconds) == expected


def test_an_unknown_choice_lists_the_names():
    with pytest.raises(LaunchError, match=r"RANKWISE_LAUNCHER='srun' cannot be used: it must be one of env, .*slurm"):
        detect({"RANKWISE_LAUNCHER": "srun"})
