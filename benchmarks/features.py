"""The remaining calls and the commands, each beside what a user would otherwise write."""

import statistics
import subprocess
import sys
import time
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from benchmarks import experts
from benchmarks.collectives import give_every_gloo_thread_our_policy, interleaved
from rankwise.compat import detr

RUNS = 3
JOINS = "import rankwise as rw; rw.init()"
JOINS_BY_HAND = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.destroy_process_group()"


def measure_calls(folder):
    """On two ranks. For each task, our seconds and those by hand. Each sample is a single call."""
    give_every_gloo_thread_our_policy()
    rw.seed(0, per_rank=False)
    pairs = {**_collectives(), **_checks(3, 16), **_checks(100, 166), **_meters(), **_files(Path(folder))}
    return {name: [*interleaved(dict(enumerate(calls)), singly=True).values()] for name, calls in pairs.items()}


def _convnet(layers, width):
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Conv2d(width, width, 3), nn.BatchNorm2d(width))))


def _collectives():
    small = {f"layer{number}": torch.randn(655) for number in range(200)}
    boxes = [{"boxes": torch.rand(count % 50, 4), "labels": torch.arange(count % 50)} for count in range(500)]
    losses = {f"loss {number}": torch.rand(()) for number in range(40)}
    batches = [{"logits": torch.rand(8, 10), "id": torch.arange(8)} for _ in range(2000)]
    return {
        "`broadcast` of 200 tensors, 0.5 MB": (partial(rw.broadcast, small), partial(experts.broadcast_flat, small)),
        "`all_gather_object` of 500 images' boxes": (
            partial(rw.all_gather_object, boxes),
            partial(experts.gather_objects, boxes),
        ),
        "`average_metrics` of 40 tensors": (partial(rw.average_metrics, losses), lambda: _mean_of(losses).tolist()),
        "The drop-in `reduce_dict` of 40": (partial(detr.reduce_dict, losses), lambda: [*_mean_of(losses)]),
        "`concat_batches` of 2,000 dicts": (
            partial(rw.concat_batches, batches),
            lambda: {key: torch.cat([each[key] for each in batches]) for key in batches[0]},
        ),
    }


def _mean_of(losses):
    stacked = torch.stack([losses[key] for key in sorted(losses)])
    dist.all_reduce(stacked)
    return stacked / dist.get_world_size()


def _checks(layers, width):
    model = rw.ddp(_convnet(layers, width))
    parameters = [each.detach() for each in model.parameters()]
    size = f"{len(model.state_dict())} tensors, {sum(each.nbytes for each in parameters) / 1e6:.2g} MB"

    def evaluate():
        with rw.evaluating(model):
            pass

    def compare_by_hand():
        for each in parameters:
            dist.broadcast(of_main := each.clone(), 0)
            assert torch.equal(each, of_main)

    def evaluate_by_hand():
        compare_by_hand()
        for each in model.buffers():
            dist.broadcast(each, 0)
        model.eval().train()

    def look_by_hand():
        dist.all_reduce(torch.stack([each.isfinite().all() for each in parameters]).all().int())

    return {
        f"`evaluating`: {size}": (evaluate, evaluate_by_hand),
        f"`assert_same`: {size}": (partial(rw.assert_same, model), compare_by_hand),
        f"`assert_finite`: {size}": (partial(rw.assert_finite, model), look_by_hand),
    }


def _meters():
    values = {f"loss {number}": torch.rand(()) for number in range(20)}
    logger, windows = detr.MetricLogger(), defaultdict(partial(deque, maxlen=20))

    def update_by_hand():
        for name, value in values.items():
            windows[name].append(value.item())

    def format_by_hand():
        tensors = (torch.tensor([*each]) for each in windows.values())
        return "\t".join(f"{each.median().item():.4f} ({each.mean().item():.4f})" for each in tensors)

    def synchronize_by_hand():
        for window in windows.values():
            dist.barrier()
            dist.all_reduce(torch.tensor([len(window), sum(window)], dtype=torch.float64))

    def synchronize():
        for meter in logger.meters.values():  # Or the counts would double at each call.
            meter.count, meter.total = 1, 1.0
        logger.synchronize_between_processes()

    return {
        "20 meters: `update`": (partial(logger.update, **values), update_by_hand),
        "20 meters: their line": (logger.__str__, format_by_hand),
        "20 meters: `synchronize_between_processes`": (synchronize, synchronize_by_hand),
    }


def _files(folder):
    state, path = _convnet(100, 166).state_dict(), folder / "last.pt"

    def save_by_hand():
        if rw.is_main():
            torch.save(state, folder / "plain.pt")
        dist.barrier()

    return {
        "`save_checkpoint` of 99 MB": (partial(rw.save_checkpoint, state, path), save_by_hand),
        "`load_checkpoint` of 99 MB": (partial(rw.load_checkpoint, path), partial(torch.load, path)),
    }


def measure_commands(folder):
    """For each, the median seconds of whole processes, and of what it is compared with."""
    folder = Path(folder)
    (folder / "ours.py").write_text(JOINS)
    (folder / "theirs.py").write_text(JOINS_BY_HAND)
    (folder / "forks.py").write_text(
        "import torch.distributed as dist, torch.multiprocessing as mp\n"
        "def join(rank): dist.init_process_group('gloo', f'file://{__file__}.store', rank=rank, world_size=2)\n"
        "if __name__ == '__main__': mp.spawn(join, nprocs=2)"
    )
    rw.spawn(_save_steps, folder / "run", nprocs=1, device="cpu")
    ours, torchrun = ["-m", "rankwise"], ["-m", "torch.distributed.run", "--nproc-per-node=2", "theirs.py"]
    imports, repo = ["-c", "import torch"], Path(torch.__file__).parent / "distributed"
    pairs = {
        "`rankwise --help`, beside an empty Python": ([*ours, "--help"], ["-c", ""]),
        "`run -n 2`, beside torchrun": ([*ours, "run", "-n", "2", "ours.py"], torchrun),
        "`watch` around torchrun, beside torchrun": ([*ours, "watch", sys.executable, *torchrun], torchrun),
        "`spawn` on 2 ranks, beside `mp.spawn`": (
            ["-c", "import rankwise; rankwise.spawn(int, nprocs=2)"],
            ["forks.py"],
        ),
        "`doctor`, beside `import torch`": ([*ours, "doctor"], imports),
        "`checkpoint show` of 3 steps of 99 MB, beside the same": ([*ours, "checkpoint", "show", "run"], imports),
        "`checkpoint export` of one, beside the same": ([*ours, "checkpoint", "export", "run", "out"], imports),
        "`migrate` on torch.distributed, beside the same": ([*ours, "migrate", repo], imports),
    }

    def seconds(arguments):
        (folder / "out/model.safetensors").unlink(missing_ok=True)
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done
        assert not done.returncode or "migrate" in arguments, done
        return time.perf_counter() - start

    runs = {name: [[*map(seconds, pair)] for _ in range(RUNS)] for name, pair in pairs.items()}
    return {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in runs.items()}


def _save_steps(folder):
    checkpoints = rw.Checkpoints(folder, {"model": _convnet(100, 166)})
    for step in range(3):
        checkpoints.save(step)
