import re
import signal
from pathlib import Path

import pytest
import torch
from support.processes import eventually

import rankwise as rw

DIGITS = Path(__file__).parents[1] / "examples" / "digits_in_one_file.py"
RUN = Path(__file__).parents[1] / "checkpoints" / "run.py"


def test_a_run_that_is_stopped_and_resumed_ends_with_the_same_bits(cluster, jobs):
    """On three ranks, because the sum of two gradients does not depend on their order."""

    def start(epochs, checkpoint):
        return cluster.start(f"exec srun -N3 python {DIGITS} --epochs {epochs} --checkpoint {checkpoint}")

    stopped = start(100_000, "resumed.pt").wait_for("epoch 1:", timeout=120)
    stopped.signal(signal.SIGUSR1)  # srun passes it on.
    assert stopped.wait().returncode == 128 + signal.SIGUSR1, stopped
    done = stopped.stdout.count("epoch ")
    resumed = start(done + 2, "resumed.pt").wait(120)
    whole = start(done + 2, "whole.pt").wait(120)

    assert (resumed.returncode, whole.returncode) == (0, 0), (resumed, whole)
    assert resumed.stdout.splitlines() == whole.stdout.splitlines()[done:]
    first, second = (torch.load(jobs.folder / name, weights_only=True)["state"] for name in ("resumed.pt", "whole.pt"))
    torch.testing.assert_close(first["net"], second["net"], rtol=0, atol=0)
    assert eventually(lambda: cluster.run("squeue -h").stdout == "")


class Batch:
    """tests/checkpoints/run.py as a batch job on two nodes."""

    def __init__(self, cluster, jobs, *options, script=RUN):
        self.cluster, self.log = cluster, jobs.folder / "log"
        self.log.touch()
        command = (
            f"sbatch --parsable -N2 -o log --open-mode=append {' '.join(options)} --wrap 'srun python {script} run'"
        )
        self.id = cluster.run(command).stdout.strip()
        self.wait_for("waiting")

    def wait_for(self, text):
        assert eventually(lambda: text in self.log.read_text(), 180), self.log.read_text()

    def state_after_its_run(self):
        self.cluster.run(f"while [[ $(squeue -h -j {self.id} -t RUNNING,COMPLETING) ]]; do sleep 0.2; done")
        return self.cluster.run(f"squeue -h -j {self.id} -t all -o %T").stdout.strip()

    def finish(self):
        """Slurm holds a requeued job for as long as its old credentials last, which the cluster keeps short."""
        self.wait_for("done")
        assert self.state_after_its_run() == "COMPLETED"
        return re.findall(r"^(?:from step|stopped:|rankwise:).*", self.log.read_text(), re.MULTILINE)


