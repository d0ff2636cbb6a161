"""The roll call's verdict, on described jobs."""

from dataclasses import replace

import pytest

from rankwise import LaunchError
from rankwise.rendezvous.assignment import JoinRequest, absentees, arrange, contradiction
from rankwise.rendezvous.devices import DeviceRequest

CPU = DeviceRequest("cpu", "gloo")
FOUR_GPUS = DeviceRequest("cuda", "nccl", None, ["a", "b", "c", "d"])


def requests(hosts, device_request=CPU, **columns):
    """A join request for each entry of `hosts`; each column gives one field of them all."""
    return [
        replace(
            JoinRequest(rank, len(hosts), host, 100 + rank, device_request), **{k: v[rank] for k, v in columns.items()}
        )
        for rank, host in enumerate(hosts)
    ]


@pytest.mark.parametrize(
    ("job", "nodes"),
    [
        pytest.param(requests("a"), [[0]], id="alone"),
        pytest.param(requests("aabb"), [[0, 1], [2, 3]], id="even"),
        pytest.param(requests("aaab"), [[0, 1, 2], [3]], id="uneven"),
        pytest.param(requests("babab"), [[0, 2, 4], [1, 3]], id="cyclic"),
        pytest.param(requests("cacb", node_rank=[2, 0, 2, 1]), [[1], [3], [0, 2]], id="rank 0 on the last host"),
        pytest.param(requests("aa", local_rank=[1, 0]), [[1, 0]], id="the launcher's local order"),
        pytest.param(requests("aa", local_rank=[0, 0], node_rank=[0, 1]), [[0, 1]], id="two agents on a host"),
        pytest.param(requests("aa", machine="xy"), [[0], [1]], id="two machines of one name"),
    ],
)
def test_nodes_follow_from_who_shares_a_host(job, nodes):
    layout = arrange(job[::-1])
    assert layout.nodes == nodes
    for rank, assignment in layout.assignments.items():
        assert nodes[assignment.node_rank][assignment.local_rank] == rank
        assert (assignment.local_size, assignment.node_count) == (len(nodes[assignment.node_rank]), len(nodes))
    assert len(layout.assignments) == len(job)


def test_one_gpu_per_task_is_index_0_at_any_local_rank():
    job = [
        replace(request, device=DeviceRequest("cuda", "nccl", None, [f"MIG-{request.rank}"]))
        for request in requests("aaaa")
    ]
    assignment = arrange(job).assignments[3]
    assert (assignment.local_rank, assignment.device_index) == (3, 0)


def test_pods_with_idle_gpus_get_one_notice():
    (notice,) = arrange(requests("ab", FOUR_GPUS)).notices
    assert notice.startswith("3 of the 4 GPUs on a are idle")


def test_a_job_of_4096_ranks():
    assignments = arrange(requests([f"n{rank // 4}" for rank in range(4096)], FOUR_GPUS)).assignments
    assert [(assignments[rank].node_rank, assignments[rank].device_index) for rank in range(4096)] == [
        divmod(rank, 4) for rank in range(4096)
    ]


def test_the_beacon_is_the_first_address_that_is_not_loopback():
    assignments = arrange(requests("abc", address=["127.0.1.1", "10.0.0.2", "10.0.0.3"])).assignments
    assert {assignment.outward_address for assignment in assignments.values()} == {"10.0.0.2"}


@pytest.mark.parametrize(
    ("job", "rows"),
    [
        (requests("aab", size=[3, 3, 4]), ["ranks 0-1 world size 3", "rank 2 (b) world size 4"]),
        (requests("aab", rank=[0, 1, 1]), ["rank 1 a pid 101", "rank 1 b pid 102"]),
        (
            [*requests("aab", FOUR_GPUS)[:2], requests("aab")[2]],
            ["ranks 0-1 cuda with nccl", "rank 2 (b) cpu with gloo"],
        ),
    ],
    ids=["sizes", "duplicates", "backends"],
)
def test_a_contradiction_names_the_ranks(job, rows):
    with pytest.raises(LaunchError) as caught:
        arrange(job)
    assert [" ".join(line.split()) for line in str(caught.value).splitlines()[1:-1]] == rows


def test_ranks_that_have_not_come_are_absent_but_no_contradiction():
    assert contradiction(requests("aabb")[:2]) is None
    assert absentees(requests("aabb")[:2]) == "ranks 2-3 of 4; ranks 0-1 came from a"
    many = requests([f"n{rank // 8}" for rank in range(4096)])
    assert absentees(many[1:]) == "rank 0 of 4096; ranks 1-4095 came from 512 hosts"


@pytest.mark.parametrize(("hosts", "backup_coordinator"), [("aaa", 2), ("aabb", 3), ("ababa", 3), ("abaa", 1)])
def test_the_backup_coordinator_is_on_another_node_if_there_is_one(hosts, backup_coordinator):
    assert {assignment.backup_coordinator for assignment in arrange(requests(hosts)).assignments.values()} == {
        backup_coordinator
    }
