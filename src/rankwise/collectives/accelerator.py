"""Tensors on an accelerator. They move device to device over the torch group, or with gloo over the host.

No call touches the device before the ranks' headers agree. A rank that is a DDP step ahead has queued a collective that
never ends. Reading a value would then hang, and so can a launch, as CUDA waits for the device to load a kernel.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from rankwise.collectives.buffers import as_bytes, dense, own_device
from rankwise.collectives.dispatch import Group, communicator_for, run
from rankwise.comm import headers
from rankwise.comm.communicator import Call, Communicator
from rankwise.comm.headers import DisagreementError
from rankwise.messages import summarize
from rankwise.timeouts import within
from rankwise.torch_internals.groups import (
    all_gather_single,
    backend_for,
    nccl_backends,
    nccl_error,
    reduce_scatter_single,
)

Value = TypeVar("Value")

# Up to here an uneven gather is padded, to be one call. Beyond, it is one broadcast per rank, and needs no room.
_MOST_PADDED_BYTES = 16 << 20
_LARGEST_PACKED = 256 << 10


def travels_as(call: Call, kind: str) -> str:
    """The kind of device on which a tensor of this kind travels."""
    if kind in ("cpu", "numpy") or call.size == 1 or backend_for(call.group, kind) != "gloo":
        return kind
    return "cpu"


def stage(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a block, on the device on which it travels."""
    return dense(tensor if tensor.is_cpu else move(call, tensor))


