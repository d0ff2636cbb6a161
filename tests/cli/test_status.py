"""`rankwise status` on one host. The faults that need several are in tests/cluster/test_status.py."""

import functools
import json
import os
import signal
import sys

import pytest
from monitor.matrix import at, script, thorough
from support.status import run_status, shown_with, status

RUN = "import sys; from rankwise.cli import main; sys.exit(main())"
TRAIN = script("""
    rw.init()
    password = "hunter" + "2"
    print("training", flush=True)
    while not rw.any_rank(os.path.exists("enough")):
        time.sleep(0.05)
""")


def test_without_a_job_it_says_so_and_loads_no_torch(jobs):
    source = "import sys; from rankwise.cli import main; print(main(['status']), 'torch' in sys.modules)"
    command = jobs.command([sys.executable, "-c", source]).wait()
    assert (command.stdout, f"There is no job in {jobs.status_folder}." in command.stderr) == ("1 False\n", True)


@pytest.mark.parametrize("size", [thorough(1), 2])
def test_a_job_runs_and_has_ended(jobs, size):
    ranks = jobs.start_ranks(TRAIN, size, "--token=hunter2", env={"SECRET": "hunter2"})
    shown = shown_with(functools.partial(run_status, jobs), "at train.py:", "These facts are 0 s old")
    assert f"train.py, {size} rank{'s' * (size > 1)} on 1 node, running for " in shown
    facts = json.loads(status(jobs, "--json"))
    assert (facts["state"], facts["places"][0]["pid"] in [rank.pid for rank in ranks]) == ("running", True)
    (jobs.folder / "enough").touch()
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * size
    assert "Its exit code is not known" in status(jobs, facts["job"]["id"])
    assert not any(b"hunter" in file.read_bytes() for file in jobs.status_folder.glob("*/*"))


@pytest.mark.parametrize(
    ("end", "words"), [thorough("1 / 0", "raised ZeroDivisionError"), ("sys.exit(3)", "has left the job")]
)
@pytest.mark.slow
def test_a_failed_job_shows_its_cause(jobs, end, words):
    source = script(f"""
        def main():
            rw.init()
            if rw.rank() == 1:
                {end}
            rw.barrier()
        main()
    """)
    ranks = jobs.run_ranks(source, 3)
    heading, cause, *rest = status(jobs).splitlines()
    assert ("failed after" in heading, f"pid {ranks[1].pid}) {words}" in cause) == (True, True), rest
    assert f"  {at(source, 'main()')} in <module>" in rest


@pytest.mark.slow
def test_of_several_jobs_the_one_that_runs_is_meant_and_else_they_are_listed(jobs):
    jobs.start(script("rw.init()"), env={"PBS_JOBID": "77.head"}).wait()
    for name in ("first.py", "second.py"):
        jobs.start(TRAIN, name=name).wait_for("training")
        shown = shown_with(functools.partial(run_status, jobs), name, "running")
        assert shown.startswith("job " if name == "first.py" else "There are 3 jobs")
    listed = json.loads(status(jobs, "--json"))["jobs"]
    assert [(each["script"], each["state"]) for each in listed] == [
        ("second.py", "running"),
        ("first.py", "running"),
        ("train.py", "ended"),
    ]
    assert "first.py" in status(jobs, listed[1]["id"])
    assert status(jobs, "77").startswith("job 77.head: train.py")
    unknown = run_status(jobs, "../\x1b[2J")
    assert (unknown.returncode, r"There is no job ../\x1b[2J in" in unknown.stderr) == (1, True), unknown


@pytest.mark.slow
def test_a_job_that_is_killed_as_a_whole_leaves_its_last_state(jobs):
    rank = jobs.start(script("rw.init()\nuntil('never')"))
    shown_with(functools.partial(run_status, jobs), "at train.py:")
    rank.signal(signal.SIGKILL)
    rank.wait()
    shown = status(jobs)
    assert ("went silent" in shown, "Last seen:" in shown, "at train.py:" in shown) == (True, True, True), shown


@pytest.mark.slow
def test_a_jobs_id_means_the_job_and_not_a_program_that_it_has_run(jobs):
    source = script("rw.init()\nos.system(f'{sys.executable} {sys.argv[1]}')\n1 / 0")
    jobs.start(source, jobs.script(script("rw.init()"), "evaluate.py"), env={"PBS_JOBID": "77"}).wait()
    assert status(jobs, "77").startswith("job 77: train.py, 1 rank on 1 node, failed")


def test_a_damaged_file_is_named(jobs):
    jobs.start(script("rw.init()")).wait()
    shown_with(functools.partial(run_status, jobs), "job ")
    (file,) = jobs.status_folder.glob("*/first.json")
    text = file.read_text()
    for damaged, words in [
        (text[:50], "is damaged"),
        ("[" * 10**6, "is damaged"),
        (text.replace('"places":[', '"places":[7,'), "is damaged"),
        (text.replace('"size":1', '"size":"1"'), "is damaged"),
        (text.replace('"version":2', '"version":3'), "another release"),
    ]:
        file.write_text(damaged)
        command = run_status(jobs)
        assert (command.returncode, str(file) in command.stderr, words in command.stderr) == (1, True, True), command


