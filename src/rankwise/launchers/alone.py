"""A launch in which processes run alone, though the allocation was made for one job of several."""

import sys
from collections.abc import Mapping

from rankwise import allowed
from rankwise.errors import LaunchError
from rankwise.launchers import registry
from rankwise.launchers.placement import Placement

_OF_INTERACTIVE_JOBS = ("SLURM_PTY_PORT", "LSB_INTERACTIVE", "QRSH_PORT")


def refuse_if_wasteful(placement: Placement, notice: str, env: Mapping[str, str]) -> None:
    """Someone at a prompt sees the notice, and often runs one process on purpose. Nobody reads a batch job's."""
    if registry.named(placement.launcher).starts_tasks or "running-alone" in allowed.allowed():
        return
    if placement.launcher != "none" or not _is_interactive(env):
        raise LaunchError(f"{notice}\nIf that is what you want, set {allowed.VARIABLE}=running-alone.")


def _is_interactive(env: Mapping[str, str]) -> bool:
    is_at_prompt = (
        hasattr(sys, "ps1") or "ipykernel" in sys.modules or any(name in env for name in _OF_INTERACTIVE_JOBS)
    )
    # A batch script has a task's number and no step. salloc's shell has neither, or both.
    is_salloc = (
        "SLURM_JOB_ID" in env
        and env.get("ENVIRONMENT") != "BATCH"
        and ("SLURM_PROCID" in env) == ("SLURM_STEP_ID" in env)
    )
    return is_at_prompt or is_salloc or env.get("PBS_ENVIRONMENT") == "PBS_INTERACTIVE"