def move(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(own_device(travels_as(call, tensor.device.type)))


def require_same_order(call: Call) -> None:
    """After the headers. nccl would pair an earlier collective of a rank that is ahead with the others' next."""
    counts = call.differing_notes.get(headers.NCCL_CALLS)
    if counts is None or None in counts:
        return
    passed = {}
    for variant, count in enumerate(map(int, call.agree(b"%d" % counts[call.rank]).forms)):
        lead = count - min(counts)
        passed[variant] = f"{count} started" + (f", which is {lead} ahead" if lead else "")
    raise DisagreementError(
        "some are ahead in the group's collectives, so nccl would pair different calls",
        passed,
        "Every rank must make the same DDP steps and torch.distributed calls. Look for loaders of different lengths.",
    )


def require_same_order_for(call: Call, kinds: Iterable[str]) -> None:
    """The order does not matter to values on the host. `kinds` must be the same on all ranks."""
    if call.differing_notes and not {"cpu", "numpy"}.issuperset(kinds):
        require_same_order(call)


def meet_first(name: str, group: Group | Communicator | None) -> None:
    """For a call whose header would hold what it has read from the device."""

    def meet(call: Call) -> None:
        call.meet()
        require_same_order(call)

    if (group if isinstance(group, Communicator) else communicator_for(group, name)).count_nccl_calls:
        run(name, group, meet)


def combine(
    name: str,
    group: Group | None,
    inputs: Callable[[], Iterable[object]],
    read: Callable[[], Value],
    function: Callable[[Value, Value], Value],
) -> Value:
    """Combine what each rank reads from its `inputs`. Only if some are on a device does that take a second header."""

    def merge(earlier: tuple[Value] | None, later: tuple[Value] | None) -> tuple[Value] | None:
        return earlier and later and (function(earlier[0], later[0]),)

    def first(call: Call) -> tuple[Value] | None:
        waits = call.size > 1 and any(isinstance(each, torch.Tensor) and not each.is_cpu for each in inputs())
        total = call.combine(None if waits else (read(),), merge)
        if total is None:
            require_same_order(call)
        return total

    total = run(name, group, first)
    return total[0] if total else run(name, group, lambda call: call.combine(read(), function))


def finish_queued_work(seconds: float) -> str | None:
    """After a failure, a collective may never end. Returns why the device is not idle."""
    if nccl_backends():
        stream = torch.cuda.current_stream(own_device("cuda"))  # Another may hold an `irecv` that is sent to later.
        try:
            within(seconds, stream.synchronize)
        except (TimeoutError, RuntimeError) as error:
            return f"the GPU has not finished its queued work ({summarize(error)})"
    return None


def aborted_work() -> str | None:
    """An aborted collective leaves garbage, which later kernels go on with. Ask once the device has finished."""
    error = nccl_error()
    return error and f"nccl has aborted a collective ({error}), so the values on the GPU may be garbage"


def gather(call: Call, output: torch.Tensor, own: torch.Tensor | None, rows: Sequence[int]) -> None:
    """Fill `output` with `rows[rank]` rows from each rank."""
    whole = as_bytes(output)
    sizes = [count * (len(whole) // len(output)) for count in rows]
    mine = as_bytes(own) if own is not None and rows[call.rank] else whole[:0]
    if len(sizes) == 1 or (len(set(sizes)) > 1 and max(sizes) * len(sizes) > _MOST_PADDED_BYTES):
        parts = whole.split(sizes)
        parts[call.rank].copy_(mine)
        spread(call, [[part] for part in parts])
    elif len(set(sizes)) == 1:
        all_gather_single(whole, mine, call.group)
    else:
        padded, slots = whole.new_empty(max(sizes)), whole.new_empty(len(sizes), max(sizes))
        padded[: len(mine)].copy_(mine)
        all_gather_single(slots.view(-1), padded, call.group)
        torch.cat([slot[:size] for slot, size in zip(slots, sizes, strict=True)], out=whole)


def spread(call: Call, blocks: Sequence[Sequence[torch.Tensor]]) -> None:
    """Fill every rank's blocks on every rank."""
    for source, owned in zip(call.communicator.members, blocks, strict=True):
        for pack in _packs([as_bytes(block) for block in owned if block.numel() and call.size > 1]):
            _broadcast(call, pack, source)


def _packs(blocks: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Small blocks share a broadcast, as each call costs more than their copy. A large one has its own."""
    small: list[list[torch.Tensor]] = []
    room = 0
    for block in blocks:
        if block.nbytes < _LARGEST_PACKED:
            if block.nbytes > room:
                small.append([])
                room = _MOST_PADDED_BYTES
            small[-1].append(block)
            room -= block.nbytes
    return [*small, *([block] for block in blocks if block.nbytes >= _LARGEST_PACKED)]


def _broadcast(call: Call, pack: Sequence[torch.Tensor], source: int) -> None:
    if len(pack) == 1:
        dist.broadcast(pack[0], source, group=call.group)
    elif source == call.communicator.members[call.rank]:
        dist.broadcast(torch.cat(list(pack)), source, group=call.group)
    else:
        sizes = [block.nbytes for block in pack]
        arrived = pack[0].new_empty(sum(sizes))
        dist.broadcast(arrived, source, group=call.group)
        for block, part in zip(pack, arrived.split(sizes), strict=True):
            block.copy_(part)


def collect(call: Call, blocks: Sequence[Sequence[torch.Tensor]], destination: int, kind: str) -> None:
    """Fill every rank's blocks on one rank. Outside a batch, nccl would make a communicator for each pair."""
    if not call.nccl_calls:  # A group's first call takes all members, and here some may have nothing to send.
        dist.all_reduce(torch.zeros(1, device=own_device(kind)), group=call.group)
    members = call.communicator.members
    if call.rank == destination:
        arriving = ((members[source], owned) for source, owned in enumerate(blocks) if source != destination)
        wanted = [(block, peer) for peer, owned in arriving for block in owned]
    else:
        wanted = [(block, members[destination]) for block in blocks[call.rank]]
    how = dist.irecv if call.rank == destination else dist.isend
    batch = [dist.P2POp(how, as_bytes(block), peer, call.group) for block, peer in wanted if block.numel()]
    for work in dist.batch_isend_irecv(batch) if batch else ():
        work.wait()  # This holds up the stream, not the host.


def reduce(call: Call, flat: torch.Tensor, op: str, shares: Sequence[int] | None) -> None:
    """Combine a flat tensor over the ranks, in place. With `shares`, a rank needs only its own part."""
    values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    if op in ("min", "max"):
        _extreme(call, values, op)
    elif shares and max(shares) * len(shares) <= 2 * sum(shares):  # An all-reduce moves every value twice.
        _reduce_scatter(call, values, [share * (len(values) // sum(shares)) for share in shares])
    else:
        dist.all_reduce(values, group=call.group)


def _reduce_scatter(call: Call, values: torch.Tensor, sizes: list[int]) -> None:
    parts, most = values.split(sizes), max(sizes)
    if min(sizes) == most:
        reduce_scatter_single(parts[call.rank], values, call.group)
        return
    zeros, total = values.new_zeros(most), values.new_empty(most)
    padded = torch.cat([piece for part in parts for piece in (part, zeros[len(part) :])])
    reduce_scatter_single(total, padded, call.group)
    parts[call.rank].copy_(total[: sizes[call.rank]])


def _extreme(call: Call, values: torch.Tensor, op: str) -> None:
    # nccl does not promise that a NaN survives a comparison, so it travels as a flag of its own.
    is_nan = values.isnan().to(torch.uint8) if values.is_floating_point() else None
    dist.all_reduce(values, dist.ReduceOp.MIN if op == "min" else dist.ReduceOp.MAX, group=call.group)
    if is_nan is not None:
        dist.all_reduce(is_nan, dist.ReduceOp.MAX, group=call.group)
        values.masked_fill_(is_nan.bool(), torch.nan)
