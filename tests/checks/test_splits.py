"""Ranks that split different data."""

import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split

import rankwise as rw


class Unread(Dataset):
    def __init__(self, length=1000, inner=None):
        self.length, self.inner = length, inner

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        pytest.fail("an item was loaded")


class LazyList(list):
    def __getitem__(self, index):
        assert isinstance(index, slice), "an item was loaded"
        return []


def refused(pattern):
    return pytest.raises(rw.MismatchError, match=f"(?s){pattern}")


def split(data):
    rw.shard(data)
    rw.barrier()


@pytest.mark.ranks(2, 3)
def test_a_split_after_seeding_by_rank_is_refused_at_the_next_collective():
    for use in (rw.ShardSampler, rw.shard, lambda data: rw.TrainLoader(data, 6)):
        rw.seed(0, per_rank=True)
        use(random_split(Unread(), [800, 200])[1])
        with refused(r"different data in \w+ at test_splits.py:\d+.*200 samples.*rw.init\(seed=0\).*different-data"):
            rw.all_gather(torch.ones(1, device=rw.device()))
        with rw.allow("different-data"):
            use(random_split(Unread(), [800, 200])[1])
        assert rw.all_gather(torch.ones(1, device=rw.device())).sum() == rw.world_size()


@pytest.mark.ranks(2)
def test_other_kinds_of_different_data_are_refused():
    rw.seed(0, per_rank=True)
    one_swapped = [*range(500), 500 + rw.rank(), 501 - rw.rank(), *range(502, 1000)]
    for data in (
        Unread(100 + rw.rank()),
        Subset(Unread(), one_swapped),
        Subset(Subset(Unread(), torch.randperm(1000)), range(10)),
        Subset(Unread(), np.random.permutation(1000)),
        ConcatDataset([Unread(), random_split(Unread(), [1, 999])[1]]),
        Unread(800, inner=random_split(Unread(), [800, 200])[0]),
        random.sample([f"/data/{number}.png" for number in range(99)], 99),
        random.sample([{"id": number, "text": "a"} for number in range(99)], 99),
        random.sample([f"<s>question {number}</s>" for number in range(99)], 99),
        torch.randperm(99),
        TensorDataset(torch.randn(99, 3), torch.arange(99)),
        np.random.rand(9, 3, 2),
        range(rw.rank(), 9 + rw.rank()),
    ):
        with refused("ranks split different data"):
            split(data)
    with refused("seed=0.*seed=1"):
        rw.TrainLoader(Unread(), 4, seed=rw.rank())
        rw.barrier()


@pytest.mark.ranks(2)
def test_equal_data_is_silent_however_each_rank_sees_it():
    rw.seed(0, per_rank=False)
    for data in (
        random_split(Unread(), [800, 200])[1],
        [f"/scratch/rank-{rw.rank()}/{number}.png" for number in range(99)],
        [dict([("a", 1), ("b", 2)][:: -1 if rw.rank() else 1]), object(), {"x", "y"}, float("nan")],
        torch.full((9, 2), 0.3) + 1e-7 * rw.rank(),
        torch.randn(9, 2).to(rw.device(), torch.bfloat16),
        torch.ones(9, 0),
        TensorDataset(torch.randn(99, 3), torch.arange(99)),
        LazyList(range(9)),
        [],
    ):
        split(data)


@pytest.mark.ranks(3)
def test_what_only_some_ranks_split_is_not_compared():
    def part_of(length):
        return rw.shard(range(length))

    if rw.is_main():
        part_of(5)
    rw.barrier()
    if rw.is_main():
        part_of(6)
    part_of(7)
    rw.barrier()
    prefetching = threading.Thread(target=part_of, args=[8 + rw.rank()])
    prefetching.start()
    prefetching.join()
    rw.barrier()


@pytest.mark.ranks(3)
def test_loaders_are_compared_within_their_groups():
    groups = dist.new_group([0]), dist.new_group([1, 2])
    rw.TrainLoader(Unread(200 if rw.rank() else 100), 4, group=groups[bool(rw.rank())])
    rw.barrier()
    with refused(r"\n  rank 1 +101 samples[^\n]*\n  rank 2 +102 samples"):
        rw.TrainLoader(Unread(100 + rw.rank()), 4, group=groups[bool(rw.rank())])
        rw.barrier()


def test_a_split_before_init_is_compared(jobs):
    first, _ = jobs.run_ranks("import rankwise as rw\nrw.shard(range(5 + rw.rank()))\nrw.init()\nrw.barrier()", 2)
    assert "MismatchError: ranks split different data in shard at train.py:2" in first.stderr, first
