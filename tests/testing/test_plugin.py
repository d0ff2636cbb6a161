"""The plugin, run on small suites of a user's."""

import os
import textwrap

import psutil
import pytest
import torch
from support.processes import eventually

from rankwise.testing import processes, runner  # noqa: F401

pytest_plugins = ["pytester"]

HEADER = "import os, signal, subprocess, time, warnings, pytest, torch, rankwise as rw\n"


@pytest.fixture(scope="module", autouse=True)
def torch_is_loaded():
    """pytester unloads whatever is imported once it exists, and torch cannot be loaded twice."""
    processes._warm_up()


@pytest.fixture
def run(pytester):
    """Runs a suite in this process, and checks that it leaves no child."""

    def run(source, *options):
        pytester.makepyfile(test_user=HEADER + textwrap.dedent(source))
        before = set(psutil.Process().children())
        result = pytester.runpytest_inprocess("-rsx", *options)
        assert set(psutil.Process().children()) <= before
        return result

    return run


def test_each_size_and_parameter_is_a_test_with_ordinary_fixtures(run, pytester):
    source = """
        @pytest.fixture
        def answer():
            yield 42
            with open("teardowns", "a") as file:
                file.write("x")

        class TestGroup:
            @pytest.mark.ranks(1, 3)
            @pytest.mark.parametrize("word", ["a", "b"])
            def test_it(self, word, answer, tmp_path, capsys):
                (tmp_path / str(rw.rank())).touch()
                print(word, answer)
                assert capsys.readouterr().out == f"{word} 42\\n"
                rw.barrier()
                rw.run_on_main(open(f"{word}{len(os.listdir(tmp_path))}.seen", "w").close)

        @pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.ranks(2))])
        def test_marked_parameter(size):
            assert rw.world_size() == size
    """
    result = run(source, "-v")
    result.assert_outcomes(passed=5)
    result.stdout.re_match_lines([r".*TestGroup::test_it\[.*ranks=3.*PASSED"])
    assert sorted(path.stem for path in pytester.path.glob("*.seen")) == ["a1", "a3", "b1", "b3"]
    assert (pytester.path / "teardowns").read_text() == "xxxx"


@pytest.mark.parametrize("wait", ["rw.barrier()", "torch.distributed.barrier()", "time.sleep(600)"])
def test_a_failure_shows_that_ranks_assertion_and_not_its_consequences(run, wait):
    result = run(f"""
        @pytest.mark.ranks(3)
        def test_it():
            print("said by", rw.rank())
            found = [rw.rank()]
            assert found != [2]
            {wait}
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["rank 2 of 3 failed:", "E * assert [[]2] != [[]2]", "*Captured stdout*"])
    assert "said by" in result.stdout.str().partition("Captured stdout")[2]
    assert "PeerError" not in result.stdout.str()


def test_skips_and_expected_failures_work_from_any_rank(run):
    result = run("""
        pytestmark = pytest.mark.ranks(2)

        @pytest.mark.skip(reason="by mark")
        def test_skip_mark(): assert False

        def test_skip_on_one_rank():
            if rw.rank() == 1:
                pytest.skip("by rank 1")
            rw.barrier()

        def test_a_skip_hides_no_failure():
            pytest.skip() if rw.is_main() else 1 / 0

        def test_xfail_call():
            if rw.rank() == 1:
                pytest.xfail("by call")

        @pytest.mark.xfail(raises=ZeroDivisionError)
        def test_expected_error(): 1 / rw.rank()

        @pytest.mark.xfail(raises=KeyError)
        def test_other_error(): 1 / rw.rank()

        @pytest.mark.xfail(strict=True)
        def test_unexpected_pass(): pass

        @pytest.mark.filterwarnings("error")
        def test_warning(): warnings.warn("mind")
    """)
    result.assert_outcomes(skipped=2, xfailed=2, failed=4)
    result.stdout.fnmatch_lines(["SKIPPED*by rank 1", "XFAIL*by call"])


@pytest.mark.parametrize(
    ("crash", "report"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "It was killed by signal 9*"),
        ("os._exit(0)", "It exited with code 0*"),
        ("raise SystemExit(0)", "*SystemExit: 0"),
        ("raise KeyboardInterrupt", "*KeyboardInterrupt"),
    ],
)
def test_a_crash_fails_that_test_alone(run, crash, report):
    result = run(f"""
        @pytest.mark.ranks(2)
        def test_crash():
            if rw.rank() == 1:
                {crash}
            rw.barrier()

        @pytest.mark.ranks(2)
        def test_next(): rw.barrier()
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["rank 1 of 2 failed:", report])


