import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import rankwise as rw


@pytest.mark.ranks(1, 4)
def test_each_sample_comes_once_and_in_order():
    for length in (0, 1, 3, 5, 8, 13):  # Some ranks get nothing, and some a batch more.
        data = [{"id": index, "name": f"n{index}", "x": torch.full((2,), index / 2)} for index in range(length)]
        sampler = rw.ShardSampler(data)
        assert list(sampler) == rw.shard(list(range(length)))
        sizes = rw.all_gather([len(sampler)])
        assert (sum(sizes), max(sizes) - min(sizes) <= 1) == (length, True)
        result = rw.all_gather(rw.concat_batches(DataLoader(data, batch_size=3, sampler=sampler)))
        if not length:
            assert result is None
            continue
        assert result["id"].tolist() == list(range(length))
        assert result["name"] == [sample["name"] for sample in data]
        assert torch.equal(result["x"], torch.stack([sample["x"] for sample in data]))


@pytest.mark.ranks(1, 4)
def test_a_mean_weighted_by_count_does_not_depend_on_the_ranks():
    own = rw.shard(torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0]))
    assert rw.average_metrics({"mean": own.mean()}, weight=len(own)) == {"mean": pytest.approx(6.2)}


class Table:
    """Like a Hugging Face dataset, which is no torch Dataset, and answers a slice with its columns."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"id": range(5)[index]}


@pytest.mark.ranks(2)
def test_a_shard_is_a_slice_or_a_subset():
    own = [[0, 1, 2], [3, 4]][rw.rank()]
    for whole in (range(5), (0, 1, 2, 3, 4), np.arange(5), torch.arange(5)):
        assert (type(rw.shard(whole)), list(rw.shard(whole))) == (type(whole), own)
    assert [int(x) for (x,) in rw.shard(TensorDataset(torch.arange(5)))] == own
    assert list(rw.shard(Table())) == [{"id": index} for index in own]


@pytest.mark.parametrize("value", [{0: 1}, {1}, {0: 1}.values(), 3], ids=lambda value: type(value).__name__)
def test_what_has_no_order_cannot_be_sharded(value):
    with pytest.raises(TypeError, match=f"a stream, not {type(value).__name__}"):
        rw.shard(value)


def test_the_sampler_needs_a_length():
    with pytest.raises(TypeError, match="with a length, not list_iterator"):
        rw.ShardSampler(iter([1]))


def test_batches_join_by_the_rules_of_all_gather():
    weight = torch.ones(2, requires_grad=True)
    first = {"loss": weight.sum(), "pair": (np.array([[1, 2]]), ("a",)), "tags": ["x"]}
    second = {"tags": [], "loss": weight[0], "pair": (np.array([[3, 4], [5, 6]]), ("b", "c"))}
    joined = rw.concat_batches(iter([None, first, {}, second]))
    assert joined["loss"].tolist() == [2, 1]
    assert (joined["pair"][0].tolist(), joined["pair"][1]) == ([[1, 2], [3, 4], [5, 6]], ("a", "b", "c"))
    assert joined["tags"] == ["x"]
    joined["loss"].sum().backward()
    assert weight.grad.tolist() == [2, 1]


def test_an_empty_batch_adopts_the_dtype_and_no_batches_give_none():
    assert rw.concat_batches([torch.empty(0), torch.ones(2, 3, dtype=torch.int64)]).dtype == torch.int64
    assert rw.concat_batches([]) is None


def test_batches_that_differ_are_named():
    batches = [{"x": torch.ones(1)}, {"x": torch.ones(2)}, {"x": torch.ones(1, dtype=torch.int64)}]
    with pytest.raises(ValueError, match=r'"x"] has different dtypes.\n  batch 0  torch.float32\n  batch 2  torch.int'):
        rw.concat_batches(batches)


def test_a_list_of_sequences_is_not_taken_for_fields():
    with pytest.raises(TypeError, match="pad_sequence"):
        rw.concat_batches([[torch.ones(2), torch.ones(3)]])


@pytest.mark.parametrize("batch", [torch.ones(2, 3), np.ones((2, 3)), {"x": [1]}], ids=["tensor", "array", "dict"])
def test_one_batch_is_not_taken_for_several(batch):
    with pytest.raises(TypeError, match="needs a list of batches"):
        rw.concat_batches(batch)
