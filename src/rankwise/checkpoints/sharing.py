"""Proving that all ranks see one directory."""

import contextlib
import os
import socket
import time
from pathlib import Path

from rankwise.checkpoints.atomic import write_and_sync
from rankwise.checkpoints.phases import Phases
from rankwise.errors import RankwiseError
from rankwise.messages import rank_table
from rankwise.timeouts import Deadline

_SECONDS_TO_APPEAR = 5.0  # A network file system may remember for a moment that a folder was not there.


def require_shared(directory: Path, phases: Phases) -> None:
    """The main rank makes the directory, and puts a file there that the others must find."""
    probe = directory / phases.on_main(lambda: _leave_probe(directory))
    try:
        views = phases.collect((socket.gethostname(), phases.on_all(lambda: _view_of(probe))))
        fault = phases.on_main(lambda: _fault_in(views))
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


def _view_of(probe: Path) -> tuple[bool, str]:
    deadline = Deadline(_SECONDS_TO_APPEAR)
    while not os.path.exists(probe):
        if deadline.left <= 0:
            return False, f"cannot see in {probe.parent} what rank 0 has written"
        time.sleep(deadline.pause)
        for folder in (probe.parent.parent, probe.parent):
            with contextlib.suppress(OSError):  # Listing a folder makes NFS look at it anew.
                os.listdir(folder)
    can_write = os.access(probe.parent, os.W_OK)
    return can_write, f"{'can' if can_write else 'cannot'} write to {probe.parent}"


def _fault_in(views: list[tuple[str, tuple[bool, str]]]) -> str | None:
    if all(is_fine for _, (is_fine, _) in views):
        return None
    hosts = {rank: host for rank, (host, _) in enumerate(views)}
    rows = rank_table(((rank, text) for rank, (_, (_, text)) in enumerate(views)), hosts)
    return (
        f"Every rank writes its part of a checkpoint, so all must share the directory.\n{rows}\n"
        "Pass the same path on all ranks, on a shared file system. Without one, use save_checkpoint."
    )
