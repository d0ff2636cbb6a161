"""nccl's calls return before they are done and cannot be woken. The Watcher's decisions, on described states."""

import contextlib
import json
import os
from dataclasses import replace

import pytest

from rankwise.watch import activity, watcher
from rankwise.watch.state import Ending, State, Wait, encode

RAISED = State(1, "gpu-a02", 7, issued={"0": 4}, ending=Ending("raised", "MemoryError"))
LEFT_EARLY = replace(RAISED, ending=Ending("left"))
FINISHED = replace(LEFT_EARLY, issued={"0": 5})


@pytest.mark.parametrize(
    ("asynchronous", "other", "kind", "moves", "speaks", "exits"),
    [
        (True, RAISED, "raw", False, True, True),
        (True, RAISED, "likely", False, True, True),
        (True, RAISED, "ours", False, True, True),
        (True, LEFT_EARLY, "likely", False, True, True),
        (True, RAISED, "likely", True, True, False),
        (True, RAISED, "possible", False, True, False),  # It may be writing a checkpoint.
        (True, FINISHED, "likely", False, False, False),
        (True, None, "raw", False, False, False),  # Silence alone ends nothing.
        (False, RAISED, "likely", False, True, False),
        (False, LEFT_EARLY, "raw", False, False, False),
    ],
)
def test_a_rank_is_ended_only_if_surely_stuck(monkeypatch, capsys, asynchronous, other, kind, moves, speaks, exits):
    codes = []
    monkeypatch.setattr(os, "_exit", codes.append)
    with contextlib.closing(watcher.Watcher(0, 2, 120, asynchronous=asynchronous)) as watch:
        if other:
            watch._on_line(None, json.dumps({"ended": encode(other)}).encode())
        for now in (1, 2, 5):
            wait = Wait(kind, "backward", "train.py:60", now, serial=now * moves, group="job", number=1)
            watch._look_after(State(0, "gpu-a01", 6, issued={"0": 5}, wait=wait), now, None)
    said = capsys.readouterr().err
    assert said.count("rank 1 (gpu-a02, pid 7)") == speaks
    assert ("cannot be woken from backward at train.py:60, so it exits" in said, codes) == (exits, [1] * exits)


@pytest.mark.parametrize(("asynchronous", "elsewhere"), [(True, "possible"), (False, None)])
def test_standing_on_a_line_that_fetches_a_result_is_a_wait(monkeypatch, asynchronous, elsewhere):
    monkeypatch.setattr(activity, "issued_counts", lambda: {"0": 5})
    sampler, waits = activity.Sampler(0, asynchronous=asynchronous), []
    script = "loss.item()\ntime.sleep(1)\n"
    monkeypatch.setattr(activity.linecache, "getline", lambda file, line: script.splitlines()[line - 1])
    for line in (1, 1, 2, 2):
        monkeypatch.setattr(activity.stacks, "frames_of", lambda _, line=line: [("train.py", line, "main")])
        waits.append(sampler.sample(0.5).wait)
    assert [wait and wait.kind for wait in waits] == [elsewhere, "likely", elsewhere, elsewhere]
    assert (waits[1].site, waits[1].seconds) == ("train.py:1", 0.5)
