"""`rankwise run` on one host. The scripts leave torch unloaded where they can, as each rank is a cold process."""

import functools
import json
import re
import signal
import socket

import psutil
import pytest
from support import restarts
from support.probe import PROBE, check_job, noise

from rankwise.cli import main

SAY = "import json, os, signal, sys, time\nsay = lambda *told: os.write(1, json.dumps(told).encode() + b'\\n')\n"


@pytest.fixture
def run(jobs):
    return functools.partial(restarts.run, jobs)


def told(process):
    return sorted(map(json.loads, process.stdout.splitlines()))


@pytest.mark.slow
def test_its_ranks_form_a_job(jobs, run):
    process = run("-n", 2, jobs.script(PROBE))
    check_job(process, "torchrun", [socket.gethostname()] * 2)
    assert noise(process) == []


def test_the_default_without_accelerators_is_one_rank_and_m_runs_a_module(jobs, run):
    jobs.script(SAY + "say(__name__, os.environ['WORLD_SIZE'], sys.argv[1:])", "tool.py")
    assert told(run("-m", "tool", "-m", "x").wait()) == [["__main__", "1", ["-m", "x"]]]


def test_arguments_pass_through_as_they_are(jobs, run):
    odd = ["--", "-n", "3", "--help", "", "a b", "${local_rank}", "$$", "$HOME", "--nnodes=4", "--n", "--", "é", "@f"]
    script = jobs.script(SAY + "say(*sys.argv[1:])", "a $local_rank $$.py")
    process = run("--nprocs=2", "--", script, *odd).wait()
    assert told(process) == [odd, odd], process


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [("sys.exit(7)", 7, "exited with code 7"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL")],
)
def test_a_ranks_failure_ends_the_others_and_gives_the_exit_code(jobs, run, ending, code, message):
    process = run("-n", 2, jobs.script(SAY + f"{ending} if os.environ['RANK'] == '1' else time.sleep(600)")).wait()
    assert process.returncode == code
    assert re.fullmatch(rf"rankwise: rank 1 \(\S+, pid \d+\) {message}\.\n", process.stderr)


def test_signals_reach_every_rank_which_may_finish_in_its_own_time(jobs, run):
    source = """
numbers = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
say("up")
for _ in numbers:
    say(signal.Signals(signal.sigwait(numbers)).name)
"""
    process = run("-n", 2, jobs.script(SAY + source)).wait_for("up", count=2)
    for name in "SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP":
        process.signal(getattr(signal, name))
        process.wait_for(name, count=2)
    assert (process.wait().returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(("signals", "code"), [([signal.SIGTERM], 143), ([signal.SIGINT] * 2, 137)])
def test_sigterm_or_a_second_ctrl_c_leaves_no_rank(jobs, run, signals, code):
    source = "signal.signal(signal.SIGINT, lambda *_: say('alive')); say('alive'); time.sleep(600)"
    process = run("-n", 2, jobs.script(SAY + source)).wait_for("alive", count=2)
    children = psutil.Process(process.pid).children()
    for count, number in enumerate(signals, 1):
        process.wait_for("alive", count=2 * count).signal(number)
    assert process.wait().returncode == code
    assert (len(children), [each for each in children if each.is_running()]) == (3, [])  # One is the reaper.


def test_it_listens_on_loopback_only(jobs, run):
    process = run("-n", 2, jobs.script(SAY + "say('up'); time.sleep(600)")).wait_for("up", count=2)
    sockets = psutil.Process(process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_an_allocation_without_srun_gets_this_node_and_the_fix(jobs, run):
    env = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2, "WORLD_SIZE": 4}
    process = run("-n", 2, jobs.script(SAY + "say(os.environ['WORLD_SIZE'])"), env=env).wait()
    assert told(process) == [["2"], ["2"]]
    assert "put `srun` before the command" in process.stderr


def test_one_task_per_rank_is_refused(jobs):
    late = """
import os, time
from rankwise.rendezvous import roll_call
def loads(text, loads=roll_call.json.loads):  # Rank 0 must keep its store until rank 1 has read all.
    time.sleep(1.5 * (os.environ["RANK"] == "1" and "tickets" in str(text)))
    return loads(text)
roll_call.json.loads = loads
"""
    for process in jobs.run_ranks(late + restarts.COMMAND, 2, "run", jobs.script("print('ran')"), name="cli.py"):
        assert (process.returncode, process.stdout) == (1, "")
        assert "has started 2 processes on 1 node(s). `rankwise run` starts the ranks itself" in process.stderr


def test_a_missing_script(run):
    process = run("nowhere.py").wait()
    message = "rankwise: There is no script nowhere.py. Check the path, or use -m to run a module.\n"
    assert (process.returncode, process.stderr) == (1, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "name a script"),
        ("run --", "name a script"),
        ("run -n 0 a.py", "'0' is not a whole number"),
        ("run --stall-limit 5m a.py", "needs --restarts"),
        ("run --restarts 1 --stall-limit soon a.py", "a duration such as"),
        ("", "COMMAND"),
    ],
)
def test_bad_usage(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_exit_code_is_the_culprits_while_another_rank_is_busy(jobs, run):
    source = """
        import sys, time, rankwise as rw
        from unittest import mock
        mock.patch("rankwise.lifecycle.stop._HEAD_START", 100).start()  # On a busy machine, exiting takes seconds.
        rank = rw.init().rank
        sys.exit(3) if rank == 1 else time.sleep(600) if rank == 2 else rw.all_reduce(1)
    """
    process = run("-n", 3, jobs.script(source)).wait()
    assert process.returncode == 3, process
