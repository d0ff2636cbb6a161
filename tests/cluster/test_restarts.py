"""`srun rankwise run --restarts` as a batch job."""

import random

import pytest
from support.processes import eventually
from support.restarts import CHAOS, causes, result

KINDS = ["kill", "raise", "hang", "all hang", "stop", "kill in a save"]
THIRTY = random.Random(0).sample([*KINDS * 4, "deadlock", "leave", "kill", "raise", "hang", "preempt"], 30)


class Batch:
    def __init__(self, cluster, jobs, command, options):
        self.cluster, self.log = cluster, jobs.folder / "log"
        self.log.touch()
        script = jobs.script(f"#!/bin/bash\nsrun rankwise run {command}\n", "job.sh")
        self.id = cluster.run(f"sbatch --parsable -o log --open-mode=append {options} {script}").stdout.strip()

    def wait_for(self, text, timeout=180):
        assert eventually(lambda: text in self.log.read_text(), timeout, 0.5), self.log.read_text()
        return self.log.read_text()

    def final_state(self):
        self.cluster.run(f"while [[ $(squeue -h -j {self.id}) ]]; do sleep 0.3; done")
        return self.cluster.run(f"squeue -h -j {self.id} -t all -o %T").stdout.strip()


@pytest.mark.parametrize(
    ("nodes", "faults"),
    [pytest.param(2, ["kill in a save", "stop"], id="2"), pytest.param(3, THIRTY, id="30", marks=pytest.mark.thorough)],
)
def test_random_faults_need_nobodys_help_and_change_no_bit(cluster, jobs, nodes, faults):
    steps, words = 14 * len(faults), " ".join(f"'{each}'" for each in faults)
    job = Batch(
        cluster, jobs, f"--restarts 2 --stall-limit 12s {CHAOS} run {steps} {words}", f"-N{nodes} -p preemptible"
    )
    log = job.wait_for("\ndone ", 90 * len(faults) + 120)
    assert (job.final_state(), len(causes(log))) == ("COMPLETED", len(faults)), log
    unbroken = jobs.run_ranks(CHAOS, nodes, "unbroken", steps, timeout=240)[0]
    assert result(log) == (str(len(faults)), result(unbroken.stdout)[1])


WAITS = """
    import os, signal, sys, time
    signal.signal(signal.SIGUSR1, getattr(signal, sys.argv[1]))
    print("waiting", flush=True)
    time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 600)
"""


@pytest.mark.parametrize(
    ("on_warning", "told"),
    [("SIG_IGN", "s before Slurm ends it"), pytest.param("SIG_DFL", "the signal has", marks=pytest.mark.thorough)],
)
def test_a_job_that_does_not_heed_the_warning_of_its_time_limit_is_requeued(cluster, jobs, on_warning, told):
    job = Batch(cluster, jobs, f"--restarts 1 {jobs.script(WAITS)} {on_warning}", "--time=60")
    job.wait_for("waiting")
    # The warning is sent by hand, as Slurm looks at the limits only twice a minute.
    cluster.run(f"scontrol update job {job.id} EndTime=now+25; scancel --signal=USR1 {job.id}")
    assert told in job.wait_for(f"(time limit), and job {job.id} is requeued.")
    cluster.run(f"scontrol update job {job.id} TimeLimit=60")
    assert job.final_state() == "COMPLETED"


def test_a_cancelled_job_is_neither_restarted_nor_requeued(cluster, jobs):
    job = Batch(cluster, jobs, f"--restarts 3 {jobs.script(WAITS)} SIG_DFL", "-N2")
    job.wait_for("waiting\nwaiting")
    cluster.run(f"scancel {job.id}")
    log = job.final_state(), job.log.read_text()
    assert (log[0], log[1].count("waiting"), "requeued" in log[1]) == ("CANCELLED", 2, False), log


def test_a_lost_node_ends_the_job_on_the_others(cluster, jobs):
    source = "import os, time; os.getenv('RANK') == '1' and os.kill(os.getppid(), 9); time.sleep(3); exit(5)"
    job = cluster.run(f"srun -N2 rankwise run --restarts 3 {jobs.script(source)}", env={"RANKWISE_STARTUP_TIMEOUT": 15})
    assert (job.returncode != 0, len(causes(job)), "a node is lost" in job.stderr) == (True, 1, True), job
