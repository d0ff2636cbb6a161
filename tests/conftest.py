"""Fixtures for tests on real processes. Their classes are in support/."""

import contextlib
import os

import pytest
from support.cluster import Cluster, boot, why_unavailable
from support.processes import Jobs, Zygote


@pytest.hookimpl(tryfirst=True)  # Before -m selects by mark.
def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in getattr(item, "fixturenames", ()):
            item.add_marker("cluster")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def zygote(tmp_path_factory):
    with contextlib.closing(Zygote(tmp_path_factory.mktemp("zygote"))) as zygote:
        yield zygote


@pytest.fixture
def jobs(request, tmp_path):
    gpu = request.node.get_closest_marker("gpu") is not None
    with contextlib.closing(Jobs(tmp_path, lambda: request.getfixturevalue("zygote"), gpu=gpu)) as jobs:
        yield jobs


@pytest.fixture(scope="session")
def booted_cluster(tmp_path_factory):
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    state = tmp_path_factory.mktemp("cluster")
    with boot(state) as init:
        yield state, init


@pytest.fixture
def cluster(booted_cluster, jobs):
    with contextlib.closing(Cluster(*booted_cluster, jobs)) as cluster:
        yield cluster
