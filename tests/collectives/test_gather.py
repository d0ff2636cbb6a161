import collections
import functools
import random
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from collectives.values import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    Pair,
    assert_equal,
    check,
    random_block,
    random_length,
    random_nest,
)

import rankwise as rw


def random_case(seed, size):
    """Every rank's value, the result, and the dim. One rank has rows in every leaf, and some have none in any."""
    rng = random.Random(seed)
    dim, full = rng.choice([0, 0, 1, 2, -1, -2]), rng.randrange(size)
    idle = [rank != full and rng.random() < 0.25 for rank in range(size)]

    def nothing(rank):
        empties = [[], (), torch.empty(0), torch.empty(0, 9, dtype=torch.int8), np.empty(0)]
        return rng.choice([None, {}, *empties] if idle[rank] else empties)

    def draw_leaf():
        lengths = [0 if idle[r] or (r != full and rng.random() < 0.2) else random_length(rng) for r in range(size)]
        kind = rng.choice([*["tensor"] * 5, "array", "array", list, tuple])
        if kind in (list, tuple):
            parts = [kind(f"{rank}/{i}" for i in range(length // 8 or length)) for rank, length in enumerate(lengths)]
            result = kind(item for part in parts for item in part)
        else:
            dtype = rng.choice(TORCH_DTYPES if kind == "tensor" else NUMPY_DTYPES)
            shape = [rng.randint(1, 2) for _ in range(rng.randint(dim + 1 if dim >= 0 else -dim, 3))]
            axis = dim % len(shape)
            parts = [random_block(rng, dtype, [*shape[:axis], length, *shape[axis + 1 :]]) for length in lengths]
            result = (torch.cat if kind == "tensor" else np.concatenate)(parts, dim)
        return [part if lengths[r] or rng.random() < 0.5 else nothing(r) for r, part in enumerate(parts)], result

    def blank(values):
        return [nothing(rank) if idle[rank] and rng.random() < 0.5 else value for rank, value in enumerate(values)]

    return *random_nest(rng, draw_leaf, blank=blank), dim


@pytest.mark.ranks(1, 2, 3, 5, 9)
def test_random_values_equal_concatenation_in_one_process():
    for seed in range(80 if rw.world_size() <= 3 else 12):
        values, expected, dim = random_case(seed, rw.world_size())
        check(functools.partial(rw.all_gather, dim=dim), values[rw.rank()], expected, f"seed {seed}")


@pytest.mark.ranks(2, 3)
@pytest.mark.filterwarnings("ignore:(ComplexHalf|BComplex32) support")
def test_every_dtype_keeps_every_bit():
    quantized = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)} - quantized
    for dtype in sorted(dtypes, key=str):
        for nbytes in (16, 80_000):
            noise = torch.randint(256, (rw.world_size(), nbytes), generator=torch.manual_seed(0), dtype=torch.uint8)
            result = rw.all_gather(noise[rw.rank()].view(dtype))
            assert result.dtype == dtype
            assert_equal(result.view(torch.uint8), noise.flatten(), dtype)


@pytest.mark.ranks(2, 3)
def test_sizes_at_the_inline_limit():
    for first in (65_535, 65_536, 65_537):
        for others in (0, 1, 65_536, 65_537):
            lengths = [first, *[others] * (rw.world_size() - 1)]
            parts = [random_block(random.Random(rank), torch.uint8, [n]) for rank, n in enumerate(lengths)]
            check(rw.all_gather, parts[rw.rank()], torch.cat(parts), lengths)


@pytest.mark.ranks(9)
def test_headers_that_together_overflow_the_inbox():
    """In the third step a rank passes on four headers, which crosses 256 KiB somewhere in this range."""
    for length in range(65_480, 65_537, 4):
        whole = torch.arange(9 * length).to(torch.uint8)
        assert_equal(rw.all_gather(whole.chunk(9)[rw.rank()]), whole, length)


@pytest.mark.ranks(2)
def test_uneven_lengths():
    whole = torch.arange(16.0).view(4, 4)
    assert_equal(rw.all_gather(whole.split([3, 1])[rw.rank()], return_sizes=True), (whole, [3, 1]))


@pytest.mark.ranks(2)
def test_a_rank_with_no_data_adopts_dtype_and_shape():
    rows = torch.arange(8).view(2, 4)
    for nothing in ([], torch.empty(0), None, {}, torch.empty(3, 0)):
        assert_equal(rw.all_gather([rows, nothing][rw.rank()], return_sizes=True), (rows, [2, 0]))


@pytest.mark.ranks(3)
def test_scalars_are_one_row_each_and_none_is_invented():
    rank = rw.rank()
    assert_equal(rw.all_gather(None if rank == 1 else torch.tensor(rank + 0.5)), torch.tensor([0.5, 2.5]))
    assert_equal(rw.all_gather(np.int16(rank)), np.arange(3, dtype=np.int16))


@pytest.mark.ranks(1, 3)
def test_no_rows_anywhere():
    for nothing in (None, {}, [], (), torch.empty(0, 4, dtype=torch.int16), np.empty((0, 2)), {"a": torch.empty(0)}):
        assert_equal(rw.all_gather(nothing), nothing)
        assert_equal(rw.all_gather(nothing if rw.rank() == rw.world_size() - 1 else None), nothing)
    assert rw.all_gather(torch.empty(2, 0)).shape == (2 * rw.world_size(), 0)


@pytest.mark.ranks(2)
def test_sizes_are_nested_like_the_value():
    value = {"x": Pair(torch.ones(2, 3), ["a"]), "y": np.ones((1, 5))} if rw.rank() else None
    _, sizes = rw.all_gather(value, dim=1, return_sizes=True)
    assert_equal(sizes, {"x": Pair([0, 3], [0, 1]), "y": [0, 5]})


@pytest.mark.ranks(1, 2)
def test_arrays_that_are_not_numbers():
    wholes = [
        np.array(["a", "b", "long"]),
        np.array([b"a", b"b", b"long"]),
        np.array([None, {"a": 1}, 2], dtype=object),
        np.array([(1, 2.0), (3, 4.0), (5, 6.0)], dtype=[("id", "i4"), ("score", "f8")]),
        np.array([b"ab", b"cd", b"ef"], dtype="V2"),
        np.arange(3).astype("datetime64[s]"),
    ]
    for whole in wholes:
        own = np.array_split(whole, rw.world_size())[rw.rank()]
        assert_equal(rw.all_gather(np.array(own.tolist()) if whole.dtype.kind in "US" else own), whole)


@pytest.mark.ranks(2)
def test_a_list_holds_any_records():
    records = [{"id": rank, "mask": torch.full((10_000 * rank,), rank)} for rank in range(2)]
    check(rw.all_gather, [records[rw.rank()]], records)


@pytest.mark.ranks(2)
def test_lazy_negation_and_parameters():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert_equal(rw.all_gather(negated), torch.tensor([-2.0, -2.0]))
    assert_equal(rw.all_gather(torch.nn.Parameter(torch.ones(1))), torch.ones(2))


class Wrapper(MutableMapping):
    """A shallow copy of this shares its items with the original."""

    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, item):
        self.store[key] = item

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


