import sys
from pathlib import Path

import pytest
from checkpoints.run import RUNS_FSDP

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = """
    import itertools, os, sys, torch, rankwise as rw

    omitted = sys.argv[1]
    rw.init(seed=0)
    model, average = rw.ddp(torch.nn.Linear(2, 2)), torch.nn.Linear(2, 2).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    noise, own = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return torch.rand(2, generator=own) + index / 64

    def prefetched(batches):
        return (earlier for earlier, _ in itertools.pairwise(batches))

    loader = rw.TrainLoader(Data(), 4)
    state = {
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3),
        "counter": {"passes": 0},
        "generator": {"noise": noise},
        "dataset": {"own": own},
        "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-25),  # Its first step overflows.
        "average": average,
    }
    per_rank = {"memory": {"hidden": torch.zeros(2)}}
    kept = [{name: each[name] for name in each if name != omitted} for each in (state, per_rank)]
    with rw.Checkpoints("runs/a", {"model": model, "optimizer": optimizer, **kept[0]}, per_rank=kept[1]) as checkpoints:
        batches = checkpoints.loop(loader, epochs=9)
        for batch in prefetched(batches) if omitted == "prefetcher" else batches:
            state["counter"]["passes"] += 1
            batch = batch + torch.rand(2, generator=noise) + per_rank["memory"]["hidden"]
            batch = batch + os.urandom(1)[0] / 999 * (omitted == "determinism")
            output = model(batch).half().float()
            per_rank["memory"]["hidden"] = output.detach().mean(0).tanh()
            state["scaler"].scale((output - average(batch)).square().mean() / state["counter"]["passes"]).backward()
            state["scaler"].step(optimizer)
            state["scaler"].update()
            optimizer.zero_grad()
            state["scheduler"].step()
            average.weight.lerp_(model.module.weight.detach(), 0.5)
            rw.save_checkpoint({}, "runs/last.pt")
    print("finished")
"""


def check(jobs, script, *arguments, ranks=1):
    command = [sys.executable, "-m", "rankwise", "run", "-n", str(ranks), "--check-resume", script, *arguments]
    return jobs.command(command).wait(300)


def test_a_whole_state_passes_and_nothing_is_left_behind(jobs):
    done = check(jobs, jobs.script(SCRIPT), "nothing", ranks=2)
    assert (done.returncode, "finished" in done.stdout) == (0, False), done
    assert "resumes exactly: steps 1 to 12 are equal with and without a stop at step 5" in done.stdout
    assert [each.name for each in jobs.folder.iterdir() if each.is_dir() and each.name != "__pycache__"] == []


def thorough(*cases):
    return [pytest.param(*each, marks=pytest.mark.thorough) for each in cases]


@pytest.mark.parametrize(
    ("omitted", "named"),
    [
        ("scheduler", '["lr"] differs by step 12.\nMost likely a scheduler'),
        *thorough(
            ("dataset", "the batch of step 6 differs"),
            ("prefetcher", "does not resume exactly"),
            *((name, '"] differs by step') for name in ("counter", "generator", "scaler", "average", "memory")),
            ("determinism", "The script is not deterministic"),
        ),
    ],
)
def test_an_omission_is_found(jobs, omitted, named):
    done = check(jobs, jobs.script(SCRIPT), omitted)
    assert (done.returncode, named in done.stdout) == (1, True), done
    assert ("not deterministic" in done.stdout) == (omitted == "determinism")


@pytest.mark.parametrize(
    "name", ["train_digits.py", *[pytest.param("language_model.py", marks=pytest.mark.thorough)] * RUNS_FSDP]
)
def test_the_examples_pass(jobs, name):
    done = check(jobs, EXAMPLES / name, ranks=2)
    assert done.returncode == 0, done


def test_a_script_with_no_loop_does_not_pass(jobs):
    done = check(jobs, jobs.script("pass"))
    assert (done.returncode, "needs a script that runs checkpoints.loop" in done.stderr) == (1, True), done
