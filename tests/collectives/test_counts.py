"""What a call costs in rounds, messages, peers and bytes."""

import functools
import math
from unittest import mock

import psutil
import pytest
import torch
from collectives.in_memory import run_among_twins, run_ranks
from collectives.values import assert_equal

import rankwise as rw
from rankwise import runtime

ROW = torch.ones(1)
METRICS = {f"metric {number}": number / 7 for number in range(20)}
FIELDS = {f"field {number}": ROW for number in range(8)}

# Each call, and the most bytes that a rank may receive for each other rank.
SMALL_CALLS = {
    "barrier": (lambda rank, group: rw.barrier("epoch", group=group), 12),
    "any_rank": (lambda rank, group: rw.any_rank(True, group=group), 12),
    "assert_same": (lambda rank, group: rw.assert_same(METRICS, group=group), 12),
    "broadcast": (lambda rank, group: rw.broadcast("name", 1, group=group), 50),
    "all_reduce": (lambda rank, group: rw.all_reduce({"loss": ROW, "count": 3}, group=group), 35),
    "all_gather": (lambda rank, group: rw.all_gather(ROW, group=group), 45),
    "all_gather of 8 fields": (lambda rank, group: rw.all_gather(FIELDS, group=group), 160),
    "all_gather of strings": (lambda rank, group: rw.all_gather((ROW, ["name"]), group=group), 100),
    "all_gather_object": (lambda rank, group: rw.all_gather_object({"rank": 1}, group=group), 50),
    "gather_object": (lambda rank, group: rw.gather_object({"rank": 1}, group=group), 50),
    "average_metrics of 20": (lambda rank, group: rw.average_metrics(METRICS, group=group), 6),
    "until_shortest": (lambda rank, group: next(rw.until_shortest([1], group=group)), 12),
    "until_longest": (lambda rank, group: next(rw.until_longest([1], group=group)), 12),
}


def count_sends():
    peers = runtime.current().communicators.job.peers
    peers.backend = mock.Mock(wraps=peers.backend)
    return peers.backend.send


@pytest.mark.ranks(2, 3)
def test_a_small_call_is_one_exchange_over_gloo():
    send, steps = count_sends(), math.ceil(math.log2(rw.world_size()))
    for name, (body, _) in SMALL_CALLS.items():
        send.reset_mock()
        body(rw.rank(), None)
        assert send.call_count == steps, name
    x = torch.ones(rw.rank(), 3, requires_grad=True)
    send.reset_mock()
    rw.all_gather({"a": x, "b": (x, None)})["a"].sum().backward()
    assert send.call_count == 2 * steps


@pytest.mark.ranks(2)
def test_beyond_the_inline_limit_only_the_rows_follow_with_no_padding():
    send = count_sends()
    rw.all_gather(torch.ones(65_536, dtype=torch.uint8))
    assert send.call_count == 1
    send.reset_mock()
    own = torch.ones([65_537, 900_000][rw.rank()], dtype=torch.uint8)
    rw.all_gather(own)
    header, rows = (sent.args[0][0] for sent in send.call_args_list)
    assert len(header) < 200
    assert (rows.data_ptr(), len(rows)) == (own.data_ptr(), len(own))


@pytest.mark.ranks(9)
def test_a_larger_job_connects_only_to_its_neighbours():
    if torch.__version__ < (2, 8):
        pytest.skip("gloo cannot connect lazily")

    def connections():
        rw.barrier()
        count = sum(link.status == "ESTABLISHED" for link in psutil.Process().net_connections("tcp"))
        rw.barrier()
        return count

    before = connections()
    rw.all_gather(torch.ones(50_000))
    assert connections() == before
    rw.gather_object(torch.ones(50_000), 4)  # Of rank 4's peers, only 1 and 7 are no power of two away.
    assert connections() == before + {4: 2, 1: 1, 7: 1}.get(rw.rank(), 0)


@pytest.mark.parametrize("rounds", [6, pytest.param(8, marks=pytest.mark.thorough)])
@pytest.mark.ranks(1, timeout=300)
def test_small_calls_at_many_ranks(rounds):
    size = 2**rounds
    for name in ("barrier", "broadcast", "all_reduce", "all_gather"):
        body, most_bytes = SMALL_CALLS[name]
        _, traffic = run_ranks(size, body)
        assert {(each.rounds, each.messages, len(each.peers)) for each in traffic} == {
            (rounds, rounds, 2 * rounds - 1)
        }, name
        received = max(each.bytes_received for each in traffic)
        assert received <= size * most_bytes + 64 * rounds, name  # Each message has a tag.
        assert name == "barrier" or received <= run_among_twins(size, body)[1].bytes_received, name


@pytest.mark.ranks(1, timeout=300)
def test_votes_are_combined_on_the_way():
    for size in (37, 256):
        results, traffic = run_ranks(size, lambda rank, group: rw.any_rank(rank == 20, group=group))
        assert results == [True] * size
        assert max(each.bytes_received for each in traffic) <= 256 * math.ceil(math.log2(size))