def assert_same_weights_as_an_unbroken_run(jobs):
    (jobs.folder / "go").touch()
    assert [rank.returncode for rank in jobs.run_ranks(RUN, 2, "unbroken", timeout=120)] == [0, 0]
    resumed, unbroken = (rw.load_checkpoint(jobs.folder / name / "step-00000012") for name in ("run", "unbroken"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


PREEMPT = "sbatch -p urgent -N3 --exclusive -o /dev/null --wrap true"


def test_a_preempted_job_comes_back_by_itself(cluster, jobs):
    job = Batch(cluster, jobs, "-p preemptible")
    cluster.run(PREEMPT)
    assert job.finish() == ["from step 0", "stopped: preempted", f"rankwise: job {job.id} is requeued.", "from step 7"]
    assert_same_weights_as_an_unbroken_run(jobs)


@pytest.mark.parametrize("how", ["preempted", pytest.param("by hand", marks=pytest.mark.thorough)])
def test_a_job_that_slurm_requeues_with_no_grace_time_is_not_called_cancelled(cluster, jobs, how):
    job = Batch(cluster, jobs, "-p abrupt")
    cluster.run(PREEMPT if how == "preempted" else f"scontrol requeue {job.id}")
    notice = f"rankwise: Slurm has requeued job {job.id} itself."
    assert job.finish() == ["from step 0", "stopped: preempted", notice, "from step 7"]


LOOP = """
    import os, time, torch, rankwise as rw
    world = rw.init(seed=0)
    model = rw.ddp(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = rw.TrainLoader(torch.randn(64, 4), global_batch_size=16)
    is_first = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
    with rw.Checkpoints(os.getenv("SLURM_JOB_ID", "unbroken"), {"model": model, "optimizer": optimizer}) as checkpoints:
        for batch in checkpoints.loop(loader, epochs=300):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            if is_first:
                rw.print("waiting", flush=True)
                time.sleep(0.2)
    rw.print("done", model.module[1].weight.tolist())
"""


@pytest.mark.parametrize("how", ["preempted", pytest.param("time limit", marks=pytest.mark.thorough)])
def test_the_loop_comes_back_by_itself(cluster, jobs, how):
    job = Batch(cluster, jobs, "-p preemptible --time=60 --signal=USR1@120", script=jobs.script(LOOP))
    cluster.run(PREEMPT if how == "preempted" else f"scontrol update job {job.id} TimeLimit=2")
    job.wait_for("is requeued")
    cluster.run(f"scontrol update job {job.id} TimeLimit=60")
    assert job.finish() == [f"rankwise: job {job.id} is requeued."]
    assert job.log.read_text().endswith(jobs.run_ranks(LOOP, 2)[0].stdout or "nothing")


MAP = """
    import os, time, rankwise as rw
    rw.init()
    def work(item):
        if "SLURM_RESTART_COUNT" not in os.environ:
            print("waiting", flush=True)
            time.sleep(0.2)
        return int(os.getenv("SLURM_RESTART_COUNT", 0))
    rw.print("done", sorted({*rw.map(work, range(9999), "results")}))
"""


def test_map_comes_back_by_itself(cluster, jobs):
    job = Batch(cluster, jobs, "-p preemptible", script=jobs.script(MAP))
    cluster.run(PREEMPT)
    assert job.finish() == [f"rankwise: job {job.id} is requeued."]
    assert job.log.read_text().endswith("done [0, 1]\n")


def test_a_stopped_job_does_not_start_the_job_that_needs_its_result(cluster, jobs):
    job = Batch(cluster, jobs, "--no-requeue", script=jobs.script(LOOP))
    following = cluster.run(f"sbatch --parsable -d afterok:{job.id} --wrap true").stdout.strip()
    cluster.run(f"scancel --signal=USR1 {job.id}")
    assert (job.state_after_its_run(), "done" in job.log.read_text()) == ("FAILED", False)
    assert eventually(lambda: "NeverSatisfied" in cluster.run(f"squeue -h -j {following} -o %r").stdout, 120)


def test_a_program_that_slurm_would_not_signal_is_told_the_line_to_change(cluster, jobs):
    jobs.script("""
        import os, sys, time, rankwise as rw
        with rw.StopSignal() as stop:
            os.system("scancel --signal=USR1 $SLURM_JOB_ID")
            give_up = time.monotonic() + int(sys.argv[1])
            while not stop.signalled and time.monotonic() < give_up:
                time.sleep(0.05)
            print(stop.signalled)
    """)
    job = cluster.sbatch("python train.py 2\nsrun python train.py 60", "-N1")
    assert (job.stdout.split(), job.stderr.count("put `srun` before the command")) == (["False", "True"], 1), job


def test_a_job_that_meets_its_time_limit_comes_back_by_itself(cluster, jobs):
    job = Batch(cluster, jobs, "--time=60", "--signal=USR1@120", "--array=0")
    cluster.run(f"scontrol update job {job.id} TimeLimit=2")
    job.wait_for("is requeued")
    cluster.run(f"scontrol update job {job.id} TimeLimit=60")
    assert job.finish() == [
        "from step 0",
        "stopped: time limit",
        f"rankwise: job {job.id}_0 is requeued.",
        "from step 7",
    ]
    assert_same_weights_as_an_unbroken_run(jobs)


def test_a_cancelled_job_stays_gone(cluster, jobs):
    job = Batch(cluster, jobs, "-p preemptible")
    cluster.run(f"scancel {job.id}")
    assert job.state_after_its_run() == "CANCELLED"
    assert re.search(r"stopped after .* \(cancelled\)", cluster.run(f"rankwise status {job.id}").stdout)
    assert f"stopped: cancelled\nrankwise: job {job.id} was cancelled" in job.log.read_text(), job.log.read_text()
