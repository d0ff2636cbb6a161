import os
import signal
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch

import rankwise as rw


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before
    assert not list(tmp_path.glob("rankwise-*"))


@pytest.mark.slow
def test_a_closure_runs_on_joined_ranks_whatever_launched_the_caller(monkeypatch, capsys):
    launched = (
        "RANK=5 WORLD_SIZE=8 LOCAL_RANK=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 TORCHELASTIC_RUN_ID=a "
        "TORCHELASTIC_USE_AGENT_STORE=True SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_RANK=1 PMI_FD=99"
    )
    for pair in launched.split():
        monkeypatch.setenv(*pair.split("="))
    scale = torch.tensor(10.0, requires_grad=True)

    def work(offset):
        print(f"rank {rw.rank()} says é\n", end="")
        total = torch.tensor(1)
        torch.distributed.all_reduce(total)
        place = rw.rank(), rw.local_rank(), os.environ["RANK"], rw.node_count(), str(rw.device()), int(total)
        return place, rw.all_gather(scale * rw.rank() + offset), lambda: offset

    places, tensors, closures = zip(*rw.spawn(work, 1, nprocs=2, device="cpu"), strict=True)
    assert places == ((0, 0, "0", 1, "cpu", 2), (1, 1, "1", 1, "cpu", 2))
    assert [tensor.tolist() for tensor in tensors] == [[1, 11]] * 2
    assert closures[1]() == 1
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0 says é", "rank 1 says é"]
    assert not torch.distributed.is_initialized()


def test_the_first_real_failure_is_raised_with_its_rank_and_traceback():
    def work():
        if rw.rank() == 1:
            threading.Thread(target=time.sleep, args=(600,)).start()  # It would never exit by itself.
            raise KeyError("no such batch")
        torch.distributed.barrier()

    with pytest.raises(rw.PeerError) as caught:
        rw.spawn(work, nprocs=2, device="cpu")
    heading, _, frame, line, summary = str(caught.value).splitlines()
    assert (heading, summary, caught.value.ranks) == ("rank 1 of 2 failed.", "KeyError: 'no such batch'", (1,))
    assert (__file__ in frame, line.strip()) == (True, 'raise KeyError("no such batch")')
    assert repr(caught.value.__cause__) == "KeyError('no such batch')"


def test_a_killed_rank_is_named():
    def work():
        if rw.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        rw.barrier()

    with pytest.raises(rw.PeerError, match=r"rank 1 of 2 failed.\nIt was killed by signal 9"):
        rw.spawn(work, nprocs=2, device="cpu")


def test_a_result_that_cannot_come_back_is_a_failure():
    with pytest.raises(rw.PeerError, match=r"(?s)rank 0 of 1 failed.*cannot pickle '_thread.lock'"):
        rw.spawn(lambda: threading.Lock(), nprocs=1, device="cpu")


def test_bad_arguments_start_nothing():
    with pytest.raises(TypeError, match="needs a function"):
        rw.spawn(3, nprocs=1)
    with pytest.raises(TypeError, match="cannot be sent to the ranks: TypeError: cannot pickle"):
        rw.spawn(print, threading.Lock(), nprocs=1)
    for nprocs in (0, -1, 1.0, True, "2"):
        with pytest.raises(ValueError if type(nprocs) is int else TypeError, match="nprocs must be"):
            rw.spawn(sys.exit, nprocs=nprocs)
