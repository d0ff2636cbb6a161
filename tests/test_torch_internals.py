"""Each private part of torch that we rely on. A failure here means that this torch needs a look."""

import io
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.processes import eventually

import rankwise as rw
from rankwise import stacks
from rankwise.rendezvous import store
from rankwise.torch_internals.connections import (
    break_gloo,
    gloo_address_key,
    is_bare_connection_error,
    is_connection_error,
    prepare_gloo,
    seconds_waited,
)
from rankwise.torch_internals.frames import call_arguments, waiting_call
from rankwise.torch_internals.groups import (
    abort_groups,
    all_gather_single,
    all_groups,
    backend_for,
    backends_of,
    chosen_timeout,
    reduce_scatter_single,
    sequence_number,
    store_of,
)
from rankwise.torch_internals.hooks import call_after_backward, fsdp_is_loaded, wrap_ddps_broadcast, wrap_fsdps_waits
from rankwise.torch_internals.models import is_compiled
from rankwise.torch_internals.recorder import gloo_progress, recorded_gloo_calls
from rankwise.torch_internals.state import envelope, loads_by_copying, module_versions, refused_global

records_by_default = pytest.mark.skipif(torch.__version__ < "2.11", reason="the flight recorder is off by default")


def test_no_other_module_reaches_into_torch():
    private = re.compile(
        r"torch\.__version__ *[<>=]|(torch|dist|distributed|group|backend)\._[a-zA-Z]|distributed_c10d"
    )
    files = Path(rw.__file__).parent.rglob("*.py")
    assert {file.parent.name for file in files if private.search(file.read_text())} == {
        "torch_internals",
        "site",
    }  # The second runs where rankwise may be missing.


def test_a_feature_that_stops_working_says_so_once_and_the_job_goes_on(jobs):
    source = """
        import time, torch, torch.distributed as dist, rankwise as rw
        del dist.ProcessGroupGloo._Options
        rw.init()
        del dist.ProcessGroup._get_backend
        time.sleep(1.5)
        print(rw.all_reduce(1))
    """
    for rank in jobs.run_ranks(source, 3):
        assert (rank.returncode, rank.stdout) == (0, "3\n"), rank
        assert rank.stderr.count("connecting ranks on demand is off, as torch") == 1
        assert rank.stderr.count("looking into torch's backends is off, as torch") == 1


@pytest.mark.ranks(2)
def test_groups():
    alone, patient = dist.new_group([0]), dist.new_group(timeout=timedelta(hours=3))
    assert set(all_groups()) == {dist.group.WORLD, patient, *([alone] if rw.is_main() else [])}
    assert [chosen_timeout(group) for group in (dist.group.WORLD, patient)] == [None, 3 * 3600]
    assert backend_for(patient, "cpu") == "gloo"
    assert store_of(patient).add("visits", 1) in (1, 2)
    before = sequence_number(backends_of(patient)["gloo"])
    dist.barrier(patient)
    assert sequence_number(patient) == before + 1
    rw.barrier()
    abort_groups()
    assert not dist.is_initialized()


@records_by_default
@pytest.mark.ranks(2)
def test_the_flight_recorder_numbers_collectives_alike_on_all_ranks():
    one, two, group = torch.ones(1), torch.ones(2), dist.new_group()
    for _ in range(3):
        dist.send(one, 0, group) if rw.rank() else dist.recv(one, 1, group)
    calls = [
        (True, lambda: dist.all_reduce(one, group=group)),
        (True, lambda: dist.barrier(group)),
        (True, lambda: all_gather_single(two, one, group)),
        (True, lambda: reduce_scatter_single(one, two, group)),
        (True, lambda: dist.all_to_all_single(two, two.clone(), group=group)),
        (False, lambda: dist.broadcast(one, 0, group)),
        (False, lambda: dist.reduce(one, 0, group=group)),
    ]
    for number, (needs_every_member, call) in enumerate(calls, 1):
        call()
        last = recorded_gloo_calls()[0][-1]
        assert (last.group_name, last.number, last.thread) == (group.group_name, number, threading.get_ident())
        assert last.needs_every_member == needs_every_member
        assert sequence_number(group) == number + 3  # So that count is never too low.


