"""Fifty varied jobs that make no mistake. Any warning is an error."""

import contextlib
import copy
import random

import pytest
import torch
from checkpoints.run import RUNS_FSDP
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset, random_split

import rankwise as rw

CASES = [
    pytest.param(range(6), marks=pytest.mark.ranks(2, timeout=300)),
    pytest.param(range(6, 17), marks=[pytest.mark.ranks(2, timeout=300), pytest.mark.thorough]),
    pytest.param(range(17, 34), marks=[pytest.mark.ranks(3, timeout=300), pytest.mark.thorough]),
    pytest.param(range(34, 50), marks=[pytest.mark.ranks(4, timeout=300), pytest.mark.thorough]),
]


def new_net(draw):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    if draw.random() < 0.3:
        second.weight = first.weight
    middle = draw.choice([nn.BatchNorm1d(4), nn.LayerNorm(4), nn.Dropout(), nn.PReLU()])
    first.bias.requires_grad_(draw.random() < 0.7)
    second = nn.utils.parametrizations.spectral_norm(second) if draw.random() < 0.2 else second
    return nn.Sequential(first, middle, second, nn.Tanh()).to(
        draw.choice([torch.float32, torch.float64, torch.bfloat16])
    )


def wrapped(net, draw):
    size = rw.world_size()
    if RUNS_FSDP and not list(net.buffers()) and draw.random() < 0.4:
        shape = (2, 2) if size == 4 else (size,)
        return fully_shard(net, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)]))
    if draw.random() < 0.3:
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["2.bias"])
    option = draw.choice([None, "gradient_as_bucket_view", "static_graph"])
    model = rw.ddp(net, **{option: True} if option else {})
    return torch.compile(model, backend="eager") if draw.random() < 0.1 else model


def run_job(draw, folder):
    rw.seed(draw.randrange(100), per_rank=False)
    net = new_net(draw)
    data = TensorDataset(torch.randn(draw.randint(80, 99), 4).to(net[0].weight.dtype))
    train_set, test_set = random_split(data, [len(data) - (held := draw.randint(1, 9)), held])
    teacher = rw.ddp(copy.deepcopy(net).requires_grad_(False).eval())
    model = wrapped(net, draw)
    optimizer = draw.choice([torch.optim.SGD, torch.optim.AdamW])(model.parameters(), lr=0.01)
    loader = rw.TrainLoader(train_set, 24)
    rw.seed(0)

    accumulates = type(model) is DistributedDataParallel and not model.static_graph
    batches = draw.choice([loader, rw.until_shortest(DataLoader(rw.shard(train_set), 4, shuffle=True, drop_last=True))])
    with rw.Checkpoints(folder, {"model": model, "optimizer": optimizer, "loader": loader}) as checkpoints:
        checkpoints.restore()
        for step, (x,) in enumerate(batches):
            is_local = accumulates and step % 2 == 0
            with model.no_sync() if is_local else contextlib.nullcontext():
                loss = (model(x) + teacher(x)).square().mean()
                rw.assert_finite(loss)
                loss.backward()
            if not is_local:
                optimizer.step()
                optimizer.zero_grad()
            if rw.rank() == draw.randrange(8):
                rw.ShardSampler(range(step))
        checkpoints.save(1)
    with rw.evaluating(model) as net:
        own = rw.until_longest(DataLoader(test_set, 2, sampler=rw.ShardSampler(test_set)))
        outputs = [(net(x), is_real) for (x,), is_real in own]
    assert len(rw.all_gather(rw.concat_batches(output for output, is_real in outputs if is_real))) == held
    rw.check_replicas(model)
    rw.save_checkpoint(teacher.state_dict(), folder / "teacher.pt")


@pytest.mark.slow
@pytest.mark.parametrize("seeds", CASES, ids=str)
def test_healthy_jobs_give_no_warning(tmp_path, seeds):
    for seed in seeds:
        run_job(random.Random(seed), tmp_path / str(seed))
