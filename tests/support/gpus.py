"""Jobs whose ranks have GPUs: the `gpu` and `simulated` fixtures, and `on_gpus` for a test that is a rank's code."""

import contextlib
import inspect
import os
import warnings
from pathlib import Path

import pytest
import torch

import rankwise as rw
from support.processes import Jobs

_KEPT = ("NCCL_", "TORCH_", "CUDA_", "PYTHONPATH", "SIMULATED_GPU_")  # The last is for a rehearsal.
_RUN_TEST = """
    import runpy, sys, warnings, rankwise as rw
    tests, file, name = sys.argv[1:]
    sys.path.insert(0, tests)
    body = runpy.run_path(file)[name].body
    warnings.filterwarnings("error", module="rankwise")  # Those of torch and CUDA differ by version and card.
    warnings.simplefilter("error", rw.RankwiseWarning)
    assert rw.init().device.type == "cuda"
    body()
"""


def real_count():
    return torch.cuda.device_count()


class Gpus(Jobs):
    def use(self, size):
        """Give the jobs a device for each of `size` ranks, or let them share what there is. No device stays idle."""
        count = self._limit_devices(size)
        self.env["RANKWISE_SHARE_GPU"] = 1 if count < size else None

    def start_ranks(self, source, size, *args, **options):
        self.use(size)
        return super().start_ranks(source, size, *args, **options)

    def output_of(self, source, size, *args, **options):
        """Each rank's stdout, of a job that must end well, with nothing from rankwise on stderr."""
        ranks = self.run_ranks(source, size, *args, **{"timeout": 120, **options})
        assert [(rank.returncode, "rankwise: " in rank.stderr) for rank in ranks] == [(0, False)] * size, ranks
        return [rank.stdout for rank in ranks]


class RealGpus(Gpus):
    """They start cold, as CUDA does not survive a fork."""

    def __init__(self, folder):
        kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT)}
        super().__init__(folder, None, kept)
        self.use(1)

    def _limit_devices(self, most):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(real_count())))).split(",")[:most]
        self.env["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
        return len(visible)


class SimulatedGpus(Gpus):
    def __init__(self, folder, zygote, env):
        super().__init__(folder, lambda: zygote, dict(env))

    def _limit_devices(self, most):
        self.env["SIMULATED_GPU_COUNT"] = most
        return most


def on_gpus(*sizes, only_simulated=False, **env):
    """Like `pytest.mark.ranks`, for a test with no arguments. `env` is for its ranks."""

    def decorate(body):
        def run(jobs, size):
            jobs.output_of(
                _RUN_TEST, size, Path(__file__).parents[1], body.__code__.co_filename, body.__name__, env=env
            )

        def on_any(gpu, size):
            run(gpu, size)

        def on_the_simulation(simulated, size):
            run(simulated, size)

        test = on_the_simulation if only_simulated else on_any
        test.body = body
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


def run_marked(*modules):
    """Inside `on_gpus`: those of the modules' `ranks` tests that are for this size. They must use `rw.device()`."""
    members = (each for module in modules for each in vars(module).items())
    tests = [test for name, test in members if name.startswith("test_") and _is_for_this_size(test)]
    assert tests
    for test in tests:
        folder = Path(test.__name__).absolute()
        folder.mkdir(exist_ok=True)
        test(*[folder for _ in inspect.signature(test).parameters])


def _is_for_this_size(test):
    return any(mark.name == "ranks" and rw.world_size() in mark.args for mark in getattr(test, "pytestmark", ()))


@contextlib.contextmanager
def never_waiting():
    """Inside, whatever makes the host wait for the GPU raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls it a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def launches():
    """Yields a list, which gets the operations that launch something on the GPU or read from it."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            is_on_gpu = any(
                isinstance(each, torch.Tensor) and each.is_cuda for each in tree_leaves((arguments, result))
            )
            if is_on_gpu and not function.is_view and "empty" not in function.__name__:
                found.append(function.__name__)
            return result

    found = []
    with Recording():
        yield found


def nccl_calls():
    """Those that have reached the simulation since the last time, as in "all_reduce of 4 Float"."""
    import _simulated_gpu

    return _simulated_gpu.take_calls()