@pytest.mark.ranks(2)
def test_containers_keep_their_type_and_each_ranks_key_order():
    keys = ["ab", "ba"][rw.rank()]
    for kind, returned in [(collections.OrderedDict,) * 2, (collections.UserDict,) * 2, (Wrapper, dict)]:
        value = kind(**{key: [key] for key in keys})
        result = rw.all_gather(value)
        assert list(value.items()) == [(key, [key]) for key in keys]
        assert list(result.items()) == [(key, [key, key]) for key in keys]
        assert type(result) is returned
    assert rw.all_gather(torch.ones(1, 3).max(dim=1)).indices.tolist() == [0, 0]


@pytest.mark.ranks(2)
def test_a_blank_rank_gets_a_named_tuple_that_it_cannot_import():
    local = collections.namedtuple("Local", "ids")
    assert rw.all_gather(local(["a"]) if rw.rank() else None).ids == ["a"]


@pytest.mark.ranks(2)
def test_ranks_need_no_folder_in_common(tmp_path, monkeypatch):
    own = tmp_path / str(rw.rank())
    own.mkdir()
    monkeypatch.chdir(own)
    monkeypatch.setattr("tempfile.tempdir", str(own))
    assert rw.all_gather([str(rw.rank()) * 500_000]) == ["0" * 500_000, "1" * 500_000]
    assert not list(own.iterdir())


@pytest.mark.ranks(2)
def test_a_blank_rank_adopts_one_of_torchs_named_tuples():
    result = rw.all_gather(torch.eye(2).max(1) if rw.rank() else None)
    assert (type(result), result.indices.tolist()) == (torch.return_types.max, [0, 1])


@pytest.mark.ranks(1, 2, 3)
def test_a_large_gather_along_another_axis():
    """It arrives in slices, whose number the first axes decide."""
    rank, size = rw.rank(), rw.world_size()

    def part(rank, shape):
        shape = [(700, 0, 900)[rank] if length is None else length for length in shape]
        return (torch.arange(float(np.prod(shape)), device=rw.device()) + rank).view(shape)

    for shape in ([1, None, 2000], [3, None, 601], [21, 5, None, 20], [2001, None]):
        dim = shape.index(None)
        whole, own = torch.cat([part(each, shape) for each in range(size)], dim), part(rank, shape).requires_grad_()
        strided = own.detach().mT.contiguous().mT
        gathered, from_strided, array = rw.all_gather((own, strided, own.detach().cpu().numpy()), dim=dim)
        assert (gathered.is_contiguous(), array.flags.c_contiguous) == (True, True)
        assert all(torch.equal(each.cpu(), whole.cpu()) for each in (gathered, from_strided, torch.from_numpy(array)))
        from_strided.detach_()  # It raises for a view.
        gathered.mul_(whole).sum().backward()
        assert torch.equal(own.grad, own.detach() * size)
    padded = rw.all_gather(torch.ones(2000 + rank, 600, device=rw.device()), dim=1, pad=0)
    assert padded.sum(0).tolist() == [2000 + each for each in range(size) for _ in range(600)]
