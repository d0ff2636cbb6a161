import math
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from checkpoints.run import RUNS_FSDP
from support.processes import eventually

import rankwise as rw

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
AS_IN_0_1 = Path(__file__).with_name("digits_in_one_file.py")
needs_fsdp = pytest.mark.skipif(not RUNS_FSDP, reason="this FSDP2 cannot run on the CPU")


def output_of(jobs, name, size, *args):
    script = EXAMPLES / name
    ranks = jobs.run_ranks(script, size, *args) if size > 1 else [jobs.start(script, *args).wait()]
    assert [(rank.returncode, rank.stderr) for rank in ranks] == [(0, "")] * size, ranks
    assert not any(rank.stdout for rank in ranks[1:])
    return ranks[0].stdout


def test_every_example_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert [path.name for path in EXAMPLES.glob("*.*") if path.name not in tests] == []


def test_the_digits_are_learnt_and_scored_once_and_a_stopped_run_ends_with_the_same_bits(jobs):
    """tests/cluster/test_resume.py does it on three ranks, where the order of a sum matters too."""
    stopped = jobs.start_ranks(EXAMPLES / "train_digits.py", 2, "--epochs", 100_000, "--directory", "resumed")
    stopped[0].wait_for("epoch 1:", timeout=120)
    stopped[1].signal(signal.SIGUSR1)
    assert [rank.wait().returncode for rank in stopped] == [128 + signal.SIGUSR1] * 2, stopped
    epochs, folders = max(5, stopped[0].stdout.count("\n") + 2), ("resumed", "whole")
    resumed, whole = (
        output_of(jobs, "train_digits.py", 2, "--epochs", epochs, "--directory", each) for each in folders
    )

    assert stopped[0].stdout + resumed == whole
    first, second = (rw.load_checkpoint(jobs.folder / each / f"step-{23 * epochs:08}")["model"] for each in folders)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    found = re.fullmatch(rf"accuracy \S+ \((\d+) of 359\) after {epochs} epochs on 2 rank\(s\)", whole.splitlines()[-1])
    assert int(found[1]) > 0.9 * 359


def test_the_contrastive_loss_falls_alike_on_one_rank_and_on_three(jobs):
    alone, together = (
        [*map(float, re.findall(r"loss (\S+)", output_of(jobs, "contrastive.py", size)))] for size in (1, 3)
    )
    assert alone[-1] < 0.8 * alone[0]
    assert together == pytest.approx(alone, abs=2e-4)


def test_the_batch_script_trains_on_two_nodes(cluster, jobs):
    (jobs.folder / "examples").symlink_to(EXAMPLES)
    wait = "while [[ $(squeue -h -j $id) ]]; do sleep 0.1; done"
    submit = "sbatch --parsable -N1 examples/job.sbatch --epochs 1"
    job = cluster.run(f"id=$({submit}) || exit; {wait}; cat slurm-$id.out")
    assert "of 359) after 1 epochs on 2 rank(s)\n" in job.stdout, job
    assert (jobs.folder / "runs/digits/step-00000023").exists()


def test_the_digits_resume_from_a_file_of_the_first_release(jobs):
    shutil.copy(Path(__file__).with_name("digits_after_1_epoch.checkpoint"), jobs.folder / "digits.pt")
    output = output_of(jobs, AS_IN_0_1, 1, "--epochs", 2, "--checkpoint", "digits.pt")
    assert re.fullmatch(r"epoch 2: loss \S+\naccuracy 9.* after 2 epochs on 1 rank\(s\)\n", output)


@needs_fsdp
def test_the_language_model_learns_and_resumes_on_another_number_of_ranks(jobs):
    first = output_of(jobs, "language_model.py", 2, "--steps", 20)
    jobs.env["RANKWISE_ALLOW"] = "changed-settings"  # The schedule gets longer.
    second = output_of(jobs, "language_model.py", 1, "--steps", 30, "--micro-batches", 3)
    assert second.startswith("starting from step 20 on 1 rank(s)\nstep 30: ")
    losses = [*map(float, re.findall(r"loss (\S+)", first + second))]
    assert losses[-1] < losses[0] < math.log(13)


@needs_fsdp
def test_the_language_models_batch_script_comes_back_after_a_preemption(cluster, jobs):
    (jobs.folder / "examples").symlink_to(EXAMPLES)
    job = cluster.run("sbatch --parsable -p preemptible examples/language_model.sbatch --steps 5000").stdout.strip()
    log = jobs.folder / f"slurm-{job}.out"
    assert eventually(lambda: log.exists() and "step 10:" in log.read_text(), 120), log.read_text()
    cluster.run("sbatch -p urgent -N3 --exclusive -o /dev/null --wrap true")
    assert eventually(lambda: re.search(r"is requeued(.|\n)*from step [1-9]", log.read_text()), 120), log.read_text()