@records_by_default
@pytest.mark.ranks(2)
def test_the_flight_recorder_shows_an_unfinished_call():
    if rw.is_main():
        work = dist.all_reduce(torch.ones(3, 4), async_op=True)
        last = recorded_gloo_calls()[0][-1]
        started, done = gloo_progress()[last.backend_id]
        assert (last.name, last.is_done, last.elements, started == done) == ("all_reduce", False, 24, False)
        rw.barrier()
        work.wait()
        assert eventually(lambda: recorded_gloo_calls()[0][-1].is_done)
        assert gloo_progress()[last.backend_id] == (started, started)
    else:
        rw.barrier()
        dist.all_reduce(torch.ones(3, 4))


@pytest.mark.ranks(2)
def test_breaking_a_group_wakes_its_calls_with_errors_that_we_know():
    group = dist.new_group()
    rw.barrier()  # Or rank 1 may still be connecting.
    if rw.is_main():
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(dist.recv, torch.ones(1), 1, group)
            assert break_gloo(backends_of(group)["gloo"], [1])
            error = waiting.exception()
        assert not break_gloo(backends_of(group)["gloo"], [1])
        chain = stacks.chain_of_error(error)
        assert waiting_call(stacks.frames_in(chain)) == "torch.distributed.recv"
        assert call_arguments(chain) == (group, [1])
    else:
        with pytest.raises(RuntimeError) as caught:
            dist.barrier(group)
        error = caught.value
        assert call_arguments(stacks.chain_of_error(error)) == (group, None)
    assert is_bare_connection_error(error)
    assert not is_bare_connection_error(RuntimeError(f"step 17: {error}"))
    assert seconds_waited(error) is None
    assert not is_connection_error(RuntimeError("out of memory"))


@pytest.mark.parametrize(
    ("text", "is_anothers"),
    [
        ("NCCL error: remote process exited or there was a network error, NCCL version 2.27.5\nncclRemoteError", True),
        (
            "NCCL error: unhandled system error\nLast error:\nsocketProgress: Connection closed by remote peer n2",
            True,
        ),
        ("NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'", False),
        ("NCCL error in: NCCLUtils.cpp:94, invalid usage\nLast error:\nDuplicate GPU detected", False),
    ],
)
def test_only_a_lost_connection_is_another_ranks_nccl_error(text, is_anothers):
    assert is_connection_error(RuntimeError(text)) == is_anothers


@pytest.mark.ranks(2)
def test_a_timeout_tells_its_length():
    group = dist.new_group()
    if rw.is_main():
        with pytest.raises(RuntimeError) as caught:
            dist.irecv(torch.ones(1), 1, group).wait(timedelta(milliseconds=20))
        assert (is_connection_error(caught.value), seconds_waited(caught.value)) == (True, 0.02)
    rw.barrier()


@pytest.mark.ranks(1)
def test_gloo_puts_its_address_where_we_look():
    addresses = dist.HashStore()
    prepare_gloo(addresses, 0, 1, lazy=True)()
    assert addresses.check([gloo_address_key(0)])
    assert store._ping_is_understood()


@pytest.mark.ranks(1)
def test_backward_is_known_by_its_frames():
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.extend(stacks.frames_in(stacks.chain_of(sys._getframe(1)))))
    x.backward()
    assert waiting_call(seen) == "backward"


@pytest.mark.ranks(1)
def test_models_and_checkpoints():
    model = torch.nn.BatchNorm1d(1)
    assert [is_compiled(each) for each in (model, torch.compile(model, backend="eager"))] == [False, True]
    assert module_versions(model.state_dict()) == {"": {"version": 2}}
    torch.save(Path("x"), file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError) as caught:
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert refused_global(caught.value).endswith("Path")


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)])
def test_values_in_their_envelope_are_a_torch_save(shape):
    tensor, file = torch.rand(shape), io.BytesIO()
    before, after = envelope(tensor.dtype, shape)
    assert torch.equal(torch.load(io.BytesIO(before + tensor.numpy().tobytes() + after), weights_only=True), tensor)
    torch.save(tensor, file)
    assert not tensor.numel() or file.getvalue().startswith(before)


