"""Fixtures for tests on real processes. Their classes are in support/."""

import contextlib
import multiprocessing
import os
from pathlib import Path
from unittest import mock

import pytest
from support import cluster as clusters
from support import gpus, simulated_gpu
from support.processes import Jobs, Zygote

import rankwise
from rankwise import seeds


@pytest.hookimpl(tryfirst=True)  # Before -m selects by mark.
def pytest_collection_modifyitems(config, items):
    config.all_items = [*items]
    for item in items:
        for name in {"cluster", "gpu"}.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(name)


@pytest.fixture(scope="session", autouse=True)
def _no_status_in_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANKWISE_STATUS_DIR", str(tmp_path_factory.mktemp("status")))
        yield


@pytest.fixture(autouse=True)
def _no_seed_of_an_earlier_test():
    with mock.patch.object(seeds, "_streams", seeds._Streams()):
        yield


@pytest.fixture
def forked_workers():
    """Python 3.14 starts a loader's workers in a way that cannot import a test's module."""
    earlier = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(earlier, force=True)


def require(why_unavailable):
    if why_unavailable:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why_unavailable)


@pytest.fixture(scope="session")
def zygote(tmp_path_factory):
    with contextlib.closing(Zygote(tmp_path_factory.mktemp("zygote"))) as zygote:
        yield zygote


@pytest.fixture
def jobs(request, tmp_path):
    with contextlib.closing(Jobs(tmp_path, lambda: request.getfixturevalue("zygote"))) as jobs:
        yield jobs


@pytest.fixture(scope="session")
def watched_zygote(tmp_path_factory):
    site = Path(rankwise.__file__).with_name("watching") / "site"
    with contextlib.closing(Zygote(tmp_path_factory.mktemp("watched"), {"PYTHONPATH": str(site)})) as zygote:
        yield zygote


@pytest.fixture
def watched(watched_zygote, tmp_path):
    """`jobs` as under `rankwise watch`, but forked from a warm interpreter."""
    with contextlib.closing(Jobs(tmp_path, lambda: watched_zygote)) as jobs:
        yield jobs


@pytest.fixture(scope="session")
def simulation(tmp_path_factory):
    require(simulated_gpu.why_unavailable())
    folder = tmp_path_factory.mktemp("simulation")
    env = simulated_gpu.environment(folder)
    with contextlib.closing(Zygote(folder, env)) as zygote:
        yield zygote, env


@pytest.fixture
def simulated(simulation, tmp_path):
    """`jobs` on the simulated GPU, for faults that hardware does not show on demand."""
    with contextlib.closing(gpus.SimulatedGpus(tmp_path, *simulation)) as jobs:
        yield jobs


@pytest.fixture
def gpu(request, tmp_path):
    """`jobs` on real GPUs if there are any, and else on the simulation."""
    if gpus.real_count():
        with contextlib.closing(gpus.RealGpus(tmp_path)) as jobs:
            yield jobs
    else:
        yield request.getfixturevalue("simulated")


@pytest.fixture(scope="session")
def booted_cluster(tmp_path_factory):
    require(clusters.why_unavailable())
    state = tmp_path_factory.mktemp("cluster")
    with clusters.boot(state) as init:
        yield state, init


@pytest.fixture
def cluster(booted_cluster, jobs):
    with contextlib.closing(clusters.Cluster(*booted_cluster, jobs)) as cluster:
        yield cluster
