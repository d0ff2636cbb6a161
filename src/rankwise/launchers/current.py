"""This very process's launch: its placement, with what `detect` cannot see, and whether it wastes the allocation."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from rankwise import allowed
from rankwise.errors import LaunchError
from rankwise.launchers import detection, registry
from rankwise.launchers.placement import Placement, on_one_host
from rankwise.launchers.schedulers import HOST_FILES
from rankwise.launchers.variables import Variables, host_name

_SHELLS = ("sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh", "dash", "tmux", "screen")


def current_placement(env: Mapping[str, str]) -> Placement:
    env = dict(env)
    if env.get("SLURM_PROCID") == "0" and _task_is_a_prompt_or_batch_script(env):
        env.pop("SLURM_STEP_NUM_TASKS", None)
    if env.get("RANKWISE_HOSTS") or env.keys().isdisjoint(HOST_FILES):
        return _place(env)
    return _place_with_host_file(env)


def current_doubt(placement: Placement) -> detection.Doubt | None:
    had_rank = f"RANK={placement.rank}" in about_slurms_task(os.environ, "environ")
    return detection.doubt_about(placement, os.environ, is_spawned=is_spawned(), task_had_rank=had_rank)


def is_spawned() -> bool:
    """Whether multiprocessing or joblib has started this process. Its command tells that from the start."""
    processes = sys.modules.get("multiprocessing.process")
    if processes and processes.parent_process():
        return True
    return any(re.search(r"from multiprocess\w*\.(spawn|forkserver) import|popen_loky", word) for word in sys.orig_argv)


def about_slurms_task(env: Mapping[str, str], file: str) -> list[str]:
    """The "cmdline" or the "environ" with which Slurm has started the task. Only Linux tells."""
    try:
        return os.fsdecode(Path("/proc", env["SLURM_TASK_PID"], file).read_bytes()).rstrip("\0").split("\0")
    except (KeyError, OSError):
        return [""]


def _place(env: Mapping[str, str]) -> Placement:
    return detection.place(env, is_spawned=is_spawned())


def _place_with_host_file(env: Mapping[str, str]) -> Placement:
    """A bad line in the file is an error only if the job needs its hosts."""
    try:
        placement = _place(env)
    except LaunchError:  # PALS takes its size from the hosts.
        return _place(_with_hosts(env))
    if placement.launcher == "none":  # The hosts only serve for the notice of an unused allocation.
        return _place(_with_hosts(env, is_needed=False))
    is_mpi = registry.named(placement.launcher).kind == "mpi"
    is_needed = is_mpi and not on_one_host(placement) and "MASTER_ADDR" not in Variables(env)
    return _place(_with_hosts(env)) if is_needed else placement


def _task_is_a_prompt_or_batch_script(env: Mapping[str, str]) -> bool:
    """Under `srun -n4 --pty bash`, python sees the variables of task 0 of 4, but nobody else will come."""
    program, *arguments = about_slurms_task(env, "cmdline")
    if any(word.endswith("/slurm_script") for word in (program, *arguments[:2])):
        return True
    is_shell = Path(program).name.lstrip("-") in _SHELLS
    return "SLURM_PTY_PORT" in env and is_shell and all(word.startswith("-") for word in arguments)


def _with_hosts(env: Mapping[str, str], *, is_needed: bool = True) -> dict[str, str]:
    for name in HOST_FILES:
        try:
            return {**env, "RANKWISE_HOSTS": ",".join(_hosts_in(Path(env[name])))}
        except (KeyError, OSError):  # The file often exists on the first host only.
            continue
        except ValueError as error:
            if is_needed:
                raise LaunchError(f"{name}={env[name]} has a line that names no host: {error}") from None
    return dict(env)


def _hosts_in(file: Path) -> list[str]:
    """From lines such as `n1`, `n1:2` and `n1 slots=2`. A comment may be in any encoding."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    firsts = (words[0] for line in lines if (words := line.partition("#")[0].split()))
    return list(dict.fromkeys(host_name(re.sub(r"^([^:]+):[0-9]+$", r"\1", first)) for first in firsts))


# A launch in which processes run alone, though the allocation was made for one job of several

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
