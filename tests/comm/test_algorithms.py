"""Combining on the way, on threads that stand for ranks."""

import operator
import random

import pytest
from collectives.in_memory import run_ranks

import rankwise as rw
from rankwise.collectives.dispatch import run

SIZES = [*range(1, 14), 17, 31, 37]


@pytest.mark.parametrize("size", SIZES)
def test_each_value_counts_once_and_in_order(size):
    results, _ = run_ranks(
        size, lambda rank, group: run("join", group, lambda call: call.combine([rank], operator.add))
    )
    assert results == [list(range(size))] * size


@pytest.mark.parametrize("size", SIZES)
def test_all_ranks_combine_in_the_same_tree(size):
    def bracket(call):
        return call.combine(str(call.rank), "({} {})".format)

    results, _ = run_ranks(size, lambda rank, group: run("bracket", group, bracket))
    assert len(set(results)) == 1


@pytest.mark.parametrize("size", SIZES[1:])
def test_a_combining_call_against_any_other_is_a_mismatch_on_all_ranks(size):
    draw = random.Random(size)
    calls = [rw.any_rank, rw.all_ranks, rw.all_reduce]
    for usual, odd in [(0, 1), (0, 2), (2, 0)]:
        odd_ranks = draw.sample(range(size), draw.choice([1, size // 2]))

        def body(rank, group):
            with pytest.raises(rw.MismatchError, match="which call") as caught:
                calls[odd if rank in odd_ranks else usual](1, group=group)  # noqa: B023
            return str(caught.value), rw.all_reduce(1, group=group)

        (outcome,) = set(run_ranks(size, body)[0])
        assert outcome[1] == size
