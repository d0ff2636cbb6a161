"""Cleans up after a supervisor that was killed: python reaper.py FOLDER.

Each line on stdin lists the ranks that still run, and stdin ends when the supervisor does. This is a process
of its own because a rank that is stuck may run no Python at all.
"""

import contextlib
import os
import signal
import sys


def kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    lines = sys.stdin.readlines() or [""]
    for pid in lines[-1].split():
        kill_group(int(pid))

    import shutil

    shutil.rmtree(sys.argv[1], ignore_errors=True)
