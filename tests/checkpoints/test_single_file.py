import argparse
import os
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rankwise as rw

VERSION_1 = Path(__file__).with_name("version_1.checkpoint")


def draws():
    """Normal numbers come in pairs, so half a pair is part of the state."""
    return random.gauss(0, 1), np.random.randn(), torch.randn((), dtype=torch.float64).item()


def assert_identical(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


@pytest.mark.ranks(1, 3)
def test_every_rank_gets_the_main_ranks_state_and_its_own_streams(tmp_path):
    path = tmp_path / "new" / "folder" / "last.pt"
    rw.seed(0, per_rank=True)
    draws()
    rw.save_checkpoint({"rank": rw.rank()}, path)
    assert os.listdir(path.parent) == ["last.pt"]
    expected = draws()
    assert rw.load_checkpoint(str(path), restore_random=False) == {"rank": 0}
    assert draws() != expected
    assert rw.load_checkpoint(path) == {"rank": 0}
    assert draws() == expected


@pytest.mark.ranks(2)
def test_only_the_main_rank_needs_to_see_the_file(tmp_path):
    (folder := tmp_path / f"node{rw.rank()}").mkdir()
    os.chdir(folder)
    state = {"large": torch.arange(100_000), "empty": torch.empty(0, 2), "half": torch.ones(3, dtype=torch.bfloat16)}
    rw.save_checkpoint(state, "last.pt")
    assert os.listdir() == (["last.pt"] if rw.is_main() else [])
    assert_identical(rw.load_checkpoint("last.pt"), state)


@pytest.mark.ranks(2)
def test_model_optimizer_and_scheduler_resume_exactly(tmp_path):
    def build():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
        optimizer = torch.optim.AdamW(net.parameters())
        return net, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def train(net, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            net(torch.randn(4, 2)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return net.state_dict()

    train(*(parts := build()))
    rw.save_checkpoint([part.state_dict() for part in parts], tmp_path / "last.pt")
    expected = train(*parts)
    fresh = build()
    states = rw.load_checkpoint(tmp_path / "last.pt")
    assert states[0]._metadata == expected._metadata
    for part, state in zip(fresh, states, strict=True):
        part.load_state_dict(state)
    assert_identical(train(*fresh), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("width", [2, 100])
def test_ties_views_and_layouts_are_the_same_on_every_rank(tmp_path, width):
    weight = torch.arange(2.0 * width**2).reshape(1, 2, width, width).to(memory_format=torch.channels_last)
    state = {"in": weight, "again": weight, "out": nn.Parameter(weight), "view": weight[0, 1, 1:]}
    rw.save_checkpoint(state, tmp_path / "last.pt")
    loaded = rw.load_checkpoint(tmp_path / "last.pt")
    assert loaded["in"] is loaded["again"]
    assert (type(loaded["out"]), loaded["out"].requires_grad) == (nn.Parameter, True)
    assert [each.stride() for each in loaded.values()] == [each.stride() for each in state.values()]
    for each in (state, loaded):
        each["in"].add_(1)
    assert_identical(loaded, state)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about kinds of tensor that are new or on the way out
def test_saving_accepts_what_a_plain_load_does(tmp_path):
    state = {
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "conjugate": torch.tensor([1j]).conj(),
        "leaf": torch.ones(2, requires_grad=True),
        "meta": torch.ones(2, device="meta"),
        "float8": torch.ones(2).to(torch.float8_e4m3fn),
        "plain": [{1}, b"x", 1j, 2**100, None, torch.float16, torch.Size([2])],
    }
    if torch.__version__ < "2.15":  # Later versions refuse to load one.
        state["nested"] = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    rw.save_checkpoint(state, tmp_path / "last.pt")
    assert repr(rw.load_checkpoint(tmp_path / "last.pt")) == repr(state)


@pytest.mark.ranks(2)
def test_any_picklable_state_is_an_opt_in(tmp_path):
    state = argparse.Namespace(rate=np.float32(0.5))
    rw.save_checkpoint(state, tmp_path / "last.pt", weights_only=False)
    assert rw.load_checkpoint(tmp_path / "last.pt", weights_only=False) == state


@pytest.mark.ranks(2)
def test_a_plain_torch_file_loads_as_it_is(tmp_path):
    for state in ({"state": torch.ones(2), "random": torch.zeros(1)}, torch.ones(3), [torch.tensor(1)]):
        rw.run_on_main(torch.save, state, tmp_path / "plain.pt")
        before = torch.get_rng_state()
        assert_identical(rw.load_checkpoint(tmp_path / "plain.pt"), state)
        assert_identical(torch.get_rng_state(), before)


@pytest.mark.slow
def test_plain_torch_opens_it_without_rankwise(jobs):
    rw.save_checkpoint({"step": 3}, jobs.folder / "last.pt")
    source = """
        import sys, torch
        sys.modules["rankwise"] = None
        content = torch.load("last.pt", weights_only=True)
        print(content["rankwise_checkpoint"], content["state"], *content["random"][0])
    """
    process = jobs.start(source).wait()
    assert process.stdout == "1 {'step': 3} python numpy torch\n", process


@pytest.mark.ranks(1, 2, 3)
def test_version_1_opens_forever_and_another_world_size_warns():
    """Two ranks wrote the file, with the numbers that each drew next. Never write it again."""
    rw.seed(5, per_rank=True)
    own = draws()
    rw.seed(5, per_rank=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = rw.load_checkpoint(VERSION_1)
    assert_identical(state["weight"], torch.arange(6.0).reshape(2, 3))
    assert draws() == pytest.approx(state["next"][rw.rank()] if rw.rank() < 2 else own)
    text = f"saved at world size 2, and is loaded at world size {rw.world_size()}"
    found = [(text in str(warning.message), warning.filename) for warning in caught]
    assert found == ([] if rw.world_size() == 2 else [(True, __file__)])


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real.pt", tmp_path / "link.pt"
    rw.save_checkpoint(1, real)
    real.chmod(0o640)
    link.symlink_to(real)
    rw.save_checkpoint(2, link)
    assert (link.is_symlink(), rw.load_checkpoint(real), real.stat().st_mode & 0o777) == (True, 2, 0o640)


def test_the_draft_is_synced_before_it_takes_the_name(tmp_path, monkeypatch):
    path, synced = tmp_path / "last.pt", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists())))
    rw.save_checkpoint(1, path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_the_check_leaves_no_file_mapped(tmp_path):
    """A mapping would hold on to the disk space of a checkpoint that has been replaced."""
    rw.save_checkpoint(torch.ones(10_000), tmp_path / "last.pt")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.ranks(2)
def test_paths_that_would_lose_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(ValueError, match="is a URL"):
        rw.save_checkpoint(1, "s3://bucket/last.pt")
    with pytest.raises(rw.MismatchError, match=r"different files .*/0.pt, .*/1.pt\).*rw.broadcast\(path\)"):
        rw.save_checkpoint(rw.rank(), f"~/{rw.rank()}.pt")
    assert rw.load_checkpoint("~/0.pt") == 0
    assert list(tmp_path.rglob("*.pt")) == [tmp_path / "home/0.pt"]
    with pytest.raises(rw.MismatchError, match="different files"):
        rw.save_checkpoint(rw.rank(), tmp_path / f"rank_{rw.rank()}" / "features.pt")
    rw.save_checkpoint(1, rw.broadcast(f"~/{rw.rank()}.pt"))
    rw.save_checkpoint(1, tmp_path / f"mount-of-node-{rw.rank()}" / "last.pt")


class Moved:
    pass


def test_a_class_that_has_moved_is_not_called_damage(tmp_path, monkeypatch):
    rw.save_checkpoint(Moved(), tmp_path / "last.pt", weights_only=False)
    monkeypatch.delitem(globals(), "Moved")
    with pytest.raises(rw.RankwiseError, match=r"needs code that this program lacks.*Moved"):
        rw.load_checkpoint(tmp_path / "last.pt", weights_only=False)
