"""Many jobs side by side, since a job with a fault mostly waits."""

import contextlib
import re
import textwrap

import pytest
import torch
from support.processes import Jobs

RECORDS_GLOO = torch.__version__ >= "2.11"  # Otherwise a wait in backward is only suspected.
_PREAMBLE = """\
import os, signal, sys, time
import torch, torch.distributed as dist
import rankwise as rw

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def touch(name):
    open(name, "w").close()
"""


def script(*parts):
    """A script with the usual imports, and `until(file)`, with which a test holds a rank back."""
    return _PREAMBLE + "".join(map(textwrap.dedent, parts))


def blamed(text):
    """The ranks that reports and errors hold responsible: those shown with their host, or as waited for."""
    text = re.sub(r".*it may have been waiting for another rank.*", "", text)  # That says itself that it is no blame.
    ranks = r"ranks? (\d+(?:(?:, |-)\d+)*)"
    found = re.findall(rf"{ranks} \(|(?:for|: ) ?{ranks}(?::|$| closed| did not)", text, re.MULTILINE)
    runs = (run.partition("-") for pair in found for run in "".join(pair).split(", "))
    return {rank for first, _, last in runs for rank in range(int(first), int(last or first) + 1)}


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


def side_by_side(start, at_once=6):
    """A fixture that gives a test `start(jobs, **its parameters)`, and starts the next cases ahead of their turn."""

    @pytest.fixture(scope="module")
    def started():
        with contextlib.ExitStack() as stack:
            yield {}, stack

    @pytest.fixture
    def job(request, started, zygote, tmp_path_factory):
        running, stack = started
        cases = [item for item in request.session.items if getattr(item, "function", None) is request.function]
        for case in cases[cases.index(request.node) :][:at_once]:
            if case not in running:
                jobs = stack.enter_context(contextlib.closing(Jobs(tmp_path_factory.mktemp("job"), lambda: zygote)))
                running[case] = jobs, start(jobs, **case.callspec.params)
        jobs, ranks = running[request.node]
        with contextlib.closing(jobs):
            yield ranks

    return started, job
