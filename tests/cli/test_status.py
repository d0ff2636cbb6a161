"""`rankwise status` on one host. The faults that need several are in tests/cluster/test_status.py."""

import functools
import json
import os
import signal
import sys

import pytest
from monitor.matrix import at, script, thorough
from support.status import run_status, shown_with, status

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
def test_a_job_runs_and_has_finished(jobs, size):
    ranks = jobs.start_ranks(TRAIN, size, "--token=hunter2", env={"SECRET": "hunter2"})
    shown = shown_with(functools.partial(run_status, jobs), "at train.py:", "These facts are 0 s old")
    assert f"train.py, {size} rank{'s' * (size > 1)} on 1 node, running for " in shown
    facts = json.loads(status(jobs, "--json"))
    assert (facts["state"], facts["places"][0]["pid"] in [rank.pid for rank in ranks]) == ("running", True)
    (jobs.folder / "enough").touch()
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * size
    assert "finished after" in status(jobs, facts["job"]["id"])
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
    assert f"  {at(source, end)} in main" in rest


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
        ("train.py", "finished"),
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


def test_a_damaged_file_is_named(jobs):
    jobs.start(script("rw.init()")).wait()
    shown_with(functools.partial(run_status, jobs), "job ")
    (file,) = jobs.status_folder.glob("*/first.json")
    text = file.read_text()
    for damaged, words in [
        (text[:50], "is damaged"),
        ("[" * 10**6, "is damaged"),
        (text.replace('"places": [', '"places": [7, '), "is damaged"),
        (text.replace('"size": 1', '"size": 1, "nodes": 1}, "x": {"size": 1'), "is damaged"),
        (text.replace('"version": 1', '"version": 2'), "another release"),
    ]:
        file.write_text(damaged)
        command = run_status(jobs)
        assert (command.returncode, str(file) in command.stderr, words in command.stderr) == (1, True, True), command


def test_it_can_be_switched_off(jobs):
    assert [rank.returncode for rank in jobs.run_ranks(script("rw.init()"), 2, env={"RANKWISE_STATUS": 0})] == [0, 0]
    assert not jobs.status_folder.exists()


@pytest.mark.parametrize("fault", [thorough("no folder"), "full", "dead"])
def test_a_bad_folder_does_no_harm(jobs, fault):
    source = script("""
        from rankwise.monitor.status import folder
        def write(path, text, how):
            touch("tried")
            with open("/dev/full" if sys.argv[1] == "full" else "pipe", "w") as file:
                file.write("x")
        if sys.argv[1] != "no folder":
            patch(folder, "_write", write)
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
