"""What is timed. Every rank can build every rank's input, so it knows the right result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import rankwise as rw
from benchmarks import experts, peers

MB = 1 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    value: object
    expected: object
    ours: Callable
    libraries: dict[str, Callable]
    experts: list[Callable]


def workloads() -> Iterator[Workload]:
    """One at a time, as some are large."""
    size = rw.world_size()
    uneven = [(size + rank) / sum(range(size, 2 * size)) for rank in range(size)]
    yield _gather("Uneven gather, 100 floats", 400, uneven)
    yield _gather("Uneven gather, 4 MB", 4 * MB, uneven)
    yield _gather("Uneven gather, 64 MB", 64 * MB, uneven)
    yield _gather("Gather, one rank holds 90% of 64 MB", 64 * MB, [0.9] + [0.1 / (size - 1)] * (size - 1))
    yield _gather_dict()
    yield _objects("Objects, small dict", lambda rank: {"rank": rank, "loss": 0.25, "name": "validation"})
    yield _objects(
        "Objects, 32 MB of tensors", lambda r: [_floats(r, MB // size) for _ in range(8)], experts.gather_tensor_lists
    )
    yield _objects("Objects, 100,000 strings", lambda r: [f"image-{r}-{i:09}.jpg" for i in range(100_000 // size)])
    yield _reduce()
    yield _average()
    yield _differentiable()
    yield _broadcast("Broadcast of 200 tensors, 0.5 MB", MB // 2)
    yield _broadcast("Broadcast of 200 tensors, 50 MB", 50 * MB)


def _floats(rank, count):
    return torch.arange(count, dtype=torch.float32) + rank


def _gather(name, nbytes, shares):
    inputs = [_floats(rank, round(nbytes * share / 4)) for rank, share in enumerate(shares)]
    by_hand = [experts.gather_padded, experts.gather_by_broadcasts]
    return Workload(name, inputs[rw.rank()], torch.cat(inputs), rw.all_gather, peers.GATHER, by_hand)


def _gather_dict():
    inputs = [{f"field{i}": _floats(rank, 30 + 7 * rank + i) for i in range(8)} for rank in range(rw.world_size())]

    def each_field(gather):
        return lambda value: {key: gather(x) for key, x in value.items()}

    libraries = {name: each_field(gather) for name, gather in peers.GATHER.items()}
    expected = {key: torch.cat([value[key] for value in inputs]) for key in inputs[0]}
    name = "Dict of 8 small uneven tensors"
    return Workload(name, inputs[rw.rank()], expected, rw.all_gather, libraries, [experts.gather_dict])


def _objects(name, make, expert=experts.gather_objects):
    inputs = [make(rank) for rank in range(rw.world_size())]
    return Workload(name, inputs[rw.rank()], inputs, rw.all_gather_object, peers.GATHER_OBJECT, [expert])


def _reduce():
    total = torch.tensor([float(sum(range(rw.world_size())))])
    name = "`all_reduce` of one float"
    return Workload(name, _floats(rw.rank(), 1), total, rw.all_reduce, peers.REDUCE, [experts.reduce_a_copy])


def _average():
    metrics = {f"metric{i}": float(i + rw.rank()) for i in range(20)}
    expected = {f"metric{i}": i + (rw.world_size() - 1) / 2 for i in range(20)}
    return Workload("Mean of 20 floats", metrics, expected, rw.average_metrics, peers.AVERAGE, [experts.average])


def _differentiable():
    x = _floats(rw.rank(), 256 * 512).view(256, 512).requires_grad_()
    upstream = torch.empty(rw.world_size() * 256, 512)

    def with_backward(gather):
        return lambda x: torch.autograd.grad(gather(x), x, upstream.fill_(1))[0]  # The pasted layer sums into it.

    return Workload(
        "Differentiable gather, 256x512, with backward",
        x,
        torch.full_like(x, rw.world_size()).detach(),
        with_backward(rw.all_gather),
        {name: with_backward(gather) for name, gather in peers.DIFFERENTIABLE_GATHER.items()},
        [with_backward(experts.PastedGather.apply)],
    )


def _broadcast(name, nbytes):
    def weights(rank):
        return {f"layer{i}": _floats(rank + i, nbytes // 800) for i in range(200)}

    by_hand = [experts.broadcast_flat, experts.broadcast_in_place]
    return Workload(name, weights(rw.rank()), weights(0), rw.broadcast, peers.BROADCAST, by_hand)
