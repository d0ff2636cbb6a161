"""Replicas that drift apart."""

import contextlib
import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwise as rw


def new_net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def train(forward, optimizer, before_step=lambda: None):
    for _ in range(2):
        optimizer.zero_grad()
        forward(torch.randn(5, 3).to(rw.device())).square().sum().backward()
        before_step()
        optimizer.step()


def trained(mistake=None):
    rw.seed(0, per_rank=True)
    model = rw.ddp(new_net())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    on_main = {
        "clipping": lambda: nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=False),
        "scheduler": lambda: optimizer.param_groups[0].update(lr=0.001),
    }.get(mistake if rw.is_main() else None, lambda: None)
    train(model.module if mistake == "unwrapped" else model, optimizer, on_main)
    return model, optimizer


def evaluate(model, optimizer=None, folder=None):
    with rw.evaluating(model):
        pass


def save_file(model, optimizer, folder):
    rw.save_checkpoint(model.state_dict(), folder / "last.pt")


def save_step(model, optimizer, folder):
    rw.Checkpoints(folder, {"model": model, "optimizer": optimizer}, background=False).save(1)


PLACES = evaluate, save_file, save_step


def refused(pattern):
    return pytest.raises(rw.MismatchError, match=f"(?s){pattern}")


@pytest.mark.ranks(3)
def test_each_mistake_is_refused_wherever_it_is_seen_until_it_is_allowed(tmp_path):
    for mistake, place in itertools.product(("unwrapped", "clipping", "scheduler"), PLACES):
        model, optimizer = trained(mistake)
        odd_ones = "ranks 1-2 " if mistake == "unwrapped" else "rank 0 "
        pattern = rf"replicas of \S+0\.weight\S* differ.*{odd_ones}[^\n]*largest difference.*model.module.*scheduler"
        for _ in range(2):
            with refused(rf'{pattern}.*call rw.allow\("different-replicas"\).$'):
                place(model, optimizer, tmp_path / mistake)
        with rw.allow("different-replicas") if rw.rank() == 2 else contextlib.nullcontext():
            place(model, optimizer, tmp_path / mistake)
        del model
        gc.collect()


@pytest.mark.ranks(2)
def test_drifted_replicas_replace_nothing_and_are_kept_aside(tmp_path):
    model, optimizer = trained()
    checkpoints = rw.Checkpoints(tmp_path, {"model": model.module, "optimizer": optimizer}, keep=1)
    checkpoints.save(1)
    save_file(model, optimizer, tmp_path)
    good = model.module[0].weight.detach().cpu().clone()
    train(model.module, optimizer)
    main = rw.broadcast(model.module[0].weight.detach().cpu())
    with refused("Step 1 is untouched. This state is kept in .*refused-step-00000007"):
        checkpoints.save(7)
    with refused("last.pt is untouched. This state is kept in .*last.pt.refused"):
        save_file(model, optimizer, tmp_path)
    for name, weight in ("step-00000001", good), ("refused-step-00000007", main):
        assert torch.equal(rw.load_checkpoint(tmp_path / name)["model"]["0.weight"], weight)
    for name, weight in ("last.pt", good), ("last.pt.refused", main):
        assert torch.equal(rw.load_checkpoint(tmp_path / name)["module.0.weight"], weight)
    rw.run_on_main(lambda: (tmp_path / "refused-step-00000007").rename(tmp_path / "step-00000007"))
    assert (checkpoints.restore(), torch.equal(model.module[0].weight.cpu(), main)) == (7, True)


@pytest.mark.ranks(3)
def test_a_difference_by_rounding_is_refused_only_on_request(tmp_path):
    model, optimizer = trained()
    weight = model.module[2].weight
    optimizer.state[weight]["momentum_buffer"] *= 1 + rw.rank()
    with refused("momentum_buffer"):
        save_step(model, optimizer, tmp_path)
    for tensor in model.parameters():
        tensor.data *= 1 + 4e-4 * rw.rank()
    for place in PLACES:
        place(model, optimizer, tmp_path)
    rw.Checkpoints(tmp_path / "average", {"model": model, "average": {"weight": 0.5 * weight.detach()}}).save(1)
    with refused("0.weight differ"):
        rw.check_replicas(model)
    weight.data *= 1 + 4e-4 * rw.rank()
    for place in PLACES:
        with refused(r"2\.weight\S* differ"):
            place(model, optimizer, tmp_path)


