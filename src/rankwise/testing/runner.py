"""One test at one size: what each rank does, and what pytest's own process makes of it."""

import contextlib
import faulthandler
import functools
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch

from rankwise import stacks
from rankwise.spawning.rank import exception_of, flush_output
from rankwise.spawning.rank import run as join_and_run
from rankwise.spawning.supervisor import Supervisor, new_job
from rankwise.testing import processes

_SECONDS_TO_START = 120

is_rank = False


def run(item: pytest.Function, size: int, device: str, timeout: float, report: pytest.StashKey[str]) -> None:
    __tracebackhide__ = True
    count = size if device == "cpu" else torch.get_device_module(torch.device(device)).device_count()
    shares_gpu = count < size
    if shares_gpu and not (count and torch.device(device).type == "cuda"):
        pytest.skip(f"needs {size} {device} devices, but there are {count}")
    forks = processes.can_fork(device)
    with new_job() as job:
        body = functools.partial(_be_rank, item, job.folder, device)
        for rank in range(size):
            job.add(
                processes.fork(job, rank, size, body) if forks else processes.rerun(job, rank, size, item, shares_gpu)
            )
        failure = job.wait(_timeout_check(job, timeout))
        skips_and_xfails = [json.loads(file.read_text()) for file in sorted(job.folder.glob("result-*"))]
    if failure is None or failure.is_consequence:  # A rank that skips leaves the others waiting.
        for outcome, reason in filter(None, skips_and_xfails):
            getattr(pytest, outcome)(reason)
    if failure:
        item.stash[report] = f"rank {failure.rank} of {size} failed:\n{failure.text}"
        error = exception_of(failure)  # For xfail(raises=...). But a rank's Ctrl-C must not end the session.
        raise error if isinstance(error, Exception) else pytest.fail.Exception(failure.text)


def run_as_rank(item: pytest.Function, device: str, task: Any) -> NoReturn:
    """In a pytest run that is one rank. Fixtures that are paths, such as `tmp_path`, are those of the first run."""
    item.funcargs.update({name: Path(path) for name, path in task["paths"].items()})
    os.chdir(task["cwd"])
    code = _be_rank(item, Path(task["folder"]), device)
    flush_output()
    os._exit(code)


def _be_rank(item: pytest.Function, folder: Path, device: str) -> int:
    global is_rank
    is_rank, rank = True, os.environ["RANK"]

    def work(result_file: Path) -> None:
        (folder / f"joined-{rank}").touch()
        skip_or_xfail = None
        try:
            item.ihook.pytest_pyfunc_call(pyfuncitem=item)
        except (pytest.skip.Exception, pytest.xfail.Exception) as outcome:
            skip_or_xfail = "skip" if isinstance(outcome, pytest.skip.Exception) else "xfail", outcome.msg
        result_file.write_text(json.dumps(skip_or_xfail))

    with (folder / f"stack-{rank}").open("w") as file:
        if sys.platform != "win32":
            faulthandler.register(signal.SIGQUIT, file, all_threads=False)
        return join_and_run(
            folder, device, work, lambda error: str(item.repr_failure(pytest.ExceptionInfo.from_exception(error)))
        )


def _timeout_check(job: Supervisor, timeout: float) -> Callable[[], None]:
    """A check that fails the test if it hangs. The time that the ranks take to start does not count."""
    give_up, started = time.monotonic() + _SECONDS_TO_START + timeout, False

    def check() -> None:
        nonlocal give_up, started
        if not started and all((job.folder / f"joined-{rank}").exists() for rank in range(len(job.ranks))):
            give_up, started = time.monotonic() + timeout, True
        if time.monotonic() > give_up:
            what = f"finish within {timeout:g} s" if started else "start"
            pytest.fail(f"The ranks did not {what}.\n{_stacks(job)}", pytrace=False)

    return check


def _stacks(job: Supervisor) -> str:
    lines = []
    for rank, process in enumerate(job.ranks):
        if (job.folder / f"result-{rank}").exists():
            lines.append(f"rank {rank} has finished")
        elif process.pid not in job.running:
            lines.append(f"rank {rank} has ended")
        else:
            lines.append("\n  ".join([f"rank {rank} is at", *(_stack(job, rank, process.pid) or ["an unknown line"])]))
    return "\n".join(lines)


def _stack(job: Supervisor, rank: int, pid: int) -> list[str]:
    if sys.platform == "win32":
        return []
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGQUIT)
    dump, give_up = "", time.monotonic() + 2
    while "_be_rank" not in dump and time.monotonic() < give_up:  # The innermost frame is written first.
        time.sleep(0.01)
        with contextlib.suppress(FileNotFoundError):
            dump = (job.folder / f"stack-{rank}").read_text()
    test_frames = dump.partition("_be_rank")[0].splitlines()
    found = (re.fullmatch(r'\s*File "(.*)", line (\d+) in (.*)', line) for line in reversed(test_frames))
    return stacks.condense([(frame[1], int(frame[2]), frame[3]) for frame in found if frame])
