"""`rw.breakpoint`, with commands through a pipe or a terminal."""

import os
import sys
import time

import pytest
from monitor.matrix import at, script

import rankwise as rw

pytestmark = pytest.mark.slow
SOURCE = script("""
    from rankwise.compat import setup_for_distributed
    rw.init(stall_warning=2, timeout=float(sys.argv[1]))
    setup_for_distributed(rw.is_main())
    own = 100 + rw.rank()
    rw.breakpoint(1)
    own += 1000
    total = torch.tensor(own)
    dist.all_reduce(total)
    rw.print("sum", total.item(), rw.all_reduce(1))
""")


@pytest.fixture
def terminal():
    """Its path, and a function that types."""
    keyboard, terminal = os.openpty()
    yield os.ttyname(terminal), lambda text: os.write(keyboard, text.encode())
    os.close(keyboard)
    os.close(terminal)


@pytest.fixture
def debug(jobs, terminal):
    """Starts two ranks that read the terminal, and gives them with the function that types."""
    path, type_in = terminal

    def start(source=SOURCE):
        source = source.replace("rw.init(", f"os.dup2(os.open({path!r}, os.O_RDONLY | os.O_NOCTTY), 0); rw.init(")
        return *jobs.start_ranks(source, 2, 600), type_in

    return start


def test_under_rankwise_run_the_others_wait_with_no_report_and_no_timeout(jobs, terminal):
    path, type_in = terminal
    run = [sys.executable, "-m", "rankwise", "run", "-n", 2, jobs.script(SOURCE), 8]
    job = jobs.command(["sh", "-c", f'exec "$@" <{path}', "sh", *run])
    job.wait_for("(Pdb, rank 1)", 120)
    after_adding = at(SOURCE, "total =").partition(":")[2]  # Since Python 3.13, pdb stops a line earlier.
    type_in(f"p own\nprint('typed', own)\nuntil {after_adding}\n")
    job.wait_for("(Pdb, rank 1)", count=4)
    time.sleep(10)  # Past the timeout.
    type_in("own = 0\ncontinue\n")
    assert (job.wait().returncode, job.stderr) == (0, ""), job
    assert ("101\n" in job.stdout, "typed 101" in job.stdout, "sum 1100 2" in job.stdout) == (True, True, True), job


def test_one_can_step_over_a_collective(debug):
    first, second, type_in = debug()
    type_in("next\n" * 4 + "p int(total)\ncontinue\n")
    assert (first.wait(120).returncode, second.wait().returncode) == (0, 0), (first, second)
    assert "2201\n" in second.stdout


def test_one_can_step_over_the_next_breakpoint(debug):
    first, second, type_in = debug(SOURCE.replace("rw.breakpoint(1)", "for _ in range(20): rw.breakpoint(1)"))
    type_in("next\n" * 19 + "continue\n" * 20)
    assert [(rank.wait(120).returncode, rank.stderr) for rank in (first, second)] == [(0, "")] * 2, (first, second)
    assert first.stdout == "sum 2201 2\n"


def test_on_nccl_one_can_look_at_the_result_of_a_collective(gpu):
    source = script("""
        read, write = os.pipe()
        os.write(write, b"next\\nnext\\nnext\\np x.item()\\ncontinue\\n")
        os.dup2(read, 0)
        x = torch.ones(1, device=rw.init().device)
        rw.breakpoint(1)
        dist.all_reduce(x)
        pass
        pass
        pass
    """)
    assert "2.0\n" in gpu.output_of(source, 2)[1]


def test_quitting_ends_the_others(jobs):
    source = script("""
        read, write = os.pipe()
        os.write(write, b"quit\\n")
        os.dup2(read, 0)
        rw.init()
        rw.breakpoint(1)
        until("never")
    """)
    first, second = jobs.run_ranks(source, 2)
    assert ("PeerError: rank 1 has quit the debugger." in first.stderr, "BdbQuit" in second.stderr) == (True, True)


@pytest.mark.parametrize("env", [{}, {"PYTHONBREAKPOINT": 0}])
def test_a_job_with_no_input_goes_on(jobs, env):
    first, second = jobs.run_ranks(SOURCE, 2, 600, env=env)
    assert (first.returncode, second.returncode, first.stdout) == (0, 0, "sum 2201 2\n"), (first, second)
    assert ("has no more input" in second.stderr) == (not env)


def test_a_plain_breakpoint_is_reported_once(debug):
    source = SOURCE.replace("rw.breakpoint(1)", "rw.rank() == 1 and breakpoint()")
    first, second, type_in = debug(source)
    first.wait_for("which is in the debugger at\n  train.py:", 120)
    time.sleep(5)  # The wait doubles.
    type_in("continue\n")
    assert (first.wait().returncode, second.wait().returncode) == (0, 0), (first, second)
    reports = first.stderr + second.stderr
    assert (reports.count("debugger"), reports.count("waited")) == (1, 1), reports
    assert f"at {at(source, 'dist.all_reduce')} for rank 1" in reports


@pytest.mark.ranks(2)
def test_the_rank_must_exist_and_be_the_same():
    with pytest.raises(ValueError, match="no rank 2 in a job of 2"):
        rw.breakpoint(2)
    with pytest.raises(rw.MismatchError, match=r"breakpoint\(1\)"):
        rw.breakpoint(rw.rank())
    assert "breakpoint" not in rw.__all__
