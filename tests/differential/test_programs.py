"""Random programs: healthy ones end as under plain torch, and in faulty ones only the culprit is named.

PROGRAMS=300 is the long form.
"""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from differential import programs
from monitor.matrix import blamed, side_by_side, thorough_except
from support.processes import eventually

pytestmark = pytest.mark.slow
INTERPRETER = Path(__file__).with_name("interpreter.py")
SEEDS = range(int(os.environ.get("PROGRAMS", 2 * len(programs.FAULTS))))
EARLY_FINISH = 181  # This seed has a rank that finishes early, and a `work.wait()`.


def start(jobs, seed, kind):
    if kind == "healthy":
        program = programs.healthy(seed)
        text, size = json.dumps(program), program["size"]
        return [jobs.start_ranks(INTERPRETER, size, library, text) for library in ("torch", "rankwise")]
    program, _, _ = programs.with_a_culprit(seed)
    env = {"RANKWISE_STALL_WARNING": 6} | ({"TORCH_FR_BUFFER_SIZE": 2000} if torch.__version__ < "2.11" else {})
    return jobs.folder, jobs.start_ranks(INTERPRETER, program["size"], "rankwise", json.dumps(program), env=env)


started, job = side_by_side(start, at_once=4)


@pytest.mark.parametrize("kind", ["healthy"])
@pytest.mark.parametrize("seed", thorough_except(SEEDS[:3], SEEDS))
def test_a_healthy_program_ends_as_under_plain_torch(job, seed, kind):
    plain, ours = ([(rank.wait(120).returncode, rank.stdout) for rank in ranks] for ranks in job)
    assert [code for code, _ in plain] == [0] * len(plain), job[0]
    assert ours == plain, job[1]
    assert not any("rankwise:" in rank.stderr for rank in job[1]), job[1]


@pytest.mark.parametrize("seed", thorough_except(SEEDS[3:4], SEEDS))
def test_a_healthy_program_ends_the_same_under_watch(jobs, watched, seed):
    program = programs.healthy(seed)
    both = [each.start_ranks(INTERPRETER, program["size"], "torch", json.dumps(program)) for each in (jobs, watched)]
    plain, ours = ([(rank.wait(120).returncode, rank.stdout) for rank in ranks] for ranks in both)
    assert ([code for code, _ in plain], ours) == ([0] * len(plain), plain), both


@pytest.mark.skipif(torch.__version__ < "2.8", reason="gloo has no flight recorder")
@pytest.mark.parametrize("kind", ["faulty"])
@pytest.mark.parametrize("seed", thorough_except([0, EARLY_FINISH], sorted({*SEEDS, EARLY_FINISH})))
def test_only_the_culprit_is_named(job, seed, kind):
    (folder, ranks), (program, culprit, fault) = job, programs.with_a_culprit(seed)
    spoiled = next(after for step, after in itertools.pairwise(program["steps"]) if step["do"] == "fault")
    # Other ranks may finish, and with no coordinator left there is no report.
    must_be_named = {0, len(ranks) - 1} & set(spoiled["ranks"]) - {culprit}

    def named():
        return blamed(*ranks)

    eventually(named, 60 if must_be_named else 10)
    (folder / "go").touch()
    is_passing = fault in ("sleep", "stop", "hold the GIL")
    codes = [rank.wait().returncode for rank in ranks] if must_be_named or is_passing else None
    assert named() == {culprit} or not (named() or must_be_named), ranks
    assert not is_passing or codes == [0] * len(ranks), ranks
