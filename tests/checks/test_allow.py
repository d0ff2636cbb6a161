"""Switching checks off."""

import math
import threading

import pytest
import torch

import rankwise as rw
from rankwise.checkpoints import dcp

SPOILT = {"weight": torch.tensor([math.nan])}


def is_refused(folder):
    try:
        rw.save_checkpoint(SPOILT, folder / "last.pt")
    except rw.NonFiniteError:
        return True
    return False


@pytest.mark.ranks(1)
def test_a_block_ends_only_what_it_has_allowed(tmp_path):
    with rw.allow("overwrite"):
        assert is_refused(tmp_path)
    with (block := rw.allow("overwrite", "nonfinite-weights")):
        with rw.allow("nonfinite-weights"):
            pass
        assert not is_refused(tmp_path)
    assert is_refused(tmp_path)
    with block:
        assert not is_refused(tmp_path)
    with rw.allow("nonfinite-weights"):
        rw.allow("nonfinite-weights")
    assert not is_refused(tmp_path)


@pytest.mark.ranks(2)
def test_the_variable_as_people_type_it_on_any_rank(tmp_path, monkeypatch):
    for text in (
        "nonfinite-weights",
        "overwrite,nonfinite-weights,",
        " Overwrite, NONFINITE_WEIGHTS\r",
        '"nonfinite-weights"',
    ):
        monkeypatch.setenv("RANKWISE_ALLOW", text if rw.rank() else "")
        assert not is_refused(tmp_path)
    monkeypatch.setenv("RANKWISE_ALLOW", "")
    assert is_refused(tmp_path)


@pytest.mark.ranks(1)
def test_it_is_read_at_the_call_and_not_at_the_write(tmp_path, monkeypatch):
    may_write, write_part = threading.Event(), dcp.write_part
    monkeypatch.setattr(dcp, "write_part", lambda *arguments: may_write.wait() and write_part(*arguments))
    with rw.Checkpoints(tmp_path, {"d": SPOILT}) as checkpoints:
        with rw.allow("nonfinite-weights"):
            checkpoints.save(1)
        may_write.set()
    assert checkpoints.steps == [1]


def test_an_unknown_name_is_an_error_that_lists_the_names(jobs):
    with pytest.raises(ValueError, match=r"unknown check 'nan'.*nonfinite-weights, different-replicas, .*overwrite"):
        rw.allow("overwrite", "nan")
    with pytest.raises(TypeError, match="names of checks"):
        rw.allow(["overwrite"])
    job = jobs.start("import rankwise as rw; rw.init()", env={"RANKWISE_ALLOW": "all"}).wait()
    assert (job.returncode, "RANKWISE_ALLOW" in job.stderr, "changed-settings" in job.stderr) == (1, True, True), job
