"""`rankwise run --restarts` with real training. Each attempt loads torch anew, so CI has few."""

import json
import re

import pytest
from support.restarts import CHAOS, causes, result, run
from support.status import status

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough
SOON = {"RANKWISE_STALL_WARNING": 3}


def unbroken(jobs, steps, size=2):
    return result(jobs.run_ranks(CHAOS, size, "unbroken", steps, timeout=180)[0].stdout)[1]


@pytest.mark.parametrize(
    "faults", [["deadlock"], pytest.param(["kill", "leave", "raise", "kill in a save"], marks=thorough)], ids=", ".join
)
def test_on_nccl_it_ends_with_the_same_bits_and_waits_for_no_timeout(gpu, faults):
    gpu.use(2)
    job = run(gpu, "-n", 2, "--restarts", 1, CHAOS, "run", 10 * len(faults) + 5, *faults, env=SOON).wait(400)
    assert (job.returncode, len(causes(job))) == (0, len(faults)), job
    told = json.loads(status(gpu, "--json"))
    assert (told["state"], [each["number"] for each in told["attempts"]]) == ("finished", [*range(1, len(faults) + 1)])
    assert re.search(
        r"^Attempt 1 ended after \d+ s. About \d optimizer steps? lost, back to step \d. Cause", status(gpu), re.M
    )
    assert result(job.stdout) == (str(len(faults)), unbroken(gpu, 10 * len(faults) + 5))


PAUSES = """
    import datetime, os, random, time, torch, torch.distributed as dist, rankwise as rw
    rank, plan = rw.init().rank, random.Random(os.environ["SEED"])
    LONG = 6.5  # Longer than the limit.
    class Slow:
        def state_dict(self): return time.sleep(LONG * (rank == 1)) or {}
        def load_state_dict(self, state): pass
    def work():
        end = time.time() + LONG
        while rank == 1 and time.time() < end:
            time.sleep(0.03)
            torch.ones(300, 300) @ torch.ones(300, 300)
            time.sleep(0.03)
    def first():
        with rw.main_first():
            time.sleep(LONG * (rank == 0))
    def own_timeout():
        group = dist.new_group(timeout=datetime.timedelta(hours=2))
        time.sleep(LONG * rank)
        dist.barrier(group)
    pauses = [
        lambda: time.sleep(plan.uniform(0.5, 1.5)),
        lambda: rw.run_on_main(time.sleep, LONG),
        lambda: (time.sleep(LONG * rank), rw.barrier(timeout="2h")),
        lambda: rw.Checkpoints("run", {"slow": Slow()}).save(0),
        work, first, own_timeout,
    ]
    for pause in plan.sample(pauses, int(os.environ["COUNT"])):
        rw.print(pauses.index(pause), flush=True)
        pause()
        rw.barrier()
"""


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=thorough) for seed in range(1, 50))])
def test_honest_pauses_are_no_stall(jobs, seed):
    env = {"SEED": seed, "COUNT": 2 if seed else 7}
    job = run(jobs, "-n", 2, "--restarts", 0, "--stall-limit", "4s", jobs.script(PAUSES), env=env).wait(240)
    assert (job.returncode, causes(job)) == (0, []), job


EVALUATION = """
    import time, torch, rankwise as rw
    class Slow(torch.nn.Module):
        def forward(self): time.sleep(0.3)
    rw.init()
    for _ in range(25):
        Slow()()
"""


def test_an_evaluation_that_is_always_seen_on_one_line_is_no_stall(jobs):
    job = run(jobs, "-n", 1, "--restarts", 0, "--stall-limit", "4s", jobs.script(EVALUATION)).wait(120)
    assert (job.returncode, causes(job)) == (0, []), job


OWN_MEANS = """
    import os, sys, torch, transformers as hf
    class Crash(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5 and args.process_index == 1 and os.getenv("RANKWISE_RESTART_COUNT") == "0":
                raise ValueError("planted")
    hf.set_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(16, (64, 8))]
    options = hf.TrainingArguments("out", max_steps=8, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    trainer = hf.Trainer(model, options, train_dataset=data, callbacks=[Crash()])
    last = hf.trainer_utils.get_last_checkpoint("out") if os.path.isdir("out") else None
    trainer.train(resume_from_checkpoint=last)
    print("done from", last)
"""
PLAIN = """
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    last = "out/checkpoint-4" if os.path.exists("out") else None
    dist.barrier()
    os.makedirs("out", exist_ok=True)
    time.sleep(600 * (dist.get_rank() == 1 and not last))
    dist.barrier()
    print("done from", last)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("source", "limit", "told"),
    [
        pytest.param(PLAIN, "12s", r"rank 1 .* at train.py:7", id="plain"),  # The status is up to 5 s old.
        pytest.param(OWN_MEANS, "10m", "raised ValueError: planted", id="Trainer", marks=thorough),
    ],
)
def test_a_script_that_resumes_by_its_own_means(jobs, source, limit, told):
    job = run(jobs, "-n", 2, "--restarts", 1, "--stall-limit", limit, jobs.script(source)).wait(300)
    assert (job.returncode, job.stdout.count("done from out/checkpoint-4"), len(causes(job))) == (0, 2, 1), job
    assert re.search(told, job.stderr), job


def test_changed_settings_are_not_tried_again(jobs):
    source = """
        import sys, torch, rankwise as rw
        model = torch.nn.Linear(1, 1)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), float(sys.argv[1]))}
        checkpoints = rw.Checkpoints("run", state)
        checkpoints.save(checkpoints.restore() + 1)
    """
    assert jobs.start(source, 0.1).wait().returncode == 0
    job = run(jobs, "--restarts", 3, jobs.script(source), 0.2).wait(120)
    assert (job.returncode, len(causes(job)), "saved with other settings" in causes(job)[0]) == (1, 1, True), job
