"""`init(seed=)`: one stream during the set-up, and then one for each part of the data."""

import pytest
import torch
from checkpoints.loop_run import build, mesh_for
from checkpoints.run import RUNS_FSDP
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import get_worker_info, random_split

import rankwise as rw

needs_fsdp = pytest.mark.skipif(not RUNS_FSDP, reason="this FSDP2 cannot run on the CPU")


def streams():
    """For each rank, the lowest rank that draws the same numbers."""
    draws = rw.all_gather(torch.rand(1, dtype=torch.float64)).tolist()
    return [draws.index(each) for each in draws]


@pytest.mark.ranks(2)
def test_a_bare_seed_is_refused_until_a_shared_one_has_come():
    with pytest.raises(rw.RankwiseError, match=r"rw.init\(seed=3\).*per_rank=True"):
        rw.seed(3)
    rw.seed(3, per_rank=True)
    as_released = torch.rand(1)
    rw.seed(3, per_rank=False)
    rw.seed(3)
    assert torch.rand(1) == as_released


@pytest.mark.ranks(3)
@pytest.mark.parametrize("first", ["batch", "sampler", "step"])
def test_the_set_up_is_shared_and_training_is_not(first):
    rw.init(seed=0)
    rw.assert_same((random_split(range(50), [40, 10])[1].indices, nn.init.orthogonal_(torch.empty(3, 3))))
    loader, optimizer = rw.TrainLoader(range(9), 3), torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert streams() == [0, 0, 0]
    optimizer.step() if first == "step" else next(iter(loader if first == "batch" else rw.ShardSampler(range(9))))
    assert streams() == [0, 1, 2]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index, torch.rand(()), str(getattr(get_worker_info(), "seed", None))


@pytest.mark.ranks(2)
def test_the_loader_follows_the_seed_unless_it_is_restored():
    def first_batch(seed, state=None):
        rw.init(seed=seed)
        loader = rw.TrainLoader(Noisy(), 64)
        loader.load_state_dict(state or loader.state_dict())
        state, (indices, noise, _) = loader.state_dict(), next(iter(loader))
        return state, indices.tolist(), set(noise.tolist())

    one, two = first_batch(1), first_batch(2)
    assert (one[1] != two[1], one[2] & two[2]) == (True, set())
    assert first_batch(1) == first_batch(2, one[0]) == one


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("forked_workers")
def test_a_workers_seed_differs_by_rank_and_epoch_and_is_resumed():
    first, second = (rw.TrainLoader(Noisy(), 64, num_workers=1) for _ in range(2))
    seeds = [batch[2][0] for batch in first]
    second.load_state_dict(first.state_dict())
    seeds += [batch[2][0] for batch in first]
    assert len(set(rw.all_gather(seeds))) == 4
    assert [batch[2][0] for batch in second] == seeds[1:]


@pytest.mark.ranks(2)
def test_a_file_of_another_seed_leaves_the_random_state_alone(tmp_path):
    def head_after_loading(seed):
        rw.init(seed=seed)
        rw.load_checkpoint(tmp_path / "pretrained.pt")
        return torch.rand(()).item()

    rw.init(seed=0)
    torch.rand(5)
    rw.save_checkpoint({}, tmp_path / "pretrained.pt")
    following = torch.rand(()).item()
    assert head_after_loading(0) == following
    assert len({following, head_after_loading(1), head_after_loading(2)}) == 3


@needs_fsdp
@pytest.mark.ranks(4)
def test_ranks_that_hold_parts_of_one_model_get_the_same_data_and_the_same_stream():
    mesh = mesh_for("tensor parallel")
    rw.init(seed=0)
    model = build("tensor parallel", mesh)
    for use in rw.shard, rw.ShardSampler, lambda data: rw.TrainLoader(data, 4):
        with pytest.raises(rw.RankwiseError, match=r'parts of one model.*group=mesh\["dp"\]'):
            list(use(range(8)))
    for use in rw.shard, rw.ShardSampler:
        assert rw.all_gather(list(use(range(2), group=mesh["dp"]))) == [0, 0, 1, 1]
    for seed in lambda: rw.init(seed=0), lambda: rw.seed(0):
        seed()
        next(iter(rw.TrainLoader(range(8), 4, group=mesh["dp"])))
        assert streams() == [0, 0, 2, 2]
    rw.init(seed=0)
    torch.optim.SGD(model.parameters()).step()
    assert streams() == [0, 0, 2, 2]


@needs_fsdp
@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["fsdp", "hsdp"])
def test_a_model_that_is_only_sharded_needs_no_group(shape):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = fully_shard(nn.Linear(4, 4), mesh=mesh)
    assert rw.all_gather(list(rw.ShardSampler(range(4)))) == [0, 1, 2, 3]
    weight = model.weight
    with rw.evaluating(model):
        model(torch.ones(4))
    assert model.weight is weight  # Sharded again, as an average of the weights needs.


@needs_fsdp
@pytest.mark.ranks(4)
def test_nor_does_one_that_is_sharded_over_fewer_ranks_after_its_forward_pass():
    from torch.distributed.fsdp import fully_shard

    model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), init_device_mesh("cpu", (4,))
    for module in model[0], model:
        fully_shard(module, mesh=mesh, reshard_after_forward=2)
    with torch.no_grad():
        model(torch.ones(4))
    assert list(rw.ShardSampler(range(4))) == [rw.rank()]


@pytest.mark.ranks(4)
def test_a_mesh_is_a_group():
    mesh = mesh_for("tensor parallel")
    assert rw.all_gather([rw.rank()], group=mesh["dp"]) == [rw.rank() % 2, rw.rank() % 2 + 2]
    assert (rw.rank(mesh["dp"]), rw.world_size(mesh["tp"])) == (rw.rank() // 2, 2)
    with pytest.raises(ValueError, match=r'mesh\["dp"\]'):
        rw.barrier(group=mesh)


def test_ranks_with_the_same_data_share_a_stream_after_a_resume_on_more_ranks(jobs):
    source = """
        import torch, rankwise as rw
        from torch.distributed.device_mesh import init_device_mesh
        mesh = init_device_mesh("cpu", (2, rw.init(seed=0).size // 2), mesh_dim_names=("dp", "tp"))
        with rw.Checkpoints("run", {}) as checkpoints:
            for _ in checkpoints.loop(rw.TrainLoader(range(8), 2, group=mesh["dp"]), steps=rw.world_size()):
                draws = rw.all_gather(torch.rand(1)).tolist()
        print([draws.index(each) for each in draws])
    """
    assert [jobs.run_ranks(source, size)[0].stdout for size in (2, 4)] == ["[0, 1]\n", "[0, 0, 2, 2]\n"]
