"""A directory has one writer."""

import json
import os
import shutil
import signal
import time

import pytest
from monitor.matrix import script
from support.processes import eventually

import rankwise as rw

pytestmark = pytest.mark.slow

WRITER = script("""
    import pathlib, socket
    from rankwise.checkpoints import dcp, lease
    name, lease.SECONDS_TO_RENEW, lease.SECONDS_TO_EXPIRE = sys.argv[1], 0.05, float(os.environ.get("EXPIRY", 900))
    if "HOST" in os.environ:
        socket.gethostname = lambda: os.environ["HOST"]
    rw.init()

    def wait(event):
        print(event, flush=True)
        while not os.path.exists(f"{name}-{event}"):
            time.sleep(0.01)

    def slowly(function):
        return lambda *arguments: (function(*arguments), wait("written"))[0]

    with rw.Checkpoints(os.environ.get("RUN", "run"), {"by": (by := {"name": name})}, keep=1) as checkpoints:
        checkpoints.restore()
        by["name"], save = name, lambda step: (checkpoints.save(step), checkpoints.wait())
        exec(sys.argv[2])
""")


def owner(jobs, then="", **env):
    return jobs.start(WRITER, "owner", f"save(1); wait('saved'); {then}", env=env).wait_for("saved")


def steps_in(folder):
    return {int(path.name[5:13]): rw.load_checkpoint(path)["by"]["name"] for path in folder.glob("step-*")}


def go_on(jobs, process, event="saved"):
    (jobs.folder / f"owner-{event}").touch()
    return process.wait()


@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_a_second_job_is_refused_on_every_rank_until_the_first_has_ended(jobs, host):
    first = owner(jobs, "save(3)", SLURM_JOB_ID=71, HOST=host)
    for rank in jobs.run_ranks(WRITER, 2, "second", "save(2)", env={"SLURM_JOB_ID": 72, "SLURM_RESTART_COUNT": 1}):
        assert f"in use by another job (pid {first.pid} on " in rank.stderr.splitlines()[-1], rank
        assert "Slurm job 71" in rank.stderr
    assert (go_on(jobs, first).returncode, steps_in(jobs.folder / "run")) == (0, {3: "owner"})
    assert jobs.start(WRITER, "second", "save(4)").wait().returncode == 0
    assert os.listdir(jobs.folder / "run") == ["step-00000004"]


@pytest.mark.parametrize("times", [0, 2**32])
def test_the_files_times_do_not_count(jobs, times):
    first = owner(jobs, HOST="elsewhere")
    second = jobs.start(WRITER, "second", "save(2)")
    while second.returncode is None:
        os.utime(jobs.folder / "run/.rankwise-lease-1", (times, times))
        time.sleep(0.001)
    assert (first.returncode, "in use by another job" in second.stderr) == (None, True), second


def test_a_process_that_is_gone_on_this_host_is_not_waited_for(jobs):
    first = owner(jobs)
    first.signal(signal.SIGKILL)  # Nothing has reaped it when the second starts.
    assert jobs.start(WRITER, "second", "save(2)").wait().returncode == 0


def test_a_copy_of_a_live_jobs_directory_is_not_waited_for(jobs):
    owner(jobs)
    shutil.copytree(jobs.folder / "run", jobs.folder / "copy")
    assert jobs.start(WRITER, "second", "save(2)", env={"RUN": "copy"}).wait().returncode == 0


