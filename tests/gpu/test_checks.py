"""The tests of the checks and of uneven data, again with every model and tensor on the GPU."""

import importlib
from pathlib import Path

import pytest
import torch
from support.gpus import never_waiting, on_gpus, run_marked

import rankwise as rw

pytestmark = pytest.mark.slow


def run(*names):
    run_marked(*map(importlib.import_module, names))


@on_gpus(pytest.param(1, marks=pytest.mark.thorough), 2, pytest.param(3, marks=pytest.mark.thorough))
def test_replicas_and_values():
    run("checks.test_replicas", "checks.test_values", "checks.test_nonfinite")


@pytest.mark.parametrize("first", [0, *(pytest.param(each, marks=pytest.mark.thorough) for each in (10, 20, 30, 40))])
def test_healthy_jobs(simulated, first):
    source = f"""
        import pathlib, sys, rankwise as rw
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from checks.test_healthy import run_jobs
        assert rw.init().device.type == "cuda"
        run_jobs(range({first}, {first + 10}), pathlib.Path("healthy"))
    """
    simulated.output_of(source, 2 + (first + 10) // 20, timeout=400)


@on_gpus(2)
def test_what_is_resumed_is_whole():
    run("checkpoints.test_whole")


@on_gpus(2)
def test_splits_and_advice():
    run("checks.test_splits", "collectives.test_advice")


@on_gpus(3)
def test_uneven_data():
    run("data.test_uneven")


@on_gpus(3)
def test_shapes():
    run("collectives.test_shapes")


@on_gpus(4)
def test_sharded_models_and_nested_blocks():
    run("checks.test_sharded", "coordination.test_nesting")


@on_gpus(3)
def test_a_language_model():
    run("interop.test_transformers")


@on_gpus(2)
def test_uneven_data_never_waits_for_the_gpu():
    batches = [torch.ones(3, 2 + rw.rank(), device=rw.device(), requires_grad=True)] * (2 * rw.rank())
    whole = torch.arange(6, device=rw.device())
    with never_waiting():
        rw.shard(whole)
        for batch, _ in rw.until_longest(batches):
            rw.all_gather(batch[:, : 1 + rw.rank()], pad=0).sum().backward()
        assert len(list(rw.until_shortest([whole, *batches]))) == 1
