"""Many jobs side by side, since a job with a fault mostly waits."""

import contextlib
import itertools
import re
import textwrap
from pathlib import Path

import pytest
import torch
from support.processes import Jobs

RECORDS_GLOO = torch.__version__ >= "2.11"  # Otherwise a wait in backward is only suspected.
_PREAMBLE = f"""\
import os, signal, sys, time
import torch, torch.distributed as dist
import rankwise as rw

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def touch(name):
    open(name, "w").close()
def record_blame():
    exec(open({str(Path(__file__).parents[1] / "support/blame.py")!r}).read(), {{}})
def patch(owner, name, value):
    getattr(owner, name)  # It must still exist.
    setattr(owner, name, value)
def patient_polls():
    from rankwise.monitor import times
    patch(times, "POLL", 5.0)  # Or a rank that a busy machine holds up counts as silent.
def scale_times(factor):
    from rankwise.monitor import times
    vars(times).update({{name: factor * value for name, value in vars(times).items() if type(value) is float}})
"""


def script(*parts):
    """A script with the usual imports, and helpers such as `until(file)`, with which a test holds a rank back."""
    return _PREAMBLE + "".join(map(textwrap.dedent, parts))


def blamed(*ranks, kinds=()):
    """The ranks that these hold responsible. Their script must call `record_blame()` before `init`."""
    return {culprit for rank in ranks for culprits in rank.blamed(*kinds) for culprit in culprits}


def alarms(process):
    """Its stderr without the calm lines that long work on every rank gets."""
    return re.sub(r"rankwise: no (rank has moved|step or coll).*(takes so long|are busy: .*)\.\n", "", process.stderr)


def at(source, text):
    """The last line of a script that holds `text`, as a report names it."""
    return f"train.py:{source[: source.rindex(text)].count(chr(10)) + 1}"


def last_words(process):
    """The exception that ended a process, without torch's prefix."""
    text = "\n".join(line.partition("]: ")[2] or line for line in process.stderr.splitlines())
    return text.rpartition("rankwise.errors.")[2]


def thorough(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def thorough_except(usual, cases):
    """The `cases`, of which `make test` runs only the `usual` ones."""
    assert set(usual) <= set(cases)
    return [case if case in usual else thorough(*case if isinstance(case, tuple) else [case]) for case in cases]


def ended(ranks):
    return [rank.wait() for rank in ranks]


def folder_of(ranks):
    """The job's working directory, which holds its script."""
    return Path(ranks[0].argv[0]).parent


def started_by(start):
    """For a test that has a `start` of its own. See `side_by_side`."""

    def decorate(test):
        test.start = start
        return test

    return decorate


def with_job(size, source):
    """For a test whose `job` is `size` ranks of this script."""
    return started_by(lambda jobs: jobs.start_ranks(script(source), size))


def side_by_side(start=None, at_once=6):
    """A fixture that gives a test `start(jobs, **its parameters)`.

    It also starts the jobs of the next tests ahead of their turn, up to the first test that does not use it.
    """

    @pytest.fixture(scope="module")
    def started():
        with contextlib.ExitStack() as stack:
            yield {}, stack

    @pytest.fixture
    def job(request, started, zygote, tmp_path_factory):
        running, stack = started
        upcoming = request.session.items[request.session.items.index(request.node) :][:at_once]
        for case in itertools.takewhile(
            lambda each: each.path == request.path and "job" in each.fixturenames, upcoming
        ):
            if case not in running:
                jobs = stack.enter_context(contextlib.closing(Jobs(tmp_path_factory.mktemp("job"), lambda: zygote)))
                parameters = case.callspec.params if hasattr(case, "callspec") else {}
                running[case] = jobs, getattr(case.function, "start", start)(jobs, **parameters)
        jobs, ranks = running[request.node]
        with contextlib.closing(jobs):
            yield ranks

    return started, job
