"""What the tree of processes tells about who has started this one. Without Linux's /proc, it tells nothing."""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rankwise.launchers.leftovers import Origin

_PROC = Path("/proc")
SHELLS = ("sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh", "dash", "tmux", "screen")
_MAY_START_WORKERS = (*SHELLS, "sleep", "srun", "ssh", "pdsh", "docker")  # Unlike `tee` or `nvidia-smi`.


def origin(rank_variable: str) -> Origin:
    """`rank_variable` is one that the launcher has given to its task, and that the launcher itself lacks."""
    return _origin(os.getpid(), rank_variable, os.environ.get("RANK"))


@functools.cache
def _origin(own: int, rank_variable: str, rank: str | None) -> Origin:
    """Cached, since it looks at every process, and each query before `init` asks."""
    python = _program(own) or "unknown"
    if _program(os.getppid()) == python:
        return "spawned"
    task = [own]  # This process and its ancestors, up to the one that the launcher has started.
    for pid in ancestors():
        if rank_variable not in initial_environment(pid):
            break
        task.append(pid)
    else:  # A container hides the launcher, and may hide the task's other processes too.
        return "unknown"
    processes = (int(entry.name) for entry in _PROC.iterdir() if entry.name.isdigit())
    others = [pid for pid in processes if pid not in task and _parent_of(pid) in task]
    inherited_ranks = None, rank, initial_environment(task[-1]).get("RANK")
    if any(initial_environment(pid).get("RANK") not in inherited_ranks for pid in others):
        return "spawned"  # The task has given another process a RANK of its own.
    may_start_workers = any(_program(pid) == python or _name(pid) in _MAY_START_WORKERS for pid in others)
    return "unknown" if may_start_workers else "task"


def is_multiprocessing_child(rank_pid: int) -> bool:
    """Whether the rank has started this process through multiprocessing or joblib, with no other program between."""
    if not _is_worker(sys.orig_argv):
        return False
    ranks_own = command(rank_pid)
    between = (command(pid) for pid in _up_to(rank_pid))
    return all(_is_worker(each) or each == ranks_own for each in between)


def nearest(name: str) -> int | None:
    """The ancestor that runs the program of this name."""
    return next((pid for pid in ancestors() if _name(pid) == name), None)


def ancestors() -> Iterator[int]:
    pid = _parent_of(os.getpid())
    while pid:
        yield pid
        pid = _parent_of(pid)


def command(pid: int | str) -> list[str]:
    return _read(pid, "cmdline").rstrip("\0").split("\0")


def initial_environment(pid: int | str) -> dict[str, str]:
    """As it was when the process started its program."""
    return dict(entry.partition("=")[::2] for entry in _read(pid, "environ").split("\0") if entry)


def _up_to(last: int) -> Iterator[int]:
    for pid in ancestors():
        if pid == last:
            return
        yield pid


def _is_worker(words: Sequence[str]) -> bool:
    """Its command line tells, even while it still imports the main script."""
    return any("popen_loky" in word or ("from multiprocess" in word and "import" in word) for word in words[1:])


def _name(pid: int) -> str:
    return os.path.basename(command(pid)[0])


def _program(pid: int) -> str | None:
    try:
        return os.readlink(_PROC / str(pid) / "exe")
    except OSError:
        return None


def _parent_of(pid: int) -> int:
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if fields else 0


def _read(pid: int | str, file: str) -> str:
    try:
        return os.fsdecode((_PROC / str(pid) / file).read_bytes())
    except OSError:
        return ""
