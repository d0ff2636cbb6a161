"""Filling the tensors and arrays that `all_gather` returns, once the headers have told their sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch

from rankwise.collectives import accelerator, buffers
from rankwise.collectives.buffers import Block
from rankwise.collectives.rows import Joined
from rankwise.comm import algorithms
from rankwise.comm.call import Call

# Along another axis than 0, a larger output arrives in slices. That needs room for one, not for a second output.
_MOST_BYTES_TURNED_WHOLE, _SLICES = 4 << 20, 8
_FEWEST_SHARING_A_MESSAGE, _SHARED_MESSAGE_BYTES = 4, 1 << 20


@dataclass(slots=True)
class Output:
    """One leaf of the result. `own` and `value` are turned so that their rows come first."""

    joined: Joined
    sizes: Sequence[int]
    """The number of rows from each rank."""
    own: Block | None
    value: Any = None


def receive(call: Call, outputs: Sequence[Output], inlined: Sequence[Sequence[Any]]) -> None:
    """`inlined` has, for each output and rank, the bytes that came in the header, or None."""
    on_host = []
    for output, parts in zip(outputs, inlined, strict=True):
        joined = output.joined
        if not joined.is_block:
            continue
        shape = (sum(output.sizes), *joined.row_shape)
        kind = accelerator.travels_as(call, joined.kind)
        if kind in ("cpu", "numpy") and joined.pad is None and None not in parts:  # A header's rows are not padded.
            output.value = buffers.from_bytes(b"".join(parts), joined.dtype, shape)
            continue
        if joined.axis and math.prod(shape) * buffers.item_size(joined.dtype) > _MOST_BYTES_TURNED_WHOLE:
            _receive_in_slices(call, output, kind)
            continue
        block = output.value = buffers.allocate(kind, joined.dtype, shape)
        if not block.nbytes:
            continue
        if joined.axis and output.own is not None:
            output.own = buffers.contiguous(output.own)
        if buffers.is_on_host(block):
            on_host.append(output)
        else:
            accelerator.gather(call, output.value, output.own, output.sizes)  # type: ignore[arg-type]
    if on_host:
        _receive_on_host(call, on_host)


def _receive_on_host(call: Call, outputs: Sequence[Output]) -> None:
    small = [output for output in outputs if output.value.nbytes < buffers.SMALLEST_MESSAGE]
    if len(small) >= _FEWEST_SHARING_A_MESSAGE:
        for batch in _batches(small):
            own = [b"" if output.own is None else buffers.read(output.own) for output in batch]
            by_rank = [parts for _, parts in algorithms.share(call.peers, (None, own))]
            for output, parts in zip(batch, zip(*by_rank, strict=True), strict=True):
                buffers.write(output.value, 0, b"".join(parts))
        outputs = [output for output in outputs if output.value.nbytes >= buffers.SMALLEST_MESSAGE]
    _transfer(call, outputs)


def _batches(outputs: Sequence[Output]) -> Iterator[list[Output]]:
    """A shared message is copied several times on its way, so it stays small."""
    ends = accumulate(output.value.nbytes for output in outputs)
    for _, batch in groupby(zip(ends, outputs, strict=True), lambda pair: pair[0] // _SHARED_MESSAGE_BYTES):
        yield [output for _, output in batch]


def _transfer(call: Call, outputs: Sequence[Output]) -> None:
    """Receive straight into the outputs, and copy this rank's own rows while the others' arrive."""
    with_starts = [(output, [0, *accumulate(output.sizes)]) for output in outputs]

    def pieces(first: int, stop: int) -> list[torch.Tensor]:
        spans = [(output.value, starts[first], starts[stop]) for output, starts in with_starts]
        return [buffers.as_tensor(block[start:end]) for block, start, end in spans if end > start]

    def copy_own_rows() -> None:
        for output, starts in with_starts:
            if output.own is not None:
                row_bytes = output.value.nbytes // starts[-1]
                buffers.write(output.value, row_bytes * starts[call.rank], output.own)

    own = [buffers.as_tensor(output.own) for output in outputs if output.own is not None]
    algorithms.spread(call.peers, pieces, own, copy_own_rows)


def _receive_in_slices(call: Call, output: Output, kind: str) -> None:
    """As bytes, each rank's part is a table, and the result is those tables side by side."""
    joined, sizes, axis = output.joined, output.sizes, output.joined.axis
    before, after = joined.row_shape[:axis], joined.row_shape[axis:]
    result = buffers.allocate(kind, joined.dtype, (*before, sum(sizes), *after))
    output.value = _moved(result, axis, 0)
    whole = _as_table(result, math.prod(before))
    own = None if output.own is None else _as_table(buffers.contiguous(_moved(output.own, 0, axis)), len(whole))
    height = math.ceil(len(whole) / _SLICES)
    room = whole if len(whole) == 1 else whole.new_empty(height, whole.shape[1])
    for start in range(0, len(whole), height):
        target = whole[start : start + height]
        arrived = room[: len(target)].view(sum(sizes), -1)
        part = Output(joined, sizes, None if own is None else own[start : start + height], arrived)
        if arrived.is_cpu:
            _transfer(call, [part])
        else:
            accelerator.gather(call, arrived, part.own, sizes)  # type: ignore[arg-type]
        if room is not whole:
            torch.cat([each.view(len(target), -1) for each in arrived.split(list(sizes)) if len(each)], 1, out=target)


def _moved(block: Block, source: int, destination: int) -> Block:
    if isinstance(block, np.ndarray):
        return np.moveaxis(block, source, destination)
    return block.movedim(source, destination)


def _as_table(block: Block, height: int) -> torch.Tensor:
    return buffers.as_bytes(buffers.as_tensor(block)).view(height, -1)
