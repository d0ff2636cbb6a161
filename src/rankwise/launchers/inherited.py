"""What `init` leaves in the environment, and what the processes that a rank starts make of it.

A loader worker, or another child from multiprocessing, has its rank's place. Any other program is not that rank, though
it has inherited all of its variables. So those that still have the rank's value are set aside.
"""

import contextlib
import hashlib
import json
import os
import stat
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rankwise.launchers import registry, torchrun
from rankwise.launchers.current import about_slurms_task, current_placement, is_spawned
from rankwise.launchers.detection import ALONE, LAUNCHER_VARIABLE, chosen_launcher
from rankwise.launchers.placement import Placement
from rankwise.launchers.schedulers import scheduler_job
from rankwise.launchers.variables import UNSET, Variables

PARENT = "RANKWISE_PARENT"


class _Parent(NamedTuple):
    """What a rank's `init` writes to RANKWISE_PARENT, as a checksum and a JSON object."""

    world: Mapping[str, Any]
    pid: int
    is_by_hand: bool
    """Whether a shell loop or another program, and not multiprocessing, has given the rank its variables."""
    family: str
    """Equal in all the processes that multiprocessing starts from the rank."""
    job: str | None
    variables: Mapping[str, str]
    """torch's, and those that `init` has set."""
    exported: Sequence[str]
    launchers: Sequence[int]
    """For each launcher around the rank, a digest of its variables."""
    pmi_socket: int | None
    """MPICH gives no job id, so this is all that tells a new mpiexec's task from the rank's child."""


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
    if LAUNCHER_VARIABLE in os.environ:  # So a job that the rank submits has it only if its own script sets it.
        new[LAUNCHER_VARIABLE] = ""
    env = {**os.environ, **new}
    parent = _Parent(
        world=world,
        pid=os.getpid(),
        is_by_hand=world["launcher"] == "env" and not is_spawned(),
        family=_family(),
        job=scheduler_job(Variables(env)),
        variables={name: env[name] for name in (*torchrun.VARIABLES, *new) if name in env},
        exported=[*new],
        launchers=[*map(_digest, registry.own_variables(env))],
        pmi_socket=_pmi_socket(),
    )
    text = json.dumps(parent._asdict(), default=str)
    return {**new, PARENT: f"{_digest(text)} {text}"}


def parents_world() -> Mapping[str, Any] | None:
    """If this process is a rank's child from multiprocessing: the fields of that rank's World."""
    parent = _read_parent()
    return parent.world if parent and _is_worker_of(parent) else None


def launcher_placement() -> Placement:
    """What the launcher says of this process, leaving aside what it has only inherited from a rank."""
    parent, inherited = _read_parent(), inherited_variables()
    if parent and _is_worker_of(parent) and parent.world["size"] == 1:
        return ALONE  # Its parent may itself be a program that a rank has started.
    if parent and not _is_worker_of(parent) and not _is_the_rank(parent):
        if not _is_in_a_new_job(parent) and "RANK" not in os.environ.keys() - inherited:
            return ALONE  # With no notice of an unused allocation, as the rank's job uses it.
        inherited.update(*(each for each in registry.own_variables(os.environ) if _is_the_ranks(each, parent)))
    return current_placement({name: value for name, value in os.environ.items() if name not in inherited})


def inherited_variables() -> set[str]:
    """Those of torch's variables, and of `init`'s, that describe a rank that has started this process."""
    parent = _read_parent()
    return _from_an_earlier_torchrun() | (_from_the_parent(parent) if parent else set())


