"""A stream resumes bit for bit on the same ranks, and is refused on others."""

import itertools
import random

import pytest
import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import rankwise as rw

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("forked_workers"),
    pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:.*fork"),
]


class Numbers(IterableDataset):
    epoch = at = reads = 0

    def __init__(self, length=24):
        self.length = length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.at < self.length:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield {"x": 100 * self.epoch + self.at}
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class NoEpoch(Numbers):
    set_epoch = property()


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(num_shards=3)


class DividesItself(IterableDataset):
    def __iter__(self):
        return ({"x": each} for each in rw.shard(range(24)))


class Shuffles(DividesItself):
    def __iter__(self):
        yield from random.sample([*super().__iter__()], len(rw.shard(range(24))))


class DividesItsReads(Numbers):
    def __iter__(self):
        yield from rw.shard(super().__iter__())


class ReturnsItsShard(DividesItsReads):
    def __iter__(self):
        return rw.shard(Numbers.__iter__(self))


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner, self.set_epoch = inner, inner.set_epoch
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


STREAMS = {
    "shard inside": DividesItsReads,
    "shard returned": ReturnsItsShard,
    "wrapped": lambda: Wrapper(STREAMS["shuffled"]()),
    "random": Shuffles,
    "no state": DividesItself,
    "own": Numbers,
    "plain": hugging_face,
    "shuffled": lambda: hugging_face().shuffle(seed=0, buffer_size=6),
}


def train(folder, stream, steps, workers=0):
    """Each batch, with a number such as dropout would draw."""
    rw.seed(0, per_rank=True)
    loader = StatefulDataLoader(
        stream if isinstance(stream, DividesItself | DividesItsReads) else rw.shard(stream),
        batch_size=3,
        num_workers=workers,
    )
    with rw.Checkpoints(folder, {}) as checkpoints:
        return [(each["x"].tolist(), torch.rand(()).item()) for each in checkpoints.loop(loader, steps=steps)]


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        pytest.param(kind, workers, marks=[pytest.mark.thorough] * (workers and kind not in ("own", "no state")))
        for kind in STREAMS
        for workers in (0, 2)
    ],
)
@pytest.mark.ranks(2)
def test_it_resumes_exactly_after_any_step(tmp_path, kind, workers):
    unbroken = train(tmp_path / "unbroken", STREAMS[kind](), 9, workers)
    stops = (1, 3, 4, 5, 8, 9)
    assert [each for stop in stops for each in train(tmp_path / "run", STREAMS[kind](), stop, workers)] == unbroken
    first, second = ([x for batch, _ in unbroken[at : at + 4] for x in batch] for at in (0, 4))
    assert (len({*itertools.chain(*rw.all_gather_object(first))}), first == second) == (
        24,
        kind in ("plain", "no state"),
    )


def run_epochs(folder, make_loader, epochs):
    rw.seed(0, per_rank=True)
    with rw.Checkpoints(folder, {}) as checkpoints:
        return [(str(each), torch.rand(()).item()) for each in checkpoints.loop(make_loader(), epochs=epochs)]


UNEVEN = {
    "a shard": lambda: StatefulDataLoader(rw.shard(Numbers(9))),
    "a short last batch": lambda: StatefulDataLoader(rw.shard(Numbers(15)), batch_size=2),
    "its own part": lambda: StatefulDataLoader(Numbers(4 + 3 * rw.rank())),
    "no batches": lambda: StatefulDataLoader(Numbers(4 + 3 * rw.rank()), batch_size=None),
    "workers that stay": lambda: StatefulDataLoader(Numbers(4 + 9 * rw.rank()), num_workers=1, persistent_workers=True),
    "workers that stay, and no epoch": lambda: StatefulDataLoader(
        NoEpoch(4 + 9 * rw.rank()), num_workers=1, persistent_workers=True
    ),
    "indices": lambda: StatefulDataLoader(range(4 + 3 * rw.rank()), shuffle=True),
}


@pytest.mark.parametrize("kind", UNEVEN)
@pytest.mark.ranks(2)
def test_with_uneven_ranks_each_epoch_is_whole_and_a_run_can_be_extended(tmp_path, kind):
    unbroken = run_epochs(tmp_path / "unbroken", UNEVEN[kind], 3)
    assert len(unbroken) == 12
    assert [each for epochs in (1, 2, 3) for each in run_epochs(tmp_path / "run", UNEVEN[kind], epochs)] == unbroken


@pytest.mark.ranks(2)
def test_it_resumes_at_a_last_round_that_is_short(tmp_path):
    unbroken = train(tmp_path / "unbroken", Numbers(11), 6)
    assert [each for stop in range(1, 7) for each in train(tmp_path / "run", Numbers(11), stop)] == unbroken


@pytest.mark.ranks(2)
def test_after_a_look_at_the_first_item_the_ranks_do_not_overlap(tmp_path):
    next(iter(shard := rw.shard(Numbers())))
    assert sorted(rw.all_gather(torch.tensor([each["x"] for each in shard])).tolist()) == [*range(3, 25)]


