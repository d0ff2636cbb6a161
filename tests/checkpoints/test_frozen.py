"""Frozen weights are written once, and the file that the steps then share cannot take them all along."""

import errno
import json
import os
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.test_steps import flip_a_bit
from torch import nn
from torch.distributed.fsdp import fully_shard

import rankwise as rw
from rankwise.checkpoints import frozen
from rankwise.process import output

pytestmark = pytest.mark.slow


def tuning(is_sharded=False, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(700, 700).requires_grad_(False) for _ in range(4)), nn.Linear(700, 1))
    return fully_shard(model) if is_sharded else model


def save(folder, model, *steps):
    with rw.Checkpoints(folder, {"model": model}, keep=2) as checkpoints:
        checkpoints.restore()
        for step in steps:
            model[-1].bias.detach().fill_(step)
            checkpoints.save(step)


def shared(folder, step, rank=0):
    return folder / f"step-{step:08}/__{rank}_1.distcp"


def whole(model):
    return [(each.full_tensor() if hasattr(each, "full_tensor") else each).tolist() for each in model.parameters()]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.ranks(2)
def test_a_later_step_takes_little_new_space_even_after_a_restart_and_is_whole_by_itself(tmp_path, is_sharded):
    save(tmp_path / "run", tuning(is_sharded), 1)
    first = {each.stat().st_ino: each.stat().st_size for each in tmp_path.glob("run/step-*/*")}
    save(tmp_path / "run", model := tuning(is_sharded), 2, 3)
    later = [each.stat() for each in tmp_path.glob("run/step-00000003/*")]
    assert sum(each.st_size for each in later if each.st_ino not in first) < sum(first.values()) / 50
    rw.run_on_main(lambda: shutil.copytree(tmp_path / "run/step-00000003", tmp_path / "alone") and None)
    dcp.load({"model": (other := tuning(seed=1)).state_dict()}, checkpoint_id=tmp_path / "alone")
    assert whole(other) == whole(model)


@pytest.mark.ranks(1)
def test_a_weight_with_no_gradient_that_changes_is_saved_and_then_leaves_the_shared_file(tmp_path):
    model, saved = tuning(), {}
    with rw.Checkpoints(tmp_path, {"model": model}, keep=None) as checkpoints:
        for step in range(1, 5):
            model[0].weight.data[0] = model[0].weight[0].roll(1)  # The same sums, and the same `_version`.
            saved[step] = whole(model)
            checkpoints.save(step)
        assert {step: checkpoints.restore(step) and whole(model) for step in saved} == saved
    assert [shared(tmp_path, step).stat().st_nlink for step in saved] == [1, 3, 3, 3]


@pytest.mark.ranks(1)
def test_a_backbone_that_no_optimizer_steps_is_frozen_and_other_steps_keep_version_1(tmp_path):
    model = tuning().requires_grad_(True)
    for name, trained, version in ("head", model[-1], 2), ("all", model, 1):
        rw.Checkpoints(tmp_path / name, {"model": model, "optimizer": torch.optim.SGD(trained.parameters())}).save(1)
        manifest = json.loads((tmp_path / name / "step-00000001/rankwise.json").read_text())
        assert (manifest["rankwise_checkpoints"], shared(tmp_path / name, 1).exists()) == (version, version == 2)


@pytest.mark.ranks(1)
def test_where_linking_fails_the_file_is_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    save(tmp_path, model := tuning(), 1, 2)
    rw.load_into(other := tuning(seed=1), tmp_path)
    assert (shared(tmp_path, 2).stat().st_nlink, whole(other)) == (1, whole(model))


@pytest.mark.parametrize("harm", ["a bit", "gone"])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.ranks(2)
def test_the_programs_own_weights_stand_in_for_a_damaged_file_which_is_not_linked_again(
    tmp_path, capsys, is_sharded, harm
):
    save(tmp_path, model := tuning(is_sharded), 1, 2)
    rw.run_on_main(flip_a_bit if harm == "a bit" else os.unlink, shared(tmp_path, 2, rank=1))
    other = tuning(is_sharded)
    assert (rw.Checkpoints(tmp_path, {"model": other}).restore(), whole(other)) == (2, whole(model))
    assert ("own frozen weights match" in capsys.readouterr().err) == rw.is_main()
    save(tmp_path, other, 3)
    assert [shared(tmp_path, 3, rank).stat().st_nlink > 1 for rank in (0, 1)] == [True, False]
    rw.load_into(fresh := tuning(seed=1), tmp_path)
    assert whole(fresh) == whole(other)


@pytest.mark.parametrize("odd_rank", [0, 1])
@pytest.mark.ranks(2)
def test_weights_that_differ_on_any_rank_do_not_stand_in(tmp_path, odd_rank):
    save(tmp_path, tuning(), 1, 2)
    rw.run_on_main(flip_a_bit, shared(tmp_path, 2))
    before = whole(model := tuning(seed=int(rw.rank() == odd_rank)))
    with pytest.raises(rw.RankwiseError, match=r"No checkpoint .* can be restored:\n.*__0_1.distcp does not match"):
        rw.Checkpoints(tmp_path, {"model": model}).restore()
    assert whole(model) == before


def test_the_stored_hash_stays_as_it_is():
    assert frozen._hash_of([(("model.w", (0,), (2,), "torch.float32"), "ab")]) == "c06f23696cdf9df48843be23fc298f50"


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.ranks(1)
def test_long_reads_and_writes_show_a_bar_on_a_terminal(tmp_path, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(output, "_SECONDS_WITHOUT_A_BAR", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    save(tmp_path, tuning(), 1)
    save(tmp_path, tuning())
    shown = capsys.readouterr().err
    assert [f"{word}: " in shown for word in ("saving", "verifying", "loading")] == [is_terminal] * 3
