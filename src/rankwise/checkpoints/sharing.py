"""Proving that all ranks see one directory."""

import contextlib
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise.checkpoints.atomic import write_and_sync
from rankwise.checkpoints.phases import Phases
from rankwise.errors import RankwiseError
from rankwise.messages import rank_table
from rankwise.timeouts import Deadline

_SECONDS_TO_APPEAR = 5.0  # A network file system may remember for a moment that a folder was not there.


class _Access(NamedTuple):
    """What one rank can do in the directory."""

    host: str
    can_write: bool
    text: str


def require_shared(directory: Path, phases: Phases) -> None:
    """The main rank makes the directory, and puts a file there that the others must find."""
    probe = directory / phases.on_main(lambda: _leave_probe(directory))
    try:
        by_rank = phases.collect(phases.on_all(lambda: _look_for(probe)))
        fault = phases.on_main(lambda: _fault_in(by_rank))
    finally:
        if phases.rank == 0:
            probe.unlink(missing_ok=True)
    if fault:
        raise RankwiseError(fault)


def _leave_probe(directory: Path) -> str:
    directory.mkdir(parents=True, exist_ok=True)
    name = f".rankwise-probe-{os.urandom(8).hex()}"
    write_and_sync(directory / name, b"")
    return name


def _look_for(probe: Path) -> _Access:
    host, deadline = socket.gethostname(), Deadline(_SECONDS_TO_APPEAR)
    while not os.path.exists(probe):
        if deadline.left <= 0:
            return _Access(host, False, f"cannot see in {probe.parent} what rank 0 has written")
        time.sleep(deadline.pause)
        for folder in (probe.parent.parent, probe.parent):
            with contextlib.suppress(OSError):  # Listing a folder makes NFS look at it anew.
                os.listdir(folder)
    can_write = os.access(probe.parent, os.W_OK)
    return _Access(host, can_write, f"{'can' if can_write else 'cannot'} write to {probe.parent}")


def _fault_in(by_rank: Sequence[_Access]) -> str | None:
    if all(access.can_write for access in by_rank):
        return None
    rows = rank_table(enumerate(each.text for each in by_rank), dict(enumerate(each.host for each in by_rank)))
    return (
        f"Every rank writes its part of a checkpoint, so all must share the directory.\n{rows}\n"
        "Pass the same path on all ranks, on a shared file system. Without one, use save_checkpoint."
    )