def _from_the_parent(parent: _Parent) -> set[str]:
    """A variable that still has the rank's value is inherited, unless a new launch may have set it to the same."""
    unchanged = {name for name, value in parent.variables.items() if os.environ.get(name) == value}
    ours = unchanged.intersection(parent.exported)
    is_relative = _is_the_rank(parent) or _is_spawned_by(parent)
    # Only the error file differs between all runs of torchrun.
    if "TORCHELASTIC_RUN_ID" in os.environ and _has_changed(parent, ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"]):
        return ours - {*torchrun.VARIABLES}
    if _is_started_by_hand(parent):  # That sets a rank, a size and an address, and maybe nothing else.
        torchruns = set() if is_relative else unchanged.intersection(torchrun.OF_TORCHRUN)
        return (ours - {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) | torchruns
    return ours if is_relative else unchanged


def _from_an_earlier_torchrun() -> set[str]:
    """If a Slurm task had torchrun's variables from its start, they come from the job that has submitted it.

    This works even if that job never called `init`.
    """
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return set()
    task = about_slurms_task(os.environ, "environ")
    unchanged = {name for name in torchrun.VARIABLES if f"{name}={os.environ.get(name)}" in task}
    return unchanged if {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"} <= unchanged else set()


def _is_worker_of(parent: _Parent) -> bool:
    """Whether this is a loader worker, or another child from multiprocessing, and so has the rank's place."""
    return _is_spawned_by(parent) and not _has_a_new_place(parent)


def _is_spawned_by(parent: _Parent) -> bool:
    """A fork server imports the script before it has the family's key."""
    return is_spawned() and (
        _family() == parent.family or (os.getppid() == parent.pid and not _is_in_a_new_job(parent))
    )


def _is_the_rank(parent: _Parent) -> bool:
    """In containers, a process of another job may well have the same id."""
    return parent.pid == os.getpid() and not _is_in_a_new_job(parent)


def _is_started_by_hand(parent: _Parent) -> bool:
    if not _is_in_a_new_job(parent):
        return _has_a_new_place(parent)
    # A new job's script may set one variable, such as MASTER_PORT, and leave the rank's others. Or it may be the rank's
    # own script again, whose first worker gets the very same values. That one must not run alone.
    if chosen_launcher(os.environ) == "env" or ("CROSS_RANK" in os.environ and _has_changed(parent, ["CROSS_RANK"])):
        return True
    if is_spawned():
        return _has_a_new_place(parent) or "RANK" not in parent.exported
    is_resubmitted = parent.is_by_hand and scheduler_job(Variables(os.environ)) != parent.job
    return is_resubmitted and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def _has_a_new_place(parent: _Parent) -> bool:
    return _has_changed(parent, ["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT"])


def _is_in_a_new_job(parent: _Parent) -> bool:
    """Whether a scheduler or a launcher, other than torchrun, has run since the rank."""
    has_new_launcher = not all(_is_the_ranks(each, parent) for each in registry.own_variables(os.environ))
    return has_new_launcher or scheduler_job(Variables(os.environ)) not in (None, parent.job)


def _is_the_ranks(launchers_variables: Mapping[str, str], parent: _Parent) -> bool:
    has_new_socket = "PMI_RANK" in launchers_variables and _pmi_socket() not in (None, parent.pmi_socket)
    return _digest(launchers_variables) in parent.launchers and not has_new_socket


def _has_changed(parent: _Parent, names: Iterable[str]) -> bool:
    return any(os.environ.get(name) != parent.variables.get(name) for name in names)


def _read_parent() -> _Parent | None:
    """None if it is damaged, or from a release that has other fields."""
    digest, _, text = os.environ.get(PARENT, "").partition(" ")
    with contextlib.suppress(TypeError, ValueError):
        return _Parent(**json.loads(text)) if digest == str(_digest(text)) else None
    return None


def _family() -> str:
    """multiprocessing draws a key in each program, and gives it to the processes that it starts."""
    import multiprocessing  # A query such as `rank()` should load little.

    return hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]


def _pmi_socket() -> int | None:
    """Its inode, if this process has got one. A socket that Python has opened under that number is not inheritable."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        status = os.fstat(descriptor := int(os.environ["PMI_FD"]))
        return status.st_ino if stat.S_ISSOCK(status.st_mode) and os.get_inheritable(descriptor) else None
    return None


def _digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())
