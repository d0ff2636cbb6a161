"""Natural code that would use a sample twice, or never."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import rankwise as rw

FILES = [f"{number}.tar" for number in range(12)]


class Files(IterableDataset):
    def __init__(self, kind, shuffles):
        self.kind, self.shuffles = kind, shuffles

    def __iter__(self):
        random.seed(get_worker_info().seed)
        files = random.sample(FILES, 12) if self.shuffles else FILES
        yield from (name for name, _ in rw.shard(self.kind([(name, 0) for name in files])))


class DividedByHand(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        yield from rw.shard(FILES)[worker.id :: worker.num_workers]


class Helper:
    def own(self, files):
        return files[get_worker_info().id :: 2]


class DividedByAHelper(IterableDataset):
    def __init__(self):
        self.helper = Helper()

    def __iter__(self):
        yield from rw.shard(self.helper.own(FILES))


@pytest.mark.ranks(1, 2)
@pytest.mark.usefixtures("forked_workers")
def test_workers_read_each_file_once():
    streams = [Files(kind, shuffles) for kind in (list, iter) for shuffles in (False, True)]
    for data in DividedByHand(), DividedByAHelper(), *streams:
        assert sorted(rw.all_gather([*DataLoader(data, None, num_workers=2)])) == sorted(FILES)


@pytest.mark.ranks(2)
def test_a_train_loader_does_not_evaluate():
    with rw.evaluating(torch.nn.Linear(1, 1)):
        assert len([*rw.TrainLoader(range(8), 4, shuffle=False)]) == 2
        for drop_last in False, True:
            with pytest.raises(rw.RankwiseError, match="ShardSampler"):
                list(rw.TrainLoader(range(9), 4, shuffle=False, drop_last=drop_last))


def test_lists_of_alike_tensors_are_not_taken_for_fields():
    with pytest.raises(TypeError, match=r"tuple\(value\)"):
        rw.concat_batches([[torch.ones(3, 4, 4)] * 2] * 2)
    x, y = rw.concat_batches(DataLoader([(torch.ones(3), 0)] * 4, 2))
    assert (len(x), len(y)) == (4, 4)


@pytest.mark.ranks(2)
def test_a_field_cannot_be_missing_beside_rows():
    ids = torch.arange(2)
    with pytest.raises(rw.MismatchError, match=r'\["label"\] has values for only some of the rows'):
        rw.all_gather({"id": ids, "label": None if rw.rank() else ids})
    assert len(rw.all_gather({"id": ids[:0], "label": None} if rw.rank() else {"id": ids, "label": ids})["id"]) == 2


def test_a_thread_cannot_prefetch_with_the_loops_generators():
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(rw.RankwiseError, match="num_workers"):
            pool.submit(list, rw.TrainLoader(range(8), 4)).result()
        assert len(pool.submit(lambda: list(rw.TrainLoader(range(8), 4))).result()) == 2


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 1 // (index != 2) * index


@pytest.mark.ranks(1)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("forked_workers")
def test_the_loader_goes_on_after_a_sample_has_raised(workers):
    batches = iter(rw.TrainLoader(Broken(), 2, shuffle=False, num_workers=workers))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [each.tolist() for each in batches] == [[4, 5]]


def test_a_progress_bar_counts_the_batches_before_a_resume():
    loader = rw.TrainLoader(range(10), 1)
    for _ in range(6):
        next(iter(loader))
    bar = rw.progress(loader)
    assert (bar.n, len([*bar]), bar.total) == (6, 4, 10)


@pytest.mark.ranks(1)
@pytest.mark.usefixtures("forked_workers")
def test_workers_run_with_no_function_mode():
    loader = rw.TrainLoader(range(1), 1, num_workers=1, collate_fn=count_function_modes)
    assert [*loader] == [0]


def count_function_modes(samples):
    return torch._C._len_torch_function_stack()
