"""`rankwise run --restarts` on one host. These ranks do not load torch, so they start at once."""

import contextlib
import json
import re
import signal

import psutil
import pytest
from support.processes import eventually
from support.restarts import causes, run

from rankwise.cli.restarts.verdict import Failure, Report, Tally, decide

HEAD = """
import os, signal, subprocess, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ.get("RANKWISE_RESTART_COUNT", 0))
def say(*words): os.write(1, f"{' '.join(map(str, words))}\\n".encode())
def meet():
    open(f"{attempt}-{rank}", "w").close()
    while not os.path.exists(f"{attempt}-{1 - rank}"): time.sleep(0.01)
"""


def start(jobs, source, *flags):
    return run(jobs, "-n", 2, *flags, jobs.script(HEAD + source))


def test_each_kind_of_failure_starts_all_ranks_again_and_the_others_get_no_signal_to_save_on(jobs):
    source = """
signal.signal(signal.SIGTERM, lambda *_: say("saving"))
meet()
if attempt < 3:
    [lambda: 1 / 0, lambda: sys.exit(7), lambda: os.kill(os.getpid(), 9)][attempt]() if rank else time.sleep(600)
say("done")
"""
    job = start(jobs, source, "--restarts", 3).wait()
    assert (job.returncode, job.stdout) == (0, "done\ndone\n"), job
    assert causes(job) == [
        "rank 1 raised ZeroDivisionError: division by zero",
        "rank 1 exited with code 7.",
        "rank 1 was killed by SIGKILL.",
    ]
    assert re.search(r"\d+% of \d+ s went into steps that were kept, in 4 attempt", job.stderr.splitlines()[-1])


def test_a_deterministic_bug_ends_the_job_after_n_more_attempts_and_its_traceback_comes_last(jobs):
    job = start(jobs, "meet()\nif rank: {}['planted']", "--restarts", 2).wait()
    assert (job.returncode, len(causes(job))) == (1, 3), job
    assert re.search(r"in <module>\n    if rank: {}\['planted'\]\n(.*\n)?KeyError: 'planted'\n$", job.stderr)


def test_it_gives_up_with_the_exit_code_of_the_rank(jobs):
    assert start(jobs, "sys.exit(7 * rank)", "--restarts", 0).wait().returncode == 7


def test_torchruns_own_restarts_are_off(jobs):
    script = jobs.script(HEAD + "say('up'); meet(); sys.exit(3)")
    job = run(jobs, "-n", 2, "--restarts", 0, script, env={"PET_MAX_RESTARTS": 2}).wait()
    assert (job.returncode, job.stdout) == (3, "up\nup\n"), job


def test_a_rank_that_has_raised_is_not_waited_for_while_its_threads_run(jobs):
    source = "import threading; threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0"
    job = start(jobs, source, "--restarts", 0).wait()
    assert (job.returncode, "ZeroDivisionError" in causes(job)[0]) == (1, True), job


def test_an_exception_that_is_only_shown_ends_nothing(jobs):
    source = "try: 1 / 0\nexcept Exception: sys.excepthook(*sys.exc_info())\ntime.sleep(1)"
    job = start(jobs, source, "--restarts", 1).wait()
    assert (job.returncode, causes(job)) == (0, []), job


def test_a_refusal_that_would_repeat_is_not_tried_again(jobs):
    job = start(jobs, "os.environ['WORLD_SIZE'] = 'two'; import rankwise; rankwise.rank()", "--restarts", 5).wait()
    assert (job.returncode, len(causes(job)), "the same error would come again" in job.stderr) == (1, 1, True), job


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_is_no_reason_to_start_again(jobs, number):
    job = start(jobs, "say('up'); time.sleep(600)", "--restarts", 5).wait_for("up", count=2)
    job.signal(number)
    assert (job.wait().returncode, job.stdout, len(causes(job))) == (128 + number, "up\nup\n", 1), job


def test_ranks_that_never_join_are_stuck_only_if_they_do_not_work(jobs):
    source = "end = time.time() + 7\nwhile attempt and time.time() < end: pass\ntime.sleep(600 * (not attempt))"
    job = start(jobs, source, "--restarts", 1, "--stall-limit", "5s").wait()
    assert (job.returncode, causes(job)) == (0, ["no rank has made progress for 5 s (--stall-limit)."]), job


@pytest.mark.parametrize("flags", [[], ["--restarts", 1]], ids=["plain", "restarts"])
def test_no_rank_or_worker_outlives_a_launcher_that_is_killed(jobs, flags):
    source = "signal.signal(signal.SIGUSR2, lambda *_: say('found'))\n"
    job = start(jobs, f"{source}worker = subprocess.Popen(['sleep', '600']); say('up'); worker.wait()", *flags)
    family = psutil.Process(job.wait_for("up", count=2).pid).children(recursive=True)
    job.signal(signal.SIGUSR2)  # The launcher passes it on once it has told the reaper of the rank.
    job.wait_for("found", count=2).signal(signal.SIGKILL)
    assert len(family) == 5  # One is the reaper.
    assert eventually(lambda: not any(map(is_alive, family)))


def test_the_workers_of_a_failed_attempt_are_gone_before_the_next(jobs):
    source = """
if attempt == 0:
    say(subprocess.Popen(['sleep', '600']).pid)
    meet()
    time.sleep(5)  # As long as an import of torch, so that the launcher has found this rank.
    sys.exit(1)
say("up")
time.sleep(600)
"""
    job = start(jobs, source, "--restarts", 1).wait_for("up")
    pids = [json.loads(line) for line in job.stdout.split()[:2]]
    assert eventually(lambda: not any(map(is_running, pids)), 5)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return is_alive(psutil.Process(pid))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_only_a_higher_step_gives_the_restarts_back():
    tally, actions = Tally(), []
    for step in -1, 100, 100, 200, 50, 200:
        verdict, tally = decide([Report([Failure(1, "crash", 0)], False, step)], tally, 2)
        actions.append(verdict.action)
    assert actions == ["restart"] * 5 + ["give up"]


def test_a_refusal_beside_a_fault_may_only_have_followed_it():
    refusal, fault = Failure(1, "refused", 1, "refusal"), Failure(9, "killed", 0)
    verdict, _ = decide([Report([refusal], False, -1), Report([fault], False, -1)], Tally(), 1)
    assert (verdict.action, verdict.cause) == ("restart", fault)
