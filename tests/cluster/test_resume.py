import re
import signal
from pathlib import Path

import torch

DIGITS = Path(__file__).parents[2] / "examples" / "train_digits.py"


def test_a_run_that_is_stopped_and_resumed_ends_with_the_same_bits(cluster, jobs):
    """On three ranks, because the sum of two gradients does not depend on their order."""

    def start(epochs, checkpoint):
        return cluster.start(f"exec srun -N3 python {DIGITS} --epochs {epochs} --checkpoint {checkpoint}")

    stopped = start(100_000, "resumed.pt").wait_for("epoch 1:", timeout=120)
    stopped.signal(signal.SIGUSR1)  # srun passes it on.
    assert stopped.wait().returncode == 0, stopped
    done = int(re.search(r"after (\d+) epochs", stopped.stdout)[1])
    resumed = start(done + 2, "resumed.pt").wait(120)
    whole = start(done + 2, "whole.pt").wait(120)

    assert (resumed.returncode, whole.returncode) == (0, 0), (resumed, whole)
    assert resumed.stdout.splitlines() == whole.stdout.splitlines()[done:]
    first, second = (torch.load(jobs.folder / name, weights_only=True)["state"] for name in ("resumed.pt", "whole.pt"))
    torch.testing.assert_close(first["net"], second["net"], rtol=0, atol=0)
    assert cluster.run("squeue -h").stdout == ""
