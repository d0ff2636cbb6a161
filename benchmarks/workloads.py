"""What is timed. Every rank can build every rank's input, so it knows the right result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

import rankwise as rw
from benchmarks import peers

MB = 1 << 20


@dataclass(frozen=True)
class Workload:
    name: str
    target: float
    """The ratio over the best peer that we aim for, at two ranks."""
    contenders: dict[str, Callable[[], object]]
    expected: object
    raw: Callable[[], object]


def workloads() -> Iterator[Workload]:
    """One at a time, as some are large."""
    size = rw.world_size()
    uneven = [(size + rank) / sum(range(size, 2 * size)) for rank in range(size)]
    yield _gather("Uneven gather, 100 floats", 3, 400, uneven)
    yield _gather("Uneven gather, 4 MB", 2.2, 4 * MB, uneven)
    yield _gather("Uneven gather, 64 MB", 3, 64 * MB, uneven)
    yield _gather("Gather, one rank holds 90% of 64 MB", 4, 64 * MB, [0.9] + [0.1 / (size - 1)] * (size - 1))
    yield _gather_dict()
    yield _objects("Objects, small dict", 3, 100, lambda rank: {"rank": rank, "loss": 0.25, "name": "validation"})
    each = 32 * MB // size
    yield _objects("Objects, 32 MB of tensors", 4, each, lambda rank: [_floats(rank, each // 32) for _ in range(8)])
    count = 100_000 // size
    yield _objects("Objects, 100,000 strings", 1, count * 24, lambda r: [f"image-{r}-{i:09}.jpg" for i in range(count)])
    yield _average("Mean of 20 floats", 5, peers.AVERAGE)
    yield _average("Mean of 20 floats, against stacking by hand", 1, {"torch by hand": peers.average_by_hand})
    yield _differentiable("Differentiable gather, 256x512, with backward", 1.7, peers.DIFFERENTIABLE_GATHER)
    yield _differentiable("Differentiable gather, against the pasted layer", 1, peers.PASTED_GATHER)
    yield _broadcast("Broadcast of 200 tensors, 0.5 MB", 5, MB // 2)
    yield _broadcast("Broadcast of 200 tensors, 50 MB", 1.5, 50 * MB)


def raw_transfer(nbytes: list[int], *, keeps_own: bool = True) -> Callable[[], object]:
    """The limit: unchecked sends of known sizes, into a fresh buffer."""
    rank = rw.rank()
    own = torch.ones(nbytes[rank], dtype=torch.uint8)
    others = [peer for peer in range(len(nbytes)) if peer != rank]

    def transfer():
        parts = torch.empty(sum(nbytes), dtype=torch.uint8).split(nbytes)
        works = [dist.irecv(parts[peer], peer) for peer in others if nbytes[peer]]
        works += [dist.isend(own, peer) for peer in others if nbytes[rank]]
        if keeps_own:
            parts[rank].copy_(own)
        for work in works:
            work.wait()

    return transfer


def _floats(rank, count):
    return torch.arange(count, dtype=torch.float32) + rank


def _on(value, ours, others):
    return {name: partial(call, value) for name, call in {"rankwise": ours, **others}.items()}


def _gather(name, target, nbytes, shares):
    inputs = [_floats(rank, round(nbytes * share / 4)) for rank, share in enumerate(shares)]
    contenders = _on(inputs[rw.rank()], rw.all_gather, peers.GATHER)
    return Workload(name, target, contenders, torch.cat(inputs), raw_transfer([x.nbytes for x in inputs]))


def _gather_dict():
    inputs = [{f"field{i}": _floats(rank, 30 + 7 * rank + i) for i in range(8)} for rank in range(rw.world_size())]

    def each_field(gather, value):
        return {key: gather(x) for key, x in value.items()}

    others = {name: partial(each_field, gather) for name, gather in peers.GATHER.items()}
    expected = {key: torch.cat([value[key] for value in inputs]) for key in inputs[0]}
    raw = raw_transfer([sum(x.nbytes for x in value.values()) for value in inputs])
    return Workload("Dict of 8 small uneven tensors", 8, _on(inputs[rw.rank()], rw.all_gather, others), expected, raw)


def _objects(name, target, nbytes, make):
    inputs = [make(rank) for rank in range(rw.world_size())]
    contenders = _on(inputs[rw.rank()], rw.all_gather_object, peers.GATHER_OBJECT)
    return Workload(name, target, contenders, inputs, raw_transfer([nbytes] * len(inputs)))


def _average(name, target, others):
    size = rw.world_size()
    contenders = _on({f"metric{i}": float(i + rw.rank()) for i in range(20)}, rw.average_metrics, others)
    expected = {f"metric{i}": i + (size - 1) / 2 for i in range(20)}
    return Workload(name, target, contenders, expected, raw_transfer([160] * size))


def _differentiable(name, target, others):
    size = rw.world_size()
    x = _floats(rw.rank(), 256 * 512).view(256, 512).requires_grad_()
    upstream = torch.empty(size * 256, 512)

    def with_backward(gather):
        upstream.fill_(1)  # The pasted layer sums into it.
        return torch.autograd.grad(gather(x), x, upstream)[0]

    gathers = {"rankwise": rw.all_gather, **others}
    contenders = {who: partial(with_backward, gather) for who, gather in gathers.items()}
    once = raw_transfer([x.nbytes] * size)
    return Workload(name, target, contenders, torch.full_like(x, size).detach(), lambda: (once(), once()))


def _broadcast(name, target, nbytes):
    def weights(rank):
        return {f"layer{i}": _floats(rank + i, nbytes // 800) for i in range(200)}

    calls = {"rankwise": rw.broadcast, **peers.BROADCAST}
    contenders = {name: partial(call, weights(rw.rank())) for name, call in calls.items()}
    raw = raw_transfer([nbytes] + [0] * (rw.world_size() - 1), keeps_own=False)
    return Workload(name, target, contenders, weights(0), raw)
