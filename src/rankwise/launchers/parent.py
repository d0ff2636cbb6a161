"""What `init` leaves in the environment, and what the processes that a rank starts make of it.

A loader worker, or another child from multiprocessing, has its rank's place. Any other program is not that rank, though
it has inherited all of its variables. So those are set aside, unless a launcher has set them anew.
"""

import functools
import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rankwise.launchers import ancestry
from rankwise.launchers.current import current_placement
from rankwise.launchers.detection import ALONE, task_variables
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import UNSET

PARENT = "RANKWISE_PARENT"
# If one of these changes, a new launcher has run since `init`, and the child is a rank of another job.
_TORCHRUN_MARKS = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")  # Only the second differs between all runs.
_LAUNCH_MARKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", *_TORCHRUN_MARKS)
# If one of these changes, the process belongs to another job or step of the scheduler, or of MPI.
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


class _Parent(NamedTuple):
    """What a rank's `init` writes to RANKWISE_PARENT, as a JSON object.

    A job that has waited in the queue may hold the record of an older rankwise, which lacks the fields with a default.
    """

    world: Mapping[str, Any]
    marks: Mapping[str, str | None]
    """The values that torch's and the scheduler's variables had in the rank."""
    exported: Mapping[str, str]
    """The variables that `init` has set."""
    pid: int = 0
    launchers: Sequence[tuple[list[str], int]] = ()
    """For each launcher around the rank: the names of its variables, and a digest of their values."""
    hydra: int | None = None
    """The pid of the mpiexec helper that has started the rank."""


def exports(world: Mapping[str, Any], more: Mapping[str, str], *, corrects: bool) -> dict[str, str]:
    """The variables to set for other libraries and for children.

    What the user has set is left alone. Only with `corrects` is a wrong RANK or WORLD_SIZE replaced.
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
    record = _Parent(
        world=world,
        marks={name: env.get(name) for name in _OF_TORCH + _OUTER_MARKS},
        exported=new,
        pid=os.getpid(),
        launchers=[(names, _digest(env, names)) for names in task_variables(env)],
        hydra=ancestry.nearest(_HYDRA) if "PMI_RANK" in env else None,
    )
    return {**new, PARENT: json.dumps(record._asdict(), default=str)}


def parents_world() -> Mapping[str, Any] | None:
    """If this process is a rank's child from multiprocessing: the fields of that rank's World."""
    parent = _read_parent()
    return parent.world if parent and _is_worker_of(parent) else None


def launcher_placement() -> Placement:
    """What the launcher says of this process, leaving aside what it has only inherited from a rank."""
    parent, inherited = _read_parent(), inherited_variables()
    if parent and parent.world["size"] == 1 and _is_worker_of(parent):
        return ALONE  # Its parent may itself be a program that a rank has started.
    if parent is None or _is_the_rank_itself(parent) or _is_worker_of(parent):
        return current_placement(_environment_without(inherited))
    env = _environment_without([*inherited, *_variables_of_earlier_launchers(parent)])
    has_new_launcher = "RANK" in env or bool(task_variables(env))
    if _is_in_the_same_job(parent) and not has_new_launcher:
        return ALONE  # With no notice of an unused allocation, as the rank's job uses it.
    return current_placement(env)


def inherited_variables() -> list[str]:
    """Those of torch's variables, and of `init`'s, that describe a rank that has started this process."""
    parent = _read_parent()
    return [*{*_from_an_earlier_torchrun(), *(_from_the_parent(parent) if parent else ())}]


def _from_the_parent(parent: _Parent) -> list[str]:
    """A variable that still has the parent's value may be inherited, or a new launcher may have set it to the same."""
    if _is_the_rank_itself(parent) or _is_worker_of(parent):
        return _not_set_by_new_launcher(parent) if _is_relaunched(parent) else _exported_by(parent)
    if _is_under_new_torchrun(parent):
        return _not_set_by_new_launcher(parent)
    of_old_torchrun = [name for name in _OF_TORCHRUN if name in os.environ]
    others = _inherited_in_the_same_job(parent) if _is_in_the_same_job(parent) else _inherited_in_a_new_job(parent)
    return _not_set_by_new_launcher(parent) + of_old_torchrun + others


