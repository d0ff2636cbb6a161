import functools
import math
import random

import numpy as np
import pytest
import torch
from collectives.values import NUMPY_DTYPES, TORCH_DTYPES, assert_equal, check, random_block, random_length, random_nest

import rankwise as rw

OPS = ("sum", "mean", "min", "max")


def reduce_blocks(parts, op):
    """In NumPy and in double precision, then in the dtype that the docs give."""
    dtype = parts[0].dtype
    if isinstance(dtype, np.dtype):
        wide = getattr(np, op)(np.stack(parts).astype("c16" if dtype.kind == "c" else "f8"), axis=0)
        whole = {"mean": "f8", "sum": "i8" if dtype.kind == "b" else dtype}.get(op, dtype)
        return np.asarray(wide).astype(dtype if dtype.kind in "fc" else whole)
    arrays = [part.to(torch.complex128 if dtype.is_complex else torch.float64).resolve_conj().numpy() for part in parts]
    whole = {"mean": torch.float32, "sum": torch.int64 if dtype is torch.bool else dtype}.get(op, dtype)
    return torch.from_numpy(reduce_blocks(arrays, op)).to(
        dtype if dtype.is_floating_point or dtype.is_complex else whole
    )


def random_case(seed, size):
    rng = random.Random(seed)
    op = rng.choice(OPS)

    def draw_leaf():
        if rng.random() < 0.25:
            numbers = [rng.randint(-(10**30), 10**30) for _ in range(size)]
            return numbers, {"sum": sum, "mean": lambda n: sum(n) / size, "min": min, "max": max}[op](numbers)
        # How a complex number is divided depends on the library.
        dtype = rng.choice([d for d in TORCH_DTYPES + NUMPY_DTYPES if op == "sum" or "complex" not in str(d)])
        shape = rng.choice([[], [0, 2], [random_length(rng)], [2, random_length(rng)]])
        parts = [random_block(rng, dtype, shape) for _ in range(size)]
        return parts, reduce_blocks(parts, op)

    return *random_nest(rng, draw_leaf, lists=True), op


@pytest.mark.ranks(1, 2, 3, 5, 9)
def test_random_values_equal_the_reduction_in_one_process():
    for seed in range(150 if rw.world_size() <= 3 else 15):
        values, expected, op = random_case(seed, rw.world_size())
        check(functools.partial(rw.all_reduce, op=op), values[rw.rank()], expected, f"seed {seed}")


@pytest.mark.ranks(3, 5)
def test_rounding_is_the_same_on_every_rank():
    for length in (100, 16_384, 16_385):
        for dtype in (torch.float32, torch.complex64):
            parts = torch.randn(rw.world_size(), length, dtype=dtype, generator=torch.manual_seed(0))
            mean = rw.all_reduce(parts[rw.rank()], "mean")
            torch.testing.assert_close(mean, parts.mean(0))
            assert_equal(rw.all_gather_object(mean), [mean] * rw.world_size())


@pytest.mark.ranks(3)
def test_short_floats_are_rounded_once():
    assert rw.all_reduce(torch.tensor([256, 1, 1][rw.rank()], dtype=torch.bfloat16)) == 258
    assert rw.all_reduce(torch.tensor(60_000, dtype=torch.float16), "mean") == 60_000


@pytest.mark.ranks(3)
def test_a_nan_on_any_rank_survives():
    for op in OPS:
        for guilty in range(3):
            own = math.nan if rw.rank() == guilty else 1.0
            assert math.isnan(rw.all_reduce(own, op))
            for length in (3, 30_000):
                assert rw.all_reduce(torch.full((length,), own), op).isnan().all()


@pytest.mark.ranks(2)
def test_whole_numbers_stay_exact():
    rank = rw.rank()
    assert rw.all_reduce(torch.tensor(2**60 + rank)).item() == 2**61 + 1
    unsigned = torch.tensor([1, 2**63 + 1][rank], dtype=torch.uint64)
    assert [rw.all_reduce(unsigned, op).item() for op in ("min", "max", "sum")] == [1, 2**63 + 1, 2**63 + 2]
    assert_equal(rw.all_reduce(torch.tensor(100, dtype=torch.int8), "mean"), torch.tensor(100.0))


@pytest.mark.ranks(2)
def test_numbers_of_different_types():
    for op, numbers, expected in [
        ("sum", (1, 0.5), 1.5),
        ("max", (1, 0.5), 1.0),
        ("sum", (True, True), 2),
        ("max", (False, True), True),
        ("sum", (np.int8(100), np.int8(100)), 200),
        ("mean", (np.float32(1), 2), 1.5),
        ("sum", (1j, 1), 1 + 1j),
        ("sum", (None, None), None),
    ]:
        assert_equal(rw.all_reduce(numbers[rw.rank()], op), expected)


@pytest.mark.ranks(2)
def test_the_type_of_a_result_does_not_depend_on_its_size():
    for length in (2, 30_000):
        image = torch.ones(length).as_subclass(type("Image", (torch.Tensor,), {}))
        assert_equal(rw.all_reduce(image), torch.full((length,), 2.0))
        assert_equal(rw.all_reduce(np.ones(length, np.ulonglong)), np.full(length, 2, np.uint64))


@pytest.mark.ranks(1, 2, 3, 5)
def test_random_metrics_equal_the_weighted_mean():
    for seed in range(60):
        rng = random.Random(seed)
        weights = [rng.choice([0, 1, 3, 0.25]) for _ in range(rw.world_size())]
        metrics = [{key: rng.random() for key in rng.sample("abcde", rng.randint(0, 5))} for _ in weights]
        expected = {}
        for key in "abcde":
            if pairs := [(own[key], w) for own, w in zip(metrics, weights, strict=True) if w and key in own]:
                expected[key] = np.average([value for value, _ in pairs], weights=[w for _, w in pairs])
        wrap = rng.choice([float, np.float64, lambda x: torch.tensor([x], dtype=torch.float64, requires_grad=True)])
        own = {key: wrap(value) for key, value in metrics[rw.rank()].items()}
        result = rw.average_metrics(own, weight=wrap(weights[rw.rank()]))
        assert result == pytest.approx(expected, rel=1e-14)
        assert all(type(value) is float for value in result.values())


@pytest.mark.ranks(2)
def test_metric_keys_differ_or_come_in_another_order():
    rank = rw.rank()
    assert rw.average_metrics([{"a": 1, "b": 10}, {"b": 20, "a": 3}][rank]) == {"a": 2, "b": 15}
    assert rw.average_metrics([{"a": 1}, {"a": 3, "c": 5}][rank]) == {"a": 2, "c": 5}
    assert rw.all_reduce([{"a": 1, "b": 10}, {"b": 20, "a": 3}][rank], "mean") == {"a": 2, "b": 15}


@pytest.mark.ranks(2)
def test_weight_zero_adds_nothing():
    assert rw.average_metrics([{"a": math.nan, "b": 1}, {"a": 3}][rw.rank()], weight=rw.rank()) == {"a": 3}
    assert rw.average_metrics({"a": 1}, weight=0) == {}
