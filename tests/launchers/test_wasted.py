"""Launches that would leave most of the allocation idle, and their look-alikes."""

import pytest
from launchers.test_detect import SBATCH, STEP, environment

SOURCE = "import rankwise as rw\nprint(rw.init().size)"
BATCH = f"{SBATCH} ENVIRONMENT=BATCH"


@pytest.mark.parametrize(
    "env",
    [
        BATCH,
        f"{BATCH} SLURM_JOB_NUM_NODES=2 TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1 GROUP_WORLD_SIZE=1",
        f"{STEP} RANK=0 WORLD_SIZE=1",
        f"{STEP} TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1 GROUP_WORLD_SIZE=1",
    ],
)
def test_lone_copies_are_refused_unless_they_are_allowed(jobs, env):
    refused = jobs.start(SOURCE, env=environment(env)).wait()
    assert (refused.returncode, refused.stderr.endswith("RANKWISE_ALLOW=running-alone.\n")) == (1, True), refused
    assert jobs.start(SOURCE, env=environment(f"{env} RANKWISE_ALLOW=running-alone")).wait().stdout == "1\n"


@pytest.mark.parametrize("env", ["SLURM_JOB_ID=7 SLURM_NTASKS=8", f"{SBATCH} SLURM_STEP_ID=4294967290"])
def test_an_interactive_shell_gets_only_a_notice(jobs, env):
    done = jobs.start(SOURCE, env=environment(env)).wait()
    assert (done.stdout, "runs alone" in done.stderr) == ("1\n", True), done


@pytest.mark.parametrize(
    "call", ["rw.init()", "compat.init_distributed_mode(args)", "open_clip.init_distributed_device(args)"]
)
def test_a_job_that_was_given_gpus_does_not_train_on_the_cpu(jobs, call):
    source = f"""
        import types, rankwise as rw
        from rankwise import compat
        from rankwise.compat import open_clip
        args = types.SimpleNamespace(device="cuda")
        {call}
    """
    refused = jobs.start(source, env={"CUDA_VISIBLE_DEVICES": "GPU-00000000"}).wait()
    assert (refused.returncode, "RANKWISE_DEVICE=cpu" in refused.stderr) == (1, True), refused
    for env in {"CUDA_VISIBLE_DEVICES": "GPU-00000000", "RANKWISE_DEVICE": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}:
        assert jobs.start(source, env=env).wait().returncode == 0
