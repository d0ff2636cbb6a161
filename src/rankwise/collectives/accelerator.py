"""Tensors on an accelerator. They move device to device over the torch group, and nothing here waits for them.

Where the group's backend is gloo, they take the way over the host instead.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from rankwise import torch_internals
from rankwise.collectives.buffers import as_bytes, dense, own_device
from rankwise.comm.call import Call

# Up to here an uneven gather is padded, to be one call. Beyond, it is one broadcast per rank, and needs no room.
_MOST_PADDED_BYTES = 16 << 20


def travels_as(call: Call, kind: str) -> str:
    """The kind of device on which a tensor of this kind travels."""
    if kind in ("cpu", "numpy") or call.size == 1 or torch_internals.backend_for(call.group, kind) != "gloo":
        return kind
    return "cpu"


def stage(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a block, on the device on which it travels."""
    if not tensor.is_cpu:
        tensor = tensor.detach().to(own_device(travels_as(call, tensor.device.type)))
    return dense(tensor)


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
        torch_internals.all_gather_single(whole, mine, call.group)
    else:
        padded, slots = whole.new_empty(max(sizes)), whole.new_empty(len(sizes), max(sizes))
        padded[: len(mine)].copy_(mine)
        torch_internals.all_gather_single(slots.view(-1), padded, call.group)
        torch.cat([slot[:size] for slot, size in zip(slots, sizes, strict=True)], out=whole)


def spread(call: Call, blocks: Sequence[Sequence[torch.Tensor]]) -> None:
    """Fill every rank's blocks on every rank."""
    for source, owned in zip(call.communicator.members, blocks, strict=True):
        for block in owned:
            if block.numel() and call.size > 1:
                dist.broadcast(as_bytes(block), source, group=call.group)


def collect(call: Call, blocks: Sequence[Sequence[torch.Tensor]], destination: int) -> None:
    """Fill every rank's blocks on one rank. Data flows one way only, so unbatched calls cannot deadlock."""
    rank, members = call.rank, call.communicator.members
    for source, owned in enumerate(blocks):
        for block in owned:
            if block.numel() and rank == destination != source:
                dist.recv(as_bytes(block), members[source], group=call.group)
            elif block.numel() and rank == source != destination:
                dist.send(as_bytes(block), members[destination], group=call.group)


def reduce(call: Call, flat: torch.Tensor, op: str, shares: Sequence[int] | None) -> None:
    """Combine a flat tensor over the ranks, in place. With `shares`, a rank needs only its own part."""
    values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
    if op in ("min", "max"):
        _extreme(call, values, op)
    elif shares and len(set(shares)) == 1:
        torch_internals.reduce_scatter_single(values.chunk(len(shares))[call.rank], values, call.group)
    else:
        dist.all_reduce(values, group=call.group)


def _extreme(call: Call, values: torch.Tensor, op: str) -> None:
    # nccl does not promise that a NaN survives a comparison, so it travels as a flag of its own.
    is_nan = values.isnan().to(torch.uint8) if values.is_floating_point() else None
    dist.all_reduce(values, dist.ReduceOp.MIN if op == "min" else dist.ReduceOp.MAX, group=call.group)
    if is_nan is not None:
        dist.all_reduce(is_nan, dist.ReduceOp.MAX, group=call.group)
        values.masked_fill_(is_nan.bool(), torch.nan)
