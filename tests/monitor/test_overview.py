"""The status of described jobs, and its files."""

import os
import random
import time
from dataclasses import replace

import pytest
from monitor.described import BACKWARD, BARRIER, job, state

from rankwise.errors import Cause
from rankwise.monitor import status_files
from rankwise.monitor.overview import Job, describe, summarize_job
from rankwise.monitor.protocol import Ending, LoaderWorker, Snapshot, Thread
from rankwise.monitor.status_files import StatusFile
from rankwise.monitor.stragglers import Balance

WAIT = replace(BACKWARD, thread=1)


def overview(snapshot, balance=None):
    return summarize_job(Job("0123abcd", ["4121"], "train.py", snapshot.size, 8, 0), snapshot, 11520, balance)


def at_line(rank, line, *operations, **fields):
    stack = [f"train.py:{number} in step" for number in range(line - 6, line + 1)]
    thread = Thread(1, stack, site=f"train.py:{line}", inside=fields.pop("inside", ""))
    return state(rank, *operations, threads=[thread], idle=360, steps_per_second=2.1, **fields)


def test_ranks_at_the_same_place_share_a_line():
    worker = LoaderWorker(2, 9188, ["data.py:203 in read_shard"])
    states = {rank: at_line(rank, 88, WAIT) for rank in range(64)}
    states[17] = at_line(17, 81, inside="DataLoader", workers=[worker], host_memory=3 << 30)
    assert describe(overview(Snapshot(64, states), Balance(0.23, "gpu-2", 17, 0.96)), 2, is_silent=False).split(
        "\n"
    ) == [
        "job 4121: train.py, 64 ranks on 8 nodes, running for 3 h 12 min. No progress for 6 min.",
        "ranks 0-16, 18-63  waiting in backward at train.py:88",
        "rank 17 (gpu-2, pid 1017)  waiting for its DataLoader at train.py:81",
        "    worker 2 (pid 9188)  data.py:203 in read_shard",
        "Before that: 2.1 steps/s; rank 17 (gpu-2) was the slowest in 96% of steps, which cost 23% of the time.",
        "Most memory: host 3.0 GiB (rank 17).",
        "These facts are 2 s old.",
    ]


def test_a_worker_that_has_sent_no_stack_is_shown_with_the_likely_reasons():
    own = at_line(1, 81, inside="DataLoader", workers=[LoaderWorker(0, 5)])
    assert "    worker 0 (pid 5)  no stack (not forked" in describe(overview(job(3, WAIT, own)), 0, is_silent=False)


def test_the_moment_after_a_rank_was_killed():
    """`srun --kill-on-bad-exit` ends the job then, so this is its last status."""
    asking = state(0, replace(BACKWARD, error="closed", site="train.py:88"), threads=[Thread(1, inside="rankwise")])
    snapshot = Snapshot(2, {0: asking, 1: at_line(1, 81, silent=0.1)}, disconnected={1})
    assert [line.partition("  ")[2] for line in describe(overview(snapshot), 9, is_silent=True).split("\n")[1:3]] == [
        "backward has failed at train.py:88",
        "probably killed or crashed, as its connection has closed; last seen at train.py:81",
    ]


def test_another_thread_that_communicates_is_shown():
    saving = replace(BARRIER, thread=2, site="save.py:7")
    own = state(1, saving, threads=[Thread(1, site="train.py:5"), Thread(2, name="saver")])
    assert '    thread saver: in barrier("epoch") at save.py:7' in describe(
        overview(job(3, None, own)), 0, is_silent=False
    )


def test_it_fits_a_screen_and_keeps_the_culprit_among_16384_ranks_at_500_places():
    lines = random.Random(0)
    states = {rank: at_line(rank, lines.randrange(10, 510), host_memory=1 << 30) for rank in range(16384)}
    states[9000] = at_line(9000, 7, ending=Ending("raised", "ValueError: bad\n" * 30, ["data.py:1 in read"] * 7))
    whole = overview(Snapshot(16384, states, [9000]), Balance(0.2))
    shown = describe(whole, 0, is_silent=False).split("\n")
    assert (len(shown) <= 24, len(whole.places), shown[1].startswith("rank 9000 (gpu-1125")) == (True, 65, True)
    assert sum(last - first + 1 for place in whole.places for first, last in place.ranks) == 16384


def test_the_cause_is_the_rank_that_failed_by_itself_without_what_was_muted():
    victim = state(0, ending=Ending("raised", "PeerError", cause=Cause("rank 2 has gone", [2])))
    culprit = state(2, ending=Ending("left", stack=["train.py:9 in main"], has_error_code=True, muted="at x: secret"))
    whole = overview(job(3, None, victim, culprit))
    assert (whole.state, whole.cause) == (
        "failed",
        "rank 2 (gpu-0, pid 1002) has left the job at\n  train.py:9 in main",
    )


def test_ranks_that_raise_the_same_at_different_lines_stay_apart():
    ranks = [state(rank, ending=Ending("raised", "KeyboardInterrupt", [f"train.py:{rank}"])) for rank in (1, 0)]
    whole = overview(job(2, None, *ranks))
    assert ([place.stack for place in whole.places], whole.cause[:7]) == ([["train.py:0"], ["train.py:1"]], "rank 1 ")


def test_text_from_the_job_cannot_move_the_cursor():
    evil = "\x1b[2J\r\x9b\u202e\udc80\x07"
    ending = Ending("raised", evil, [evil + "\n"])
    shown = describe(overview(job(2, None, state(1, host=evil, ending=ending))), 0, is_silent=False)
    assert (all(map(str.isprintable, shown.split("\n"))), r"\x1b[2J\r" in shown) == (True, True)


def test_an_entry_comes_back_from_a_file_that_only_its_user_can_read(tmp_path):
    entry = StatusFile(overview(job(3, WAIT, at_line(1, 9, workers=[LoaderWorker(0, 5)])), Balance(0.1)), "ab", 5)
    path = status_files.job_folder(tmp_path / "status", "0123abcd") / status_files.FIRST
    status_files.write_entry(path, entry)
    read = status_files.read_entry(path)
    assert describe(read.overview, 0, is_silent=True) == describe(entry.overview, 0, is_silent=True)
    assert {each.stat().st_mode & 0o077 for each in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize(("count", "age", "left"), [(3, 8 * 86400, 0), (3, 86400, 3), (120, 3600, 100), (120, 60, 120)])
def test_old_jobs_are_removed_and_nothing_else(tmp_path, count, age, left):
    folders = [status_files.job_folder(tmp_path, f"{number:08x}") for number in range(count)]
    others = [tmp_path / "notes", status_files.job_folder(tmp_path, "ffffffff")]
    for each in (*folders, *others):
        each.mkdir()
        (each / status_files.FIRST).touch()
    (others[1] / "mine.txt").touch()
    for each in (*folders, *others):
        os.utime(each, (time.time() - (age if each in folders else 30 * 86400),) * 2)
    status_files.remove_old_jobs(tmp_path)
    assert sum(each.exists() for each in folders) == left
    assert ((others[0] / status_files.FIRST).exists(), (others[1] / "mine.txt").exists()) == (True, True)
