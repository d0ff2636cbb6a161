"""The code that runs in each rank of a supervisor. It loads torch only once it runs."""

import contextlib
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rankwise.errors import PeerError
from rankwise.launchers import Placement
from rankwise.spawning.pickling import dumps
from rankwise.spawning.supervisor import Failure


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def run(
    folder: Path, device: str | None, work: Callable[[Path], None], describe: Callable[[BaseException], str]
) -> int:
    """Join the job, do the `work`, which writes its result to the path it is given, and return an exit code."""
    from rankwise.lifecycle import init, shutdown

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    placement = Placement(
        rank=rank, world_size=size, launcher="spawn", local_rank=rank, local_size=size, store_file=str(folder / "store")
    )
    try:
        init(device=device, placement=placement)
        work(folder / f"result-{rank}")
    except BaseException as error:
        from rankwise.torch_internals.connections import is_connection_error

        failed_at = time.time()
        is_consequence = isinstance(error, PeerError) or is_connection_error(error)
        failure = Failure(rank, describe(error), is_consequence, failed_at, _pickled(error))
        flush_output()  # The supervisor kills every rank once it sees the file.
        draft = folder / f"draft-{rank}"
        draft.write_text(json.dumps(vars(failure)))
        draft.replace(folder / f"failure-{rank}")
        shutdown()  # Here, so that it tells the others of the exception.
        return 1
    shutdown()
    return 0


def exception_of(failure: Failure) -> BaseException | None:
    with contextlib.suppress(Exception):  # Many exceptions pickle, but cannot be built again.
        error: BaseException = pickle.loads(bytes.fromhex(failure.error))
        return error
    return None


def _pickled(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return dumps(error).hex()
    return ""