@pytest.mark.ranks(2)
def test_allowing_drift_does_not_allow_other_state_to_differ(tmp_path):
    model, optimizer = trained("unwrapped")
    with rw.allow("different-replicas"), refused("seen.*`per_rank`"):
        rw.Checkpoints(tmp_path, {"model": model, "optimizer": optimizer, "notes": {"seen": rw.rank()}}).save(1)


@pytest.mark.ranks(2)
def test_an_average_of_a_state_dict_may_differ_in_its_statistics(tmp_path):
    model, _ = trained()
    first, second = copy.deepcopy(model.state_dict()), {}
    rw.Checkpoints(tmp_path, {"model": model, "average": first}).save(1)
    rw.Checkpoints(tmp_path, {"model": model, "average": second}).restore()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_model_that_nothing_keeps_equal_belongs_in_per_rank(tmp_path):
    rw.seed(0, per_rank=True)
    first, second = (new_net().to(rw.device()) for _ in range(2))
    with refused("`per_rank`"):
        rw.Checkpoints(tmp_path, {"ensemble": first}).save(1)
    rw.Checkpoints(tmp_path, {}, per_rank={"ensemble": first}).save(1)
    rw.Checkpoints(tmp_path, {}, per_rank={"ensemble": second}).restore()
    assert torch.equal(first[0].weight, second[0].weight)


@pytest.mark.ranks(2)
def test_a_copy_made_before_wrapping_is_refused():
    rw.seed(0, per_rank=True)
    average = copy.deepcopy(net := new_net().to(rw.device()))
    evaluate(rw.ddp(net))
    with refused(r"in evaluating at test_replicas.py:\d+.*init\(seed=0\)"):
        evaluate(average)


@pytest.mark.ranks(3)
def test_check_replicas_names_the_parameter_the_ranks_and_the_difference():
    model, _ = trained()
    rw.check_replicas(model)
    model.module[2].bias.data += 0.25 * (rw.rank() == 0)
    table = (
        r"\n  rank 0 \S+ +the largest difference from rank 1 is 0.25\n  rank 1 \S+ +the reference\n  rank 2 .* equal"
    )
    for _ in range(2):
        with pytest.raises(rw.MismatchError, match=rf"the replicas of model.2.bias differ.{table}"):
            rw.check_replicas(model)
    assert rw.all_reduce(1) == 3


@pytest.mark.ranks(2)
def test_other_architectures_are_an_error_only_on_request():
    stage = nn.Linear(2, 2 + rw.rank()).to(rw.device())
    evaluate(stage)
    with pytest.raises(rw.MismatchError, match=r"(?s)model.weight differ.*\[2, 2\].*\[3, 2\]"):
        rw.check_replicas(stage)


@pytest.mark.ranks(2)
def test_a_model_whose_group_is_gone_does_not_stop_a_save(tmp_path):
    model = rw.ddp(new_net(), process_group=(group := dist.new_group([0, 1])))
    dist.destroy_process_group(group)
    save_file(model, None, tmp_path)
    assert rw.load_checkpoint(tmp_path / "last.pt").keys() == model.state_dict().keys()


