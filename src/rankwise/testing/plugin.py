"""`@pytest.mark.ranks(1, 2, 3)` runs a test's body on that many joined ranks, once for each size.

pytest loads this module for every suite, so it loads nothing heavy until a marked test runs.
"""

import json
import os
from collections.abc import Generator
from typing import Any

import pytest

from rankwise.testing import RANK_TASK

_SIZE = "ranks_size"
_RANK_TASK = pytest.StashKey[Any]()
REPORT = pytest.StashKey[str]()
"""The report of the rank that failed first, to show in place of the traceback in pytest's own process."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("ranks_timeout", "seconds after which a test marked `ranks` counts as hung", default="60")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", 'ranks(*sizes, device="cpu", timeout=None): run the test on that many ranks, once per size'
    )
    if RANK_TASK in os.environ:
        task = config.stash[_RANK_TASK] = json.loads(os.environ.pop(RANK_TASK))
        config.args = [task["test"]]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, _sizes(marker), ids="ranks={}".format)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if not item.get_closest_marker("ranks"):
        return
    if hasattr(getattr(item, "cls", None), "assertEqual"):
        pytest.fail("@pytest.mark.ranks cannot run a unittest.TestCase. Use a plain function or class.", pytrace=False)
    if "subtests" in getattr(item, "fixturenames", ()):  # Their failures would stay in the rank, unseen.
        pytest.fail("@pytest.mark.ranks cannot report subtests. Use parametrize.", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    from rankwise.testing import runner
    from rankwise.timeouts import to_seconds

    if runner.is_rank:
        return None
    device = str(marker.kwargs.get("device", "cpu"))
    if task := pyfuncitem.config.stash.get(_RANK_TASK, None):
        runner.run_as_rank(pyfuncitem, device, task)
    size = getattr(getattr(pyfuncitem, "callspec", None), "params", {}).get(_SIZE)
    timeout = to_seconds(marker.kwargs.get("timeout") or float(pyfuncitem.config.getini("ranks_timeout")), "timeout")
    for each in [size] if size else _sizes(marker):  # A mark on one pytest.param comes too late to parametrize.
        runner.run(pyfuncitem, each, device, timeout, REPORT)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call" and report.failed and REPORT in item.stash:
        report.longrepr = item.stash[REPORT]
    return report


def _sizes(marker: pytest.Mark) -> tuple[int, ...]:
    sizes_are_right = marker.args and all(type(size) is int and size > 0 for size in marker.args)
    if not sizes_are_right or set(marker.kwargs) - {"device", "timeout"}:
        pytest.fail(
            f'@pytest.mark.ranks takes sizes of at least 1, device= and timeout=, as in ranks(1, 2, device="cpu"). '
            f"It got {marker.args} and {marker.kwargs}.",
            pytrace=False,
        )
    return marker.args
