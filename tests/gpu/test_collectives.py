"""The collectives with tensors on the GPU."""

import contextlib
import importlib
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collectives.values import TORCH_DTYPES, assert_equal, blocks_in, random_block
from support.gpus import launches, nccl_calls, never_waiting, on_gpus

import rankwise as rw
from rankwise.collectives import accelerator

pytestmark = pytest.mark.slow
LENGTHS = [(2, 2, 2), (3, 1, 2), (0, 2, 0), (9_000, 9_000, 9_000), (20_000, 1, 0)]


def on_host(result):
    """The result's tensors, which must be on this rank's GPU."""
    assert {block.device for block in blocks_in(result)} == {rw.device()}
    return [block.detach().cpu() for block in blocks_in(result)]


def gathers(group=None, watched=never_waiting):
    rank, size, rng = rw.rank(group), rw.world_size(group), random.Random(0)
    for number, dtype in enumerate(TORCH_DTYPES):
        lengths, dim = LENGTHS[number % len(LENGTHS)][:size], number % 2
        parts = [random_block(rng, dtype, [2, length] if dim else [length, 2]) for length in lengths]
        own = parts[rank].to(rw.device())
        with watched():
            result, sizes = rw.all_gather(own, dim=dim, return_sizes=True, group=group)
        assert_equal([*on_host(result), sizes], [torch.cat(parts, dim), list(lengths)], dtype)


def gathers_with_blank_ranks(group=None, watched=never_waiting):
    x, ids = torch.arange(6.0).view(3, 2), torch.arange(3)
    full = {"x": x.to(rw.device()), "id": ids, "name": ["a"]}
    for blank in (None, {"name": [], "id": torch.empty(0).to(rw.device()), "x": torch.empty(0)}):
        with watched():
            result = rw.all_gather(full if rw.rank(group) == 0 else blank, group=group)
        assert_equal([*on_host(result["x"]), result["id"], result["name"]], [x, ids, ["a"]])
        assert result["id"].is_cpu


def gradients(group=None, watched=never_waiting):
    rank, size = rw.rank(group), rw.world_size(group)
    for lengths in LENGTHS:
        lengths = lengths[:size] if size > 1 else [max(lengths)]
        weights = torch.arange(2.0 * sum(lengths)).view(-1, 2)
        scale = (weights * (rank + 1)).to(rw.device())
        x, y = (torch.ones(length, 2).to(rw.device()).requires_grad_() for length in (lengths[rank], sum(lengths)))
        with watched():
            (rw.all_gather(x if len(x) else None, group=group) * scale).sum().backward()
            (rw.all_reduce(y, "mean", group=group) * scale).sum().backward()
        total = weights * sum(range(size + 1))
        torch.testing.assert_close(on_host(y.grad), [total / size])
        if len(x):
            assert_equal(on_host(x.grad), [total.split(lengths)[rank]])


def reductions(group=None, watched=never_waiting):
    """The path over the host, which has its own tests, is the reference."""
    rng = random.Random(rw.rank())
    for op in ("sum", "mean", "min", "max"):
        dtypes = [dtype for dtype in TORCH_DTYPES if op in ("sum", "mean") or not dtype.is_complex]
        tensors = [random_block(rng, dtype, [3, 2]) for dtype in dtypes]
        tensors += [torch.tensor(2), torch.empty(0), torch.tensor([1.0, math.nan if rw.rank(group) == 0 else 0])]
        value = {"gpu": [tensor.to(rw.device()) for tensor in tensors], "cpu": tensors, "count": 1}
        with watched():
            result = rw.all_reduce(value, op, group=group)
        for actual, expected in zip(on_host(result["gpu"]), result["cpu"], strict=True):
            assert actual.dtype == expected.dtype
            torch.testing.assert_close(actual.to(torch.complex128), expected.to(torch.complex128), equal_nan=True)
        assert result["cpu"][-1][1].isnan()
        assert_equal(on_host(value["gpu"]), tensors)


def objects(group=None, watched=never_waiting):
    rank, size = rw.rank(group), rw.world_size(group)
    tensors = [
        [torch.full((length * (r + 1),), r, dtype=torch.int16) for length in (0, 1, 20_000)] for r in range(size)
    ]
    value = {"gpu": [tensor.to(rw.device()) for tensor in tensors[rank]], "cpu": tensors[rank]}
    with watched():
        everyone = rw.all_gather_object(value, group=group)
        listed = rw.all_gather([value], group=group)
        last = rw.broadcast(value, size - 1, group=group)
        collected = [rw.gather_object(value, destination, group=group) for destination in range(size)][rank]
    for result, expected in zip([*everyone, *listed, *collected, last], [*tensors * 3, tensors[-1]], strict=True):
        assert_equal([on_host(result["gpu"]), result["cpu"]], [expected, expected])
        assert all(tensor.is_cpu for tensor in result["cpu"])
    everyone[rank]["gpu"][1].fill_(-1)
    assert_equal(on_host(value["gpu"]), tensors[rank])


def decisions(group=None, watched=never_waiting):
    """These need the values on the host."""
    rank, size = rw.rank(group), rw.world_size(group)
    own = torch.tensor(float(rank)).to(rw.device())
    assert rw.average_metrics({"rank": own}, group=group) == {"rank": (size - 1) / 2}
    assert rw.any_rank(own, group=group) == (size > 1)
    rw.assert_same(own * 0, group=group)
    if size > 1:
        for collective in (rw.all_gather, rw.all_reduce):
            with pytest.raises(rw.MismatchError, match=r"a tensor on cpu.*\n.*a tensor on cuda"):
                collective(own if rank else own.cpu(), group=group)


