"""A directory has one history: reruns, rollbacks, copies and readers."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from monitor.matrix import script

import rankwise as rw
from rankwise.checkpoints import dcp, folders, reader


class Job:
    """A new start of a program. Its model holds the value that it has saved last."""

    def __init__(self, folder, **options):
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.checkpoints = rw.Checkpoints(folder, self.state, **options)
        self.save(value=0)

    def save(self, *steps, value=None, to=None):
        for step in steps or [None]:
            for parameter in self.model.parameters():
                parameter.data.fill_(step if value is None else value)
            if step is not None:
                (to or self.checkpoints).save(step)
        return self

    def restore(self, step=None):
        return self.checkpoints.restore(step), self.model.bias.item()


def value_in(folder):
    return rw.load_checkpoint(folder)["model"]["bias"].item()


def without_renaming(monkeypatch):
    def refuse(*paths, **options):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(Path, "rename", refuse)


@pytest.mark.parametrize("step", [50, 200, 900])
@pytest.mark.ranks(2)
def test_a_run_that_does_not_restore_is_refused(tmp_path, step):
    Job(tmp_path, keep=1).save(200)
    again = Job(tmp_path, keep=1)
    for _ in range(2):
        with pytest.raises(rw.RankwiseError, match=r'(?s)holds step 200.*restore\(\) first.*allow\("overwrite"\).$'):
            again.save(step, value=7)
    assert (again.checkpoints.steps, value_in(tmp_path / f"refused-step-{step:08}")) == ([200], 7)
    assert again.restore() == (200, 200)
    assert again.save(300).checkpoints.steps == [300]
    with rw.allow("overwrite"):
        Job(tmp_path, keep=1).save(step, value=8)
    assert Job(tmp_path).restore() == (step, 8)


@pytest.mark.ranks(2)
def test_a_job_that_restored_before_another_one_saved_is_refused(tmp_path):
    first, second = Job(tmp_path).save(100), Job(tmp_path)
    second.restore()
    first.save(200)
    with pytest.raises(rw.RankwiseError, match=r"another job's work: it has saved step 200"):
        second.save(150)
    assert Job(tmp_path).restore() == (200, 200)


@pytest.mark.ranks(2)
def test_a_new_object_for_each_save_goes_on_with_the_run(tmp_path):
    job = Job(tmp_path)
    for step in (1, 2, 2, 3):
        job.save(step, to=rw.Checkpoints(tmp_path, {"model": job.model, "optimizer": job.optimizer}, keep=2))
    assert job.checkpoints.steps == [2, 3]
    with pytest.raises(rw.RankwiseError, match="overwrite"):
        job.save(4, to=rw.Checkpoints(tmp_path, {"model": job.model}))


BEST = script("""
    rw.init()
    model = torch.nn.Linear(1, 1)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with rw.Checkpoints(sys.argv[1], state) as last, rw.Checkpoints("best", {"model": model}, keep=1) as best:
        if sys.argv[2] == "restore":
            last.restore()
        for save in sys.argv[3:]:
            eval(save)
    print(best.steps)