def test_a_module_that_has_a_say_in_loading_is_known():
    def model(*more):
        return torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1), *more)

    class Converts(torch.nn.Module):
        def _load_from_state_dict(self, *arguments):
            pass

    before, after, saving = model(), model(), model()
    before[0].register_load_state_dict_pre_hook(lambda *_: None)
    after[0].register_load_state_dict_post_hook(lambda *_: None)
    saving[0].register_state_dict_post_hook(lambda *_: None)
    others = [before, after, saving, model(Converts()), model(torch.nn.LazyLinear(1))]
    assert (loads_by_copying(model()), [*map(loads_by_copying, others)]) == (True, [False] * 5)


def test_a_call_that_is_asked_for_after_backward_comes_last():
    order = []
    x = torch.ones(1, requires_grad=True)

    def on_gradient(_):
        call_after_backward(lambda: call_after_backward(lambda: order.append("behind")))
        call_after_backward(lambda: order.append("first"))

    x.register_hook(on_gradient)
    x.backward()
    assert order == ["first", "behind"]


def noting_in(called):
    def wrap(method):
        def noting(*args, **kwargs):
            called.add(method.__name__)
            return method(*args, **kwargs)

        return noting

    return wrap


@pytest.mark.ranks(2)
def test_ddp_broadcasts_its_buffers_in_the_method_that_we_wrap():
    model, called = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1)), set()
    undo = wrap_ddps_broadcast(noting_in(called))
    model(torch.ones(2, 1)).sum().backward()
    undo()
    assert called == {"_sync_buffers"}
    called.clear()
    model(torch.ones(2, 1)).sum().backward()
    assert not called


@pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 needs a GPU")
@pytest.mark.ranks(2)
def test_fsdp_waits_in_the_methods_that_we_wrap():
    from torch.distributed.fsdp import fully_shard

    model, called = fully_shard(torch.nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (2,))), set()
    undo = wrap_fsdps_waits(noting_in(called))
    (model(torch.ones(2, 2)) * 2).sum().backward()
    undo()
    assert fsdp_is_loaded()
    assert called == {"pre_forward", "pre_backward", "post_backward", "_root_post_backward_final_callback"}


def test_a_wait_for_a_loader_is_known_by_its_frames(jobs):
    source = """
        import multiprocessing, os, sys, threading, time, torch
        from rankwise.torch_internals.loaders import awaited_workers, frames_of_loading
        from rankwise import stacks
        may_go_on = multiprocessing.Event()
        def collate(batch):
            if batch == [1]:
                may_go_on.wait()
            frames = frames_of_loading(stacks.frames_in(stacks.chain_of(sys._getframe())))
            return os.getpid(), [function for _, _, function in frames]
        def look(found):
            while not found:
                time.sleep(0.01)
                chain = stacks.chain_of(sys._current_frames()[threading.main_thread().ident])
                found += awaited_workers(chain)
            may_go_on.set()
        loader = torch.utils.data.DataLoader([0, 1], num_workers=2, collate_fn=collate, multiprocessing_context="fork")
        batches, found = iter(loader), []
        first, functions = next(batches)
        threading.Thread(target=look, args=[found]).start()
        second, _ = next(batches)
        print(found == [(1, second), (0, first)], functions)
    """
    (rank,) = jobs.run_ranks(source, 1)
    assert rank.stdout == "True ['fetch', 'collate']\n", rank


def test_torchruns_agent_leaves_the_end_of_a_failed_attempt_to_us(jobs):
    rank = jobs.script("import os, time; time.sleep(int(os.environ['RANK']) * 2); print('on'); exit(1)", "rank.py")
    source = f"""
        import contextlib, torch.distributed.run as torchrun
        from rankwise.torch_internals.agent import leave_the_end_to_us
        leave_the_end_to_us(lambda: print("told"))
        with contextlib.suppress(Exception):
            torchrun.main(["--master-port={jobs.free_port()}", "--nproc-per-node=2", "{rank}"])
    """
    job = jobs.start(source).wait()
    assert (job.stdout.count("on"), "told" in job.stdout, "rankwise" in job.stderr) == (2, True, False), job
