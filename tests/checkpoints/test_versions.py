"""Checkpoints of earlier releases, and of other versions of torch. `make versions` reads them with those too."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.exact_run import run

import rankwise as rw

WRITTEN = sorted(Path(__file__).with_name("written_by").iterdir())


@pytest.mark.parametrize("written", WRITTEN, ids=lambda path: path.name)
@pytest.mark.ranks(2)
def test_it_resumes_bit_for_bit(tmp_path, written):
    rw.run_on_main(lambda: shutil.copytree(written, tmp_path / "resumed") and None)
    (first_step, *resumed), (_, *unbroken) = run(tmp_path / "resumed", 11), run(tmp_path / "unbroken", 11)
    assert (first_step, resumed) == (5, unbroken)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("written", [each for each in WRITTEN if "0.1-" not in each.name], ids=lambda path: path.name)
def test_torchs_own_reader_takes_what_any_torch_has_written(written):
    state = {"model": {"weight": torch.zeros(2, 4, dtype=torch.float64)}}
    dcp.load(state, checkpoint_id=written / "step-00000005")
    assert torch.equal(state["model"]["weight"], rw.load_checkpoint(written / "step-00000005")["model"]["weight"])


@pytest.mark.ranks(1)
def test_a_field_that_a_newer_torch_adds_is_not_written(tmp_path, monkeypatch):
    fields = dcp.metadata.TensorProperties.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(dcp.metadata.TensorProperties, "__getstate__", lambda self: (*fields(self), "new"))
        rw.Checkpoints(tmp_path, {"d": {"x": torch.ones(1)}}).save(1)
    metadata = pickle.loads((tmp_path / "step-00000001/.metadata").read_bytes())
    assert metadata.state_dict_metadata["d.x"].properties.dtype == torch.float32
