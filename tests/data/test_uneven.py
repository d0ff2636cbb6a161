"""Loops and streams in which the ranks have different numbers of items."""

import itertools
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rankwise as rw

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork:DeprecationWarning")


@pytest.mark.ranks(1, 3)
def test_the_loops_for_every_combination_of_lengths():
    for lengths in itertools.product([0, 1, 3], repeat=rw.world_size()):
        items = [[(rank, number) for number in range(length)] for rank, length in enumerate(lengths)]
        own = items[rw.rank()]
        with mock.patch("rankwise.data.uneven.notify") as notify:
            assert list(rw.until_shortest(iter(own))) == own[: min(lengths)]
        drops_everything = max(lengths) > min(lengths) == 0
        assert rw.all_reduce(notify.call_count) == drops_everything
        spare = own[-1:] or next(filter(None, items), [])[:1]
        filled = [(item, True) for item in own] + [(item, False) for item in spare * (max(lengths) - len(own))]
        assert list(rw.until_longest(iter(own))) == filled


@pytest.mark.ranks(3)
def test_a_repeated_batch_is_whole_and_on_the_ranks_device():
    batches = ({"x": torch.ones(2, device=rw.device()), "y": {"label": 1}} for _ in range([0, 3, 1][rw.rank()]))
    seen = [(batch.pop("y").pop("label"), batch["x"].device) for batch, _ in rw.until_longest(batches)]
    assert seen == [(1, rw.device())] * 3


@pytest.mark.ranks(3)
def test_the_loops_take_a_group():
    group = dist.new_group([1, 2])
    if rw.rank():
        assert list(rw.until_shortest(range(rw.rank()), group=group)) == [0]
        assert list(rw.until_longest(["a"] * (rw.rank() - 1), group=group)) == [("a", rw.rank() == 2)]
    rw.barrier()


@pytest.mark.ranks(3)
def test_a_rank_that_has_left_the_loop_early_is_named():
    loop = rw.until_shortest(range(5))
    next(loop)
    with pytest.raises(rw.MismatchError, match=r"rank 0 \S+ +until_shortest \(item 0\).*\n.*\(item 1\)"):
        next(rw.until_shortest(range(5)) if rw.is_main() else loop)


class Lines(IterableDataset):
    def __iter__(self):
        return iter(range(23))


class ShardsItself(IterableDataset):
    def __iter__(self):
        return rw.shard(iter(range(23)))


class DividesItself(IterableDataset):
    """Among the workers, as Hugging Face's streams do."""

    def __iter__(self):
        worker = get_worker_info()
        yield from range(worker.id, 23, worker.num_workers) if worker else range(23)


@pytest.mark.ranks(1, 3)
def test_each_item_of_a_stream_comes_once_with_any_number_of_workers():
    own = list(range(rw.rank(), 23, rw.world_size()))
    for stream in rw.shard(Lines()), ShardsItself(), rw.shard(DividesItself()):
        for workers in (0, 2):
            loader = DataLoader(stream, None, num_workers=workers, multiprocessing_context="fork" if workers else None)
            assert list(loader) == own
    endless = rw.shard(itertools.count())
    assert [next(endless), *itertools.islice(endless, 2)] == own[:3]


def test_workers_may_not_share_an_open_file(jobs):
    source = """
        import torch, rankwise as rw
        list(torch.utils.data.DataLoader(rw.shard(open(__file__)), num_workers=2, multiprocessing_context="fork"))
    """
    assert "Open it in an IterableDataset's __iter__" in jobs.start(source).wait().stderr


@pytest.mark.ranks(3)
def test_training_on_stream_shards_of_different_lengths_ends_with_equal_replicas():
    model = rw.ddp(torch.nn.Linear(1, 1))
    optimizer, steps = torch.optim.SGD(model.parameters(), 1e-3), 0
    with rw.StopSignal() as stop:
        for batch in rw.until_shortest(DataLoader(rw.shard(Lines()), 1)):
            model(batch.float()).backward()
            optimizer.step()
            steps += not stop.requested()
    rw.check_replicas(model)
    assert steps == 7


@pytest.mark.ranks(3)
def test_a_loop_over_an_uneven_shard_can_stop_on_its_own_signal():
    done = []
    with rw.StopSignal() as stop:
        for item in rw.shard(range(8)):
            if item == 3:
                signal.raise_signal(signal.SIGUSR1)
            if stop.signalled:
                break
            done.append(item)
        assert stop.requested()
    assert rw.all_gather(done) == [0, 1, 2, 6, 7]
