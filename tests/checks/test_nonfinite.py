"""A state whose weights are not finite replaces nothing."""

import copy
import itertools
import math
import os
import re

import pytest
import torch
from torch import nn

import rankwise as rw
from rankwise.checks import finite


class Net(nn.Module):
    """With all that is infinite or NaN in a healthy model."""

    def __init__(self):
        super().__init__()
        self.scale, self.norm = nn.Parameter(torch.ones(3)), nn.BatchNorm1d(3)
        self.frozen_mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
        self.register_buffer("bias", torch.full((2, 2), -math.inf).triu(1))
        self.register_buffer("no_score_yet", torch.tensor(math.nan))
        self.loss = nn.CrossEntropyLoss(weight=1 / torch.tensor([4.0, 0, 2]))

    def forward(self, x):
        return self.norm(x * self.scale)


def trained(wraps=True):
    net = Net().to(rw.device())
    model, optimizer = rw.ddp(net) if wraps else net, torch.optim.Adam(net.parameters())
    step(model, optimizer)
    return net, model, optimizer


def step(model, optimizer, scale=1.0):
    optimizer.zero_grad()
    model(torch.arange(12.0, device=rw.device()).view(4, 3) * scale).pow(3).sum().backward()
    optimizer.step()


@pytest.mark.ranks(1, 2)
def test_one_nan_batch_costs_no_good_step(tmp_path):
    net, model, optimizer = trained()
    with rw.Checkpoints(tmp_path, {"model": model, "optimizer": optimizer}) as checkpoints:
        for number in (100, 200, 300, 400):
            step(model, optimizer)
            checkpoints.save(number)
        good = copy.deepcopy(net.scale)
        step(model, optimizer, math.nan if rw.rank() == rw.world_size() - 1 else 1)
        for number in (400, 500, 600, 600, 700):
            with pytest.raises(rw.NonFiniteError) as caught:
                checkpoints.save(number)
        where = ", on ranks 0-1" if rw.world_size() > 1 else ""
        assert re.sub(r":\d+", "", str(caught.value)) == (
            f'Checkpoints.save(700) at test_nonfinite.py: state["model"].scale has NaN{where}.\n'
            f"Steps 200, 300 and 400 are untouched. This state is kept in {tmp_path}/refused-step-00000700.\n"
            'If you mean to save it, call rw.allow("nonfinite-weights").'
        )
        assert [name for name in os.listdir(tmp_path) if "refused" in name] == ["refused-step-00000700"]
        assert rw.load_checkpoint(tmp_path / "refused-step-00000700")["model"]["scale"].isnan().all()
        assert (checkpoints.restore(), checkpoints.steps, torch.equal(net.scale, good)) == (400, [200, 300, 400], True)
        step(model, optimizer, math.nan)
        with rw.allow("nonfinite-weights"):
            checkpoints.save(800)
    assert checkpoints.steps == [300, 400, 800]


@pytest.mark.ranks(1, 2)
def test_each_kind_of_weight_in_each_kind_of_save(tmp_path):
    for wraps, value in itertools.product([True, False], [math.nan, math.inf]):
        net, model, optimizer = trained(wraps)
        folder, others = tmp_path / f"{wraps}-{value}", {"best": math.inf, "scores": torch.full([3], math.nan)}
        steps = rw.Checkpoints(folder, {"model": model, "optimizer": optimizer, "others": others})
        own = rw.Checkpoints(folder / "own", {}, per_rank={"model": net, "optimizer": optimizer})

        def save_file(step, net=net, optimizer=optimizer, folder=folder, others=others):
            rw.save_checkpoint([step, net.state_dict(), optimizer.state_dict(), others], folder / "last.pt")

        spoilt = {
            "scale": net.scale,
            "running_var": net.norm.running_var,
            "exp_avg": optimizer.state[net.scale]["exp_avg"],
        }
        for save, (name, tensor) in itertools.product([steps.save, own.save, save_file], spoilt.items()):
            save(1)
            tensor.data[1] = value
            with pytest.raises(rw.NonFiniteError, match=rf"{name}\S* has {'inf' if value > 0 else 'NaN'}"):
                save(2)
            tensor.data[1] = 1
        assert (steps.steps, own.steps, rw.load_checkpoint(folder / "last.pt")[0]) == ([1], [1], 1)
        assert rw.load_checkpoint(folder / "last.pt.refused")[0] == 2


@pytest.mark.ranks(1)
def test_copies_of_weights_count_too(tmp_path):
    net, _, _ = trained()
    master = net.scale.detach().clone()
    net.norm.weight.data[0] = master[0] = math.nan
    for state in ({"average": copy.deepcopy(net).requires_grad_(False)}, {"optimizer": torch.optim.SGD([master])}):
        with pytest.raises(rw.NonFiniteError):
            rw.Checkpoints(tmp_path, state).save(1)
    with pytest.raises(rw.NonFiniteError):
        rw.save_checkpoint({key: each.cpu().clone() for key, each in net.state_dict().items()}, tmp_path / "last.pt")


class Packed(torch.Tensor):
    """As a library for quantization makes them: few operations work."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        raise NotImplementedError


def test_a_tensor_that_cannot_be_read_does_not_hide_the_others():
    packed = torch.Tensor._make_wrapper_subclass(Packed, (2,))
    assert finite.diverged({"state": {"base": packed, "weight": torch.zeros(1) / 0}}) == 'state["weight"] has NaN'


def test_a_save_after_a_crash_does_not_replace_the_file_with_nan(jobs):
    source = """
        import os, torch, rankwise as rw
        rw.init()
        rw.save_checkpoint({"weight": torch.ones(1)}, "last.pt")
        if rw.rank():
            os._exit(1)
        try:
            rw.barrier()
        except rw.PeerError:
            rw.save_checkpoint({"weight": torch.zeros(1) / 0}, "last.pt")
    """
    main, _ = jobs.run_ranks(source, 2)
    assert (main.returncode, "NonFiniteError" in main.stderr) == (1, True), main
    assert torch.load(jobs.folder / "last.pt")["state"]["weight"] == 1
