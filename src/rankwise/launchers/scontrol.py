"""Calling Slurm's controller."""

import os
import signal

from rankwise.errors import RankwiseError
from rankwise.messages import summarize


def scontrol(*arguments: str, limit: float) -> str:
    """Returns its output, in which times are seconds since 1970."""
    import subprocess  # Few jobs come here, and a query such as `rank()` should load little.

    # Slurm signals every process of the job, also when it requeues. scontrol inherits this mask, and so survives.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
    try:
        done = subprocess.run(
            ["scontrol", "--", *arguments],
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=limit,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RankwiseError(f"scontrol cannot be run ({summarize(error)})") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise RankwiseError(f"`scontrol {' '.join(arguments)}` has failed ({done.stderr.strip()})")
    return done.stdout
