"""Tensors on an accelerator. They move device to device over the torch group, and nothing here waits for them.

Where the group's backend is gloo, they take the way over the host instead.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

from rankwise.collectives.buffers import as_bytes, dense, own_device
from rankwise.collectives.call import Call
from rankwise.watch.torch_groups import backend_for


def travels_as(call: Call, kind: str) -> str:
    """The kind of device on which a tensor of this kind travels."""
    if kind in ("cpu", "numpy") or call.channel.size == 1 or backend_for(call.group, kind) != "gloo":
        return kind
    return "cpu"


def stage(call: Call, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a block, on the device on which it travels."""
    if not tensor.is_cpu:
        tensor = tensor.detach().to(own_device(travels_as(call, tensor.device.type)))
    return dense(tensor)


def gather(call: Call, output: torch.Tensor, own: torch.Tensor | None, rows: Sequence[int]) -> None:
    """Fill `output` with `rows[rank]` rows from each rank."""
    if len(rows) > 1 and len(set(rows)) == 1 and own is not None:
        # The name changed in torch 2.13, where the old one warns.
        gather_even = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather_even(as_bytes(output), as_bytes(own), group=call.group)
        return
    parts = [output[start:stop] for start, stop in pairwise(accumulate(rows, initial=0))]
    if own is not None and own.numel():
        parts[call.channel.rank].copy_(own)
    spread(call, [[part] for part in parts])


def spread(call: Call, blocks: Sequence[Sequence[torch.Tensor]]) -> None:
    """Fill every rank's blocks on every rank."""
    for source, owned in zip(call.channel.members, blocks, strict=True):
        for block in owned:
            if block.numel() and call.channel.size > 1:
                dist.broadcast(as_bytes(block), source, group=call.group)


def collect(call: Call, blocks: Sequence[Sequence[torch.Tensor]], destination: int) -> None:
    """Fill every rank's blocks on one rank. Data flows one way only, so unbatched calls cannot deadlock."""
    rank, members = call.channel.rank, call.channel.members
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
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(values.chunk(len(shares))[call.channel.rank], values, group=call.group)
    else:
        dist.all_reduce(values, group=call.group)


def _extreme(call: Call, values: torch.Tensor, op: str) -> None:
    # nccl does not promise that a NaN survives a comparison, so it travels as a flag of its own.
    is_nan = values.isnan().to(torch.uint8) if values.is_floating_point() else None
    dist.all_reduce(values, dist.ReduceOp.MIN if op == "min" else dist.ReduceOp.MAX, group=call.group)
    if is_nan is not None:
        dist.all_reduce(is_nan, dist.ReduceOp.MAX, group=call.group)
        values.masked_fill_(is_nan.bool(), torch.nan)
