"""Which attempt of its launch a process belongs to. Slurm requeues a job, and torchrun restarts its ranks."""

from collections.abc import Mapping

Attempt = Mapping[str, tuple[str, int]]
"""For each of them: what identifies the launch, and how often it has been started again."""


def attempt_of(env: Mapping[str, str]) -> Attempt:
    job = f"{env.get('SLURM_CLUSTER_NAME', '')}/{env.get('SLURM_JOB_ID', '')}"
    # Two launches may have one run id, but each torchrun has a folder of its own.
    agent = env.get("TORCHELASTIC_RUN_ID", "") + env.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
    return {
        "slurm": (job, _count(env, "SLURM_RESTART_COUNT")),
        "torchrun": (f"{job}/{agent}", _count(env, "TORCHELASTIC_RESTART_COUNT")),
    }


def follows(later: Attempt, earlier: Attempt) -> bool:
    """Whether both are attempts of one launch, and in this order."""
    return any(
        later[kind][0] == name and later[kind][1] > count for kind, (name, count) in earlier.items() if kind in later
    )


def _count(env: Mapping[str, str], name: str) -> int:
    return int(env[name]) if env.get(name, "").isdecimal() else 0
