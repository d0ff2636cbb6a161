"""Checksums, `assert_finite` and `assert_same`."""

import dataclasses
import enum
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import rankwise as rw
from rankwise.checks.digests import checksums

ROW = 1023 * 8  # bytes


@pytest.mark.ranks(1)
def test_a_checksum_notices_one_bit_and_two_swapped_values():
    rng = random.Random(0)
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.float64):
        for nbytes in (64, 3 * ROW + 40, 300 * ROW):
            original = torch.randint(256, (nbytes,), dtype=torch.uint8, generator=torch.manual_seed(0))
            width, variants = dtype.itemsize, [original]
            for distance in (width, 8, 16, ROW, ROW + 8):
                first = rng.randrange(max(1, nbytes - distance - width)) // width * width
                variants.append(flipped := original.clone())
                flipped[first] ^= 1 << rng.randrange(8)
                one, other = slice(first, first + width), slice(first + distance, first + distance + width)
                if other.stop <= nbytes and not torch.equal(original[one], original[other]):
                    variants.append(swapped := original.clone())
                    swapped[one], swapped[other] = original[other], original[one]
            distinct = {each.numpy().tobytes() for each in variants}
            assert len(set(checksums([each.view(dtype).to(rw.device()) for each in variants]))) == len(distinct)


@pytest.mark.ranks(1)
def test_a_checksum_notices_signs():
    values = torch.arange(1.0, 1 + 4 * 1023, dtype=torch.float64)
    values[1] = -values[0]
    swapped = torch.cat([values[[1, 0]], values[2:]])
    assert len(set(checksums([each.to(rw.device()) for each in (values, -values, swapped)]))) == 3


@pytest.mark.ranks(1)
def test_a_checksum_does_not_depend_on_strides_or_device():
    flat = torch.randn(1 + 4401 * 1001)  # More than one piece, and no whole number of words.
    matrix = flat[1:].view(4401, 1001).clone()
    unaligned, turned = flat.to(rw.device())[1:].view(4401, 1001), matrix.T.contiguous().to(rw.device()).T
    assert len(set(checksums([matrix, unaligned, turned]))) == 1
    assert checksums([torch.empty(0), torch.tensor(1)])[1] == checksums([torch.tensor(1)])[0]


@dataclasses.dataclass
class Output:
    loss: object


@pytest.mark.ranks(3)
def test_assert_finite_names_the_rank_and_the_path():
    def on_device(number, dtype=torch.float32):
        return torch.tensor([1.0, number]).to(dtype).to(rw.device())

    def with_gradient(number):
        layer = nn.Linear(1, 2).to(rw.device())
        layer.bias.grad = on_device(number)
        return layer

    for make, path in [
        (lambda bad: {"name": "a", "none": None, "huge": 10**400, "loss": bad}, r'\["loss"\]'),
        (lambda bad: [torch.arange(3), torch.empty(0), on_device(bad)], r"\[2\]"),
        (lambda bad: Output(np.array([[bad]], np.float16)), r"\.loss"),
        (lambda bad: (on_device(bad, torch.bfloat16), on_device(6e4, torch.float16).repeat(9)), r"\[0\]"),
        (lambda bad: on_device(bad, torch.complex64), ""),
        (lambda bad: on_device(bad, torch.float8_e5m2), ""),
        (lambda bad: torch.tensor([0, bad]).to_sparse(), ""),
        (lambda bad: torch.cat([torch.zeros(4_500_000), torch.tensor([bad])]).to(rw.device()), ""),
        (with_gradient, r"\.bias\.grad"),
    ]:
        assert rw.assert_finite(make(2.0)) is None
        with pytest.raises(rw.NonFiniteError) as caught:
            rw.assert_finite(make([2.0, math.nan, -math.inf][rw.rank()]))
        assert caught.value.ranks == pickle.loads(pickle.dumps(caught.value)).ranks == (1, 2)
        caught.match(rf"test_values.py:\d+.\n  rank 1 \S+  value{path} has NaN\n  rank 2 \S+  value{path} has inf$")


@pytest.mark.ranks(1)
def test_assert_finite_passes_nothing_unread():
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(rw.NonFiniteError, match=r"\[1\] has inf"):
        rw.assert_finite([torch.ones(1).bfloat16(), torch.tensor(1e5).half()])
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=math.inf)
    with pytest.raises(TypeError, match=r"Pass its state_dict\(\)"):
        rw.assert_finite(optimizer)
    with pytest.raises(rw.NonFiniteError, match="lr"):
        rw.assert_finite(optimizer.state_dict())


def made_in(module, base=object):
    return type("Config", (base,), {"__module__": module})


@pytest.mark.ranks(2)
def test_assert_same_tells_apart_what_looks_alike():
    rank, module = rw.rank(), f"package_{rw.rank()}"
    for value in (
        [nn.ReLU(), nn.GELU()][rank],
        nn.Sequential(nn.Sequential([nn.ReLU(), nn.GELU()][rank])),
        nn.Dropout(0.1 * rank),
        made_in(module),
        made_in(module)(),
        made_in(module, nn.Module)(),
        enum.Enum("Mode", "FAST", module=module).FAST,
        lambda x=rank: x,
        lambda *, x=rank: x,
        [lambda x: x + 1, lambda x: x + 2][rank],
        [lambda x: x + 1, lambda x: x - 1][rank],
        np.array([1], np.longdouble) + np.finfo(np.longdouble).eps * rank,
    ):
        with pytest.raises(rw.MismatchError):
            rw.assert_same(value)


@pytest.mark.ranks(2)
def test_assert_same_ignores_bytes_that_hold_no_value():
    record = np.dtype([("flag", "u1"), ("score", "f8")], align=True)
    records = np.full(32, rw.rank(), np.uint8).view(record)
    records["flag"], records["score"] = 1, 2.0
    long = np.full(4 * np.dtype(np.longdouble).itemsize, rw.rank(), np.uint8).view(np.longdouble)
    np.add(np.arange(4), 0.5, out=long, dtype=np.longdouble)
    assert rw.assert_same([records, long, long[0], long.view(np.clongdouble), made_in("same"), lambda x=1: x]) is None


@pytest.mark.ranks(2)
def test_assert_same_shows_the_largest_difference():
    drifted = [1.0, 2.0 + 0.125 * rw.rank(), math.nan, math.inf]
    for value, words in [
        (torch.tensor(drifted, device=rw.device()), "the largest difference from rank 0 is 0.125"),
        (np.array(drifted), "the largest difference from rank 0 is 0.125"),
        (torch.tensor(3 * rw.rank(), dtype=torch.uint8), "the largest difference from rank 0 is 3"),
        (torch.tensor([math.nan if rw.rank() else 1.0]), "has NaN where rank 0 has none"),
        (torch.tensor([-0.0 if rw.rank() else 0.0]), "0.0 and -0.0"),
    ]:
        with pytest.raises(rw.MismatchError, match=rf'value\["w"\] differs.\n.*the reference\n.*{words}'):
            rw.assert_same({"w": value})
