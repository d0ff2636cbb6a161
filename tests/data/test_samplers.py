"""Any sampler gives the global order, and a dataset is read in the fastest way that changes nothing."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import data

import rankwise as rw
from rankwise import world


class Noisy:
    def __len__(self):
        return 37

    def __getitem__(self, index):
        return index, random.random()


class Budget:
    """Batches of 1 to 9, in an order from `set_epoch` and NumPy's stream."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = iter(np.roll(np.random.permutation(37), self.epoch))
        while batch := [*itertools.islice(order, random.randint(1, 9))]:
            yield batch


OPTIONS = {
    "none": lambda: {"global_batch_size": 6},
    "weighted": lambda: {"global_batch_size": 5, "sampler": data.WeightedRandomSampler(range(1, 38), 41)},
    "generator": lambda: {"global_batch_size": 4, "sampler": data.RandomSampler(Noisy(), generator=torch.Generator())},
    "list": lambda: {"global_batch_size": 7, "sampler": [*range(30, 0, -1)], "drop_last": False},
    "batches": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(Noisy()), 8, drop_last=False)},
    "budget": lambda: {"batch_sampler": Budget()},
    "lengths": lambda: {"batch_sampler": Budget(), "lengths": [at % 7 for at in range(37)]},
}


def as_rank(rank, size):
    """A loader never communicates, so one process can stand for each rank in turn."""
    return mock.patch.multiple(world, rank=lambda group=None: rank, world_size=lambda group=None: size)


@pytest.fixture(autouse=True)
def no_notes():
    with mock.patch.dict("rankwise.collectives.splits.pending"):
        yield


def global_batches(kind, state, count, size=1, workers=0):
    """The next `count`, and the state after them."""
    parts, states = [], []
    for rank in range(size):
        with as_rank(rank, size):
            loader = rw.TrainLoader(Noisy(), seed=3, collate_fn=list, num_workers=workers, **OPTIONS[kind]())
            if state:
                loader.load_state_dict(state)
            parts.append([*itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count)])
            states.append(loader.state_dict())
    assert states == states[:1] * size
    assert all(part for own in parts for part in own)
    return [sorted(itertools.chain(*each)) for each in zip(*parts, strict=True)], states[0]


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 20))])
@pytest.mark.usefixtures("forked_workers")
def test_no_sample_is_missed_or_repeated_whatever_the_ranks_workers_and_stops(kind, seed):
    chance, (unbroken, _), state = random.Random(f"{kind}{seed}"), global_batches(kind, None, 30), None
    assert unbroken[:4] != unbroken[4:8]
    while unbroken:
        count, size = min(chance.randint(1, 7), len(unbroken)), chance.randint(1, 4)
        batches, state = global_batches(kind, state, count, size, chance.choice([0, 0, 0, 2]))
        for found, expected in zip(batches, unbroken, strict=False):
            assert found == expected if len(expected) >= size else (sorted({*found}), len(found)) == (expected, size)
        del unbroken[:count]


@pytest.mark.parametrize("kind", ["generator", "batches", "budget"])
def test_each_epoch_has_the_samplers_own_samples_in_a_new_order_and_leaves_the_streams_alone(kind):
    loader, before = rw.TrainLoader(range(37), **OPTIONS[kind]() | {"drop_last": False}), random.getstate()
    epochs = [(len(loader), [each.tolist() for each in loader]) for _ in range(3)]
    orders = [[*itertools.chain(*batches)][:37] for _, batches in epochs]
    assert ([sorted(each) for each in orders], len({*map(tuple, orders)})) == ([[*range(37)]] * 3, 3)
    assert ([count for count, _ in epochs], random.getstate()) == ([len(each) for _, each in epochs], before)


def test_a_repeated_sample_gets_new_random_numbers_and_keys_need_not_be_numbers():
    assert len({*next(iter(rw.TrainLoader(Noisy(), 4, sampler=[5] * 4, collate_fn=list)))}) == 4
    ((first, _), _) = next(iter(rw.TrainLoader(Noisy(), batch_sampler=[[(1, 224), (2, 224)]], collate_fn=list)))
    assert first == (1, 224)


class OwnGenerator:
    def __init__(self):
        self.chance = random.Random(0)

    def __iter__(self):
        return iter(self.chance.sample(range(37), 37))


class Endless:
    def __iter__(self):
        return itertools.count()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"sampler": data.DistributedSampler(range(37), 2, 0)}, "divides the data among the ranks"),
        ({"sampler": OwnGenerator()}, "another order each time"),
        ({"sampler": iter(range(37))}, "another order each time"),
        ({"sampler": Endless()}, "does not seem to end"),
        ({"global_batch_size": None, "batch_sampler": data.BatchSampler(Endless(), 99, False)}, "does not seem to end"),
        ({"sampler": [1]}, "has 1 samples, too few"),
        ({"batch_sampler": [[1]]}, "pass no global_batch_size"),
        ({"lengths": [1, 2]}, "each of the 37 samples"),
    ],
)
def test_refused(options, text):
    with pytest.raises(ValueError, match=text):
        rw.TrainLoader(range(37), **{"global_batch_size": 4} | options)


