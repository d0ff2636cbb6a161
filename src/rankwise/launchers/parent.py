"""What `init` leaves in the environment, and what the processes that a rank starts make of it.

A loader worker, or another child from multiprocessing, has its rank's place. Any other program is not that rank, though
it has inherited all of its variables. So those are set aside, unless a launcher has set them anew.
"""

import functools
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from rankwise.launchers import ancestry
from rankwise.launchers.current import current_placement
from rankwise.launchers.detection import ALONE, task_variables
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import UNSET

PARENT = "RANKWISE_PARENT"
# If one of these changes, a new launcher has run since `init`, and the child is a rank of another job.
_TORCHRUN_MARKS = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")  # Only the second differs between all runs.
_LAUNCH_MARKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", *_TORCHRUN_MARKS)
_OUTER_MARKS = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"),
    *("PMIX_NAMESPACE", "PMI_RANK", "SUBMITIT_LOCAL_JOB_ID"),
)
_OF_TORCHRUN = (*_TORCHRUN_MARKS, "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RESTART_COUNT")
_OF_TORCH = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("CROSS_RANK", "LOCAL_SIZE", "MASTER_ADDR", "MASTER_PORT", *_OF_TORCHRUN),
)
_HYDRA = "hydra_pmi_proxy"


def exports(world: Mapping[str, Any], more: Mapping[str, str], *, corrects: bool) -> dict[str, str]:
    """The variables to set for other libraries and for children.

    What the user has set is left alone. But if it `corrects`, a wrong RANK or WORLD_SIZE is not.
    """
    wanted = {
        "RANK": world["rank"],
        "WORLD_SIZE": world["size"],
        "LOCAL_RANK": world["local_rank"],
        "LOCAL_WORLD_SIZE": world["local_size"],
        "GROUP_RANK": world["node_rank"],
        **more,
    }
    new = {name: str(value) for name, value in wanted.items() if os.environ.get(name, "").strip() in UNSET}
    for name in ("RANK", "WORLD_SIZE") if corrects else ():
        if os.environ.get(name) != str(wanted[name]):
            new[name] = str(wanted[name])
    env = {**os.environ, **new}
    record = {
        "world": world,
        "pid": os.getpid(),
        "marks": {name: env.get(name) for name in _OF_TORCH + _OUTER_MARKS},
        "exported": new,
        "launchers": [(names, _digest(env, names)) for names in task_variables(env)],
        "hydra": ancestry.nearest(_HYDRA) if "PMI_RANK" in env else None,
    }
    return {**new, PARENT: json.dumps(record, default=str)}


def parents_world() -> dict[str, Any] | None:
    """The fields of the World of the rank whose child from multiprocessing this process is."""
    parent = _parent()
    return parent["world"] if parent and _has_its_place(parent) else None


def launcher_placement() -> Placement:
    """What the launcher says of this process, leaving aside what it has only inherited from a rank."""
    parent, inherited = _parent(), set(inherited_variables())
    if parent and parent["world"]["size"] == 1 and _has_its_place(parent):
        return ALONE  # Its parent may itself be a program that a rank has started.
    is_other_program = parent and not _is_the_rank_itself(parent) and not _has_its_place(parent)
    if is_other_program:
        inherited.update(_variables_of_earlier_launchers(parent))
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    if is_other_program and _unchanged(parent, _OUTER_MARKS) and "RANK" not in env and not task_variables(env):
        return ALONE  # With no word of an unused allocation: the rank's job uses it.
    return current_placement(env)


def inherited_variables() -> list[str]:
    """Those of torch's variables, and of `init`'s, that describe a rank that has started this process."""
    parent = _parent()
    return [*{*_from_an_earlier_torchrun(), *(_from_the_parent(parent) if parent else ())}]


def _from_the_parent(parent: Any) -> list[str]:
    exported = _with_the_same_value(parent["exported"])
    as_they_were = _with_the_same_value({name: parent["marks"].get(name) for name in _OF_TORCH})
    is_relaunched, is_same_job = not _unchanged(parent, _LAUNCH_MARKS), _unchanged(parent, _OUTER_MARKS)
    is_new_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and not _unchanged(parent, _TORCHRUN_MARKS)
    # Whoever starts workers by hand may not set these. torchrun does.
    outdated = ("GLOO_SOCKET_IFNAME", *(() if is_new_torchrun else ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")))
    always = [name for name in exported if name in outdated]
    if _is_the_rank_itself(parent) or _has_its_place(parent):
        return always if is_relaunched else exported
    if is_new_torchrun:
        return always
    always += [name for name in _OF_TORCHRUN if name in os.environ]
    if is_same_job:
        return always if is_relaunched else always + exported + as_they_were
    # A new job's script may set the same values again, for workers of its own.
    origin = ancestry.origin("SLURM_PROCID" if "SLURM_PROCID" in os.environ else PARENT)
    if origin == "spawned":
        return always if is_relaunched else always + exported
    return always + exported + (as_they_were if origin == "task" or parent["marks"]["TORCHELASTIC_RUN_ID"] else [])


def _from_an_earlier_torchrun() -> list[str]:
    """One inside a Slurm task cannot have given that task its variables. It needs no `init` in the earlier job."""
    run = os.environ.get("TORCHELASTIC_ERROR_FILE")
    task = ancestry.initial_environment(os.environ.get("SLURM_TASK_PID", "none")) if run else {}
    if not run or task.get("TORCHELASTIC_ERROR_FILE") != run or "TORCHELASTIC_RUN_ID" not in task:
        return []
    return _with_the_same_value({name: task.get(name) for name in _OF_TORCH})


def _variables_of_earlier_launchers(parent: Any) -> Iterable[str]:
    for names, digest in parent["launchers"]:
        # Hydra gives no job id, so a new mpiexec may set the very same values.
        is_new_hydra = "PMI_RANK" in names and ancestry.nearest(_HYDRA) not in (None, parent["hydra"])
        if _digest(os.environ, names) == digest and not is_new_hydra:
            yield from names


def _is_the_rank_itself(parent: Any) -> bool:
    """In containers, a process of another job may well have the same id."""
    return parent["pid"] == os.getpid() and _unchanged(parent, _OUTER_MARKS)


def _has_its_place(parent: Any) -> bool:
    return _unchanged(parent, _LAUNCH_MARKS + _OUTER_MARKS) and _is_child_of(parent["pid"], os.getpid())


@functools.cache
def _is_child_of(rank_pid: int, own_pid: int) -> bool:
    """A loader worker may ask for every sample."""
    return ancestry.is_multiprocessing_child(rank_pid)


def _parent() -> Any:
    """A job that has waited in the queue may hold the record of an older rankwise, which lacks some fields."""
    record = json.loads(os.environ.get(PARENT) or "null")
    return record and {"pid": 0, "launchers": [], "hydra": None} | record


def _unchanged(parent: Any, names: Iterable[str]) -> bool:
    return all(os.environ.get(name) == parent["marks"].get(name) for name in names)


def _with_the_same_value(values: Mapping[str, str | None]) -> list[str]:
    return [name for name, value in values.items() if value is not None and os.environ.get(name) == value]


def _digest(env: Mapping[str, str], names: Iterable[str]) -> int:
    return zlib.crc32(ascii([env.get(name) for name in names]).encode())