@pytest.mark.ranks(2)
def test_ignored_parameters_may_differ_and_each_rank_gets_its_own_back(tmp_path):
    rw.seed(0, per_rank=True)
    net = new_net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["2.weight"])
    model = rw.ddp(net)
    train(model, optimizer := torch.optim.SGD(model.parameters(), 0.01, momentum=0.5))
    for place in PLACES:
        place(model, optimizer, tmp_path)
    rw.check_replicas(model)
    rw.check_replicas(net)
    net[0].bias.data += rw.rank()
    with refused("differ"):
        save_step(model, optimizer, tmp_path)
    net[0].bias.data.copy_(rw.broadcast(net[0].bias.data))
    own = copy.deepcopy((net.state_dict(), optimizer.state_dict()["state"]))
    train(model, optimizer)
    rw.Checkpoints(tmp_path, {"model": model, "optimizer": optimizer}).restore()
    torch.testing.assert_close((net.state_dict(), optimizer.state_dict()["state"]), own, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_gradients_that_are_not_yet_averaged_do_not_count(tmp_path):
    model, optimizer = trained()
    with model.no_sync():
        model(torch.randn(5, 3).to(rw.device())).sum().backward()
    for place in PLACES:
        place(model, optimizer, tmp_path)
    rw.check_replicas(model)


@pytest.mark.ranks(3)
def test_each_group_is_compared_by_itself(tmp_path):
    rw.seed(0, per_rank=True)
    groups = dist.new_group([0]), dist.new_group([1, 2])
    shared, model = rw.ddp(new_net()), rw.ddp(new_net(), process_group=groups[bool(rw.rank())])
    evaluate(model)
    save_file(shared, None, tmp_path)
    model.module[0].bias.data += rw.rank()
    with refused(r"Sequential.0.bias differ.\n  rank 1 [^\n]*\n  rank 2 [^\n]* is 1\n"):
        save_file(shared, None, tmp_path)


@pytest.mark.ranks(2)
def test_a_model_that_is_gone_is_not_checked(tmp_path):
    model, optimizer = trained("unwrapped")
    gone = weakref.ref(model)
    del model
    assert gone() is None
    rw.save_checkpoint(optimizer.state_dict(), tmp_path / "last.pt")


@pytest.mark.ranks(1, 2)
def test_a_frozen_model_is_wrapped_with_the_main_ranks_weights(tmp_path):
    rw.seed(0, per_rank=True)
    net = new_net().requires_grad_(False).eval()
    main = rw.broadcast(copy.deepcopy(net))
    teacher, x = rw.ddp(net, find_unused_parameters=True), torch.ones(2, 3, requires_grad=True)
    assert (isinstance(teacher, DistributedDataParallel), rw.unwrap(teacher)) == (True, net)
    assert list(teacher.state_dict()) == [f"module.{key}" for key in net.state_dict()]
    for _ in range(3):
        output = teacher(x)
        output.sum().backward()
    assert (output.device, x.grad is None) == (rw.device(), False)
    torch.testing.assert_close(output.cpu(), main(x))
    assert torch.equal(copy.deepcopy(teacher)(x), output)
    rw.Checkpoints(tmp_path, {"teacher": teacher}, background=False).save(1)
    assert rw.ddp(nn.ReLU())(torch.tensor([-1.0])).item() == 0


def test_ignored_parameters_do_not_restore_on_another_number_of_ranks(jobs):
    source = """
        import torch, rankwise as rw
        rw.init()
        rw.seed(0, per_rank=True)
        net = torch.nn.Linear(2, 2)
        torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["bias"])
        with rw.Checkpoints("run", {"model": rw.ddp(net)}) as checkpoints:
            checkpoints.save(checkpoints.restore())
    """
    assert [rank.returncode for rank in jobs.run_ranks(source, 2)] == [0, 0]
    assert 'each of its 2 ranks had its own state["model"]["bias"]' in jobs.start(source).wait().stderr


def test_a_wrapper_and_a_split_of_the_last_job_say_nothing_of_the_next(jobs):
    source = """
        import torch, rankwise as rw
        rw.init()
        wrapper = rw.ddp(net := torch.nn.Linear(1, 1))
        rw.shard(range(9 + rw.rank()))
        rw.shutdown()
        net.bias.data += rw.init().rank
        rw.check_replicas(net)
    """
    assert all("the replicas of model.bias differ" in rank.stderr for rank in jobs.run_ranks(source, 2))
