"""What a fault costs under `rankwise run --restarts`. Run as a script, this is a rank of a plain torch job."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OURS = [sys.executable, "-m", "rankwise", "run", "-n", "2", "--restarts", "1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]


def measure_kill():
    """Median seconds from a kill to the next step, and from the start of a rank's process to its first step."""
    runs = [_times(OURS, "kill") for _ in range(5)]
    return (
        statistics.median(each["step 1"] - each["fault"] for each in runs),
        statistics.median(each["step 0"] - each["start 0"] for each in runs),
    )


def measure_deadlock():
    """Seconds from a deadlock to the next attempt's start, with default settings: ours, and torchrun's half hour."""
    with ThreadPoolExecutor() as pool:
        runs = pool.map(_times, [OURS, TORCHRUN], ["deadlock"] * 2)
    return [each["start 1"] - each["fault"] for each in runs]


def _times(launcher, fault):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*launcher, __file__, folder, fault], capture_output=True, check=False)
        return {file.name: file.stat().st_mtime for file in Path(folder).iterdir()}


def _be_rank(folder, fault):
    attempt = int((folder / "fault").exists())
    (folder / f"start {attempt}").touch()
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    other = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(20):
        model(torch.ones(4)).backward()
        optimizer.step()
        if step == 0:
            (folder / f"step {attempt}").touch()
        if step == 10 and not attempt and dist.get_rank() == 1:
            (folder / "fault").touch()
            os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else dist.barrier(other)
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_rank(Path(sys.argv[1]), sys.argv[2])
