import builtins
import contextlib
import io
import multiprocessing
import os
import pickle
import socket
import sys
from types import SimpleNamespace

import pytest
import threadpoolctl
import torch

import rankwise as rw
from rankwise import compat
from rankwise.compat import detr


@pytest.mark.ranks(1, 3)
def test_the_queries_describe_the_group():
    rank, size = rw.rank(), rw.world_size()
    assert compat.is_dist_avail_and_initialized()
    assert compat.get_dist_info() == (compat.get_rank(), compat.get_world_size()) == (rank, size)
    assert (compat.get_local_rank(), compat.get_local_size()) == (rank, size)
    assert compat.is_main_process() == compat.is_rank_zero(SimpleNamespace(rank=rank)) == (rank == 0)


def test_without_a_group_nothing_communicates_even_under_a_launcher(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    x, losses = torch.ones(2), {"loss": torch.ones(())}
    compat.barrier()
    assert (compat.get_dist_info(), compat.is_main_process(), compat.get_local_rank()) == ((0, 1), True, 1)
    assert compat.all_gather(x) is compat.sync_tensor_across_gpus(x) is x
    assert compat.sync_string_across_gpus(["a"], "cpu") == detr.all_gather("a") == ["a"]
    assert detr.reduce_dict(losses) is losses
    assert detr.all_reduce_mean(3) == 3


@pytest.mark.ranks(2)
def test_barrier_is_checked():
    compat.barrier()
    with pytest.raises(rw.MismatchError, match=r"barrier at .*test_helpers\.py"):
        compat.barrier() if rw.is_main() else detr.all_gather(1)


@pytest.mark.ranks(1, 3)
def test_all_gather_stacks_and_only_the_own_slot_has_gradient():
    rank, size = compat.get_dist_info()
    x = torch.full((2,), float(rank), requires_grad=True)
    stacked = compat.all_gather(x=x)
    if size == 1:
        assert stacked is x
        return
    assert stacked.tolist() == [[0, 0], [1, 1], [2, 2]]
    (stacked * torch.tensor([[10], [20], [30]])).sum().backward()
    assert x.grad.tolist() == [10 * (rank + 1)] * 2
    assert compat.all_gather(torch.tensor(rank)).tolist() == [0, 1, 2]
    assert compat.all_gather(torch.ones(0, 4)).shape == (3, 0, 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [0, 1])
def test_all_gather_refuses_different_shapes(rows):
    with pytest.raises(rw.MismatchError):
        compat.all_gather(torch.ones(2 if rw.is_main() else rows, 4))


@pytest.mark.ranks(1, 3)
def test_sync_tensor_takes_uneven_lengths_along_any_dim():
    rank, size = compat.get_dist_info()
    parts = [torch.arange(r * 2.0).reshape(r, 2) + r for r in range(size)]  # Rank 0 has no rows.
    own = parts[rank].clone().requires_grad_()
    joined = compat.sync_tensor_across_gpus(t=own)
    assert joined.equal(torch.cat(parts))
    assert not joined.requires_grad
    assert compat.sync_tensor_across_gpus(own.T, dim=1).equal(torch.cat(parts).T)
    torch.testing.assert_close(compat.sync_tensor_across_gpus(own.T, dim=-1, cat=False), [part.T for part in parts])
    assert compat.sync_tensor_across_gpus(torch.tensor(rank)).tolist() == [*range(size)]
    assert compat.sync_tensor_across_gpus(None) is None


@pytest.mark.ranks(3)
def test_sync_string_gives_one_flat_list():
    keys = [["a", "größe"], [], [""]][rw.rank()]
    assert compat.sync_string_across_gpus(keys=keys, device=torch.device("cpu"), dim=0) == ["a", "größe", ""]


@pytest.mark.ranks(2)
def test_the_replaced_print():
    console, file = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(console), contextlib.redirect_stderr(console):
        compat.setup_for_distributed(False)
        compat.setup_for_distributed(is_master=rw.is_main())
        print("out")
        print("err", file=sys.stderr)
        print("forced", 1, sep="-", force=True)
        print("kept", file=file)
        rw.print("ours", all_ranks=True)
    assert console.getvalue() == ["out\nerr\nforced-1\n[rank 0] ours\n", "forced-1\n[rank 1] ours\n"][rw.rank()]
    assert file.getvalue() == "kept\n"
    assert pickle.loads(pickle.dumps(print)) is builtins.print


@pytest.mark.slow
def test_numba_imports_and_compiles_a_print_after_it_was_replaced(jobs):
    pytest.importorskip("numba")
    source = """
        from rankwise.compat import *

        setup_for_distributed(True)
        import numba

        @numba.njit
        def show(x):
            print(x + 1)

        show(41)
    """
    process = jobs.start(source).wait(120)
    assert process.stdout == "42\n", process


def unset_threads():
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.pop(name, None)


@pytest.mark.ranks(1)
def test_setup_multi_processes_takes_effect_on_loaded_pools():
    unset_threads()
    torch.set_num_threads(3)
    multiprocessing.set_start_method("spawn", force=True)
    with pytest.warns(UserWarning, match="start method|NUM_THREADS") as caught:
        compat.setup_multi_processes(cfg={})
    assert [str(warning.message).split(",")[0] for warning in caught] == [
        "mp_start_method changes the start method from 'spawn' to 'fork'.",
        "Setting OMP_NUM_THREADS=1",
        "Setting MKL_NUM_THREADS=1",
    ]
    assert multiprocessing.get_start_method() == "fork"
    assert {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())} == {1}
    compat.setup_multi_processes({})  # Nothing is left to warn of.


@pytest.mark.ranks(1)
def test_setup_multi_processes_keeps_what_is_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)  # As if it were not installed.
    unset_threads()
    multiprocessing.set_start_method(None, force=True)
    compat.setup_multi_processes({"workers_per_gpu": 1, "mp_start_method": "spawn"})
    assert "OMP_NUM_THREADS" not in os.environ
    os.environ["OMP_NUM_THREADS"] = "3"
    with pytest.warns(UserWarning, match="MKL_NUM_THREADS=3"):
        compat.setup_multi_processes({"mp_start_method": "spawn"})
    assert (torch.get_num_threads(), multiprocessing.get_start_method()) == (3, "spawn")


@pytest.mark.ranks(1)
def test_setup_multi_processes_sets_opencv():
    cv2 = pytest.importorskip("cv2")
    multiprocessing.set_start_method("fork", force=True)
    compat.setup_multi_processes({"workers_per_gpu": 0, "opencv_num_threads": 3})
    assert cv2.getNumThreads() == 3
    compat.setup_multi_processes({"workers_per_gpu": 0})
    assert cv2.getNumThreads() == 1  # How OpenCV reports 0.


def test_host_names_are_parsed_and_resolved_not_cut_up(monkeypatch):
    assert compat.parse_nodelist(nodelist="r2-gpu[09-10],login") == ["r2-gpu09", "r2-gpu10", "login"]
    assert compat.nodename_to_ip(nodename="localhost") == "127.0.0.1"

    ipv6, ipv4 = (socket.AF_INET6, 0, 0, "", ("2001:db8::5", 0, 0, 0)), (socket.AF_INET, 0, 0, "", ("192.0.2.5", 0))
    for found, address in (([ipv6, ipv4], "192.0.2.5"), ([ipv6], "2001:db8::5")):
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, found=found: found)
        assert compat.nodename_to_ip("r2-gpu09") == address

    def unknown(*_):
        raise socket.gaierror(-2, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(rw.LaunchError, match=r"host 'r2-gpu09'.*not known"):
        compat.nodename_to_ip("r2-gpu09")