def test_a_hang_fails_with_every_ranks_stack_and_leaves_no_grandchild(run, pytester):
    source = """
        def load():
            time.sleep(600)

        @pytest.mark.ranks(2)
        def test_it():
            os.mkdir(f"{subprocess.Popen(['sleep', '600']).pid}.pid")
            if rw.rank() == 1:
                load()
            rw.barrier()
    """
    result = run(source, "-o", "ranks_timeout=2")
    result.assert_outcomes(failed=1)
    stacks = ["rank 0 is at", "*.py:11 in test_it", "rank 1 is at", "*.py:10 in test_it", "*.py:4 in load"]
    result.stdout.fnmatch_lines(["The ranks did not finish within 2 s.", *stacks], consecutive=True)
    pids = {int(path.stem) for path in pytester.path.glob("*.pid")}
    assert len(pids) == 2
    assert eventually(
        lambda: not pids & {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    )


def test_too_few_devices_skip(run):
    count = torch.xpu.device_count()
    result = run(f"@pytest.mark.ranks({count + 1}, device='xpu')\ndef test_it(): pass")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines([f"*needs {count + 1} xpu devices, but there are {count}"])


@pytest.mark.parametrize("arguments", ["", "0", "[1, 2]", "2, devices='cpu'"])
def test_a_wrong_mark_is_explained(run, arguments):
    result = run(f"@pytest.mark.ranks({arguments})\ndef test_it(): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*takes sizes of at least 1*"])


def test_what_would_pass_without_being_checked_is_refused(run):
    result = run("""
        import unittest

        @pytest.mark.ranks(2)
        class TestOld(unittest.TestCase):
            def test_it(self): pass

        @pytest.mark.ranks(2)
        def test_parts(subtests): pass
    """)
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["*cannot run a unittest.TestCase*", "*cannot report subtests*"])


@pytest.mark.ranks(1)
def test_a_process_with_a_group_does_not_fork():
    assert not processes.can_fork("cpu")


@pytest.mark.slow
def test_without_fork_each_rank_is_a_new_pytest_with_the_same_options(run, pytester, monkeypatch):
    monkeypatch.setattr(processes, "can_fork", lambda device: False)
    pytester.makeini("[pytest]\naddopts = -m 'not ranks'")
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--word')")
    source = f"""
        @pytest.fixture
        def file(tmp_path):
            return tmp_path / "file"

        class TestGroup:
            @pytest.mark.ranks(2)
            @pytest.mark.parametrize("name", ["a::b [c]"])
            def test_it(self, name, tmp_path, file, request):
                assert (os.getppid(), request.config.args != ["."]) == ({os.getpid()}, True)
                rw.run_on_main(file.write_text, request.config.getoption("word"))
                found = (tmp_path / "file").read_text() + file.read_text() + str(rw.rank())
                assert found != "haha1"
                rw.barrier()

        @pytest.mark.ranks(1, timeout=1)  # Less than it takes to start.
        def test_hang():
            time.sleep(600)
    """
    result = run(source, "-m", "ranks", "--word", "ha", ".")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(
        ["rank 1 of 2 failed:", "E *assert 'haha1' != 'haha1'", "*within 1 s.", "*in test_hang"]
    )


@pytest.mark.slow
def test_it_works_under_xdist(pytester):
    pytester.makepyfile(f"{HEADER}@pytest.mark.ranks(1, 2)\ndef test_it(): assert rw.all_reduce(1) + rw.rank() < 3")
    result = pytester.runpytest_subprocess("-n1")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["rank 1 of 2 failed:", "E *assert (2 + 1) < 3"])


def test_other_suites_load_no_torch(pytester):
    pytester.makepyfile("""
        import sys
        def test_it():
            assert "rankwise.testing.plugin" in sys.modules
            assert not {"torch", "numpy", "cloudpickle"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_forked_rank_keeps_a_fixtures_seed_and_can_use_threads(run):
    source = """
        import datetime, random

        @pytest.fixture
        def seeded():
            random.seed(3)
            threads = torch.get_num_threads()
            torch.set_num_threads(2)
            torch.ones(1_000_000).exp()
            torch.set_num_threads(threads)

        @pytest.mark.ranks(1, timeout=datetime.timedelta(seconds=20))
        def test_it(seeded):
            assert random.random() == random.Random(3).random()
            torch.set_num_threads(2)
            assert torch.zeros(1_000_000).exp().sum() == 1_000_000
    """
    run(source).assert_outcomes(passed=1)


def test_a_forked_rank_runs_no_finalizer_of_what_pytest_left(run, pytester):
    source = """
        import gc, weakref

        class Loop:
            def __init__(self):
                self.itself = self

        def record():
            with open("finalized", "a") as file:
                print(os.getpid(), file=file)

        @pytest.fixture
        def garbage():
            gc.disable()
            weakref.finalize(Loop(), record)
            yield
            gc.enable()
            gc.collect()

        @pytest.mark.ranks(2)
        def test_it(garbage):
            gc.collect()
    """
    run(source).assert_outcomes(passed=1)
    assert (pytester.path / "finalized").read_text() == f"{os.getpid()}\n"
