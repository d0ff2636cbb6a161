"""The GPU path. Each scenario runs over the stand-in, and on real GPUs where there are some."""

import contextlib
import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from collectives.stand_in import FakeGpu, RealGpu, RefusedError
from collectives.values import TORCH_DTYPES, assert_equal, blocks_in, random_block

import rankwise as rw
from rankwise.collectives import accelerator

LENGTHS = [(2, 2, 2), (3, 1, 2), (0, 2, 0), (9_000, 9_000, 9_000), (20_000, 1, 0)]


def on_host(gpu, result):
    """The result's tensors, which must be on this rank's GPU."""
    assert {block.device for block in blocks_in(result)} == {gpu.device}
    return [block.detach().cpu() for block in blocks_in(result)]


def gathers(gpu, group=None):
    rank, size, rng = rw.rank(group), rw.world_size(group), random.Random(0)
    for number, dtype in enumerate(TORCH_DTYPES):
        lengths, dim = LENGTHS[number % len(LENGTHS)][:size], number % 2
        parts = [random_block(rng, dtype, [2, length] if dim else [length, 2]) for length in lengths]
        own = parts[rank].to(gpu.device)
        with gpu.never_waiting():
            result, sizes = rw.all_gather(own, dim=dim, return_sizes=True, group=group)
        assert_equal([*on_host(gpu, result), sizes], [torch.cat(parts, dim), list(lengths)], dtype)


def gathers_with_blank_ranks(gpu, group=None):
    x, ids = torch.arange(6.0).view(3, 2), torch.arange(3)
    full = {"x": x.to(gpu.device), "id": ids, "name": ["a"]}
    for blank in (None, {"name": [], "id": torch.empty(0).to(gpu.device), "x": torch.empty(0)}):
        with gpu.never_waiting():
            result = rw.all_gather(full if rw.rank(group) == 0 else blank, group=group)
        assert_equal([*on_host(gpu, result["x"]), result["id"], result["name"]], [x, ids, ["a"]])
        assert result["id"].is_cpu


def gradients(gpu, group=None):
    rank, size = rw.rank(group), rw.world_size(group)
    for lengths in LENGTHS:
        lengths = lengths[:size] if size > 1 else [max(lengths)]
        weights = torch.arange(2.0 * sum(lengths)).view(-1, 2)
        scale = (weights * (rank + 1)).to(gpu.device)
        x, y = (torch.ones(length, 2).to(gpu.device).requires_grad_() for length in (lengths[rank], sum(lengths)))
        with gpu.never_waiting():
            (rw.all_gather(x if len(x) else None, group=group) * scale).sum().backward()
            (rw.all_reduce(y, "mean", group=group) * scale).sum().backward()
        total = weights * sum(range(size + 1))
        torch.testing.assert_close(on_host(gpu, y.grad), [total / size])
        if len(x):
            assert_equal(on_host(gpu, x.grad), [total.split(lengths)[rank]])


def reductions(gpu, group=None):
    """The path over the host, which has its own tests, is the reference."""
    rng = random.Random(rw.rank())
    for op in ("sum", "mean", "min", "max"):
        dtypes = [dtype for dtype in TORCH_DTYPES if op in ("sum", "mean") or not dtype.is_complex]
        tensors = [random_block(rng, dtype, [3, 2]) for dtype in dtypes]
        tensors += [torch.tensor(2), torch.empty(0), torch.tensor([1.0, math.nan if rw.rank(group) == 0 else 0])]
        value = {"gpu": [tensor.to(gpu.device) for tensor in tensors], "cpu": tensors, "count": 1}
        with gpu.never_waiting():
            result = rw.all_reduce(value, op, group=group)
        for actual, expected in zip(on_host(gpu, result["gpu"]), result["cpu"], strict=True):
            assert actual.dtype == expected.dtype
            torch.testing.assert_close(actual.to(torch.complex128), expected.to(torch.complex128), equal_nan=True)
        assert result["cpu"][-1][1].isnan()
        assert_equal(on_host(gpu, value["gpu"]), tensors)


def objects(gpu, group=None):
    rank, size = rw.rank(group), rw.world_size(group)
    tensors = [
        [torch.full((length * (r + 1),), r, dtype=torch.int16) for length in (0, 1, 20_000)] for r in range(size)
    ]
    value = {"gpu": [tensor.to(gpu.device) for tensor in tensors[rank]], "cpu": tensors[rank]}
    with gpu.never_waiting():
        everyone = rw.all_gather_object(value, group=group)
        listed = rw.all_gather([value], group=group)
        last = rw.broadcast(value, size - 1, group=group)
        collected = [rw.gather_object(value, destination, group=group) for destination in range(size)][rank]
    for result, expected in zip([*everyone, *listed, *collected, last], [*tensors * 3, tensors[-1]], strict=True):
        assert_equal([on_host(gpu, result["gpu"]), result["cpu"]], [expected, expected])
        assert all(tensor.is_cpu for tensor in result["cpu"])
    everyone[rank]["gpu"][1].fill_(-1)
    assert_equal(on_host(gpu, value["gpu"]), tensors[rank])