SCENARIOS = [gathers, gathers_with_blank_ranks, gradients, reductions, objects, decisions]


@on_gpus(1, 2, 3)
def test_every_collective():
    for scenario in SCENARIOS:
        scenario()


@on_gpus(3)
def test_in_a_subgroup():
    group = dist.new_group([1, 2])
    for scenario in SCENARIOS if rw.rank() else ():
        scenario(group)
    rw.barrier()


@on_gpus(2, RANKWISE_BACKEND="cpu:gloo,cuda:nccl")
def test_with_a_mixed_backend():
    for scenario in SCENARIOS:
        dist.all_reduce(torch.ones(1))  # gloo counts these, and nccl does not.
        scenario()


@on_gpus(2, RANKWISE_BACKEND="gloo")
def test_a_gloo_group_goes_over_the_host():
    for scenario in SCENARIOS:
        scenario(watched=contextlib.nullcontext)
    x = torch.ones(2, device=rw.device())
    with launches() as found:
        rw.all_gather(x)
    assert found == ["_to_copy.default"] * 2  # To the host, and back.


@on_gpus(3)
def test_large_uneven_gathers_are_right_without_padding():
    mock.patch.object(accelerator, "_MOST_PADDED_BYTES", 0).start()
    gradients()


@on_gpus(2, only_simulated=True)
def test_the_calls_that_reach_nccl():
    def ones(length, dtype=torch.float32):
        return torch.ones(length, dtype=dtype, device=rw.device(), requires_grad=True)

    def with_backward(rows):
        return lambda: rw.all_gather(rows).sum().backward()

    rank = rw.rank()
    for body, calls in [
        (lambda: None, ["all_reduce of 1 Int"]),  # That of `init`.
        (with_backward(ones(2)), ["all_gather of 8 Byte", "reduce_scatter of 4 Float"]),
        (with_backward(ones(3 + rank, torch.bfloat16)), ["all_gather of 8 Byte", "reduce_scatter of 8 BFloat16"]),
        (
            lambda: rw.all_gather(ones(3_000_000 + rank)),
            ["broadcast from 0 of 12000000 Byte", "broadcast from 1 of 12000004 Byte"],
        ),
        (lambda: rw.all_reduce([ones(2)] * 8), ["all_reduce of 16 Float"]),
        (lambda: rw.gather_object([ones(2), ones(3)]), ["batch"]),
        (lambda: (rw.barrier(), rw.all_gather(torch.ones(50_000)), rw.broadcast("name")), []),
    ]:
        body()
        assert nccl_calls() == calls


@on_gpus(2)
def test_a_rank_that_is_a_ddp_step_ahead_is_named_before_nccl_pairs_different_calls():
    model, x = rw.ddp(torch.nn.Linear(2, 1)), torch.ones(1, 2, device=rw.device())
    for _ in range(3 if rw.is_main() else 2):
        model(x).sum().backward()
    for collective in (rw.all_reduce, rw.all_gather, rw.broadcast, rw.all_gather_object, rw.gather_object):
        with pytest.raises(rw.MismatchError, match=r"nccl would pair different calls.\n +rank 0 .*which is 1 ahead"):
            collective(x)
    if not rw.is_main():
        model(x).sum().backward()
    assert rw.all_reduce(x).tolist() == [[2, 2]]


@on_gpus(3)
def test_sends_and_overlapping_calls_are_not_taken_for_being_ahead():
    x = torch.ones(1, device=rw.device())
    for _ in range(3 if rw.rank() < 2 else 0):
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv if rw.rank() else dist.isend, x, 1 - rw.rank())]):
            work.wait()
    assert rw.all_reduce(x).item() == 3
    if rw.is_main():
        dist.all_reduce(x)
    assert rw.all_reduce(1) == 3  # Nothing of it goes over nccl, so the order does not matter.
    if not rw.is_main():
        dist.all_reduce(x)
    assert rw.all_reduce(x).item() == 9


@on_gpus(2)
def test_replaying_a_graph_is_not_taken_for_being_ahead():
    x, graph = torch.ones(1, device=rw.device()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
    for _ in range(3):
        graph.replay()
    assert rw.all_reduce(x).item() == 16


@on_gpus(2)
def test_a_mismatch_in_backward_names_the_line_of_backward():
    gathered = rw.all_gather(torch.ones(2, device=rw.device(), requires_grad=True))
    with pytest.raises(rw.MismatchError) as caught:
        gathered.sum().backward() if rw.is_main() else rw.barrier()
    assert str(caught.value).count(f"at test_collectives.py:{caught.tb.tb_lineno}") == 2, caught.value


@on_gpus(1, 3)
def test_a_large_gather_along_another_axis():
    importlib.import_module("collectives.test_gather").test_a_large_gather_along_another_axis()


@on_gpus(2, only_simulated=True)
def test_small_tensors_share_a_broadcast():
    def weights():
        small = [
            torch.full((n % 5, 3), n, dtype=(torch.half, torch.long)[n % 2], device=rw.device()) for n in range(200)
        ]
        return [*small, torch.ones(100_000, device=rw.device())]

    own = weights() if rw.is_main() else None
    nccl_calls()
    arrived = rw.broadcast(own)
    assert len(nccl_calls()) == 2
    assert all(torch.equal(got, want) and got.dtype == want.dtype for got, want in zip(arrived, weights(), strict=True))
    assert len({each.untyped_storage().data_ptr() for each in arrived if each.numel()}) == 161
