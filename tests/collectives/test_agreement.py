import argparse
import dataclasses
import enum
import itertools
import math
import pathlib

import numpy as np
import pytest
import torch

import rankwise as rw


@pytest.mark.ranks(1, 2, 3, 5)
def test_any_and_all_for_every_combination():
    for flags in itertools.product([0, 1], repeat=rw.world_size()):
        assert rw.any_rank(torch.tensor(flags[rw.rank()])) is any(flags)
        assert rw.all_ranks(flags[rw.rank()]) is all(flags)


@pytest.mark.ranks(1, 3, 9)
def test_nobody_passes_a_barrier_before_all_have_come(tmp_path):
    for turn in range(5):
        (tmp_path / f"{turn}-{rw.rank()}").touch()
        rw.barrier(f"turn {turn}", timeout=60)
        assert len(list(tmp_path.glob(f"{turn}-*"))) == rw.world_size()


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Config:
    rate: float
    mode: Mode = Mode.FAST


@pytest.mark.ranks(1, 2)
def test_equal_values_are_the_same_however_they_were_built():
    step = -1 if rw.rank() else 1
    shared, matrix = [1], torch.arange(4.0).view(2, 2)
    loop = []
    loop.append(loop)
    torch.manual_seed(0)
    items = [
        ("set", set([0, 8, 16][::step])),
        ("twice", [shared, [1] if rw.rank() else shared]),
        ("strides", matrix.T.contiguous().T if rw.rank() else matrix),
        ("nan", [math.nan, torch.tensor(math.nan), np.array([math.nan]), torch.empty(0)]),
        ("args", argparse.Namespace(config=Config(0.1), path=pathlib.Path("data"), device=torch.device("cpu"))),
        ("model", torch.nn.Linear(2, 2)),
        ("loop", loop),
    ]
    assert rw.assert_same(dict(items[::step])) is None


@pytest.mark.ranks(2)
def test_assert_same_names_the_first_path_that_differs():
    torch.manual_seed(rw.rank())
    for values, path in [
        ((1, 1.0), "value"),
        (({"a": 1, "b": [1, 2], "c": 1}, {"a": 1, "b": [1, 3], "c": 2}), 'value["b"][1]'),
        (({"a": 1}, {"a": 1, "b": 2}), 'value["b"]'),
        ((Config(0.1), Config(0.1, Mode.EXACT)), "value.mode"),
        (([torch.tensor(0.0)], [torch.tensor(-0.0)]), "value[0]"),
        ((torch.zeros(2, 3), torch.zeros(3, 2)), "value"),
        ((np.zeros(2, "i4"), np.zeros(2, "f4")), "value"),
        (({1, 2}, {1, 3}), "value"),
        (("x" * 100 + "a", "x" * 100 + "b"), "value"),
        (({"model": torch.nn.Linear(2, 2)},) * 2, 'value["model"]["weight"]'),
        ((list(range(30_000)), [*range(29_999), 0]), "value[29999]"),
    ]:
        with pytest.raises(rw.MismatchError) as caught:
            rw.assert_same(values[rw.rank()])
        assert f": {path} differs.\n" in str(caught.value)


@pytest.mark.ranks(2)
def test_assert_same_tells_apart_what_has_the_same_name():
    def scaled(factor):
        return lambda x: x * factor

    first, second = torch.zeros(1), torch.zeros(1)
    rw.assert_same(scaled(2))
    for value in {first: rw.rank(), second: 0}, scaled(rw.rank()), scaled(1) if rw.rank() else lambda x: x:
        with pytest.raises(rw.MismatchError):
            rw.assert_same(value)
