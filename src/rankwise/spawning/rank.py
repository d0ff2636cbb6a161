"""The life of a rank that a supervisor has started. It loads torch only once it runs."""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cloudpickle

import rankwise
from rankwise.errors import is_echo
from rankwise.spawning.supervisor import Failure


def end_with_supervisor(lifeline: int) -> None:
    def watch() -> None:
        os.read(lifeline, 1)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, name="rankwise-lifeline", daemon=True).start()


def take_lifeline_from_stdin() -> int:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return lifeline


def live(
    folder: Path, device: str | None, work: Callable[[Path], None], describe: Callable[[BaseException], str]
) -> int:
    """Join the job, do the `work`, which writes its result to the path it is given, and return an exit code."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    placement = rankwise.Placement(
        rank=rank, world_size=size, launcher="spawn", local_rank=rank, local_size=size, store_file=str(folder / "store")
    )
    try:
        rankwise.init(device=device, placement=placement)
        work(folder / f"result-{rank}")
    except BaseException as error:
        failed_at = time.time()
        failure = Failure(rank, describe(error), is_echo(error), failed_at, _pickled(error))
        draft = folder / f"draft-{rank}"
        draft.write_text(json.dumps(vars(failure)))
        draft.replace(folder / f"failure-{rank}")
        rankwise.shutdown()  # Here, so that it tells the others of the exception.
        return 1
    rankwise.shutdown()
    return 0


def exception_of(failure: Failure) -> BaseException | None:
    with contextlib.suppress(Exception):  # Many exceptions pickle, but cannot be built again.
        error: BaseException = pickle.loads(bytes.fromhex(failure.error))
        return error
    return None


def _pickled(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return str(cloudpickle.dumps(error).hex())
    return ""
