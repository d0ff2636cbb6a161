"""Sharing this node's cores among its ranks."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import threadpoolctl
import torch

from rankwise import world
from rankwise.arguments import integer
from rankwise.errors import LaunchError
from rankwise.launchers import detect
from rankwise.launchers.variables import Variables

_OMP, _MKL, _OPENCV = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"
# These libraries follow OMP_NUM_THREADS unless their own variable is set.
_BLAS = {"mkl": _MKL, "openblas": "OPENBLAS_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}
# These never do. The second is Apple's BLAS.
_INDEPENDENT = (_OPENCV, "VECLIB_MAXIMUM_THREADS")
# What we exported, so that a later call, here or in a child, does not take it for the user's choice.
_OURS = "RANKWISE_THREAD_EXPORTS"


def configure_threads(*, workers: int = 0) -> int:
    """Give this rank its share of the node's cores. It does not communicate.

    It resizes the thread pools of torch, BLAS and OpenCV, and exports the number for child processes. A variable that
    you have set, such as OMP_NUM_THREADS, wins.

    Args:
        workers: The `num_workers` of this rank's DataLoader. One core is left for each.

    Returns:
        The number of threads that torch now uses on this rank.

    Raises:
        TypeError: If `workers` is no integer.
        ValueError: If `workers` is negative, or a variable does not hold a number of threads.
        RankwiseError: Before `init`, if the launcher does not tell how many ranks the node has.

    >>> configure_threads(workers=4)  # 64 cores, four ranks
    12
    """
    workers = integer(workers, "workers", least=0)
    launcher = _launcher()
    machine = _survey(launcher)
    earlier = json.loads(os.environ.get(_OURS) or "{}")
    if not earlier and _is_torchruns_default(launcher):
        earlier = {_OMP: "1"}
    open_names = [name for name in (_OMP, *_INDEPENDENT) if not _count(name) or os.environ[name] == earlier.get(name)]
    threads = thread_budget(machine, workers) if _OMP in open_names else _count(_OMP)
    exported = dict.fromkeys(open_names, str(threads))
    os.environ.update({**exported, _OURS: json.dumps(exported)})
    resize_pools()
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(_count(_OPENCV))
    if problem := squeeze(machine, workers):
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return torch.get_num_threads()


def resize_pools() -> None:
    """Make torch and the loaded BLAS libraries follow the variables, which they read only when they load."""
    default = _count(_OMP) or 1
    torch.set_num_threads(_count(_MKL) or default)  # torch itself gives MKL's variable precedence.
    for pool in threadpoolctl.ThreadpoolController().lib_controllers:
        if pool.user_api == "openmp":  # One of them is torch's.
            pool.set_num_threads(torch.get_num_threads())
        else:
            pool.set_num_threads(_count(_BLAS.get(pool.internal_api, _OMP)) or default)


def _count(name: str) -> int:
    """A variable's number of threads; 0 if it leaves that open. OpenMP's may list one per level, as in 4,2."""
    first = os.environ.get(name, "").partition(",")[0].strip() or "0"
    if not first.isdecimal():
        raise ValueError(f"{name}={os.environ[name]!r} is not a number of threads.")
    return int(first)


def _survey(launcher: psutil.Process | None) -> NodeCores:
    own = pool = _mask(0)
    if launcher:
        with contextlib.suppress(OSError):
            pool = own | _mask(launcher.pid)
    env = Variables(os.environ)
    return NodeCores(
        mask=len(own),
        pool=min(len(pool), cpuset_size() or len(pool)),  # Slurm's daemon is outside the job's cpuset.
        ranks=world.local_size(),
        quota=cpu_quota(),
        cpus_per_task=env.number("SLURM_CPUS_PER_TASK"),
        is_task=env.number("SLURM_STEP_NUM_TASKS") == world.world_size(),
    )


def _mask(pid: int) -> set[int]:
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _launcher() -> psutil.Process | None:
    """The process that started this node's ranks: the nearest ancestor that is not this rank's own wrapper."""
    place = world.rank(), world.world_size()
    if place[1] == 1:
        return None
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            try:
                placement = detect(ancestor.environ())
            except (psutil.Error, LaunchError):
                return ancestor
            if (placement.rank, placement.world_size) != place:
                return ancestor
    return None


def _is_torchruns_default(launcher: psutil.Process | None) -> bool:
    """torchrun sets it while it runs, so it is not in the environment that torchrun was started with."""
    if launcher and "TORCHELASTIC_RUN_ID" in os.environ and world.local_size() > 1:
        with contextlib.suppress(psutil.Error):
            return _OMP not in launcher.environ()
    return False


# How many threads a rank may use: a pure choice


@dataclass(frozen=True, kw_only=True)
class NodeCores:
    """What one rank can tell of its node's cores."""

    mask: int
    """The cores that this process may run on."""
    pool: int
    """The cores that the node's ranks have between them. It is above `mask` if each rank was bound to its own."""
    ranks: int
    """The ranks on this node."""
    quota: float | None = None
    """The cores' worth of time that a cgroup allows them together."""
    cpus_per_task: int | None = None
    """What Slurm gave the task that this process is, or runs in."""
    is_task: bool = False
    """Whether each rank is one of Slurm's tasks."""


def share(node: NodeCores) -> float:
    """The cores for one rank and its workers."""
    given = node.cpus_per_task if node.is_task and node.cpus_per_task else node.pool / node.ranks
    return min(node.mask, given, (node.quota or math.inf) / node.ranks)


def thread_budget(node: NodeCores, workers: int) -> int:
    """Each loader worker keeps one core busy. The rest are for the rank's own threads."""
    return max(1, math.floor(share(node)) - workers)


def squeeze(node: NodeCores, workers: int) -> str | None:
    """What to tell a rank that has fewer cores than workers, or fewer than Slurm gave it."""
    is_pinned = (node.is_task or node.mask == 1) and node.mask < (node.cpus_per_task or 0)
    if workers <= share(node) and not is_pinned:
        return None
    facts = [f"the affinity mask has {node.mask} core(s)", f"this node has {node.ranks} rank(s)"]
    if node.quota:
        facts.append(f"the cgroup's quota is {node.quota:g} core(s)")
    if node.cpus_per_task:
        facts.append(f"SLURM_CPUS_PER_TASK={node.cpus_per_task}")
    advice = "Ask for more cores, or use fewer workers."
    if is_pinned:
        advice = f"Pass --cpus-per-task={node.cpus_per_task} to srun itself, and check OMP_PROC_BIND and KMP_AFFINITY."
    return (
        f"This rank and its {workers} loader worker(s) have {round(share(node), 2):g} core(s): "
        f"{', '.join(facts)}. {advice}"
    )


# The limits that Linux's control groups, version 1 or 2, put on this process's cores


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that the tightest group around this process allows."""
    quotas = []
    for folder in _folders(root, "cpu"):
        # "800000 100000" or "max 100000". Version 1 has two files, and -1 for no limit.
        text = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        match text.split():
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def cpuset_size(root: Path = Path("/")) -> int | None:
    """The number of cores that this process's group is confined to."""
    for folder in _folders(root, "cpuset"):
        text = _read(folder / "cpuset.cpus.effective") or _read(folder / "cpuset.effective_cpus")
        if text.strip():  # 0-3,8
            spans = [span.split("-") for span in text.split(",")]
            return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return None


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group, then each one above it.

    A container often has its own group mounted as the top one, so the first few may not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():  # 4:cpu,cpuacct:/docker/1f2e or 0::/user.slice
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (path, *path.parents))


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
