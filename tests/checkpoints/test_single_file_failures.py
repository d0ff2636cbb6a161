import collections
import errno
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import traceback

import numpy as np
import psutil
import pytest
import torch
from support.processes import eventually

import rankwise as rw
from rankwise import seeds
from rankwise.checkpoints import pickles
from rankwise.comm.transport import Peers
from rankwise.compat import detr


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


def assert_nothing_is_lost(path):
    assert rw.load_checkpoint(path) == "earlier"
    assert os.listdir(path.parent) == [path.name]
    rw.barrier()


def without_memory():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.ranks(1, 2)
def test_what_could_not_be_loaded_is_refused_by_path(path):
    rw.save_checkpoint("earlier", path)
    for value, message in [
        (threading.Lock(), r"cannot be saved \(TypeError: cannot pickle"),
        (lambda: 0, "cannot be saved"),
        (np.float64(1), r"holds numpy\S+scalar, which torch.load\(weights_only=True\) refuses"),
        (collections.defaultdict(int), "holds collections.defaultdict"),
        (path, r"holds pathlib\S+Path"),
        (2**3000, "holds a value"),
        (without_memory(), "cannot be saved"),
    ]:
        with pytest.raises(TypeError if rw.is_main() else rw.PeerError, match=rf'state\["extra"\]\[1\] {message}'):
            rw.save_checkpoint({"step": 1, "extra": [0, value]}, path)
        if message.startswith("holds"):
            kept = path.with_name("last.pt.refused")
            assert rw.load_checkpoint(kept, weights_only=False) == {"step": 1, "extra": [0, value]}
            rw.run_on_main(kept.unlink)
        assert_nothing_is_lost(path)


@pytest.mark.ranks(1)
def test_a_file_without_checksums_loads(path):
    torch.serialization.set_crc32_options(False)
    torch.save(torch.ones(3), path)
    assert rw.load_checkpoint(path).tolist() == [1, 1, 1]


def test_no_flipped_bit_gives_other_values(path):
    weights, chance = torch.arange(5000.0), random.Random(0)
    rw.save_checkpoint(weights, path)
    whole, refused = path.read_bytes(), 0
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        try:
            assert torch.equal(rw.load_checkpoint(path, restore_random=False), weights)
        except rw.RankwiseError:
            refused += 1
    assert refused > 250


@pytest.mark.ranks(1)
def test_a_mount_that_cannot_rename(path, monkeypatch):
    def refuse(*paths, code=errno.ENOSYS):
        raise OSError(code, os.strerror(code))

    def copy_half(draft, target):
        target.write_bytes(draft.read_bytes()[:500])
        refuse(code=errno.ENOSPC)

    monkeypatch.setattr(type(path), "replace", refuse)
    for save in (rw.save_checkpoint, detr.save_on_master):
        path.write_text("something")
        save("earlier", path)
        assert_nothing_is_lost(path)
    monkeypatch.setattr("shutil.copyfile", copy_half)
    with pytest.raises(OSError, match=r"No space.*The new file is whole, as"):
        rw.save_checkpoint("later", path)
    with pytest.raises(rw.RankwiseError, match="A save has left") as caught:
        rw.load_checkpoint(path)
    assert rw.load_checkpoint(str(caught.value).partition("has left ")[2].partition(",")[0]) == "later"


@pytest.mark.ranks(3)
def test_loading_sends_each_rank_only_its_own_random_state(path, monkeypatch):
    rw.seed(0, per_rank=True)
    rw.save_checkpoint({}, path)
    upcoming, tensors, post = torch.rand(1), [], Peers.post
    monkeypatch.setattr(Peers, "post", lambda self, *message: tensors.extend(message[0]) or post(self, *message))
    rw.load_checkpoint(path)
    assert torch.rand(1) == upcoming
    states = sum(tensor.nbytes for tensor in tensors) / len(pickles.dumps(seeds.capture(), must_load=False))
    assert round(states) == (2 if rw.is_main() else 0)


