"""The process that cleans up after a launcher that was killed: python reaper.py FOLDER.

Each line on stdin lists the ranks that still run, and stdin ends when the launcher does. This is a process
of its own because a rank that is stuck may run no Python at all.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple


class Reaper(NamedTuple):
    folder: Path
    """For the job's own files."""
    stdin: IO[bytes]
    """Only this process may hold it open: its end tells the reaper that this process has died."""

    def watch(self, groups: Iterable[int]) -> None:
        """From now on, these are the process groups that must not outlive this process."""
        with contextlib.suppress(OSError):  # The job can do without it.
            self.stdin.write(f"{' '.join(map(str, groups))}\n".encode())


@contextlib.contextmanager
def reaping(parent_folder: str | None = None) -> Iterator[Reaper]:
    """Leaving the block removes the folder, and kills nothing."""
    with (
        tempfile.TemporaryDirectory(prefix="rankwise-", dir=parent_folder, ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, folder], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        ) as process,
    ):
        assert process.stdin is not None
        try:
            yield Reaper(Path(folder), process.stdin)
        finally:
            process.kill()
            process.wait()


def kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    for number in signal.Signals:  # Slurm signals every process of a job.
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            signal.signal(number, signal.SIG_IGN)
    lines = sys.stdin.readlines() or [""]
    for pid in lines[-1].split():
        kill_group(int(pid))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