@pytest.mark.ranks(1, timeout=300)
def test_headers_stay_modest_at_4096_ranks():
    for name, (body, most_bytes) in SMALL_CALLS.items():
        _, traffic = run_among_twins(4096, body)
        assert (traffic.rounds, len(traffic.peers)) == (12, 23), name
        assert traffic.bytes_received <= 4096 * most_bytes, name


@pytest.mark.ranks(1, timeout=300)
def test_uneven_results_and_large_transfers_at_many_ranks():
    for size in (37, 64):
        parts = [torch.full((rank % 3 * 5_000 if rank < 12 else rank % 3,), float(rank)) for rank in range(size)]
        whole, steps = torch.cat(parts), math.ceil(math.log2(size))

        results, traffic = run_ranks(size, lambda rank, group: rw.all_gather(parts[rank], group=group))  # noqa: B023
        assert all(torch.equal(result, whole) for result in results)
        for each in traffic:
            assert each.rounds <= 2 * steps
            assert each.messages <= 3 * steps
            assert len(each.peers) <= 2 * steps
            assert each.bytes_received <= whole.nbytes + 60 * size + 64 * steps

        results, traffic = run_ranks(size, lambda rank, group: rw.all_reduce(whole + rank, group=group))  # noqa: B023
        assert_equal(results, [whole * size + sum(range(size))] * size)
        for each in traffic:
            assert each.rounds == 3 * steps
            assert len(each.peers) <= 2 * steps
            assert each.bytes_received <= 2 * whole.nbytes + 60 * size + 64 * steps


@pytest.mark.ranks(1, timeout=300)
def test_a_mismatch_stays_short_at_256_ranks():
    def body(rank, group):
        with pytest.raises(rw.MismatchError) as caught:
            rw.all_gather(ROW.long() if rank == 77 else ROW, group=group)
        return str(caught.value)

    (text,) = set(run_ranks(256, body)[0])
    assert len(text.splitlines()) == 4
    assert "ranks 0-76, 78-255" in text


@pytest.mark.ranks(1, timeout=300)
def test_what_is_combined_on_the_way_stays_small_at_16384_ranks():
    calls = [SMALL_CALLS[name][0] for name in ("barrier", "any_rank", "broadcast", "all_reduce", "until_shortest")]
    calls += [SMALL_CALLS["average_metrics of 20"][0], lambda rank, group: rw.all_reduce(METRICS, group=group)]
    assert max(run_among_twins(16384, call)[1].bytes_received for call in calls) < 32_000


@pytest.mark.ranks(1, timeout=300)
def test_a_sum_has_the_same_bits_whether_or_not_the_headers_are_equal():
    def body(is_shuffled, rank, group):
        items = [("a", torch.tensor([0.1, 1e8 * (-1) ** rank]) * (rank + 1)), ("b", 0.1 * rank), ("c", None)]
        totals = rw.all_reduce(dict(items[:: -1 if is_shuffled and rank % 3 else 1]), group=group)
        return *totals["a"].tolist(), totals["b"], totals["c"]

    for size in (3, 17, 37):
        plain, shuffled = (run_ranks(size, functools.partial(body, each))[0] for each in (False, True))
        assert len({*plain, *shuffled}) == 1


@pytest.mark.ranks(3)
def test_an_overflow_on_the_way_is_raised_by_all_and_leaves_the_job_usable():
    with pytest.raises(OverflowError):
        rw.all_reduce(10**400 if rw.rank() else 0.5)
    assert rw.all_reduce(torch.tensor(3e38)).isinf()
    assert rw.all_reduce([10**400, math.inf, 1.0][rw.rank()], "min") == 1


@pytest.mark.ranks(2, 3)
def test_many_small_leaves_share_their_messages():
    send, size = count_sends(), rw.world_size()
    value = {number: torch.full((rw.rank(), 9), number) for number in range(2000)}
    assert_equal(rw.all_gather(value), {number: torch.full((sum(range(size)), 9), number) for number in range(2000)})
    assert send.call_count <= 4 * math.ceil(math.log2(size))


MANY_RANKS = """
    import sys, torch, rankwise as rw

    rank, size = rw.init().rank, rw.world_size()
    assert rw.all_reduce({"count": 1, "sum": torch.tensor([rank])}) == {"count": size, "sum": sum(range(size))}
    assert rw.average_metrics({"loss": rank}) == {"loss": (size - 1) / 2}
    assert (rw.broadcast(rank, size - 2), rw.any_rank(rank == 5), rw.all_ranks(rank != 5)) == (size - 2, True, False)
    try:
        rw.all_reduce(torch.ones(1, dtype=torch.long if rank == 23 else torch.float))
    except rw.MismatchError as error:
        print(repr(str(error)))
    rw.assert_same(rw.all_reduce(torch.tensor(0.1) * rank))
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", [37, pytest.param(64, marks=pytest.mark.thorough)])
def test_a_real_job_of_many_ranks_with_one_mismatch(jobs, size):
    ranks = jobs.run_ranks(MANY_RANKS, size, timeout=280)
    assert [rank.returncode for rank in ranks] == [0] * size, [rank for rank in ranks if rank.returncode][:1]
    (message,) = {rank.stdout for rank in ranks}
    assert f"ranks 0-22, 24-{size - 1}" in message
    assert "rank 23 (" in message
