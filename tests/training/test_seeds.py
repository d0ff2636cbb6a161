import random

import numpy as np
import pytest
import torch

import rankwise as rw


def draws():
    return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()


def seeded(value, **options):
    rw.seed(value, **{"per_rank": True, **options})
    return draws()


@pytest.mark.ranks(1, 3)
def test_no_two_ranks_runs_or_libraries_share_a_stream():
    numbers = rw.all_gather([number for run in range(4) for number in seeded(run)])
    assert len(set(numbers)) == 4 * 3 * rw.world_size()


@pytest.mark.ranks(2)
def test_a_seed_repeats_and_can_be_shared():
    assert seeded(7) == seeded(np.int64(7))
    first, second = rw.all_gather_object(seeded(7, per_rank=False))
    assert first == second != seeded(7)


def as_rank(monkeypatch, rank, size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(size))


def test_streams_do_not_depend_on_the_world_size(monkeypatch):
    as_rank(monkeypatch, 1, 2)
    small = seeded(0)
    as_rank(monkeypatch, 1, 64)
    assert seeded(0) == small


def test_the_streams_never_change(monkeypatch):
    """Published runs are repeated from their seeds."""
    as_rank(monkeypatch, 1, 2)
    found = []
    for per_rank in (True, False):
        rw.seed(7, per_rank=per_rank)
        found.append((random.getrandbits(32), np.random.randint(2**31), torch.initial_seed()))
    assert found == [(386476710, 1251101509, 7850715412913722665), (2954963752, 482684652, 13947483846097553003)]


def test_many_ranks_differ_in_the_bits_that_torch_keeps(monkeypatch):
    kept = set()
    for rank in range(0, 2**20, 2**10):
        as_rank(monkeypatch, rank, 2**20)
        rw.seed(0, per_rank=True)
        kept.add(torch.initial_seed() % 2**32)
    assert len(kept) == 2**10


def test_any_integer_is_a_seed():
    assert len({seeded(value) for value in (-1, 0, 1, 2**32, 2**100)}) == 5


@pytest.mark.parametrize("value", [None, 1.0, "1", True])
def test_nothing_else_is(value):
    with pytest.raises(TypeError, match="must be an integer"):
        rw.seed(value, per_rank=True)
