"""The placement of this very process: `detect`, and what no environment can tell."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from rankwise.errors import LaunchError
from rankwise.launchers import ancestry, slurm_queries
from rankwise.launchers.detection import place
from rankwise.launchers.leftovers import Evidence
from rankwise.launchers.placement import Placement, on_one_host
from rankwise.launchers.schedulers import HOST_FILES, READ_HOSTS
from rankwise.launchers.variables import Variables, host_name


def current_placement(env: Mapping[str, str]) -> Placement:
    env = dict(env)
    has_other_steps = functools.partial(slurm_queries.has_other_steps, env.get("SLURM_JOB_ID", ""))
    evidence = Evidence(ancestry.origin, has_other_steps)
    if env.get("SLURM_PROCID") == "0" and _task_is_a_prompt_or_batch_script(env):
        env.pop("SLURM_STEP_NUM_TASKS", None)
    if env.get("RANKWISE_HOSTS") or env.keys().isdisjoint(HOST_FILES):
        return place(env, evidence)
    return _place_with_host_file(env, evidence)


def _place_with_host_file(env: Mapping[str, str], evidence: Evidence) -> Placement:
    """A bad line in the file is an error only if the job needs its hosts."""
    try:
        placement = place(env, evidence)
    except LaunchError:  # PALS takes its size from the hosts.
        return place(_with_hosts(env), evidence)
    if placement.launcher == "none":  # The hosts only serve for the notice of an unused allocation.
        return place(_with_hosts(env, is_needed=False), evidence)
    is_needed = placement.launcher in READ_HOSTS and not on_one_host(placement) and "MASTER_ADDR" not in Variables(env)
    return place(_with_hosts(env), evidence) if is_needed else placement


def _task_is_a_prompt_or_batch_script(env: Mapping[str, str]) -> bool:
    """Under `srun -n4 --pty bash`, python sees the variables of task 0 of 4, but nobody else will come."""
    program, *arguments = ancestry.command(env.get("SLURM_TASK_PID", "none"))
    if any(word.endswith("/slurm_script") for word in (program, *arguments[:2])):
        return True
    is_shell = Path(program).name.lstrip("-") in ancestry.SHELLS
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