@pytest.mark.ranks(2)
def test_the_loop_goes_on_from_a_place_that_was_saved_by_hand(tmp_path):
    next(iter(loader := StatefulDataLoader(rw.shard(Numbers()), batch_size=3)))
    rw.Checkpoints(tmp_path, {}, per_rank={"loader": loader}, background=False).save(1)
    assert train(tmp_path, Numbers(), 2)[0][0][0] == 7 + rw.rank()


@pytest.mark.ranks(2)
def test_a_resume_does_not_read_the_stream_again(tmp_path):
    train(tmp_path, Numbers(), 3)
    train(tmp_path, stream := Numbers(), 4)
    assert stream.reads == 6


@pytest.mark.ranks(1)
def test_a_shuffle_buffer_that_would_be_lost_is_refused(tmp_path):
    with rw.Checkpoints(tmp_path, {}) as checkpoints, pytest.raises(rw.RankwiseError, match=r"through rw\.shard"):
        checkpoints.loop(StatefulDataLoader(STREAMS["shuffled"]().map(dict)))


@pytest.mark.ranks(2)
def test_a_stream_whose_samples_would_be_missed_is_refused(tmp_path):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(rw.MismatchError, match="a shuffled stream"):
        train(tmp_path, hugging_face().shuffle(), 1)
    with pytest.raises(ValueError, match="divided this stream already"):
        rw.shard(split_dataset_by_node(hugging_face(), rw.rank(), 2))
    train(tmp_path, hugging_face().shuffle(seed=1), 1)
    with pytest.raises(ValueError, match="shuffled with another seed"):
        train(tmp_path, hugging_face().shuffle(seed=2), 2)
    with pytest.raises(ValueError, match="saved with num_workers=0"):
        train(tmp_path, hugging_face().shuffle(seed=1), 2, workers=2)


@pytest.mark.ranks(2)
def test_in_a_loop_by_hand_the_random_numbers_go_on_too(tmp_path):
    def run(folder, steps):
        rw.seed(0, per_rank=True)
        loader = StatefulDataLoader(rw.shard(Numbers()), batch_size=3)
        checkpoints = rw.Checkpoints(tmp_path / folder, {}, per_rank={"loader": loader})
        step = checkpoints.restore()
        drawn = [(each["x"].tolist(), torch.rand(()).item()) for each in itertools.islice(loader, steps)]
        checkpoints.save(step + steps)
        return drawn

    assert run("stopped", 2) + run("stopped", 2) == run("unbroken", 4)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.ranks(1)
def test_a_position_from_before_a_shard_had_a_state_is_refused(tmp_path, workers):
    next(iter(earlier := StatefulDataLoader(DividesItself(), num_workers=workers)))
    rw.Checkpoints(tmp_path, {}, per_rank={"loader": earlier}).save(1)
    loader = StatefulDataLoader(rw.shard(Numbers()), num_workers=workers)
    with pytest.raises(rw.RankwiseError, match="has no position"):
        rw.Checkpoints(tmp_path, {}, per_rank={"loader": loader}).restore()


OTHER_SIZE = """
    import sys, torch, rankwise as rw
    from torchdata.stateful_dataloader import StatefulDataLoader
    rw.init(seed=0)
    for name in "state", "loop":
        loader, counts = StatefulDataLoader(rw.shard(range(240)), batch_size=4), {"steps": 0}
        state = {"counts": counts} | ({"loader": loader} if name == "state" else {})
        try:
            with rw.Checkpoints(name, state) as checkpoints:
                for batch in checkpoints.loop(loader, steps=int(sys.argv[1])):
                    counts["steps"] += 1
            rw.print(counts["steps"], batch[0].item())
        except rw.RankwiseError as error:
            rw.print(error)
"""


def test_on_another_number_of_ranks_it_is_refused_and_can_go_on_with_a_fresh_stream(jobs):
    assert jobs.run_ranks(OTHER_SIZE, 2, 5)[0].stdout == "5 16\n" * 2
    assert jobs.run_ranks(OTHER_SIZE, 1, 6)[0].stdout.count("with the model and a fresh stream") == 2
    assert jobs.run_ranks(OTHER_SIZE, 1, 6, env={"RANKWISE_ALLOW": "incomplete-state"})[0].stdout == "6 0\n" * 2


@pytest.mark.ranks(1)
def test_a_skip_that_the_loop_would_undo_is_refused(tmp_path):
    with rw.Checkpoints(tmp_path, {}) as checkpoints:
        assert len([*checkpoints.loop(rw.TrainLoader(range(9), 1), steps=2)]) == 2
    with rw.Checkpoints(tmp_path, {}) as checkpoints:
        checkpoints.restore()
        (loader := rw.TrainLoader(range(9), 1)).skip(3)
        with pytest.raises(ValueError, match=r"would undo loader\.skip"):
            checkpoints.loop(loader)
