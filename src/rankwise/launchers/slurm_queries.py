"""What start-up asks Slurm's controller. If it does not answer, start-up goes on without the answer."""

import functools
import re

_SECONDS_FOR_SQUEUE = 10
_SECONDS_FOR_SCONTROL = 5


@functools.cache
def has_other_steps(job: str) -> bool:
    """Whether the job runs more than one srun step."""
    command = ["squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i"]
    steps = _output_of(command, _SECONDS_FOR_SQUEUE).split()  # Such as 4121.0 and 4121.batch
    return sum(step.rpartition(".")[2].isdigit() for step in steps) > 1


def node_addresses(node: str) -> list[str]:
    return re.findall(r"\bNodeAddr=(\S+)", _output_of(["scontrol", "show", "node", node], _SECONDS_FOR_SCONTROL))


def _output_of(command: list[str], seconds: float) -> str:
    import subprocess  # Few jobs come here, and a query such as `rank()` should load little.

    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=seconds).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
