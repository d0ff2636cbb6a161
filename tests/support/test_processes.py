import signal

import psutil
import pytest

from support.processes import Jobs, eventually

both_ways = pytest.mark.parametrize("cold", [False, True], ids=["forked", "cold"])


@both_ways
def test_a_script_sees_what_python_would_give_it(jobs, cold):
    source = """
        import os, sys, __main__
        print(__name__, __main__.__file__, sys.argv[1:], os.getcwd(), sys.path[0])
        print(os.environ["COLOUR"], os.getsid(0) == os.getpid(), "rankwise" in sys.modules)
    """
    process = jobs.start(source, "-n", 3, env={"COLOUR": "red"}, cold=cold).wait()
    here = jobs.folder
    assert process.stdout == f"__main__ {here}/train.py ['-n', '3'] {here} {here}\nred True False\n"


@both_ways
@pytest.mark.parametrize(
    ("ending", "code", "stdout"),
    [
        ("pass", 0, "atexit\n"),
        ("sys.exit(7)", 7, "atexit\n"),
        ("1 / 0", 1, "hook\natexit\n"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "hook\natexit\n"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
)
def test_the_interpreter_really_exits(jobs, cold, ending, code, stdout):
    source = f"""
        import atexit, os, sys
        atexit.register(print, "atexit")
        sys.excepthook = lambda *_: print("hook")
        {ending}
    """
    process = jobs.start(source, cold=cold).wait()
    assert (process.returncode, process.stdout, process.stderr) == (code, stdout, "")


def test_forked_ranks_form_a_group_and_share_no_random_state(jobs):
    source = """
        import random, numpy, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank())
        dist.all_reduce(total)
        dist.destroy_process_group()
        print(int(total), random.random(), numpy.random.rand(), torch.rand((), dtype=float).item())
    """
    totals, *draws = zip(*(rank.stdout.split() for rank in jobs.run_ranks(source, 3)), strict=True)
    assert totals == ("3", "3", "3")
    assert [len(set(draw)) for draw in draws] == [3, 3, 3]


def test_closing_kills_what_a_dead_process_left(tmp_path, zygote):
    source = """
        import signal, subprocess
        pids = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]
        print(*pids, "started", flush=True)
        signal.pause()
    """
    jobs = Jobs(tmp_path, lambda: zygote)
    process = jobs.start(source).wait_for("started")
    children = [psutil.Process(int(pid)) for pid in process.stdout.split()[:2]]
    process.signal(signal.SIGTERM)
    assert process.wait().returncode == -signal.SIGTERM
    jobs.close()
    assert eventually(lambda: all(map(has_ended, children)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