@pytest.mark.ranks(1, 2)
def test_a_write_that_fails_is_the_same_error_on_every_rank(path):
    rw.save_checkpoint("earlier", path)
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in (0, 1000, 500_000, 1_000_500):  # In the first record, the pickle, a tensor, and the last records.
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
        try:
            with pytest.raises(OSError, match=r"File too large: .*last\.pt") as caught:
                rw.save_checkpoint(torch.ones(250_000), path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        assert caught.value.errno == errno.EFBIG
        assert_nothing_is_lost(path)


def test_a_full_disk_leaves_the_earlier_file_whole(jobs):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a mount namespace")
    script = jobs.script("""
        import os, torch, rankwise as rw
        rw.save_checkpoint("earlier", "disk/last.pt")
        try:
            rw.save_checkpoint(torch.ones(1_000_000), "disk/last.pt")
        except OSError as error:
            print(error, os.listdir("disk"), rw.load_checkpoint("disk/last.pt"))
    """)
    shell = 'mkdir disk && mount -t tmpfs -o size=1m none disk && exec "$@"'
    process = jobs.command(["unshare", "--mount", "sh", "-c", shell, "sh", sys.executable, script]).wait()
    assert process.stdout == "[Errno 28] No space left on device: 'disk/last.pt' ['last.pt'] earlier\n", process


@pytest.mark.slow
def test_a_kill_in_the_middle_loses_nothing_and_the_next_save_cleans_up(jobs):
    source = """
        import resource, signal, torch, rankwise as rw
        rw.init()
        rw.save_checkpoint("earlier", "run/last.pt")
        if rw.is_main():  # The kernel ends the process at the write that crosses the limit.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        rw.save_checkpoint(torch.ones(250_000), "run/last.pt")
    """
    main, other = jobs.run_ranks(source, 2)
    assert (main.returncode, other.returncode) == (-signal.SIGXFSZ, 1), (main, other)
    assert "PeerError: save_checkpoint at train.py:9 cannot finish: rank 0" in other.stderr
    path = jobs.folder / "run" / "last.pt"
    (draft,) = path.parent.glob("*.part")
    assert draft.stat().st_size == 500_000
    assert rw.load_checkpoint(path, restore_random=False) == "earlier"
    in_use = draft.with_name(draft.name.replace(f".{main.pid}.", f".{os.getppid()}."))
    in_use.touch()
    rw.save_checkpoint("later", path)
    assert set(path.parent.iterdir()) == {path, in_use}


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_replaced(path, make):
    make(path)
    with pytest.raises(FileExistsError, match="is not a regular file"):
        rw.save_checkpoint(1, path)
    assert not path.is_file()


@pytest.mark.ranks(1, 2)
def test_a_missing_file_is_the_same_error_on_every_rank(path):
    with pytest.raises(FileNotFoundError, match=r"last\.pt"):
        rw.load_checkpoint(path)
    assert rw.all_reduce(1) == rw.world_size()


@pytest.mark.ranks(1, 2)
def test_a_truncated_file_is_an_error_on_every_rank(path):
    rw.save_checkpoint(torch.ones(10_000), path)
    whole = path.read_bytes()
    for length in (0, 3, 100, 5000, len(whole) // 2, len(whole) - 1):
        rw.run_on_main(path.write_bytes, whole[:length])
        with pytest.raises(rw.RankwiseError, match=r"last\.pt is truncated, damaged or not a checkpoint"):
            rw.load_checkpoint(path)
        assert path.stat().st_size == length


@pytest.mark.ranks(1, 2)
def test_a_newer_format_is_an_error_on_every_rank(path):
    rw.run_on_main(torch.save, {"rankwise_checkpoint": 2}, path)
    with pytest.raises(rw.RankwiseError, match=r"format 2, which is newer .* Upgrade rankwise"):
        rw.load_checkpoint(path)


class MakesFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.makedirs, (str(self.folder),)


@pytest.mark.ranks(1, 2)
def test_no_code_in_the_file_runs_unless_it_is_trusted(path):
    proof = path.with_name("ran")
    rw.run_on_main(torch.save, MakesFolder(proof), path)
    with pytest.raises(rw.RankwiseError, match=r"holds os\.makedirs, .* pass weights_only=False"):
        rw.load_checkpoint(path)
    assert not proof.exists()
    rw.load_checkpoint(path, weights_only=False)
    assert proof.exists()


@pytest.mark.parametrize("where", ["in a collective", "between two"])
def test_after_ctrl_c_the_main_rank_still_saves(jobs, where):
    source = f"""
        import time, rankwise as rw
        rw.init(), rw.all_reduce(0)
        try:
            rw.barrier()
            print("training", flush=True)
            if rw.is_main() == {where == "between two"}:
                time.sleep(600)
            rw.all_reduce(1)
        except KeyboardInterrupt:
            rw.save_checkpoint("weights", "last.pt")
    """
    ranks = [rank.wait_for("training") for rank in jobs.start_ranks(source, 2)]
    for rank in ranks[:: -1 if where == "between two" else 1]:  # The waiting one first, or it would miss its signal.
        assert eventually(lambda: psutil.Process(rank.pid).status() == "sleeping")  # noqa: B023
        rank.signal(signal.SIGINT)
    assert [rank.wait().returncode for rank in ranks] == [0, 0], ranks
    assert "last.pt is written without the other ranks' random states" in ranks[0].stderr
    assert "rank 1 cannot tell whether the main rank has written last.pt" in ranks[1].stderr
    assert rw.load_checkpoint(jobs.folder / "last.pt", restore_random=False) == "weights"


def test_a_death_that_the_save_is_first_to_meet_is_raised_after_the_file_is_written(jobs):
    source = """
        import rankwise as rw
        rw.init()
        if rw.is_main():
            rw.save_checkpoint("weights", "last.pt")
    """
    main, _ = jobs.run_ranks(source, 2)
    assert (main.returncode, "has left the job" in main.stderr.rpartition("PeerError")[2]) == (1, True), main
    assert rw.load_checkpoint(jobs.folder / "last.pt", restore_random=False) == "weights"


def test_a_failed_save_does_not_hide_the_exception_that_led_to_it(path):
    with pytest.raises(TypeError) as caught:  # noqa: PT012
        try:
            raise ValueError("the user's")
        finally:
            rw.save_checkpoint(MakesFolder("x"), path)
    assert "ValueError: the user's" in "".join(traceback.format_exception(caught.value))
