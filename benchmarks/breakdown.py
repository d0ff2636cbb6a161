"""Where the time goes in the calls that lose to the expert: the bare messages, and each layer on top of them."""

from functools import partial

import torch

import rankwise as rw
from benchmarks import experts
from benchmarks.collectives import give_every_gloo_thread_our_policy, interleaved
from rankwise import runtime


def measure() -> dict[str, float]:
    """Seconds for each call, at two ranks."""
    give_every_gloo_thread_our_policy()
    header, room = torch.zeros(2, 64, dtype=torch.uint8)
    one = torch.ones(1)
    tensors = {f"field{i}": torch.ones(30 + 7 * rw.rank() + i) for i in range(8)}
    x, upstream = torch.ones(256, 512, requires_grad=True), torch.empty(512, 512)

    class BareGather(torch.autograd.Function):
        """The messages of our gather and its backward, with no check and no structure."""

        @staticmethod
        def forward(ctx, x):
            _trade(header, room)
            output = x.new_empty(2 * len(x), *x.shape[1:])
            parts = output.chunk(2)
            _trade(x, parts[1 - rw.rank()], meanwhile=lambda: parts[rw.rank()].copy_(x))
            return output

        @staticmethod
        def backward(ctx, gradient):
            _trade(header, room)
            parts, total = gradient.chunk(2), torch.empty_like(x)
            _trade(parts[1 - rw.rank()], total)
            return total.add_(parts[rw.rank()])

    def with_backward(gather):
        return lambda: torch.autograd.grad(gather(x), x, upstream.fill_(1))

    calls = {
        "One bare exchange over gloo": partial(_trade, header, room),
        "`barrier`": rw.barrier,
        "`all_reduce` of a Python float": partial(rw.all_reduce, 1.0),
        "`all_reduce` of a tensor with one float": partial(rw.all_reduce, one),
        "The expert's `all_reduce`": partial(experts.reduce_a_copy, one),
        "`all_gather` of one small tensor": partial(rw.all_gather, tensors["field0"]),
        "`all_gather` of a dict of 8": partial(rw.all_gather, tensors),
        "The expert's dict of 8": partial(experts.gather_dict, tensors),
        "The four bare exchanges of a differentiable gather": with_backward(BareGather.apply),
        "Our differentiable gather": with_backward(rw.all_gather),
        "The pasted layer": with_backward(experts.PastedGather.apply),
    }
    for call in calls.values():  # A slow first call would make its samples too short.
        call()
    return interleaved(calls)


def _trade(outgoing, incoming, meanwhile=lambda: None):
    peers = runtime.current().communicators.job.peers
    pending = peers.post([outgoing], peers.rank + 1, [incoming], peers.rank + 1)
    meanwhile()
    peers.wait(pending)
