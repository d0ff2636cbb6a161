"""One test at one size: what each rank does, and what pytest's own process makes of it."""

import contextlib
import faulthandler
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

import pytest
import torch

from rankwise.spawning import rank as life
from rankwise.spawning.supervisor import Job, new_job
from rankwise.testing import processes
from rankwise.testing.processes import ORDERS
from rankwise.watch import stacks

__all__ = ["ORDERS", "is_rank", "obey", "run"]

is_rank = False


def run(item: pytest.Function, size: int, device: str, timeout: float, report: pytest.StashKey[str]) -> None:
    __tracebackhide__ = True
    if device != "cpu" and (count := torch.get_device_module(torch.device(device)).device_count()) < size:
        pytest.skip(f"needs {size} {device} devices, but there are {count}")
    forks = processes.can_fork(device)
    with new_job() as job:
        body = functools.partial(_be_rank, item, job.folder, device)
        for rank in range(size):
            job.ranks.append(processes.fork(job, rank, size, body) if forks else processes.rerun(job, rank, size, item))
        try:
            failure = job.wait(timeout)
        except TimeoutError:
            raise pytest.fail.Exception(
                f"The ranks did not finish within {timeout:g} s.\n{_stacks(job)}", pytrace=False
            ) from None
        verdicts = [json.loads(file.read_text()) for file in sorted(job.folder.glob("result-*"))]
    if failure is None or failure.is_echo:  # A rank that skips leaves the others waiting in vain.
        for outcome, reason in filter(None, verdicts):
            getattr(pytest, outcome)(reason)
    if failure:
        item.stash[report] = f"rank {failure.rank} of {size} failed:\n{failure.text}"
        raise life.exception_of(failure) or pytest.fail.Exception(failure.text)  # For xfail(raises=...).


def obey(item: pytest.Function, device: str) -> NoReturn:
    """In a pytest run that is one rank."""
    orders = json.loads(os.environ.pop(ORDERS))
    life.end_with_supervisor(life.take_lifeline_from_stdin())
    if orders["tmp_path"]:
        item.funcargs["tmp_path"] = Path(orders["tmp_path"])
    code = _be_rank(item, Path(orders["folder"]), device)
    sys.stdout.flush()
    os._exit(code)


def _be_rank(item: pytest.Function, folder: Path, device: str) -> int:
    global is_rank
    is_rank = True

    def work(result_file: Path) -> None:
        verdict = None
        try:
            item.ihook.pytest_pyfunc_call(pyfuncitem=item)
        except (pytest.skip.Exception, pytest.xfail.Exception) as outcome:
            verdict = "skip" if isinstance(outcome, pytest.skip.Exception) else "xfail", outcome.msg
        result_file.write_text(json.dumps(verdict))

    with (folder / f"stack-{os.environ['RANK']}").open("w") as file:
        if sys.platform != "win32":
            faulthandler.register(signal.SIGQUIT, file, all_threads=False)
        return life.live(
            folder, device, work, lambda error: str(item.repr_failure(pytest.ExceptionInfo.from_exception(error)))
        )


def _stacks(job: Job) -> str:
    lines = []
    for rank, process in enumerate(job.ranks):
        if (job.folder / f"result-{rank}").exists():
            lines.append(f"rank {rank} has finished")
        else:
            lines.append("\n  ".join([f"rank {rank} is at", *(_stack(job, rank, process.pid) or ["an unknown line"])]))
    return "\n".join(lines)


def _stack(job: Job, rank: int, pid: int) -> list[str]:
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
    return stacks.condense([*filter(None, map(stacks.frame_in_dump, reversed(test_frames)))])
