"""Fifty varied jobs that make no mistake. Each is stopped and resumed, and no check may refuse it."""

import copy
import math
import random

import pytest
import torch
from checkpoints.optimizers import PassesOn, Sharpness, WithMasters, zero
from checkpoints.run import RUNS_FSDP
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset, random_split

import rankwise as rw

KINDS = ("plain", "average", "GAN", "LoRA", "wrapper", "ZeRO", "masters", "probe", "metrics", "tensor parallel")
CASES = [
    pytest.param(range(10), marks=pytest.mark.ranks(2, timeout=300)),
    pytest.param(range(10, 30), marks=[pytest.mark.ranks(3, timeout=300), pytest.mark.thorough]),
    pytest.param(range(30, 50), marks=[pytest.mark.ranks(4, timeout=300), pytest.mark.thorough]),
]


def new_net(draw, kind):
    first, second = nn.Linear(4, 12), nn.Linear(12, 4)
    if kind == "tensor parallel":
        return nn.Sequential(nn.LayerNorm(4), first, second, nn.Tanh()).to(rw.device())
    middle, last = draw.choice([nn.BatchNorm1d(4), nn.LayerNorm(4), nn.Dropout(), nn.PReLU()]), nn.Linear(4, 4)
    middle = nn.Dropout() if kind == "masters" else middle  # The simulated GPU has no norms in bfloat16.
    third = nn.Linear(4, 4)
    if draw.random() < 0.3:
        last.weight = third.weight
    first.bias.requires_grad_(draw.random() < 0.7)
    second = (
        nn.utils.parametrizations.spectral_norm(second) if draw.random() < 0.2 and rw.device().type == "cpu" else second
    )
    net = nn.Sequential(first, second, middle, third, last, nn.Tanh())
    if kind == "LoRA":
        net[:2].requires_grad_(False)
    if draw.random() < 0.3:
        net.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    return net.to(rw.device(), torch.bfloat16 if kind == "masters" else draw.choice([torch.float32, torch.float64]))


def wrapped(net, draw, kind):
    """The model, and its data-parallel group."""
    size = rw.world_size()
    mesh = init_device_mesh(rw.device().type, (size // 2, 2) if size == 4 else (1, size), mesh_dim_names=("dp", "tp"))
    if kind == "tensor parallel" and RUNS_FSDP:
        plan = {"1": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(net, mesh["tp"], plan, src_data_rank=None)
        return fully_shard(net, mesh=mesh["dp"]), mesh["dp"].get_group()
    if RUNS_FSDP and kind not in ("ZeRO", "masters") and not list(net.buffers()) and draw.random() < 0.6:
        return fully_shard(net, mesh=mesh if size == 4 else mesh["tp"]), None
    if kind == "plain":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["3.bias"])
    option = draw.choice([None, "gradient_as_bucket_view"])
    model = rw.ddp(net, **{option: True} if option else {})
    return torch.compile(model, backend="eager") if draw.random() < 0.1 and rw.device().type == "cpu" else model, None


def new_optimizer(model, draw, kind):
    options = {"lr": 0.01, "foreach": False}
    if kind == "ZeRO":
        return zero(model.parameters(), torch.optim.AdamW, **options)
    if kind == "masters":
        return WithMasters(model.parameters())
    inner = draw.choice([torch.optim.SGD, torch.optim.AdamW])(model.parameters(), **options)
    return draw.choice([Sharpness, PassesOn])(inner) if kind == "wrapper" else inner


def run_job(seed, folder, last_step):
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    rw.seed(draw.randrange(100), per_rank=False)
    net = new_net(draw, kind)
    dtype = next(net.parameters()).dtype
    data = TensorDataset(torch.randn(draw.randint(80, 99), 4).to(dtype))
    train_set, test_set = random_split(data, [len(data) - (held := draw.randint(1, 9)), held])
    teacher = rw.ddp(copy.deepcopy(net).requires_grad_(False).eval())
    model, group = wrapped(net, draw, kind)
    optimizer = new_optimizer(model, draw, kind)
    loader = rw.TrainLoader(train_set, 24, group=group)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "notes": {"best": math.inf}}
    if isinstance(optimizer, torch.optim.Optimizer):
        state["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    if kind == "average":
        state["average"] = {name: each.detach().clone() for name, each in net.named_parameters()}
    if kind == "GAN":
        critic = state["critic"] = rw.ddp(nn.Linear(4, 1).to(dtype))
        state["critic's optimizer"] = torch.optim.Adam(critic.parameters())
    if kind == "metrics":
        state["metric"] = pytest.importorskip("torchmetrics").MeanMetric().to(rw.device())
    probe = nn.Linear(4, 1).to(rw.device(), dtype)
    probes_optimizer = torch.optim.Adam(probe.parameters())
    rw.seed(0, per_rank=group is None)

    best = rw.Checkpoints(folder / "best", {"model": model}, keep=1)
    with rw.Checkpoints(folder, state, keep=draw.choice([1, 2, None])) as checkpoints, best:
        checkpoints.restore()
        while loader.step < last_step:
            x = next(iter(loader))[0].to(rw.device())
            output = model(x)
            loss = (output + teacher(x)).square().mean()
            if kind == "GAN":
                loss = loss + critic(output).mean()
            rw.assert_finite(loss)
            loss.backward()
            for each in (each for each in state.values() if hasattr(each, "zero_grad") and hasattr(each, "step")):
                each.step()
                each.zero_grad()
            if "scheduler" in state:
                state["scheduler"].step()
            for name, average in state.get("average", {}).items():
                average.mul_(0.5).add_(net.get_parameter(name).detach())
            if kind == "metrics":
                state["metric"].update(loss.detach())
            for (features,) in rw.TrainLoader(train_set, 48) if kind == "probe" else ():
                probe(features.to(rw.device())).sum().backward()
                probes_optimizer.step()
            if rw.rank() == loader.step:
                rw.ShardSampler(range(loader.step))
            best.save(loader.step)
            checkpoints.save(loader.step)
    with rw.evaluating(model) as net:
        own = rw.until_longest(DataLoader(test_set, 2, sampler=rw.ShardSampler(test_set)))
        outputs = [(net(x.to(rw.device())[:1]).expand(len(x), 4), is_real) for (x,), is_real in own]
    assert len(rw.all_gather(rw.concat_batches(output for output, is_real in outputs if is_real))) == held
    rw.check_replicas(model)
    rw.save_checkpoint(teacher.state_dict(), folder / "teacher.pt")
    return rw.load_checkpoint(folder / f"step-{last_step:08}")["model"]


def run_jobs(seeds, folder):
    for seed in seeds:
        unbroken = run_job(seed, folder / f"{seed}-unbroken", 4)
        run_job(seed, folder / str(seed), 2)
        torch.testing.assert_close(run_job(seed, folder / str(seed), 4), unbroken, rtol=0, atol=0, msg=f"job {seed}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:DTensor random operators")
@pytest.mark.parametrize("seeds", CASES, ids=str)
def test_healthy_jobs_are_never_refused_and_resume_exactly(tmp_path, seeds):
    run_jobs(seeds, tmp_path)