def decisions(gpu, group=None):
    """These need the values on the host."""
    rank, size = rw.rank(group), rw.world_size(group)
    own = torch.tensor(float(rank)).to(gpu.device)
    assert rw.average_metrics({"rank": own}, group=group) == {"rank": (size - 1) / 2}
    assert rw.any_rank(own, group=group) == (size > 1)
    rw.assert_same(own * 0, group=group)
    if size > 1:
        for collective in (rw.all_gather, rw.all_reduce):
            with pytest.raises(rw.MismatchError, match=r"a tensor on cpu.*\n.*a tensor on cuda"):
                collective(own if rank else own.cpu(), group=group)


SCENARIOS = [gathers, gathers_with_blank_ranks, gradients, reductions, objects, decisions]


@pytest.mark.gpu
@pytest.mark.ranks(1, 2, device="cuda")
def test_on_real_gpus():
    for scenario in SCENARIOS:
        scenario(RealGpu())


@pytest.mark.ranks(1, 2, 3)
def test_over_the_stand_in():
    gpu = FakeGpu()
    for scenario in SCENARIOS:
        scenario(gpu)


@pytest.mark.ranks(3)
def test_in_a_subgroup():
    group, gpu = dist.new_group([1, 2]), FakeGpu()
    for scenario in SCENARIOS if rw.rank() else ():
        scenario(gpu, group)
    rw.barrier()


@pytest.mark.ranks(2)
def test_a_gloo_group_stages_through_the_host():
    gpu = FakeGpu("gloo")
    with pytest.raises(RefusedError, match="a copy between host and GPU"):
        gathers(gpu)
    gpu.never_waiting = contextlib.nullcontext
    for scenario in SCENARIOS:
        scenario(gpu)
    assert gpu.nccl.calls == []


@pytest.mark.ranks(2)
def test_the_calls_that_reach_nccl():
    gpu = FakeGpu()
    even, uneven = (torch.ones(length).to(gpu.device).requires_grad_() for length in (2, rw.rank() + 1))
    for body, calls in [
        (lambda: rw.all_gather(even).sum().backward(), ["all_gather_single", "reduce_scatter_single"]),
        (lambda: rw.all_gather(uneven).sum().backward(), ["all_gather_single", "all_reduce"]),
        (lambda: rw.all_gather(torch.ones(3_000_000 + rw.rank()).to(gpu.device)), ["broadcast", "broadcast"]),
        (lambda: rw.all_reduce([even] * 8), ["all_reduce"]),
        (lambda: (rw.barrier(), rw.all_gather(torch.ones(50_000)), rw.broadcast("name")), []),
    ]:
        gpu.nccl.calls.clear()
        body()
        assert gpu.nccl.calls == calls


@pytest.mark.ranks(2)
def test_with_the_names_of_an_older_torch():
    gpu = FakeGpu()
    dist.all_gather_into_tensor, dist.reduce_scatter_tensor = dist.all_gather_single, dist.reduce_scatter_single
    dist.all_gather_single = dist.reduce_scatter_single = None
    gradients(gpu)


@pytest.mark.ranks(2)
def test_the_stand_in_refuses():
    gpu, peer = FakeGpu(), 1 - rw.rank()
    x = torch.ones(2, 2).to(gpu.device)
    all_reduce = functools.partial(gpu.nccl.all_reduce, group=None)
    for attempt, complaint in [
        (lambda: all_reduce(torch.ones(1)), "no CPU tensor"),
        (lambda: all_reduce(x[:, 0]), "only contiguous"),
        (lambda: all_reduce(x.to(torch.int16)), "no torch.int16"),
        (lambda: all_reduce(x[: peer + 1]), "unequal sizes"),
        (lambda: gpu.nccl.send(x, peer, group=None), "would deadlock"),
        (lambda: gpu.nccl.recv(x, peer, group=None), "would deadlock"),
        (lambda: x + torch.ones(2), "mixes devices"),
        (lambda: x.to(f"cuda:{peer}"), "not this rank's GPU"),
        ((x + 1).cpu, "a copy between"),
        (x.sum().item, "waits for the GPU"),
        (x.tolist, "tolist"),
        (x.numpy, "numpy"),
        (x.data_ptr, "data_ptr"),
    ]:
        with gpu.never_waiting(), pytest.raises(RefusedError, match=complaint):
            attempt()


@pytest.mark.ranks(3)
def test_large_uneven_gathers_are_right_without_padding(monkeypatch):
    monkeypatch.setattr(accelerator, "_MOST_PADDED_BYTES", 0)
    gradients(FakeGpu())
