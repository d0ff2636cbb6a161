"""The checks on FSDP2, tensor parallelism and other DTensors."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rankwise as rw

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 does not run on the CPU")


def mesh_of(*shape):
    return init_device_mesh(rw.device().type, shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def new_net():
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4), nn.Tanh()).to(rw.device())


def step_and_check(model, x, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    model(x.to(rw.device())).sum().backward()
    optimizer.step()
    with rw.evaluating(model) as net:
        net(x.to(rw.device()))
    rw.check_replicas(model)
    rw.assert_finite(model)
    rw.Checkpoints(folder, {"model": model}, background=False).save(1)


@pytest.mark.ranks(4)
def test_healthy_sharded_models_are_silent(tmp_path):
    for number, mesh in enumerate((mesh_of(4), mesh_of(2, 2))):
        rw.seed(0, per_rank=False)
        model = fully_shard(new_net(), mesh=mesh)
        rw.seed(0, per_rank=True)
        step_and_check(model, torch.randn(2, 4), tmp_path / str(number))
    rw.seed(0, per_rank=False)
    model = parallelize_module(
        new_net(), mesh["inner"], {"1": ColwiseParallel(), "2": RowwiseParallel()}, src_data_rank=None
    )
    step_and_check(model, torch.randn(2, 4), tmp_path / "parallel")


@pytest.mark.ranks(4)
def test_replicas_of_shards_that_were_seeded_by_rank_are_refused(tmp_path):
    rw.seed(0, per_rank=True)
    mesh = mesh_of(2, 2)
    pattern = (
        r"1\.weight\S* differ[^\n]*\n  rank \d [^\n]*reference\n  rank \d [^\n]*largest difference[^\n]*\nThe usual"
    )
    model = fully_shard(new_net(), mesh=mesh)
    with pytest.raises(rw.MismatchError, match=pattern), rw.evaluating(model):
        pass
    with rw.allow("different-replicas"), rw.evaluating(model) as net:
        net(torch.ones(1, 4).to(rw.device()))
    with pytest.raises(rw.MismatchError, match=pattern):  # The forward pass has left it unsharded.
        rw.check_replicas(model)
    with pytest.raises(rw.MismatchError, match=pattern):
        rw.Checkpoints(tmp_path, {"model": fully_shard(new_net(), mesh=mesh)}, background=False).save(1)


@pytest.mark.ranks(4)
def test_each_block_is_compared_among_the_ranks_that_hold_it(tmp_path):
    mesh = mesh_of(2, 2)

    def on(mesh, placements, value):
        return DTensor.from_local(torch.full((2, 2), float(value), device=rw.device()), mesh, placements)

    outer, inner = mesh.get_coordinate()
    for number, (part, placements, healthy, drifted) in enumerate(
        [
            (mesh, [Shard(0), Replicate()], outer, inner),
            (mesh, [Replicate(), Shard(1)], inner, outer),
            (mesh, [Replicate(), Replicate()], 1, rw.rank() == 3),
            (mesh["inner"], [Shard(0)], inner, outer),
        ]
    ):
        model = nn.ParameterDict({"a": on(mesh, [Shard(0), Shard(1)], rw.rank()), "b": on(part, placements, healthy)})
        checkpoints = rw.Checkpoints(tmp_path / str(number), {"model": model})
        checkpoints.save(1)
        model["b"].data.to_local().fill_(drifted)
        with pytest.raises(rw.MismatchError, match=r'replicas of state\["model"\]\["b"\] differ'):
            checkpoints.save(2)
        assert checkpoints.restore() == 1
        assert [model[name].to_local().unique().item() for name in "ab"] == [rw.rank(), healthy]


@pytest.mark.ranks(4)
def test_meshes_of_one_shape_over_other_ranks_and_copies_of_empty_shards(tmp_path):
    def state(seed):
        rw.seed(seed, per_rank=False)
        models = {name: fully_shard(nn.Linear(4, 3), mesh=mesh[name]) for name in ("outer", "inner")}
        head = fully_shard(nn.Linear(4, 1), mesh=whole)
        return models | {
            "head": head,
            "masters": torch.optim.SGD([each.detach().clone() for each in head.parameters()]),
        }

    def values(state):
        tensors = [*state.pop("masters").param_groups[0]["params"], *nn.ModuleDict(state).parameters()]
        return [each.to_local().tolist() for each in tensors]

    mesh, whole = mesh_of(2, 2), mesh_of(4)
    rw.Checkpoints(tmp_path, first := state(0)).save(1)
    rw.Checkpoints(tmp_path, second := state(1)).restore()
    assert values(first) == values(second)


@pytest.mark.ranks(4)
def test_a_nan_in_one_shard_is_found(tmp_path):
    rw.seed(0, per_rank=False)
    model = fully_shard(new_net(), mesh=mesh_of(4))
    if rw.rank() == 2:
        model[2].weight.data.to_local().fill_(math.nan)
    with pytest.raises(rw.NonFiniteError, match=r"rank 2 \S+  value.2.weight has NaN"):
        rw.assert_finite(model)
    with pytest.raises(rw.NonFiniteError, match=r'state\["model"\].2.weight has NaN, on rank 2\.'):
        rw.Checkpoints(tmp_path, {"model": model}, background=False).save(1)


@pytest.mark.ranks(4)
def test_a_part_of_a_dtensor_is_not_taken_for_the_whole():
    weight = distribute_tensor(torch.arange(8.0).to(rw.device()), mesh_of(4), [Shard(0)], src_data_rank=None)
    norm, has_large, all_are_small = weight.norm(), (weight > 6).int().max(), (weight < 6).int().min()
    for call, value, expected in [
        (lambda x: rw.average_metrics({"norm": x})["norm"], norm, math.sqrt(140)),
        (lambda x: rw.average_metrics({"one": 1}, weight=x)["one"], weight.sum(), 1),
        (lambda x: rw.all_reduce(x, "mean").item(), norm, math.sqrt(140)),
        (lambda x: rw.all_gather(x)[0].item(), norm, math.sqrt(140)),
        (rw.all_ranks, has_large, True),
        (rw.any_rank, all_are_small, False),
    ]:
        with pytest.raises(TypeError, match=r"Call \.full_tensor\(\)"):
            call(value)
        assert call(value.full_tensor()) == pytest.approx(expected)
    assert (rw.any_rank(has_large), rw.all_ranks(all_are_small), rw.all_ranks(norm > 11)) == (True, False, True)
