"""`main_first` and `run_on_main` inside each other. Ranks 0-1 and 2-3 stand for two nodes."""

import contextlib
import dataclasses
import time

import pytest

import rankwise as rw
from rankwise import runtime


@contextlib.contextmanager
def two_nodes():
    current = runtime.current()
    real, current.world = current.world, dataclasses.replace(current.world, local_rank=rw.rank() % 2, local_size=2)
    try:
        yield
    finally:
        current.world = real


@pytest.mark.ranks(1, 4)
def test_nested_blocks_keep_both_orders(tmp_path):
    for outer in (False, True):
        log = tmp_path / str(outer)
        with two_nodes(), rw.main_first(per_node=outer), rw.main_first(per_node=not outer):
            time.sleep({0: 0.2, 2: 0.1}.get(rw.rank(), 0))  # Those that must go first are the slowest.
            with log.open("a") as file:
                file.write(str(rw.rank()))
        rw.barrier()
        assert log.read_text() in (["0213", "0231"] if rw.world_size() == 4 else ["0"])


@pytest.mark.ranks(1, 4)
def test_run_on_main_inside_runs_once_and_gives_every_rank_the_result():
    for per_node in (False, True):
        calls = []
        with two_nodes(), rw.main_first(per_node=per_node):
            if rw.is_main():
                rw.run_on_main(calls.append, "only the main rank comes here")
            results = [rw.run_on_main(lambda n, calls=calls: calls.append(n) or [n] * 50_000, n)[0] for n in range(2)]
            with rw.main_first():
                results.append(rw.run_on_main(rw.run_on_main, rw.rank))
        assert (results, len(calls)) == ([0, 1, 0], 3 * rw.is_main())
    assert rw.run_on_main(rw.main_first(per_node=True)(rw.rank)) == 0


@pytest.mark.ranks(4)
def test_a_failure_inside_reaches_every_rank_and_the_job_stays_usable():
    def meeting_it():
        return pytest.raises(ZeroDivisionError if rw.is_main() else rw.PeerError, match="by zero")

    for per_node in (False, True):
        with two_nodes(), rw.main_first(per_node=per_node), meeting_it():
            rw.run_on_main(divmod, 1, 0)
        with meeting_it(), two_nodes(), rw.main_first(per_node=per_node):
            rw.run_on_main(divmod, 1, 0)
        with two_nodes(), rw.main_first(per_node=per_node), pytest.raises(Exception, match="pickled"):
            rw.run_on_main(lambda: (n for n in ()))
        assert rw.all_reduce(1) == 4


@pytest.mark.ranks(4)
def test_a_nodes_first_rank_that_fails_ends_the_block_on_all():
    def block():
        with two_nodes(), rw.main_first(per_node=True):
            rw.run_on_main(int, 1 / (rw.rank() - 2))

    with pytest.raises(ZeroDivisionError if rw.rank() == 2 else rw.PeerError, match="by zero"):
        block()
    assert rw.all_reduce(1) == 4


@pytest.mark.ranks(4)
def test_calls_inside_that_do_not_match_are_an_error():
    def block(times):
        with rw.main_first():
            for _ in range(times):
                rw.run_on_main(int)

    for times, words in (rw.rank() > 0, "without that call"), (1 + rw.is_main(), "more often"):
        with contextlib.nullcontext() if rw.is_main() else pytest.raises(rw.RankwiseError, match=words):
            block(times)
    assert rw.all_reduce(1) == 4