""")


def test_the_best_models_directory_needs_no_restore_and_loses_no_other_runs_model(jobs):
    def run(*arguments):
        job = jobs.start(BEST, *arguments).wait()
        return job.stdout.strip() or job.stderr.splitlines()[-1]

    assert run("last", "restore", "best.save(5)") == "[5]"  # It ends before its first checkpoint.
    assert run("last", "restore", "best.save(5)", "last.save(10)", "best.save(15)") == "[15]"
    assert run("last", "restore", "best.save(12)") == "[12]"
    assert run("last", "restore", "best.save(20)") == "[20]"
    assert "overwrite" in run("other", "forget", "best.save(30)")
    assert run("other", "restore", "last.save(25)") == "[20]"
    assert run("other", "restore", "best.save(30)", "last.save(40)") == "[30]"
    assert run("other", "restore", "best.save(50)") == "[50]"  # Only this one prunes: step 30 is its own past.
    assert sorted(path.name[-2:] for path in jobs.folder.glob("best/set-aside-*/*")) == ["05", "12", "15", "20"]


@pytest.mark.ranks(1)
def test_a_warm_start_does_not_excuse_a_forgotten_restore(tmp_path):
    def fine_tune(names, folder, step):
        job = Job(tmp_path / "unused")
        state = {name: getattr(job, name) for name in names}
        warm_start = rw.Checkpoints(tmp_path / "-".join(names), state)
        warm_start.restore()
        job.save(step, to=rw.Checkpoints(tmp_path / folder, state if folder == "model only" else job.state, keep=1))

    for names in ["model"], ["model", "optimizer"]:
        job = Job(tmp_path / "unused")
        job.save(1, to=rw.Checkpoints(tmp_path / "-".join(names), {name: job.state[name] for name in names}))
        fine_tune(names, f"run-{len(names)}", 100)
        with pytest.raises(rw.RankwiseError, match="overwrite"):
            fine_tune(names, f"run-{len(names)}", 200)
    for step in (100, 200):  # It looks just like a best model's directory.
        fine_tune(["model"], "model only", step)
    assert value_in(tmp_path / "model only/set-aside-1/step-00000100") == 100


@pytest.mark.ranks(1)
def test_restoring_the_best_model_leaves_the_resumed_runs_random_state(tmp_path):
    job = Job(tmp_path / "last")
    job.save(1, to=rw.Checkpoints(tmp_path / "best", {"model": job.model}))
    torch.rand(1)
    job.save(2)
    upcoming = torch.rand(1)
    job.restore()
    rw.Checkpoints(tmp_path / "best", {"model": torch.nn.utils.skip_init(torch.nn.Linear, 2, 1)}).restore()
    assert torch.rand(1) == upcoming


@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.ranks(2)
def test_after_a_rollback_the_next_start_follows_the_new_history(tmp_path, monkeypatch, can_rename):
    if not can_rename:
        without_renaming(monkeypatch)
    Job(tmp_path).save(100, 200, 300)
    job = Job(tmp_path, keep=2)
    assert (job.restore(100), Job(tmp_path).restore()) == ((100, 100), (300, 300))
    job.save(150)
    assert (Job(tmp_path).restore(), job.checkpoints.steps) == ((150, 150), [100, 150])
    job.save(200, 250, 400, 500, value=1)
    assert (Job(tmp_path).restore(), job.checkpoints.steps) == ((500, 1), [400, 500])
    left = tmp_path / "set-aside-1" if can_rename else tmp_path
    assert [value_in(left / f"step-{step:08}") for step in (200, 300)] == [200, 300]
    if can_rename:
        assert Job(left).restore() == (300, 300)


@pytest.mark.ranks(1)
def test_a_copy_from_before_and_after_a_rollback_follows_the_new_history(tmp_path):
    job = Job(tmp_path / "run").save(100, 200, 300)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    job.restore(100)
    job.save(150)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", dirs_exist_ok=True)
    assert Job(tmp_path / "copy").restore() == (150, 150)


ROLLS_BACK = script("""
    rw.init()
    progress = {"step": 0}
    with rw.Checkpoints("run", {"progress": progress}, keep=int(sys.argv[2])) as checkpoints:
        print(checkpoints.restore(eval(sys.argv[1])), progress["step"], flush=True)
        for progress["step"] in map(int, sys.argv[3:]):
            checkpoints.save(progress["step"])
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        sys.exit(1)
""")


def test_a_requeued_job_does_not_roll_back_again(jobs):
    def run(job, restarts, *arguments):
        return (
            jobs.start(ROLLS_BACK, *arguments, env={"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restarts}).wait().stdout
        )

    assert run(1, None, None, 3, 100, 200, 300) == "0 0\n"
    assert run(2, None, 100, 3) == run(2, 1, 100, 3, 150) == "100 100\n"  # The first attempt has not saved.
    assert run(3, 2, 100, 3) == "100 100\n"  # Another job, such as an evaluation.
    assert run(2, 2, 100, 1, 160) == "150 150\n"
    assert run(2, 3, 100, 1) == "160 160\n"  # Step 100 has been pruned by now.


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_does_not_roll_back_again(jobs):
    jobs.start(ROLLS_BACK, None, 3, 100, 200).wait()
    job = jobs.command(["torchrun", "--standalone", "--max-restarts=1", jobs.script(ROLLS_BACK), 100, 3, 150]).wait(120)
    assert (job.returncode, job.stdout) == (0, "100 100\n150 150\n"), job


@pytest.mark.ranks(1)
def test_a_copy_that_was_begun_during_a_write_is_restored_and_kept(tmp_path, monkeypatch):
    def copy():
        subprocess.run(["cp", "-r", f"{tmp_path}/run/.", tmp_path / "copy"], check=True)

    with monkeypatch.context() as patch:
        patch.setattr(dcp, "write_part", lambda *arguments, write=dcp.write_part: copy() or write(*arguments))
        Job(tmp_path / "run").save(100)
    copy()
    assert (tmp_path / "copy/step-00000100/rankwise.unfinished").exists()
    job = Job(tmp_path / "copy")
    assert (job.restore(), job.save(200).checkpoints.steps) == ((100, 100), [100, 200])


@pytest.mark.ranks(1)
def test_one_steps_folder_is_refused_with_the_call_that_resumes_from_it(tmp_path):
    job = Job(tmp_path).save(500, 600)
    for name in ("step-00000500", "step-00000500/"):
        with pytest.raises(ValueError, match="is one step") as caught:
            Job(f"{tmp_path}/{name}")
        state = {"model": job.model, "optimizer": job.optimizer}
        assert eval(str(caught.value).partition(", call ")[2][:-1], {"rw": rw, "state": state}) == 500
    shutil.copytree(tmp_path / "step-00000500", tmp_path / "good")
    (tmp_path / "last.pt").touch()
    for name in ("step-00000400", "good", "last.pt"):
        with pytest.raises(ValueError, match="not a directory of steps"):
            Job(tmp_path / name)
    assert Job(tmp_path / "step-2").save(1).checkpoints.steps == [1]  # Such as the second stage of a recipe.


@pytest.mark.slow
def test_a_reader_beside_a_writer_quietly_gets_whole_steps(jobs):
    source = script("""
        import itertools, warnings
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Implicitly cleaning up")  # torch 2.6 leaves a folder of its own to the exit.
        rw.init()
        values = {name: torch.zeros(9000) for name in "abcd"}
        with rw.Checkpoints("run", {"values": values}, keep=1) as checkpoints:
            if sys.argv[1] == "write":
                for value in itertools.count(2):
                    for tensor in values.values():
                        tensor.fill_(value // 2)
                    checkpoints.save(value // 2)  # Each step is saved twice.
                    print("saving", flush=True)
            steps = []
            while len(steps) < 60 or len(set(steps)) < 10:
                steps.append(checkpoints.restore())
                assert set(torch.cat([*values.values()]).tolist()) == {steps[-1]}
        assert 0 < steps[0] and steps == sorted(steps)
    """)
    writers = jobs.start_ranks(source, 2, "write")
    writers[0].wait_for("saving", count=2)
    assert [(rank.returncode, rank.stderr) for rank in jobs.run_ranks(source, 2, "read", timeout=180)] == [(0, "")] * 2
    assert [(rank.returncode, rank.stderr) for rank in writers] == [(None, "")] * 2


@pytest.mark.parametrize("moment", ["open", "verify", "fill"])
@pytest.mark.parametrize("open_files", [0, 64])
@pytest.mark.ranks(2)
def test_a_step_that_is_pruned_while_it_is_read(tmp_path, monkeypatch, moment, open_files):
    Job(tmp_path / "later").save(2)
    Job(tmp_path / "run").save(1)
    original, once = getattr(reader.Reader, moment), threading.Lock()

    def prune_first(*arguments):
        if rw.rank() == 1 and once.acquire(blocking=False):
            (tmp_path / "later/step-00000002").rename(tmp_path / "run/step-00000002")
            folders.delete(tmp_path / "run/step-00000001")
        return original(*arguments)

    monkeypatch.setattr(reader.Reader, moment, prune_first)
    monkeypatch.setattr(reader, "_MOST_OPEN_FILES", open_files)
    assert Job(tmp_path / "run").restore() in [(2, 2), (1, 1)][: 1 + bool(open_files and moment != "open")]


@pytest.mark.ranks(1)
def test_a_step_that_is_saved_again_with_the_same_bytes_while_it_is_read(tmp_path, monkeypatch):
    with rw.Checkpoints(tmp_path / "run", {"values": {"a": torch.ones(2)}}, background=False) as checkpoints:
        checkpoints.save(1)
        step = tmp_path / "run/step-00000001"
        shutil.copytree(step, tmp_path / "first")
        checkpoints.save(1)
    step.rename(tmp_path / "second")
    (tmp_path / "first").rename(step)
    original = reader.Reader.open

    def open_during_the_replacement(self):
        monkeypatch.undo()
        folders.delete(step)
        try:
            original(self)
        finally:
            (tmp_path / "second").rename(step)

    monkeypatch.setattr(reader.Reader, "open", open_during_the_replacement)
    assert rw.Checkpoints(tmp_path / "run", {"values": {"a": torch.zeros(2)}}).restore() == 1


def test_a_reader_needs_no_write_access(jobs):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    jobs.start(ROLLS_BACK, None, 3, 100).wait()
    shell = "mount --bind -o ro run run && exec rankwise run -n 2 $0 None 3 $1"
    reader = jobs.command(["unshare", "--mount", "sh", "-c", shell, jobs.script(ROLLS_BACK, "reader.py")])
    assert reader.wait(120).stdout == "100 100\n" * 2, reader
    assert "Read-only" not in reader.stderr


@pytest.mark.ranks(1)
def test_a_save_reads_no_manifest_of_an_earlier_one(tmp_path, monkeypatch):
    job, opened = Job(tmp_path, keep=None).save(*range(5)), []
    monkeypatch.setattr(json, "loads", lambda text, loads=json.loads: opened.append(b"files" in text) or loads(text))
    job.save(*range(5, 20))
    assert (sum(opened), len(os.listdir(tmp_path))) == (0, 21)


@pytest.mark.parametrize(
    "path",
    ["s3://bucket/run", Path("s3://bucket/run"), Path("gs://b").absolute(), "$SCRATCH/run", "runs/a-${ID}"],
    ids=range(5),
)
@pytest.mark.ranks(1)
def test_a_url_or_a_variable_is_refused_wherever_a_path_is_taken(tmp_path, monkeypatch, path):
    from rankwise.compat import detr

    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: rw.Checkpoints(path, {}),
        lambda: rw.save_checkpoint(1, path),
        lambda: rw.load_checkpoint(path),
        lambda: rw.configure_logging(directory=path),
        lambda: detr.save_on_master(1, path),
    ):
        with pytest.raises(ValueError, match=r"is a URL|holds the variable \$"):
            call()
    assert os.listdir() == []


@pytest.mark.ranks(1)
def test_paths_that_only_look_so_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for made in ("$SCRATCH", "s3:"):
        os.mkdir(made)
    for path in ("$SCRATCH/run", "s3:/run", "12:30:05/run", "lr:0.1/run", "cost-$5", "C$/run"):
        assert Job(path).save(1).checkpoints.steps == [1]
