"""The placement of this very process: `detect`, and the two things that no environment can tell."""

import os
from collections.abc import Mapping
from pathlib import Path

from rankwise.errors import LaunchError
from rankwise.launchers.detection import detect
from rankwise.launchers.placement import Placement
from rankwise.launchers.schedulers import HOST_FILES
from rankwise.launchers.variables import host_name

_SHELLS = ("sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh", "dash", "tmux", "screen")


def current_placement(env: Mapping[str, str]) -> Placement:
    env = dict(env)
    if env.get("SLURM_PROCID") == "0" and _task_is_a_prompt_or_batch_script(env):
        env.pop("SLURM_STEP_NUM_TASKS", None)
    if not env.get("RANKWISE_HOSTS"):
        env["RANKWISE_HOSTS"] = ",".join(_hosts_in_files(env))
    return detect(env)


def _task_is_a_prompt_or_batch_script(env: Mapping[str, str]) -> bool:
    """Under `srun -n4 --pty bash`, python sees the variables of task 0 of 4, but nobody else will come."""
    try:
        command = Path("/proc", env["SLURM_TASK_PID"], "cmdline").read_bytes()
    except (KeyError, OSError):
        return False
    program, *arguments = os.fsdecode(command).rstrip("\0").split("\0")
    if any(word.endswith("/slurm_script") for word in (program, *arguments[:2])):
        return True
    is_shell = Path(program).name.lstrip("-") in _SHELLS
    return "SLURM_PTY_PORT" in env and is_shell and all(word.startswith("-") for word in arguments)


def _hosts_in_files(env: Mapping[str, str]) -> list[str]:
    for name in HOST_FILES:
        try:
            lines = Path(env[name]).read_text(encoding="utf-8-sig").splitlines()
            words = (line.partition("#")[0].split() for line in lines)
            return list(dict.fromkeys(host_name(first[0]) for first in words if first))
        except (KeyError, OSError):  # The file often exists on the first host only.
            continue
        except ValueError as error:
            raise LaunchError(f"{name}={env[name]} has a line that names no host: {error}") from None
    return []
