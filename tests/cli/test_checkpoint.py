"""`rankwise checkpoint show` and `export`."""

import json
import sys

import pytest
import safetensors.torch
import torch
from checkpoints.test_load_into import tied
from checkpoints.test_steps import flip_a_bit

import rankwise as rw
from rankwise.checkpoints import folders
from rankwise.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tied()
    checkpoints = rw.Checkpoints("run", {"net": model, "counts\x1b": {"seen": 1}})
    for step, score in (1, 0.5), (2, 0.75), (3, None):
        model[2].bias.detach().fill_(step)
        checkpoints.save(step, score=score)
    rw.save_checkpoint({"net": model.state_dict()}, "last.pt")
    return lambda *words: (main(["checkpoint", *words]), "".join(capsys.readouterr()))


def test_show_lists_the_steps_and_verifies_each(run, tmp_path):
    assert run("show", "run")[0] == 0
    flip_a_bit(tmp_path / "run/step-00000001/__0_0.distcp")
    code, text = run("show", "run")
    assert (code, "score 0.75 (best)" in text, "\x1b" in text, text.count("yes")) == (1, True, False, 2)
    told = json.loads(run("show", "run", "--json")[1])
    rows = [(each["step"], each["score"], each["ranks"], bool(each["damage"])) for each in told["steps"]]
    assert (told["best"], rows) == (2, [(1, 0.5, None, True), (2, 0.75, 1, False), (3, None, 1, False)])
    assert told["steps"][2]["bytes"] == sum(each.stat().st_size for each in tmp_path.glob("run/*3/[._]*"))
    for path, entries in ("run/step-00000002", ["net", "counts\x1b"]), ("last.pt", ["net"]):
        assert [each["entries"] for each in json.loads(run("show", path, "--json")[1])["steps"]] == [entries]


def test_a_step_that_a_running_job_prunes_meanwhile_is_no_damage(run, tmp_path, monkeypatch):
    scan = folders.scan
    monkeypatch.setattr(folders, "scan", lambda path: (scan(path), folders.delete(path / "step-00000001"))[0])
    code, text = run("show", "run")
    assert (code, text.count("yes")) == (0, 2)


@pytest.mark.parametrize(
    ("words", "step"), [(["run"], 3), (["run", "--best"], 2), (["run/step-00000001"], 1), (["last.pt"], 3)]
)
def test_export_stores_tied_weights_once(run, words, step):
    assert run("export", *words, "out.safetensors", "--name", "net")[0] == 0
    weights = safetensors.torch.load_file("out.safetensors")
    assert ({*tied().state_dict()} - {*weights}, weights["2.bias"][0]) == ({"2.weight"}, step)
    assert torch.equal(weights["0.weight"], tied()[0].weight)


def test_export_refuses_with_the_cause_and_replaces_nothing(run, tmp_path, caplog):
    run("export", "run", "out", "--name", "net")
    before = (tmp_path / "out/model.safetensors").read_bytes()
    assert (tmp_path / "out/model.safetensors").stat().st_mode == (tmp_path / "last.pt").stat().st_mode
    flip_a_bit(tmp_path / "run/step-00000001/__0_0.distcp")
    for words, text in [
        (["run", "out", "--name", "net", "--best"], "already holds weights"),
        (["run", "net.pt", "--name", "net"], "writes safetensors"),
        (["run", "new"], "has no entry model. It has net"),
        (["run", "new", "--name", "counts\x1b"], "holds only a module's dense tensors"),
        (["run/step-00000001", "new", "--name", "net"], "does not match its checksum"),
        (["last.pt", "new", "--best"], "has a score"),
        (["nowhere", "new"], "does not exist"),
    ]:
        code, said = run("export", *words)
        assert (code, text in said + caplog.text) == (1, True), said
    assert ((tmp_path / "out/model.safetensors").read_bytes(), (tmp_path / "new").exists()) == (before, False)


def test_it_needs_no_launcher_inside_an_allocation(run, jobs, tmp_path):
    env = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "WORLD_SIZE": 8}
    words = ["export", tmp_path / "run", tmp_path / "out", "--name", "net"]
    done = jobs.command([sys.executable, "-m", "rankwise", "checkpoint", *words], env=env).wait()
    assert (done.returncode, done.stderr) == (0, ""), done
