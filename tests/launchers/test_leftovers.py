"""The usual leftovers of a job script, in every combination: the right placement, or an error that names one."""

import os
import random
import re

import pytest
from launchers.leftovers import HOSTS, LAUNCHES, leftovers_of, tasks_of

from rankwise import LaunchError
from rankwise.cli import run
from rankwise.launchers import ancestry, parent, slurm, slurm_queries
from rankwise.rendezvous import leftovers, network, routes
from rankwise.rendezvous.address import choose_address
from rankwise.rendezvous.assignment import JoinRequest, arrange
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.store import StoreConnection


def outcome_of(task, launch, monkeypatch):
    """What one process decides before it meets the others: its placement, or its error."""
    monkeypatch.setattr(os, "environ", dict(task.env))
    try:
        placement = run._placement_of_node() if launch == "srun rankwise run" else parent.launcher_placement()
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
    monkeypatch.setattr(ancestry, "origin", lambda variable: "task")
    monkeypatch.setattr(slurm_queries, "has_other_steps", lambda job: False)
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
            variables={name: task.env[name] for name in leftovers.VARIABLES if name in task.env},
        )
        for task, each in zip(tasks, placements, strict=True)
    ]
    requests = leftovers.in_the_users_order(requests)
    assignments = arrange(requests).assignments
    assert [(each.rank, assignments[each.rank].local_rank) for each in requests] == [(0, 0), (1, 1), (2, 0), (3, 1)]
    named = {notice.partition("=")[0] for notice in leftovers.notices(requests, assignments, placements[0].launcher)}
    wrong = {name for name in ("RANK", "LOCAL_RANK", "NODE_RANK") if chosen.get(name, "mirrored") != "mirrored"}
    assert named == wrong | {name for name in ["LOCAL_WORLD_SIZE"] if chosen.get(name) == "stale"}, chosen
