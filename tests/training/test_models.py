import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwise as rw


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "bare": lambda net: net,
    "ddp": lambda net: rw.ddp(net),
    "compiled": compiled,
    "compiled ddp": lambda net: compiled(rw.ddp(net)),
    "ddp of compiled": lambda net: rw.ddp(compiled(net)),
}


def normalized():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())


@pytest.mark.ranks(1, 2)
def test_ddp_starts_from_the_main_ranks_weights_and_averages_gradients():
    rw.seed(0, per_rank=True)
    model = rw.ddp(nn.Linear(1, 1, bias=False), gradient_as_bucket_view=True)
    assert (type(model), model.gradient_as_bucket_view) == (DistributedDataParallel, True)
    rw.assert_same(model.state_dict())
    model(torch.tensor([rw.rank() + 1.0])).backward()
    assert model.module.weight.grad.item() == (rw.world_size() + 1) / 2


@pytest.mark.ranks(1)
def test_unwrap_undoes_every_wrapper_and_ddp_refuses_a_second():
    for name, wrap in WRAPPERS.items():
        net = nn.Linear(1, 1)
        model = wrap(net)
        assert rw.unwrap(model) is net
        if "ddp" in name:
            with pytest.raises(ValueError, match="already wrapped"):
                rw.ddp(model)


def test_a_child_called_module_is_not_a_wrapper():
    net = nn.ModuleDict({"module": nn.Linear(1, 1)})
    assert rw.unwrap(net) is net


def test_a_model_must_be_a_module():
    with pytest.raises(TypeError, match="Module, not type"):
        rw.ddp(nn.Linear)


def test_one_of_several_ranks_must_call_init_before_ddp(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(rw.RankwiseError, match=r"Call rankwise.init\(\) before ddp"):
        rw.ddp(nn.Linear(1, 1))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "wrapper",
    [name if name in ("bare", "compiled ddp") else pytest.param(name, marks=pytest.mark.thorough) for name in WRAPPERS],
)
def test_uneven_evaluation_scores_as_the_main_rank_alone_would(wrapper):
    model = WRAPPERS[wrapper](original := normalized())
    original(torch.randn(4, 2) + 5 * rw.rank())  # Each rank's statistics drift apart.
    before = copy.deepcopy(original.state_dict())
    data = torch.arange(4.0).reshape(2, 2)  # The last rank has no batch.
    expected = rw.broadcast(copy.deepcopy(original).eval()(data).detach())
    with rw.evaluating(model) as net:
        assert net is original
        batches = [net(row[None]) for row in rw.shard(data)]
    result = rw.all_gather(rw.concat_batches(batches))
    torch.testing.assert_close(result, expected)
    assert not result.requires_grad
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("compiled ddp", marks=pytest.mark.thorough)])
def test_evaluating_does_not_change_training(wrapper):
    def train(evaluates):
        model = WRAPPERS[wrapper](normalized())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        rw.seed(0, per_rank=True)
        for _ in range(3):
            loss = model(torch.randn(4, 2)).square().sum()
            if evaluates:  # Even between a forward and its backward.
                with rw.evaluating(model) as net:
                    net(torch.ones(1 + rw.rank(), 2))
            loss.backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(evaluates=True), train(evaluates=False), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_the_main_rank_alone_can_evaluate_the_unwrapped_model():
    model = rw.ddp(normalized())
    model(torch.randn(4, 2)).sum().backward()
    score = rw.unwrap(model).eval()(torch.ones(3, 2)).sum().item() if rw.is_main() else None
    rw.barrier()
    assert isinstance(rw.broadcast(score), float)


@pytest.mark.ranks(2)
def test_entering_on_one_rank_is_an_error_and_not_a_hang():
    model = rw.ddp(normalized())
    with pytest.raises(rw.MismatchError, match=r"(?s)evaluating at test_models.py.*barrier"):
        rw.evaluating(model).__enter__() if rw.is_main() else rw.barrier()
    assert model.training


@pytest.mark.ranks(3)
def test_evaluating_keeps_to_the_group_of_the_wrapper():
    group = torch.distributed.new_group([1, 2])
    if rw.rank():
        model = rw.ddp(normalized(), process_group=group)
        model.module[1].running_mean.fill_(rw.rank())
        with rw.evaluating(model) as net:
            assert net[1].running_mean.tolist() == [1, 1]
    rw.barrier()


@pytest.mark.ranks(2)
def test_unusual_buffers_are_left_alone():
    net = nn.Sequential(nn.LazyBatchNorm1d())
    net.register_buffer("graph", torch.eye(2).to_sparse())
    net.register_buffer("positions", torch.arange(3).expand(2, 3))
    net.register_buffer("cache", torch.ones(1 + rw.rank()))
    net.register_buffer("steps", torch.tensor(rw.rank()))
    with rw.evaluating(net):
        assert (len(net.cache), int(net.steps)) == (1 + rw.rank(), 0)
    assert net.steps == rw.rank()


class Merging(nn.Module):
    """Like a LoRA layer, which folds its weights together in eval mode."""

    is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)


def test_each_module_gets_its_mode_back_even_after_an_error():
    frozen, merging = nn.BatchNorm1d(1).eval(), Merging()
    model = nn.Sequential(nn.Sequential(frozen), nn.Sequential(frozen), merging)
    with pytest.raises(KeyError), rw.evaluating(model):
        raise KeyError if merging.is_merged else ValueError
    assert (model.training, model[1].training, frozen.training, merging.is_merged) == (True, True, False, False)
    assert torch.is_grad_enabled()
