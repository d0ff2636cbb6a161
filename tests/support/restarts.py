"""`rankwise run --restarts` in tests."""

import re
from pathlib import Path

CHAOS = Path(__file__).parents[1] / "restarts" / "chaos.py"
COMMAND = """
import runpy, signal
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The suite may run under nohup.
runpy.run_module("rankwise", run_name="__main__")
"""


def run(jobs, *arguments, env=None):
    """`rankwise run`, forked from a warm interpreter. Its ranks are cold."""
    return jobs.start(COMMAND, "run", *arguments, env=env, name="cli.py")


def causes(job):
    """Of each attempt that has failed, without hosts and pids. `job` is a process, or its log."""
    log = re.sub(r" \(\S+, pid \d+\)", "", getattr(job, "stderr", job))
    return re.findall(r"^rankwise: attempt \d+ ended .*? Cause: (.*)", log, re.MULTILINE)


def result(text):
    """Of chaos.py: how many faults it has met, and its weights."""
    return re.search(r"^done (\d+) (.*)", text, re.MULTILINE).groups()
