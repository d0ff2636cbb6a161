"""`rankwise status`, as a user runs it."""

import sys

import pytest

from support.processes import eventually


def run_status(jobs, *arguments, env=None):
    return jobs.command([sys.executable, "-m", "rankwise", "status", *arguments], env=env).wait()


def status(jobs, *arguments):
    command = run_status(jobs, *arguments)
    assert (command.returncode, command.stderr) == (0, ""), command
    return command.stdout


def shown_with(ask, *texts):
    """What `ask()` prints, once the job has come so far that it holds all `texts`."""
    answers = []
    if not eventually(
        lambda: answers.append(ask().stdout) or all(text in answers[-1] for text in texts), longest_pause=1
    ):
        pytest.fail(f"The status lacks {texts}:\n{answers[-1]}")
    return answers[-1]
