"""Padding, dataclasses, dicts with attributes, a loader's lists, and a weight for each metric."""

import dataclasses
import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from collectives.values import Pair, assert_equal, check, random_block, random_nest
from torch.utils.data import DataLoader

import rankwise as rw


def padded_in_one_process(parts, dim, pad):
    """With no code of rankwise's. A part with no rows does not count for the shape."""
    parts = [np.moveaxis(np.asarray(part), dim, 0) for part in parts if part.shape[dim]]
    largest = np.max([part.shape for part in parts], 0)
    filled = [
        np.pad(part, [(0, 0), *((0, n) for n in (largest - part.shape)[1:])], constant_values=pad) for part in parts
    ]
    return np.moveaxis(np.concatenate(filled), 0, dim).copy()


@dataclasses.dataclass(frozen=True)
class Sample:
    first: object
    second: object = None


def random_case(seed, size):
    """Every rank's value, the result, the dim, and the pad, which is nested like them."""
    rng = random.Random(seed)
    dim, full = rng.choice([0, 0, 1, -1]), rng.randrange(size)

    def draw_leaf():
        dtype = rng.choice([torch.int64, torch.float16, torch.bool, torch.complex64, np.dtype("i2"), np.dtype("f8")])
        pad = rng.choice([0, 1] if dtype is torch.bool else [0, -100])
        shapes = [[rng.choice([0, 1, 2, 3, 5]) for _ in range(ndim)] for ndim in [rng.randint(2, 3)] * size]
        shapes[full][dim] += rng.choice([1, 1, 1, 3_000])
        parts = [random_block(rng, dtype, shape) for shape in shapes]
        is_tensor = isinstance(dtype, torch.dtype)
        whole = padded_in_one_process([part.resolve_conj() if is_tensor else part for part in parts], dim, pad)
        values = [part if part.shape[dim] or rng.random() < 0.5 else [] for part in parts]
        return [*values, pad], torch.from_numpy(whole) if is_tensor else whole

    (*values, pad), whole = random_nest(rng, draw_leaf)
    if rng.random() < 0.3:
        values, pad, whole = [*map(Sample, values)], rng.choice([Sample(pad), {"first": pad}]), Sample(whole)
    return values, whole, dim, pad


@pytest.mark.ranks(1, 2, 3, 5)
def test_random_padded_values_equal_those_of_one_process():
    for seed in range(60):
        values, whole, dim, pad = random_case(seed, rw.world_size())
        check(functools.partial(rw.all_gather, dim=dim, pad=pad), values[rw.rank()], whole, f"seed {seed}")
        assert_equal(rw.concat_batches(values, dim=dim, pad=pad), whole, f"seed {seed}")


@pytest.mark.ranks(3)
def test_padding_keeps_the_gradient():
    for dim in (0, 1):
        parts = [torch.randn(shape, generator=torch.manual_seed(0)) for shape in ([3, 5], [2, 6], [0, 2])]
        parts = [part.movedim(0, dim).requires_grad_() for part in parts]
        whole = torch.cat([F.pad(part.movedim(dim, 0), (0, 6 - part.shape[1 - dim]), value=-1) for part in parts])
        whole.cumsum(1).square().sum().backward()
        own = parts[rw.rank()].detach().to(rw.device()).requires_grad_()
        result, sizes = rw.all_gather(rw.concat_batches([own], dim=dim, pad=-1), dim=dim, pad=-1, return_sizes=True)
        result.movedim(dim, 0).cumsum(1).square().sum().backward()
        assert (sizes, result.device, result.movedim(dim, 0).tolist()) == ([3, 2, 0], rw.device(), whole.tolist())
        torch.testing.assert_close(own.grad.cpu(), 3 * parts[rw.rank()].grad)


@pytest.mark.ranks(3)
def test_a_pad_that_would_give_wrong_values_is_refused():
    for dtype, pad in (
        (torch.bool, -100),
        (torch.uint8, -1),
        (torch.int64, 0.5),
        (torch.int64, math.nan),
        (torch.half, 1e9),
    ):
        with pytest.raises(ValueError, match=rf'does not fit value\["x"\], which is {dtype}'):
            rw.all_gather({"correct": torch.ones(2).bool(), "x": torch.ones(1, 1, dtype=dtype)}, pad=pad)
    with pytest.raises(TypeError, match="must be a number, not str"):
        rw.all_gather(torch.ones(1, 1), pad="0")
    with pytest.raises(rw.MismatchError, match="different pads"):
        rw.all_gather(torch.ones(1, 1 + rw.rank()), pad=rw.rank() or None)
    assert rw.all_gather(torch.ones(1, rw.rank()), pad=math.nan).isnan().sum() == 3


@dataclasses.dataclass(slots=True, kw_only=True)
class Scaled:
    pixels: torch.Tensor
    names: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.pixels = self.pixels / 2


@pytest.mark.ranks(3)
def test_a_dataclass_is_structure():
    own = Scaled(pixels=torch.tensor([2.0 * rw.rank()], device=rw.device()), names=[str(rw.rank())])
    result, sizes = rw.all_gather(rw.concat_batches([own]) if rw.rank() else None, return_sizes=True)
    assert (type(result), result.pixels.tolist(), result.names, sizes.names) == (Scaled, [1, 2], ["1", "2"], [0, 1, 1])
    assert rw.all_reduce(Sample(1, Pair(own.pixels, 2))) == Sample(3, Pair(own.pixels.new_tensor([3]), 6))


class IsItsAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class CopiesItsItems(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items, target=items["label"], version=1)


@pytest.mark.ranks(3)
def test_a_dicts_attributes_follow_its_items():
    for kind in IsItsAttributes, CopiesItsItems:
        own = kind(label=torch.tensor([rw.rank()], device=rw.device()))
        for result, expected in [
            (rw.all_gather(own), [0, 1, 2]),
            (rw.all_reduce(own), [3]),
            (rw.concat_batches([own, own]), [rw.rank()] * 2),
        ]:
            assert (type(result), result.label.tolist(), result["label"].tolist()) == (kind, expected, expected)
            assert getattr(result, "target", result.label) is result.label
        assert own.label.tolist() == own["label"].tolist() == [rw.rank()]
    total = rw.all_reduce(CopiesItsItems(label=1))
    assert (total.label, total.version) == (3, 1)


@pytest.mark.ranks(3)
def test_a_loaders_lists_are_fields():
    for length in (2, 7):
        data = [(torch.full((2,), index), f"n{index}", {"box": (index, 0.5)}) for index in range(length)]
        batches = [[x.to(rw.device()), *rest] for x, *rest in DataLoader(data, 2, sampler=rw.ShardSampler(data))]
        x, names, extra = rw.all_gather(rw.concat_batches(batches))
        assert (x[:, 0].tolist(), extra["box"][0].tolist()) == ([*range(length)],) * 2
        assert list(names) == [name for _, name, _ in data]


@pytest.mark.ranks(3)
def test_each_metric_can_have_its_own_weight():
    metrics = {"loss": torch.tensor([1.0, 4.0, math.nan], device=rw.device())[rw.rank()], "accuracy": rw.rank()}
    weights = {"loss": [100, 200, 0][rw.rank()], "accuracy": [1, 1, 2][rw.rank()], "unused": 1}
    assert rw.average_metrics(metrics, weight=weights) == {"loss": 3.0, "accuracy": 1.25}
    with pytest.raises(ValueError, match=r'no entry for metrics\["accuracy"\]'):
        rw.average_metrics(metrics, weight={"loss": 1})
