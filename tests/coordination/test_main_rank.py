"""main_first and run_on_main."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monitor.matrix import at, last_words, script

import rankwise as rw


def download():
    raise OSError("disk full")


@pytest.mark.ranks(1, 3)
def test_the_main_rank_goes_first(tmp_path):
    with rw.main_first(), rw.main_first():
        if rw.is_main():
            time.sleep(0.2)
        found = (tmp_path / "data").exists()
        (tmp_path / "data").touch()
    assert rw.all_gather([found]) == [False, True, True][: rw.world_size()]


@pytest.mark.ranks(1, 3)
def test_run_on_main_gives_every_rank_the_one_result():
    calls = []
    assert rw.run_on_main(lambda a, fn: calls.append(1) or (a, fn, rw.rank()), 1, fn=2) == (1, 2, 0)
    assert rw.run_on_main(rw.run_on_main, lambda: None) is None
    assert len(calls) == rw.is_main()


def in_main_first(work):
    with rw.main_first():
        work()


both_ways = pytest.mark.parametrize("run", [in_main_first, rw.run_on_main])


@both_ways
@pytest.mark.ranks(3)
def test_a_failure_is_passed_on_with_its_traceback(run):
    with pytest.raises(OSError if rw.is_main() else rw.PeerError, match="disk full") as caught:
        run(download)
    if not rw.is_main():
        assert (caught.value.ranks, caught.value.recoverable) == ((0,), True)
        assert str(caught.value).endswith('in download\n    raise OSError("disk full")')
    assert rw.all_reduce(1) == 3


@both_ways
@pytest.mark.ranks(2)
def test_an_exit_is_passed_on(run):
    with pytest.raises(SystemExit) if rw.is_main() else pytest.raises(rw.PeerError, match="SystemExit: 3"):
        run(lambda: sys.exit(3))


@both_ways
@pytest.mark.ranks(1, 2)
def test_a_collective_inside_raises_at_once(run):
    with pytest.raises(rw.RankwiseError, match=r"barrier was called inside .* could never complete"):
        run(rw.barrier)
    assert rw.all_ranks(True)


@pytest.mark.ranks(2)
def test_a_result_that_cannot_be_sent_fails_on_every_rank():
    with pytest.raises(Exception, match="pickle"):
        rw.run_on_main(lambda: (n for n in ()))
    assert rw.all_ranks(True)


@pytest.mark.ranks(2)
def test_a_block_that_only_some_ranks_enter_is_a_mismatch():
    with pytest.raises(rw.MismatchError, match=r"main_first\(\) at test_main_rank"):
        in_main_first(download) if rw.is_main() else rw.barrier()


@pytest.mark.slow
def test_the_wait_outlasts_the_timeout_with_a_notice_of_one_line(jobs):
    source = script("""
        patient_polls()
        rw.init(timeout=3)
        with rw.main_first():
            until("first")
        print(rw.run_on_main(lambda: until("second") or "done"))
    """)
    main, other = jobs.start_ranks(source, 2)
    for call, file in (("main_first()", "first"), ("run_on_main", "second")):
        main.wait_for(f" s in {call}", count=2)  # The second notice comes after the timeout.
        (jobs.folder / file).touch()
    assert [(rank.wait().returncode, rank.stdout) for rank in (main, other)] == [(0, "done\n")] * 2
    notice = (
        rf"rankwise: rank 1 has waited \d+ s in \S+ at train.py:\d+ for rank 0 \(\S+, pid {main.pid}\), which is at"
    )
    assert all(re.match(notice, line) for line in main.stderr.splitlines()), main
    assert at(source, 'until("first")') in main.stderr
    assert other.stderr == ""


@pytest.mark.slow
def test_the_wait_ends_when_the_main_rank_is_killed(jobs):
    main, other = jobs.run_ranks(script("rw.init()\nrw.run_on_main(os.kill, os.getpid(), 9)"), 2)
    assert other.returncode == 1
    assert f"pid {main.pid}) was killed" in last_words(other)


@pytest.mark.ranks(2)
def test_another_thread_keeps_its_own_group_while_the_main_rank_works():
    group = torch.distributed.new_group([0, 1])
    with ThreadPoolExecutor(1) as pool:
        waiting = None if rw.is_main() else pool.submit(rw.all_gather, [1], group=group)
        assert rw.run_on_main(lambda: pool.submit(rw.all_gather, [0], group=group).result()) == [0, 1]
    assert rw.is_main() or waiting.result() == [0, 1]
