"""Starting a test's ranks: forked from pytest where that is safe, and as new pytest runs elsewhere."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import rankwise
from rankwise.spawning import supervisor
from rankwise.spawning.rank import end_with_supervisor
from rankwise.spawning.supervisor import Job

ORDERS = "RANKWISE_TEST_ORDERS"  # Set in a pytest run that is one rank of one test.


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
    """A forked child can use neither its parent's GPU, nor its process group, nor its autograd threads."""
    import torch

    if sys.platform != "linux" or device != "cpu" or torch.cuda.is_initialized() or torch.distributed.is_initialized():
        return False
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if name.read_text().startswith("pt_autograd"):
                return False
    return True


def fork(job: Job, rank: int, size: int, run: Callable[[], int]) -> Fork:
    _warm_up()
    environment = supervisor.environment(rank, size)
    _flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which `can_fork` has looked at
        if pid := os.fork():
            return Fork(pid)
    code = 1
    try:
        os.setsid()
        os.close(job.lifeline[1])
        end_with_supervisor(job.lifeline[0])
        os.environ.clear()
        os.environ.update(environment)
        sys.modules["torch"].set_num_threads(1)  # OpenMP would wait for its parent's threads.
        code = run()
        _flush()
    finally:
        os._exit(code)


def rerun(job: Job, rank: int, size: int, item: pytest.Function) -> subprocess.Popen[bytes]:
    config = item.config
    test = f"{item.path}::{item.nodeid.partition('::')[2]}"
    options = [
        "-qqs",
        "--no-header",
        "--no-summary",
        f"--rootdir={config.rootpath}",
        f"--basetemp={job.folder / f'tmp-{rank}'}",
    ]
    options += [f"--config-file={config.inipath}"] if config.inipath else []
    options += ["-n0"] if config.pluginmanager.hasplugin("xdist") else []
    tmp_path: Any = item.funcargs.get("tmp_path")
    orders = json.dumps({"folder": str(job.folder), "tmp_path": tmp_path and str(tmp_path)})
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *options, test],
        env={**supervisor.environment(rank, size), ORDERS: orders},
        cwd=config.invocation_params.dir,
        stdin=job.lifeline[0],
        start_new_session=True,
    )


def _warm_up() -> None:
    """Import once, here, what each rank would otherwise spend seconds on. DDP loads torch's compiler."""
    importlib.import_module("torch._dynamo")
    for name in rankwise.__all__:
        getattr(rankwise, name)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
