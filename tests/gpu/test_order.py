"""No call touches the device before the ranks' headers agree, and the device's work for a save is small."""

import contextlib
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.gpus import launches, on_gpus
from torch import nn

import rankwise as rw
from rankwise.collectives import buffers
from rankwise.compat import comm, detr, mmcv, timm

pytestmark = pytest.mark.slow

# Each makes no collective, or takes no tensor.
NEVER_TOUCH_A_DEVICE = """
    LaunchError MismatchError NonFiniteError PeerError Placement RankwiseError RankwiseWarning ShardSampler StopSignal
    TrainLoader World allow barrier breakpoint concat_batches configure_logging configure_threads device init
    is_local_main is_main launchers load_checkpoint local_rank local_size main_first node_count node_group node_rank
    print progress rank seed shard shutdown spawn unwrap until_shortest world_size
"""


def calls():
    """With tensors that have to be converted or made contiguous."""
    x, one = torch.ones(3, 2, dtype=torch.bfloat16, device=rw.device()).T, torch.ones((), device=rw.device())
    model, spare = rw.ddp(nn.BatchNorm1d(2)), nn.Linear(1, 1)
    checkpoints = rw.Checkpoints("run", {"model": model})

    def evaluate():
        with rw.evaluating(model):
            pass

    return {
        "all_gather": lambda: rw.all_gather({"x": x, "listed": [{"x": x}]}, pad=0),
        "all_gather along dim 1": lambda: rw.all_gather(x.T, dim=1),
        "all_reduce": lambda: rw.all_reduce([x, 1], "mean"),
        "broadcast": lambda: rw.broadcast(x),
        "all_gather_object": lambda: rw.all_gather_object(x),
        "gather_object": lambda: rw.gather_object(x),
        "run_on_main": lambda: rw.run_on_main(lambda: x),
        "until_longest": lambda: next(rw.until_longest([x] * rw.is_main())),
        "average_metrics": lambda: rw.average_metrics({"loss": one if rw.is_main() else 1.0}),
        "average_metrics with a weight": lambda: rw.average_metrics({"loss": 1.0}, weight=one),
        "any_rank": lambda: rw.any_rank(one),
        "all_ranks": lambda: rw.all_ranks(one),
        "assert_same": lambda: rw.assert_same(x),
        "assert_finite": lambda: rw.assert_finite(x),
        "check_replicas": lambda: rw.check_replicas(model),
        "ddp": lambda: rw.ddp(spare),
        "evaluating": evaluate,
        "save_checkpoint": lambda: rw.save_checkpoint(model.state_dict(), "last.pt"),
        "Checkpoints": lambda: checkpoints.save(1),
        "Checkpoints to restore": checkpoints.restore,
        "load_into": lambda: rw.load_into({"model": model}, "run"),
        "map": lambda: rw.map(torch.neg, x, "mapped"),
        "reduce_dict": lambda: detr.reduce_dict({"loss": one, "x": x}),
        "all_reduce_mean": lambda: detr.all_reduce_mean(one),
        "reduce_across_processes": lambda: detr.reduce_across_processes(one),
        "scaled_all_reduce": lambda: detr.scaled_all_reduce([x]),
        "all_gather_batch": lambda: detr.all_gather_batch([x]),
        "reduce_loss_dict": lambda: comm.reduce_loss_dict({"loss": one}),
        "reduce_sum": lambda: mmcv.reduce_sum(x),
        "reduce_tensor": lambda: timm.reduce_tensor(x, 2),
        "sync_tensor_across_gpus": lambda: comm.sync_tensor_across_gpus(x),
        "the stacking all_gather": lambda: rw.compat.all_gather(x),
    }


@on_gpus(2)
def test_no_call_touches_the_device_before_the_headers_agree():
    """Rank 0 is a DDP step ahead, so its GPU is stuck until rank 1 catches up."""
    named, x, touched = calls(), torch.ones(1, device=rw.device()), {}
    assert set(dir(rw)) - named.keys() == set(NEVER_TOUCH_A_DEVICE.split())
    if rw.is_main():
        dist.all_reduce(x)
    for name, call in named.items():
        with launches() as touched[name], pytest.raises(rw.MismatchError, match=r"rank 0 .*which is 1 ahead"):
            call()
    if not rw.is_main():
        dist.all_reduce(x)
    assert {name: found for name, found in touched.items() if found} == {}
    for call in named.values():
        call()


@on_gpus(2, only_simulated=True)
def test_a_save_takes_a_few_launches_and_waits_however_many_tensors_it_has():
    from _simulated_gpu import take_pinned, take_waits

    def costs(call):
        take_pinned(), take_waits()
        with launches() as found:
            call()
        return len(found), take_waits(), take_pinned()

    def measure(layers, width):
        model = rw.ddp(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)), nn.BatchNorm1d(width)))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.rand(2, width, device=rw.device())).sum().backward()
        optimizer.step()
        with rw.Checkpoints(f"run-{layers}", {"model": model, "optimizer": optimizer}) as checkpoints:
            first, second = costs(lambda: checkpoints.save(1)), costs(lambda: checkpoints.save(2))
        assert (first[2] > 0, second[2]) == (True, 0)
        return costs(lambda: rw.check_replicas(model))[:2], second[:2]

    few, many = measure(2, 8), measure(100, 8)
    assert few == many == ((6, 1), (20, 5)), (few, many)
    # So a MiB stands for a GiB: that of the weights. With the moments there are three.
    mock.patch.object(buffers, "_BYTES_IN_A_PACK", buffers._BYTES_IN_A_PACK // 1024).start()
    (check_launches, check_waits), (save_launches, save_waits) = measure(64, 64)
    assert (check_waits, save_waits) == (1, 5)
    assert check_launches <= 36
    assert save_launches <= 130


@on_gpus(2)
def test_a_save_has_the_queued_values_whether_or_not_memory_can_be_pinned():
    for step, fault in enumerate(["", "pin"]):
        os.environ["SIMULATED_GPU_FAULT"] = fault
        dtypes = torch.uint8, torch.float64, torch.bfloat16, torch.bool
        values = {str(dtype): torch.zeros(3, 5, dtype=dtype, device=rw.device()).T for dtype in dtypes}
        with rw.Checkpoints(f"run-{step}", {"values": values | {"empty": torch.empty(0, device=rw.device())}}) as steps:
            torch.cuda._sleep(3 * 10**8)
            for tensor in values.values():
                tensor[1].fill_(1)
            steps.save(1)
            expected = {name: each.cpu() for name, each in values.items()} | {"empty": torch.empty(0)}
        torch.testing.assert_close(rw.load_checkpoint(f"run-{step}/step-00000001")["values"], expected)


@on_gpus(2)
def test_any_changed_bit_in_any_pack_is_found():
    mock.patch.object(buffers, "_BYTES_IN_A_PACK", 20_000).start()
    model = nn.ParameterList(torch.ones(length, dtype=torch.bfloat16) for length in (3, 9001, 1, 30_000, 77)).to(
        rw.device()
    )
    for parameter in (*model, None):
        with contextlib.nullcontext() if parameter is None else pytest.raises(rw.MismatchError):
            if parameter is not None:
                parameter.data[-1] += rw.rank() / 128
            rw.check_replicas(model)
        for each in model:
            each.data.fill_(1)
    rw.check_replicas(model if rw.rank() else model.cpu())
    model[1].data[5] = math.nan
    with pytest.raises(rw.NonFiniteError, match=r"value\.1 has NaN"):
        rw.assert_finite(model)