@pytest.mark.ranks(2)
def test_a_sampler_that_differs_between_the_ranks_is_refused():
    next(iter(rw.TrainLoader(range(8), 2, sampler=data.DistributedSampler(range(8), 1, 0))))
    rw.barrier()
    own = data.RandomSampler(range(8), generator=torch.Generator().manual_seed(rw.rank()))
    next(iter(rw.TrainLoader(range(8), 2, sampler=own)))
    with pytest.raises(rw.MismatchError, match="the sampler of TrainLoader"):
        rw.barrier()


def test_a_resume_with_another_order_is_refused_unless_the_weights_come_back_too():
    def make(weights):
        return rw.TrainLoader(range(9), 2, sampler=(sampler := data.WeightedRandomSampler(weights, 8))), sampler

    (saved, _), (other, sampler) = make(range(9)), make([1] * 9)
    next(iter(saved))
    other.load_state_dict(saved.state_dict())
    with pytest.raises(rw.RankwiseError, match="another order for epoch 0"):
        next(iter(other))
    sampler.weights = torch.arange(9.0).double()
    assert torch.equal(torch.cat([*other]), torch.cat([*saved]))
    with pytest.raises(ValueError, match="sampler=True"):
        rw.TrainLoader(range(9), 2).load_state_dict(saved.state_dict())


def test_with_lengths_the_busiest_of_eight_ranks_has_little_more_than_the_mean():
    lengths, sums = np.random.default_rng(0).lognormal(5, 0.8, 6400), []
    for rank in range(8):
        with as_rank(rank, 8):
            sums.append(torch.stack([*rw.TrainLoader(lengths, 64, lengths=lengths)]).sum(1))
    tokens = torch.stack(sums)
    assert tokens.sum().item() == pytest.approx(lengths.sum())
    assert tokens.amax(0).sum() / tokens.mean(0).sum() < 1.05


@pytest.mark.parametrize("kind", ["none", "budget"])
def test_skip_loads_nothing_and_ends_a_pass_at_the_end_of_its_epoch(kind):
    unbroken, _ = global_batches(kind, None, 30)
    loader = rw.TrainLoader(Noisy(), seed=3, collate_fn=sorted, **OPTIONS[kind]())
    batches = iter(loader)
    with mock.patch.object(Noisy, "__getitem__", side_effect=AssertionError):
        loader.skip(2)
    assert (next(batches), loader.step) == (unbroken[2], 1)
    loader.skip(15)
    assert ([*batches], next(iter(loader)), loader.step) == ([], unbroken[18], 2)


class Counting:
    """It draws for the indices in `draws_at`, and its `__getitems__` may pad."""

    def __init__(self, draws_at=(), draw=random.random, pads=False):
        self.draws_at, self.draw, self.pads, self.reads = draws_at, draw, pads, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return self.sample(index)

    def __getitems__(self, indices):
        return [[*self.sample(index), *[0] * self.pads] for index in indices]

    def sample(self, index):
        return [index, float(self.draw()) if index in self.draws_at else 0]


def random_collate(batch):
    return batch, random.random(), np.random.random(), torch.rand(()).item()


@pytest.mark.parametrize("draw", [random.random, np.random.randn, lambda: torch.rand(())])
@pytest.mark.parametrize(("draws_at", "pads", "reads"), [((), False, 4), ((), True, 40), ([21], False, 24)])
def test_getitems_is_used_where_it_changes_nothing(draw, draws_at, pads, reads):
    def batches(dataset, start):
        loader = rw.TrainLoader(data.Subset(dataset, range(40)), 4, shuffle=False, collate_fn=random_collate)
        loader.skip(start)
        return loader

    fast = Counting(draws_at, draw, pads)
    # A loader reads its first batch one by one, with a seed for each.
    assert [*batches(fast, 0)] == [next(iter(batches(Counting(draws_at, draw), start))) for start in range(10)]
    assert fast.reads == reads


@pytest.mark.slow
def test_a_hugging_face_dataset_is_read_in_batches_unless_it_has_a_transform():
    import datasets

    plain = datasets.Dataset.from_dict({"x": [[1.0] * (1 + at // 4) for at in range(12)]}).with_format("torch")
    padded = plain.with_transform(lambda rows: {"x": [max(map(len, rows["x"]))] * len(rows["x"])})
    read = datasets.Dataset.__getitem__
    with mock.patch.object(datasets.Dataset, "__getitem__", autospec=True, side_effect=read) as reads:
        assert [len(each["x"][0]) for each in rw.TrainLoader(plain, 4, shuffle=False)] == [1, 2, 3]
    assert reads.call_count == 4 + 3
    lengths = torch.cat([each["x"] for each in rw.TrainLoader(padded, 3, shuffle=False)])
    assert lengths.bincount().tolist() == [0, 4, 4, 4]


def test_a_sampler_with_torchs_global_generator_gets_a_new_order_in_each_epoch():
    sampler = torch.utils.data.RandomSampler(range(20), generator=torch.default_generator)
    loader = rw.TrainLoader(range(20), 20, sampler=sampler)
    assert len({str(next(iter(loader))) for _ in range(3)}) == 3


class LeavesNoTrace(list):
    def __getitem__(self, index):
        with torch.random.fork_rng(devices=[]):
            return torch.rand(())


def test_a_dataset_that_uses_its_seed_with_no_trace_gets_one_for_each_sample():
    assert len(torch.cat([*rw.TrainLoader(LeavesNoTrace(range(12)), 4)]).unique()) == 12
