import functools
import random

import numpy as np
import pytest
import torch
from collectives.values import NUMPY_DTYPES, TORCH_DTYPES, assert_equal, check, random_block, random_length, random_nest

import rankwise as rw


def random_object(rng):
    def draw_leaf():
        length = random_length(rng)
        if rng.random() < 0.3:
            return [rng.choice([None, 2**70, -0.0, "é" * length, bytes(4 * length), range(length)])], None
        shape = rng.choice([[], [0, 2], [length], [length, 2]])
        return [random_block(rng, rng.choice(TORCH_DTYPES + NUMPY_DTYPES), shape)], None

    return random_nest(rng, draw_leaf, lists=True)[0][0]


@pytest.mark.ranks(1, 2, 3, 5, 9)
def test_random_objects_arrive_as_they_left():
    rank, size = rw.rank(), rw.world_size()
    for seed in range(60 if size <= 3 else 9):
        rng, root = random.Random(seed), seed % size
        values = [random_object(rng) for _ in range(size)]
        check(rw.all_gather_object, values[rank], values, f"seed {seed}")
        gather = functools.partial(rw.gather_object, destination=root)
        check(gather, values[rank], values if rank == root else None, f"seed {seed}")
        assert_equal(rw.broadcast(values[rank], root), values[root], f"seed {seed}")


@pytest.mark.ranks(2)
def test_broadcast_gives_the_source_its_own_value_and_ignores_the_others():
    value = [torch.ones(2)] if rw.is_main() else lambda: "cannot be pickled"
    result = rw.broadcast(value)
    assert_equal(result, [torch.ones(2)])
    assert (result is value) == rw.is_main()


@pytest.mark.ranks(2)
def test_broadcast_of_a_column_leaves_its_neighbours_alone():
    matrix = torch.tensor([[0, 1], [2, 3]], dtype=torch.int16) + 10 * rw.rank()
    before = matrix.clone()
    assert_equal(rw.broadcast(matrix[:, 0]), torch.tensor([0, 2], dtype=torch.int16))
    assert_equal(matrix, before)


class Image(torch.Tensor):
    pass


@pytest.mark.ranks(2)
def test_tensors_stay_what_they_were():
    for length in (2, 20_000):
        plain, image = torch.ones(length), torch.ones(length).as_subclass(Image)
        image.label = "cat"
        weight = torch.nn.Parameter(torch.ones(length))
        sent = [plain, plain, image, weight, weight * 2, plain.to_sparse(), torch.empty(length, device="meta")]
        for first, second, picture, parameter, product, sparse, meta in rw.all_gather_object(sent):
            assert first is second
            assert_equal([first, picture, parameter, product], [plain, image, weight, weight * 2])
            assert picture.label == "cat"
            assert (parameter.requires_grad, product.requires_grad, product.is_leaf) == (True, True, True)
            assert_equal(sparse.to_dense(), plain)
            assert (meta.is_meta, meta.shape) == (True, (length,))


@pytest.mark.ranks(2)
def test_a_model_and_a_value_that_contains_itself():
    torch.manual_seed(rw.rank())
    value = {"model": torch.nn.Linear(100, 100)}
    value["self"] = value
    result = rw.broadcast(value, 1)
    torch.manual_seed(1)
    assert_equal(result["model"].state_dict(), torch.nn.Linear(100, 100).state_dict())
    assert result["self"] is result


@pytest.mark.ranks(2)
def test_a_slice_travels_without_the_rest_of_its_storage():
    for part in rw.all_gather_object(torch.zeros(1_000_000)[:3]):
        assert part.untyped_storage().nbytes() == 12


@pytest.mark.ranks(2)
def test_array_subclasses_keep_their_class():
    masked = np.ma.masked_less(np.arange(10_000), 3)
    assert [array.count() for array in rw.all_gather_object(masked)] == [9_997, 9_997]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.ranks(2)
def test_a_value_that_cannot_be_loaded_leaves_the_ranks_in_step():
    if rw.is_main():
        rw.broadcast([Unloadable(), torch.ones(100_000)])
    else:
        with pytest.raises(ValueError, match="not a number"):
            rw.broadcast(None)
    assert rw.all_gather_object(rw.rank()) == [0, 1]
