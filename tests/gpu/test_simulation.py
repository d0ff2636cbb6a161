"""The simulation must be as strict as a GPU, or the tests that run on it prove nothing."""

import threading

import pytest
import torch
import torch.distributed as dist
from support.gpus import never_waiting, on_gpus

import rankwise as rw

pytestmark = pytest.mark.slow


@on_gpus(1)
def test_what_a_gpu_refuses():
    x = torch.ones(2, 2, device=rw.device())
    assert torch.accelerator.current_accelerator().type == "cuda"
    for attempt, complaint in [
        (lambda: x + torch.ones(2), "same device"),
        (lambda: dist.all_reduce(torch.ones(1)), "cpu"),
        (lambda: dist.all_reduce(x[:, 0]), "contiguous|dense"),
        (lambda: dist.all_reduce(x.to(torch.int16)), "not supported|Unconvertible"),
        (lambda: x.random_(generator=torch.Generator()), "device type for generator"),
        (x.numpy, "cuda"),
        *((wait, "synchronizing") for wait in (x.cpu, x.sum().item, x.tolist, x.nonzero)),
    ]:
        with never_waiting(), pytest.raises((RuntimeError, TypeError, ValueError), match=complaint):
            attempt()


@on_gpus(2)
def test_calls_return_before_they_are_done():
    x, event = torch.ones(2, device=rw.device()), torch.cuda.Event()
    (x * 2).sum()  # CUDA waits for the device when it first loads a kernel.
    if not rw.is_main():
        rw.barrier()
    dist.all_reduce(x)
    total = (x * 2).sum()
    event.record()
    if rw.is_main():
        assert not event.query()
        rw.barrier()
    event.synchronize()
    assert (event.query(), total.item()) == (True, 8)


@on_gpus(1)
def test_the_device_has_its_own_random_state_and_its_own_thread_for_backward():
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    x = torch.rand(50, device=rw.device(), requires_grad=True)
    dropped = torch.nn.functional.dropout(x)
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(torch.rand_like(x), x)
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(torch.nn.functional.dropout(torch.rand_like(x)), dropped)
    threads = []
    dropped.register_hook(lambda _: threads.append(threading.get_ident()))
    dropped.sum().backward()
    assert threads[0] != threading.get_ident()


def test_calls_that_do_not_pair_up_never_end(simulated):
    source = """
        import torch, rankwise as rw
        x = torch.ones(1 + rw.init(timeout=12).rank, device="cuda")
        torch.distributed.all_reduce(x)
        print(x.tolist())
    """
    for rank in simulated.run_ranks(source, 2):
        assert (rank.stdout, "simulated nccl hangs" in rank.stderr, "Watchdog" in rank.stderr) == ("", True, True), rank
