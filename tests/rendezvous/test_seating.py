"""The roll call's verdict, on described jobs."""

from dataclasses import replace

import pytest

from rankwise import LaunchError
from rankwise.rendezvous.devices import Wish
from rankwise.rendezvous.seating import Card, absentees, arrange, contradiction

CPU = Wish("cpu", "gloo")
FOUR_GPUS = Wish("cuda", "nccl", None, ["a", "b", "c", "d"])


def cards(hosts, wish=CPU, **columns):
    """A card for each entry of `hosts`; each column gives one field of them all."""
    return [
        replace(Card(rank, len(hosts), host, 100 + rank, wish), **{k: v[rank] for k, v in columns.items()})
        for rank, host in enumerate(hosts)
    ]


@pytest.mark.parametrize(
    ("job", "nodes"),
    [
        pytest.param(cards("a"), [[0]], id="alone"),
        pytest.param(cards("aabb"), [[0, 1], [2, 3]], id="even"),
        pytest.param(cards("aaab"), [[0, 1, 2], [3]], id="uneven"),
        pytest.param(cards("babab"), [[0, 2, 4], [1, 3]], id="cyclic"),
        pytest.param(cards("cacb", node_rank=[2, 0, 2, 1]), [[1], [3], [0, 2]], id="rank 0 on the last host"),
        pytest.param(cards("aa", local_rank=[1, 0]), [[1, 0]], id="the launcher's local order"),
        pytest.param(cards("aa", local_rank=[0, 0], node_rank=[0, 1]), [[0, 1]], id="two agents on a host"),
        pytest.param(cards("aa", machine="xy"), [[0], [1]], id="two machines of one name"),
    ],
)
def test_nodes_follow_from_who_shares_a_host(job, nodes):
    seating = arrange(job[::-1])
    assert seating.nodes == nodes
    for rank, seat in seating.seats.items():
        assert nodes[seat.node_rank][seat.local_rank] == rank
        assert (seat.local_size, seat.node_count) == (len(nodes[seat.node_rank]), len(nodes))
    assert len(seating.seats) == len(job)


def test_one_gpu_per_task_is_index_0_at_any_local_rank():
    job = [replace(card, wish=Wish("cuda", "nccl", None, [f"MIG-{card.rank}"])) for card in cards("aaaa")]
    seat = arrange(job).seats[3]
    assert (seat.local_rank, seat.device_index) == (3, 0)


def test_pods_with_idle_gpus_get_one_notice():
    (notice,) = arrange(cards("ab", FOUR_GPUS)).notices
    assert notice.startswith("3 of the 4 GPUs on a are idle")


def test_a_job_of_4096_ranks():
    seats = arrange(cards([f"n{rank // 4}" for rank in range(4096)], FOUR_GPUS)).seats
    assert [(seats[rank].node_rank, seats[rank].device_index) for rank in range(4096)] == [
        divmod(rank, 4) for rank in range(4096)
    ]


def test_the_beacon_is_the_first_address_that_is_not_loopback():
    seats = arrange(cards("abc", address=["127.0.1.1", "10.0.0.2", "10.0.0.3"])).seats
    assert {seat.beacon for seat in seats.values()} == {"10.0.0.2"}


@pytest.mark.parametrize(
    ("job", "rows"),
    [
        (cards("aab", size=[3, 3, 4]), ["ranks 0-1 world size 3", "rank 2 (b) world size 4"]),
        (cards("aab", rank=[0, 1, 1]), ["rank 1 a pid 101", "rank 1 b pid 102"]),
        (
            [*cards("aab", FOUR_GPUS)[:2], cards("aab")[2]],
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
    assert contradiction(cards("aabb")[:2]) is None
    assert absentees(cards("aabb")[:2]) == "ranks 2-3 of 4; ranks 0-1 came from a"
    many = cards([f"n{rank // 8}" for rank in range(4096)])
    assert absentees(many[1:]) == "rank 0 of 4096; ranks 1-4095 came from 512 hosts"


@pytest.mark.parametrize(("hosts", "far_rank"), [("aaa", 2), ("aabb", 3), ("ababa", 3), ("abaa", 1)])
def test_the_far_rank_is_on_another_node_if_there_is_one(hosts, far_rank):
    assert {seat.far_rank for seat in arrange(cards(hosts)).seats.values()} == {far_rank}
