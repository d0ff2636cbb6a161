"""Starting a test's ranks: forked from pytest where that is safe, and as new pytest runs elsewhere."""

import contextlib
import gc
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import pytest
import threadpoolctl
import torch

import rankwise
from rankwise import seeds
from rankwise.lifecycle.options import SHARE_GPU
from rankwise.rendezvous import devices
from rankwise.spawning import supervisor
from rankwise.spawning.rank import flush_output
from rankwise.spawning.supervisor import Supervisor
from rankwise.testing import RANK_TASK
from rankwise.torch_internals.frames import AUTOGRAD_THREAD_PREFIX
from rankwise.torch_internals.models import load_compiler


class Fork:
    """The part of Popen that the supervisor uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self, flags: int = getattr(os, "WNOHANG", 0)) -> int | None:
        if self._code is None:
            ended, status = os.waitpid(self.pid, flags)
            self._code = os.waitstatus_to_exitcode(status) if ended else None
        return self._code

    def kill(self) -> None:
        if self._code is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        return self.poll(0) or 0


def can_fork(device: str) -> bool:
    """A forked child can use neither its parent's GPU, nor its process group, nor its autograd threads.

    One `torch.cuda.is_available()` spoils a fork and leaves no trace, and even an optimizer on the CPU uses CUDA.
    """
    has_gpu = any(count for kind, count in devices.survey().devices.items() if kind not in devices.UNNUMBERED)
    if sys.platform != "linux" or device != "cpu" or has_gpu or torch.distributed.is_initialized():
        return False
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if name.read_text().startswith(AUTOGRAD_THREAD_PREFIX):
                return False
    return True


def fork(job: Supervisor, rank: int, size: int, run: Callable[[], int]) -> Fork:
    _warm_up()
    _end_openmp_threads()
    environment = supervisor.environment(rank, size)
    random_state = random.getstate()  # Python reseeds a forked child, but a fixture may have chosen the seed.
    flush_output()
    if pid := _fork_without_garbage():
        return Fork(pid)
    code = 1
    try:
        os.setsid()
        job.reaper.stdin.close()
        os.environ.clear()
        os.environ.update(environment)
        torch.set_num_threads(1)  # The ranks share the cores.
        random.setstate(random_state)
        seeds.forget()  # Those of earlier tests.
        code = run()
        flush_output()
    finally:
        os._exit(code)


def rerun(job: Supervisor, rank: int, size: int, item: pytest.Function, shares_gpu: bool) -> subprocess.Popen[bytes]:
    """The same pytest command again, which the task narrows down to this test."""
    config = item.config
    options = [*itertools.takewhile("--".__ne__, config.invocation_params.args)]
    options += ["-qqs", "--no-header", f"--basetemp={job.folder / f'tmp-{rank}'}"]
    options += ["-n0"] if config.pluginmanager.hasplugin("xdist") else []
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Function)]
    task = {
        "test": "::".join([str(item.path), *names]),
        "folder": str(job.folder),
        "cwd": os.getcwd(),
        "paths": {name: str(value) for name, value in item.funcargs.items() if isinstance(value, Path)},
    }
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *map(str, options)],
        env={
            **supervisor.environment(rank, size),
            RANK_TASK: json.dumps(task),
            **({SHARE_GPU: "1"} if shares_gpu else {}),
        },
        cwd=config.invocation_params.dir,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


def _fork_without_garbage() -> int:
    """What earlier tests left is pytest's to collect. In a rank, finalizers would act on pytest's children."""
    parent = os.getpid()
    gc.freeze()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which `can_fork` has looked at
            return os.fork()
    finally:
        if os.getpid() == parent:
            gc.unfreeze()


def _end_openmp_threads() -> None:
    """A forked child would wait forever for its parent's. OpenMP starts new ones when it needs them."""
    soft_pause = 1
    for runtime in threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers:
        if hasattr(runtime.dynlib, "omp_pause_resource_all"):
            runtime.dynlib.omp_pause_resource_all(soft_pause)


def _warm_up() -> None:
    """Import once, here, what each rank would otherwise spend seconds on. DDP loads torch's compiler."""
    load_compiler()
    for name in dir(rankwise):
        getattr(rankwise, name)
