"""The folders of a directory: which count, which are deleted, and what a failure leaves."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
from monitor.matrix import script
from support.processes import eventually

import rankwise as rw
from rankwise.checkpoints import dcp, directory, folders

pytestmark = pytest.mark.slow


def filled(folder, *steps, **options):
    values = {"x": torch.zeros(5000), "y": torch.zeros(5000)}
    checkpoints = rw.Checkpoints(folder, {"values": values}, **options)
    for step in steps:
        for tensor in values.values():
            tensor.fill_(step)
        checkpoints.save(step)
    checkpoints.wait()
    return checkpoints, values


def names_in(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith(".rankwise-lease"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.ranks(1, 2)
def test_the_last_steps_are_kept_and_any_can_be_restored(tmp_path, background):
    checkpoints, values = filled(tmp_path, 0, 5, 20, 100, background=background)
    assert (checkpoints.steps, names_in(tmp_path)) == ([5, 20, 100], [f"step-{step:08}" for step in (5, 20, 100)])
    assert (checkpoints.restore(5), values["x"][0].item(), checkpoints.restore(), values["y"][0]) == (5, 5, 100, 100)
    with pytest.raises(FileNotFoundError, match="no checkpoint of step 0"):
        checkpoints.restore(0)
    with pytest.raises(IsADirectoryError, match=r"such as .*step-00000100"):
        rw.load_checkpoint(tmp_path)
    assert filled(tmp_path / "all", *range(5), keep=None)[0].steps == [0, 1, 2, 3, 4]


def test_a_process_that_has_not_joined_a_job_can_save_and_restore(tmp_path):
    filled(tmp_path, 7)
    checkpoints, values = filled(tmp_path)
    assert (checkpoints.restore(), values["x"][0]) == (7, 7)
    assert not torch.distributed.is_initialized()


@pytest.mark.ranks(2)
def test_save_returns_before_the_write_and_later_changes_do_not_reach_it(tmp_path, monkeypatch):
    may_write, write_part = threading.Event(), dcp.write_part
    monkeypatch.setattr(dcp, "write_part", lambda *arguments: may_write.wait() and write_part(*arguments))
    values = {"x": torch.ones(9), "y": torch.ones(9), "list": [1], "array": torch.ones(9).numpy()}
    with rw.Checkpoints(tmp_path, {"values": values}) as checkpoints:
        checkpoints.save(1)
        for value in values.values():
            value[0] = 2
        assert rw.all_reduce(1) == 2
        may_write.set()
    assert [value[0] for value in rw.load_checkpoint(tmp_path / "step-00000001")["values"].values()] == [1] * 4


@pytest.mark.ranks(1)
def test_nothing_of_the_users_is_deleted(tmp_path):
    run = tmp_path / "run"
    filled(tmp_path / "other", 1)
    checkpoints, _ = filled(run, 2, keep=1)
    (run / "step-00000001").symlink_to(tmp_path / "other" / "step-00000001")
    (run / "step-0").mkdir()
    theirs = [run / "notes", run / "step-00000002" / "scores.json", run / "step-0" / "__0_0.distcp"]
    for path in theirs:
        path.touch()
    checkpoints.save(3)
    assert (checkpoints.steps, names_in(run / "step-00000002")) == ([1, 3], ["scores.json"])
    assert all(path.exists() for path in theirs)


@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.ranks(2)
def test_saving_a_step_again_replaces_it(tmp_path, monkeypatch, can_rename):
    def refuse(*paths, **options):
        raise OSError(38, "Function not implemented")

    for name in () if can_rename else ("os.rename", "os.replace", "pathlib.Path.rename"):
        monkeypatch.setattr(name, refuse)
    checkpoints, values = filled(tmp_path, 4)
    for value in (1, 2):
        values["x"].fill_(value)
        checkpoints.save(4)
    assert (checkpoints.restore(), values["x"][0]) == (4, 2)
    assert names_in(tmp_path) == ["step-00000004" + ("" if can_rename else ".again-2")]


@pytest.mark.ranks(2)
def test_a_mount_that_cannot_delete_keeps_every_step_and_names_the_cause(tmp_path, monkeypatch, capfd):
    def refuse(*paths, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for name in ("unlink", "rmdir", "rename"):
        monkeypatch.setattr(Path, name, refuse)
    checkpoints, values = filled(tmp_path, 1, 2, keep=1)
    assert (checkpoints.restore(), values["x"][0], checkpoints.steps) == (2, 2, [1, 2])
    assert not rw.is_main() or "--allow-delete" in capfd.readouterr().err  # The ranks share what is captured.


@pytest.mark.ranks(1)
def test_a_mount_that_remembers_an_old_state_of_a_folder_loses_no_step(tmp_path, monkeypatch):
    def open_file(path, *arguments, real=Path.open, **options):
        return real(path.with_name("missing") if path == manifest else path, *arguments, **options)

    filled(tmp_path, 1, 2)
    manifest = tmp_path / "step-00000002" / "rankwise.json"
    manifest.with_name("rankwise.unfinished").touch()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        patch.setattr(os.path, "exists", lambda path, real=os.path.exists: path != manifest and real(path))
        checkpoints, _ = filled(tmp_path)
        with pytest.warns(UserWarning, match="step 2 is skipped"):
            checkpoints.restore()
        checkpoints.save(3)
    assert rw.load_checkpoint(tmp_path / "set-aside-1" / "step-00000002")["values"]["x"][0] == 2


DAMAGES = {
    "a bit of rank 1's part": ("__1_0.distcp", flip_a_bit),
    "a bit of the metadata": (".metadata", flip_a_bit),
    "a short part": ("__0_0.distcp", lambda path: os.truncate(path, 100)),
    "a missing part": ("__1_0.distcp", os.unlink),
    "a short manifest": ("rankwise.json", lambda path: os.truncate(path, 40)),
    "a missing manifest": ("rankwise.json", os.unlink),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.ranks(2)
def test_a_damaged_step_is_skipped_and_never_counts(tmp_path, damage):
    name, harm = DAMAGES[damage]
    checkpoints, values = filled(tmp_path, 1, 3, keep=2)
    rw.run_on_main(harm, tmp_path / "step-00000003" / name)
    with pytest.warns(UserWarning, match=f"step 3 is skipped: .*step-00000003/{name} .*Step 1 is restored"):
        assert (checkpoints.restore(), values["x"][0]) == (1, 1)
    for attempt in (lambda: checkpoints.restore(3), lambda: rw.load_checkpoint(tmp_path / "step-00000003")):
        with pytest.raises(rw.RankwiseError, match=name):
            attempt()
    checkpoints.save(4)
    assert checkpoints.steps == [1, 4]
    rw.run_on_main(lambda: harm(tmp_path / "step-00000004" / name) or shutil.rmtree(tmp_path / "step-00000001"))
    with pytest.raises(rw.RankwiseError, match=f"(?s)No checkpoint in .* can be restored:.*{name}"):
        checkpoints.restore()


@pytest.mark.ranks(1)
def test_a_step_that_was_found_damaged_does_not_count_until_it_is_repaired(tmp_path):
    checkpoints, _ = filled(tmp_path, 1, 3, keep=2)
    flip_a_bit(part := tmp_path / "step-00000003" / "__0_0.distcp")
    with pytest.warns(UserWarning, match="step 3 is skipped"):
        checkpoints.restore()
    assert checkpoints.steps == [1]
    flip_a_bit(part)
    assert (checkpoints.restore(3), checkpoints.steps) == (3, [1, 3])


@pytest.mark.ranks(1)
def test_a_first_write_that_was_cut_short_is_no_checkpoint(tmp_path):
    (tmp_path / folders.begin(tmp_path, 9, ()).name / "__0_0.distcp").touch()
    assert filled(tmp_path)[0].restore() == 0
    filled(tmp_path, 1)
    assert names_in(tmp_path) == ["step-00000001"]


@pytest.mark.ranks(1)
def test_a_newer_format_is_not_skipped(tmp_path):
    checkpoints, _ = filled(tmp_path, 1, 2)
    (tmp_path / "step-00000002" / "rankwise.json").write_text('{"rankwise_checkpoints": 3}')
    with pytest.raises(rw.RankwiseError, match="Upgrade rankwise"):
        checkpoints.restore()


@pytest.mark.ranks(3)
def test_a_directory_that_a_rank_does_not_see_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "_SECONDS_TO_APPEAR", 0.1)  # On a local disk the file is there at once, or never.
    with pytest.raises(rw.RankwiseError, match=r"share the directory.\n +rank 2 \(.*\) +cannot see in .*local"):
        rw.Checkpoints(tmp_path / ("local" if rw.rank() == 2 else "shared"), {}).__enter__()
    rw.barrier()
    assert names_in(tmp_path / "shared") == []


@pytest.mark.parametrize("when", ["save", "wait", "exit", "exit with an error"])
@pytest.mark.ranks(2)
def test_a_write_that_fails_on_one_rank_raises_on_all(tmp_path, when):
    checkpoints, _ = filled(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (25_000, limits[1]) if rw.rank() else limits)
    expected = (KeyError, "ours") if when == "exit with an error" else (OSError if rw.rank() else rw.PeerError, "large")
    with pytest.raises(expected[0], match=expected[1]), checkpoints:  # noqa: PT012
        checkpoints.save(2)
        {"save": lambda: checkpoints.save(3), "wait": checkpoints.wait, "exit": lambda: None}.get(
            when, lambda: {}["ours"]
        )()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rw.barrier()
    assert names_in(tmp_path) == ["step-00000001"]
    rw.barrier()
    checkpoints.save(4)
    assert checkpoints.steps == [1, 4]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.ranks(2)
def test_wherever_the_disk_fills_up_one_whole_step_is_restored(small_disk):
    checkpoints, values = filled(small_disk / "run", 0, keep=1)
    outcomes = []

    def leave_room(pages):
        (small_disk / "ballast").write_bytes(b"")
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 4096 * pages))

    for pages in range(1, 30):
        rw.run_on_main(leave_room, pages - 1)
        for tensor in values.values():
            tensor.fill_(pages)
        try:
            checkpoints.save(pages)
            outcomes.append(pages)
        except (OSError, rw.PeerError) as error:
            assert "No space left" in str(error)  # noqa: PT017
        step = checkpoints.restore()
        assert (step, {*values["x"].tolist(), *values["y"].tolist()}) == (max(outcomes, default=0), {step})
    assert 0 < len(outcomes) < 20


def test_a_slow_disk_is_not_taken_for_a_stall(jobs):
    source = script("""
        from rankwise.checkpoints import dcp, reader
        rw.Checkpoints, dcp.torchs_metadata()  # A slow import would be reported.
        rw.init(stall_warning=3, timeout=6)
        write_part, verify = dcp.write_part, reader.Reader.verify
        dcp.write_part = lambda *arguments: time.sleep(7 * rw.rank()) or write_part(*arguments)
        reader.Reader.verify = lambda *arguments: time.sleep(7 * rw.rank()) or verify(*arguments)
        with rw.Checkpoints("run", {}) as checkpoints:
            checkpoints.save(1)
            print(checkpoints.restore())
    """)
    assert [(rank.returncode, rank.stdout, rank.stderr) for rank in jobs.run_ranks(source, 2)] == [(0, "1\n", "")] * 2


@pytest.mark.parametrize("end", ["", "rw.shutdown()"])
def test_a_program_that_ends_without_waiting_still_writes(jobs, end):
    source = script(f"""
        from rankwise.checkpoints import folders
        rw.init()
        begin = folders.begin
        folders.begin = lambda *arguments: time.sleep(1) or begin(*arguments)
        rw.Checkpoints("run", {{"d": {{"x": 1}}}}).__enter__().save(1)
        {end}
    """)
    assert [(rank.returncode, rank.stderr) for rank in jobs.run_ranks(source, 2)] == [(0, "")] * 2
    assert rw.load_checkpoint(jobs.folder / "run" / "step-00000001") == {"d": {"x": 1}}


@pytest.mark.parametrize("block", ["checkpoints.save(1)", "interrupted()"])
def test_a_last_write_that_fails_is_no_exit_code_of_0(jobs, block):
    source = script(f"""
        import contextlib, resource
        rw.init()
        checkpoints = rw.Checkpoints("run", {{"d": {{"x": torch.ones(99_999)}}}})
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

        def interrupted():
            with contextlib.suppress(KeyboardInterrupt), checkpoints:
                checkpoints.save(1)
                raise KeyboardInterrupt

        {block}
    """)
    assert [(rank.returncode, "File too large" in rank.stderr) for rank in jobs.run_ranks(source, 2)] == [(1, True)] * 2


@pytest.mark.ranks(1)
def test_a_write_that_fails_in_the_background_is_logged_at_once(tmp_path, capfd):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(OSError, match="too large"), rw.Checkpoints(tmp_path, {"d": {"x": torch.ones(99_999)}}) as steps:  # noqa: PT012
        steps.save(1)
        assert eventually(lambda: "the last checkpoint was not written" in capfd.readouterr().err)


KILLED = script("""
    import random, threading, warnings
    warnings.simplefilter("ignore")
    rw.init()
    values = {name: torch.zeros(20_000) for name in "abcdef"}
    own = {"value": 0}
    checkpoints = rw.Checkpoints("run", {"values": values}, per_rank={"own": own}, keep=1)
    step = checkpoints.restore()
    print(step, *{own["value"], *torch.cat(list(values.values())).int().tolist()}, flush=True)
    chance = random.Random(sys.argv[1])
    victim, lines_left = chance.choice([0, 0, 1, 2]), chance.randrange(int(sys.argv[2]))

    def count_down(frame, event, argument):
        global lines_left
        if not frame.f_code.co_filename.endswith(("folders.py", "files.py", "directory.py", "dcp.py")):
            return None
        lines_left -= 1
        if lines_left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return count_down

    if rw.rank() == victim:
        threading.settrace(count_down)
    while True:
        own["value"] += 1
        for tensor in values.values():
            tensor.fill_(own["value"])
        checkpoints.save(own["value"] // 2)  # So each step is saved twice.
        checkpoints.wait()
        print(own["value"], flush=True)
""")


@pytest.mark.parametrize("kills", [2, pytest.param(int(os.environ.get("KILLS", 10)), marks=pytest.mark.thorough)])
def test_whenever_a_rank_is_killed_in_a_save_one_whole_step_is_restored(jobs, kills):
    """KILLS=100 runs more. The victim dies after a random number of the writer's lines, and the others soon after."""
    last_saved, values = 0, []
    for trial in range(kills + 1):
        ranks = jobs.start_ranks(KILLED, 3, trial, 1500)
        assert eventually(lambda: any(rank.returncode is not None for rank in ranks), 120), ranks  # noqa: B023
        assert -signal.SIGKILL in [rank.returncode for rank in ranks], ranks
        time.sleep(random.Random(trial).choice([0, 0.1]))
        for rank in ranks:
            rank.kill_all()
        (restored,) = {rank.stdout.partition("\n")[0] for rank in ranks}
        step, value = map(int, restored.split())
        assert (step, value - last_saved) in [(value // 2, 0), (value // 2, 1)], ranks
        last_saved = max(int(rank.stdout.split()[-1]) for rank in ranks)
        values.append(value)
    assert len(set(values)) >= min(3, kills)