@pytest.mark.parametrize("variable", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_later_attempt_takes_over_at_once_and_the_earlier_one_stops(jobs, variable):
    first = owner(jobs, "save(3)", SLURM_JOB_ID=71, HOST="elsewhere")
    assert jobs.start(WRITER, "second", "save(2)", env={"SLURM_JOB_ID": 71, variable: 1}).wait().returncode == 0
    assert "another job's work" in go_on(jobs, first).stderr
    assert steps_in(jobs.folder / "run") == {2: "second"}


def test_a_lease_that_does_not_change_is_taken_over_after_a_wait_that_begins_at_the_restore(jobs):
    owner(jobs, HOST="elsewhere").kill_all()
    source = "lease.Deadline = lambda left, of=lease.Deadline: print(left) or of(left); time.sleep(1); save(2)"
    start, second = time.monotonic(), jobs.start(WRITER, "second", source, env={"EXPIRY": 3}).wait()
    assert (second.returncode, os.listdir(jobs.folder / "run")) == (0, ["step-00000002"]), second
    assert (float(second.stdout) <= 2, time.monotonic() - start >= 3) == (True, True)


@pytest.mark.parametrize("second_ends", [True, False])
def test_an_owner_that_was_suspended_in_a_write_commits_and_prunes_nothing(jobs, second_ends):
    first = owner(jobs, "dcp.write_metadata = slowly(dcp.write_metadata); save(5)")
    (jobs.folder / "owner-saved").touch()
    first.wait_for("written").signal(signal.SIGSTOP)
    second = jobs.start(WRITER, "second", "save(5); wait('saved')", env={"EXPIRY": 0.5}).wait_for("saved")
    if second_ends:
        (jobs.folder / "second-saved").touch()
        second.wait()
    first.signal(signal.SIGCONT)
    assert (go_on(jobs, first, "written").returncode, "Another job" in first.stderr) == (1, True), first
    assert steps_in(jobs.folder / "run") == {5: "second"}


@pytest.mark.parametrize("fault", ["os.unlink(path)", "os.truncate(path, 3)", "os.unlink(path); os.mkdir(path)"])
def test_a_lease_that_cannot_be_renewed_does_not_stop_its_owner(jobs, fault):
    source = f"""
save(1)
path, write = "run/.rankwise-lease-1", dcp.write_part
def harm(*arguments):
    {fault}
    time.sleep(0.2)
    dcp.write_part = write
    return write(*arguments)
dcp.write_part = harm
save(2), save(3)
"""
    job = jobs.start(WRITER, "owner", source).wait()
    assert (job.returncode, job.stderr, steps_in(jobs.folder / "run")) == (0, "", {3: "owner"})


def test_a_forked_child_leaves_the_lease_to_its_parent(jobs):
    first = jobs.start(WRITER, "owner", "save(1); os.wait() if os.fork() else sys.exit(); wait('saved')").wait_for(
        "saved"
    )
    assert json.loads((jobs.folder / "run/.rankwise-lease-1").read_text())["pid"] == first.pid


RIVAL = script("""
    import pathlib
    from rankwise.checkpoints import lease
    from unittest import mock
    mock.patch.object(lease, "SECONDS_TO_RENEW", 0.02).start()
    own, rounds, is_atomic = int(sys.argv[1]), int(sys.argv[2]), eval(sys.argv[3])
    rw.init()
    if not is_atomic:  # As on a mount of a bucket.
        open_file, make_folder = pathlib.Path.open, pathlib.Path.mkdir
        pathlib.Path.open = lambda path, mode="r", *rest, **more: open_file(path, mode.replace("x", "w"), *rest, **more)
        pathlib.Path.mkdir = lambda path, **options: make_folder(path, parents=True, exist_ok=True)
        lease.Lease.is_held = lambda self: True  # Each sees only its own lease, and no folder of the other.
        os.path.lexists = lambda path: False

    def meet(name):
        pathlib.Path(f"{name}-{own}").touch()
        while not os.path.exists(f"{name}-{3 - own}"):
            time.sleep(0.0002)

    values = {name: torch.full([9000], float(own)) for name in "abcd"}
    for number in range(rounds):
        with rw.Checkpoints(f"run-{number}", {"values": values}, keep=1) as checkpoints:
            checkpoints.restore()
            rw.run_on_main(meet, f"start-{number}")
            try:
                checkpoints.save(1)
                checkpoints.wait()
                rw.print(number)
            except (rw.RankwiseError, OSError) as error:
                assert "in use by another job" in str(error) or not is_atomic
            rw.run_on_main(meet, f"end-{number}")
""")


@pytest.mark.parametrize("is_atomic", [True, False])
@pytest.mark.parametrize("rounds", [15, pytest.param(200, marks=pytest.mark.thorough)])
def test_of_two_live_jobs_that_save_at_once_one_wins_and_no_mixed_step_verifies(jobs, rounds, is_atomic):
    rivals = {own: jobs.start_ranks(RIVAL, 2, own, rounds, is_atomic) for own in (1, 2)}
    assert eventually(lambda: any(rank.returncode is not None for rank in rivals[1] + rivals[2]), 600)
    eventually(lambda: all(rank.returncode is not None for rank in rivals[1] + rivals[2]))
    assert [rank.returncode for rank in rivals[1] + rivals[2]] == [0] * 4, rivals
    for number in range(rounds):
        winners = [own for own, (main, _) in rivals.items() if str(number) in main.stdout.split()]
        found = []
        for folder in jobs.folder.glob(f"run-{number}/step-*"):
            try:
                found.append(
                    {value for each in rw.load_checkpoint(folder)["values"].values() for value in each.tolist()}
                )
            except rw.RankwiseError:
                assert not is_atomic
        assert all(len(values) == 1 for values in found)
        assert not is_atomic or (len(winners), found) == (1, [set(winners)])