STOP = "with rw.StopSignal() as stop: signal.raise_signal(signal.SIGTERM); stop.requested()"
KILL = """import glob
while not glob.glob(os.environ["RANKWISE_STATUS_DIR"] + "/*/first.json"): time.sleep(0.02)
os.kill(os.getpid(), 9)"""
ENDS = {  # The program's last line, and the state without `rankwise run` and with it.
    "returns": ("", "ended", ("finished", 0)),
    "crashes after shutdown": ("rw.shutdown(); 1 / 0", "ended", ("failed", 1)),
    "exits with an error": ("sys.exit(3)", "ended", ("failed", 3)),
    "is stopped": (STOP, "stopped", ("stopped", 0)),
    "is killed": (KILL, "silent", ("failed", 137)),
}


@pytest.mark.slow
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("under_run", [False, True])
def test_it_claims_only_what_is_known_of_the_end(jobs, end, under_run):
    line, own_state, (state, code) = ENDS[end]
    path = jobs.script(script(f"rw.init()\n{line}"))
    (jobs.start(RUN, "run", path, name="cli.py") if under_run else jobs.start(path)).wait()
    facts = json.loads(status(jobs, "--json"))
    assert (facts["state"], facts["exit_code"]) == ((state, code) if under_run else (own_state, None))
    assert ("killed by SIGKILL" in facts["cause"]) == (under_run and end == "is killed")
    assert (facts["cause"] == "signal") == (end == "is stopped")


@pytest.mark.slow
def test_rankwise_run_shows_where_the_ranks_were_if_it_is_ended_during_a_stall(jobs):
    source = script("rw.init()\nuntil('never') if rw.rank() else rw.barrier()")
    job = jobs.start(RUN, "run", "-n", 2, jobs.script(source), name="cli.py")
    shown_with(functools.partial(run_status, jobs), "No progress for")
    job.signal(signal.SIGTERM)
    places = job.wait().stderr.partition("The job was ended during a stall.")[2]
    assert (job.returncode, f"waiting in barrier at {at(source, 'barrier')}" in places, "in until" in places) == (
        143,
        True,
        True,
    )


@pytest.mark.slow
def test_a_job_opens_a_file_there_once_a_second(jobs):
    source = script("""
        scale_times(0.1)
        opened = []
        def note(event, given):  # All of them go through os.open, which tells no mode.
            if event == "open" and given[1] is None and os.environ["RANKWISE_STATUS_DIR"] in str(given[0]):
                opened.append(given[0])
        sys.addaudithook(note)
        rw.init()
        time.sleep(1)
        before, start = len(opened), time.monotonic()
        time.sleep(3)
        print(len(opened) - before, time.monotonic() - start)
    """)
    count, seconds = map(float, jobs.start(source).wait().stdout.split())
    assert 0 < count <= seconds / 0.1 + 2


def test_a_folder_in_an_unknown_home_is_refused(jobs):
    env = {"RANKWISE_STATUS_DIR": "~nobody_here/a"}
    command, job = run_status(jobs, env=env), jobs.start(script("rw.init()"), env=env).wait()
    assert (command.returncode, "Traceback" in command.stderr) == (1, False)
    assert all("RANKWISE_STATUS_DIR='~nobody_here/a' cannot be used" in each.stderr for each in (command, job))


def test_it_can_be_switched_off(jobs):
    assert [rank.returncode for rank in jobs.run_ranks(script("rw.init()"), 2, env={"RANKWISE_STATUS": 0})] == [0, 0]
    assert not jobs.status_folder.exists()


@pytest.mark.parametrize("fault", [thorough("no folder"), "full", "dead"])
def test_a_bad_folder_does_no_harm(jobs, fault):
    source = script("""
        from rankwise.monitor import status_files
        def write(path, text, how):
            touch("tried")
            with open("/dev/full" if sys.argv[1] == "full" else "pipe", "w") as file:
                file.write("x")
        if sys.argv[1] != "no folder":
            patch(status_files, "_write", write)
        rw.init()
        sys.argv[1] == "no folder" or until("tried")
        print(rw.all_reduce(1))
    """)
    os.mkfifo(jobs.folder / "pipe")  # Opening it never returns.
    env = {"RANKWISE_STATUS_DIR": "/proc/none"} if fault == "no folder" else {}
    for rank in jobs.run_ranks(source, 2, fault, env=env):
        assert (rank.returncode, rank.stdout, rank.stderr) == (0, "2\n", ""), rank


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "has_stack"),
    [
        ("rw.TrainLoader(Data(), 1, num_workers=1, multiprocessing_context='spawn')", True),
        ("torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context='fork')", True),
        thorough("torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context='spawn')", False),
    ],
)
def test_the_worker_that_a_rank_waits_for_is_shown(jobs, loader, has_stack):
    source = script(f"""
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                until("go")
                return index
        if __name__ == "__main__":
            rw.init()
            print(len(list({loader})))
    """)
    rank = jobs.start(source)
    stack = f"{at(source, 'until(')} in __getitem__" if has_stack else "no stack"
    shown_with(functools.partial(run_status, jobs), "waiting for its DataLoader", "worker 0 (pid ", stack)
    (jobs.folder / "go").touch()
    assert (rank.wait().returncode, rank.stdout, rank.stderr) == (0, "2\n", ""), rank