def _inherited_in_the_same_job(parent: _Parent) -> list[str]:
    return [] if _is_relaunched(parent) else _exported_by(parent) + _torch_variables_of(parent)


def _inherited_in_a_new_job(parent: _Parent) -> list[str]:
    """The new job's script may set the same values again, for workers of its own."""
    origin = ancestry.origin("SLURM_PROCID" if "SLURM_PROCID" in os.environ else PARENT)
    if origin == "spawned":
        return [] if _is_relaunched(parent) else _exported_by(parent)
    if origin == "task" or parent.marks["TORCHELASTIC_RUN_ID"]:
        return _exported_by(parent) + _torch_variables_of(parent)
    return _exported_by(parent)


def _not_set_by_new_launcher(parent: _Parent) -> list[str]:
    """Those of `init`'s variables that are inherited even if a new launcher has run."""
    names = ["GLOO_SOCKET_IFNAME"]
    if not _is_under_new_torchrun(parent):  # torchrun sets these. Whoever starts workers by hand may not.
        names += ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    return [name for name in _exported_by(parent) if name in names]


def _exported_by(parent: _Parent) -> list[str]:
    """The variables that the parent's `init` has set, and that still have that value."""
    return _with_the_same_value(parent.exported)


def _torch_variables_of(parent: _Parent) -> list[str]:
    """torch's variables that still have the parent's value, whoever has set them there."""
    return _with_the_same_value({name: parent.marks.get(name) for name in _OF_TORCH})


def _from_an_earlier_torchrun() -> list[str]:
    """If a Slurm task had torchrun's variables from its start, they come from the job that has submitted it.

    This works even if that job never called `init`.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file:
        return []
    task = ancestry.initial_environment(os.environ.get("SLURM_TASK_PID", "none"))
    if task.get("TORCHELASTIC_ERROR_FILE") != error_file or "TORCHELASTIC_RUN_ID" not in task:
        return []
    return _with_the_same_value({name: task.get(name) for name in _OF_TORCH})


def _variables_of_earlier_launchers(parent: _Parent) -> Iterable[str]:
    for names, digest in parent.launchers:
        # Hydra gives no job id, so a new mpiexec may set the very same values.
        is_new_hydra = "PMI_RANK" in names and ancestry.nearest(_HYDRA) not in (None, parent.hydra)
        if _digest(os.environ, names) == digest and not is_new_hydra:
            yield from names


def _is_the_rank_itself(parent: _Parent) -> bool:
    """In containers, a process of another job may well have the same id."""
    return parent.pid == os.getpid() and _is_in_the_same_job(parent)


def _is_worker_of(parent: _Parent) -> bool:
    """Whether this is a loader worker, or another child from multiprocessing, and so has the rank's place."""
    return not _is_relaunched(parent) and _is_in_the_same_job(parent) and _is_child_of(parent.pid, os.getpid())


def _is_in_the_same_job(parent: _Parent) -> bool:
    return _unchanged(parent, _OUTER_MARKS)


def _is_relaunched(parent: _Parent) -> bool:
    return not _unchanged(parent, _LAUNCH_MARKS)


def _is_under_new_torchrun(parent: _Parent) -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and not _unchanged(parent, _TORCHRUN_MARKS)


@functools.cache
def _is_child_of(rank_pid: int, own_pid: int) -> bool:
    """Cached, since a loader worker may ask for every sample."""
    return ancestry.is_multiprocessing_child(rank_pid)


def _read_parent() -> _Parent | None:
    record = json.loads(os.environ.get(PARENT) or "null")
    return _Parent(**{name: record[name] for name in _Parent._fields if name in record}) if record else None


def _environment_without(names: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in names}


def _unchanged(parent: _Parent, names: Iterable[str]) -> bool:
    return all(os.environ.get(name) == parent.marks.get(name) for name in names)


def _with_the_same_value(values: Mapping[str, str | None]) -> list[str]:
    return [name for name, value in values.items() if value is not None and os.environ.get(name) == value]


def _digest(env: Mapping[str, str], names: Iterable[str]) -> int:
    return zlib.crc32(ascii([env.get(name) for name in names]).encode())
