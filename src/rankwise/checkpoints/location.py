"""Whether a path can be a job's checkpoint directory: it is no step and no file, and all ranks see it."""

import contextlib
import operator
import os
import socket
import time
from pathlib import Path

from rankwise import world
from rankwise.checkpoints import folders
from rankwise.checkpoints.directory import Directory
from rankwise.checkpoints.files import creating
from rankwise.checkpoints.phases import Phases
from rankwise.errors import RankwiseError
from rankwise.messages import rank_table
from rankwise.paths import local_path
from rankwise.timeouts import Deadline

_SECONDS_TO_APPEAR = 5.0  # A network file system may remember for a moment that a folder was not there.


def checked_directory(directory: str | os.PathLike[str]) -> Path:
    path = local_path(directory).absolute()
    name = folders.NAME.fullmatch(path.name)
    is_a_step = os.path.exists(path / folders.MANIFEST)
    if name and not name[1] and (is_a_step or (len(name[2]) >= 8 and not os.path.exists(path))):
        call = f'rw.Checkpoints("{Path(directory).parent}", state).restore({int(name[2])})'
        raise ValueError(f"{directory} is one step, and not a directory of steps. To resume from it, call {call}.")
    if is_a_step:
        raise ValueError(
            f"{directory} is one step, and not a directory of steps. To resume from it, move it into a directory under "
            "a name such as step-00000500, and pass that directory."
        )
    if os.path.isfile(path):
        raise ValueError(f"{directory} is a file, and not a directory of steps. Read it with rw.load_checkpoint.")
    return path


def require_shared(directory: Directory, phases: Phases) -> None:
    """The main rank puts a file there that the others must find. A job that cannot do that may still read."""
    probe = f".rankwise-probe-{os.urandom(8).hex()}"

    def leave_probe() -> str | None:
        directory.path.mkdir(parents=True, exist_ok=True)
        directory.lease.watch()
        with contextlib.suppress(OSError):
            if world.world_size() > 1:
                with creating(directory.path / probe):
                    return probe
        return None

    try:
        name = phases.on_main(leave_probe)
        own = phases.on_all(lambda: (socket.gethostname(), _look_for(directory.path / name) if name else ""))
        by_rank = phases.run(lambda call: call.combine([(call.rank, *own)] if own[1] else [], operator.add))
    finally:
        with contextlib.suppress(OSError):
            (directory.path / probe).unlink()
    if by_rank:
        rows = rank_table([(rank, fault) for rank, _, fault in by_rank], {rank: host for rank, host, _ in by_rank})
        raise RankwiseError(
            f"Every rank writes its part of a checkpoint, so all must share the directory.\n{rows}\n"
            "Pass the same path on all ranks, on a shared file system. Without one, use save_checkpoint."
        )


def _look_for(probe: Path) -> str:
    """Returns the fault, or an empty text."""
    deadline = Deadline(_SECONDS_TO_APPEAR)
    while not os.path.exists(probe):
        if deadline.left <= 0:
            return f"cannot see in {probe.parent} what rank 0 has written"
        time.sleep(deadline.pause)
        for folder in (probe.parent.parent, probe.parent):
            with contextlib.suppress(OSError):  # Listing a folder makes NFS look at it anew.
                os.listdir(folder)
    return ""
