"""The copy of a rank's share that is written while training goes on."""

import contextlib
from collections.abc import Sequence

import torch

from rankwise.checkpoints.dcp import Chunk, Item
from rankwise.collectives import buffers


class Copies:
    """Host memory that is used again at each save, since it takes longer to pin, or to fault in, than to fill."""

    def __init__(self) -> None:
        self._memory: list[tuple[torch.Tensor, bool]] = []  # For each pack, and whether it is pinned.

    def of(self, items: Sequence[Item]) -> list[Item]:
        """The earlier copies must have been written. It waits once for each device."""
        chunks = [(at, item.content) for at, item in enumerate(items) if isinstance(item.content, Chunk)]
        # Wide dtypes come first, so that each tensor is aligned.
        chunks.sort(key=lambda each: (each[1].values.device.type, -each[1].values.itemsize))
        copied, busy = [*items], set()
        with torch.inference_mode(False):  # Or the memory could not be used again outside it.
            for number, pack in enumerate(buffers.in_packs(chunks, lambda each: each[1].values)):
                sources = [chunk.values for _, chunk in pack]
                memory, is_pinned = self._memory_for(number, sources)
                copies = buffers.split_bytes(memory, sources)
                if sources[0].is_cpu:
                    for copy, source in zip(copies, sources, strict=True):
                        copy.copy_(source)
                else:
                    data = buffers.joined_bytes(sources)
                    memory[: len(data)].copy_(data, non_blocking=is_pinned)
                    busy |= {data.device} if is_pinned else set()
                    del data  # The next pack can then have its room on the device.
                for (at, chunk), copy in zip(pack, copies, strict=True):
                    copied[at] = items[at]._replace(content=Chunk(chunk.offsets, copy))
        for device in busy:
            torch.accelerator.current_stream(device).synchronize()
        return copied

    def release(self) -> None:
        self._memory = []

    def _memory_for(self, number: int, sources: Sequence[torch.Tensor]) -> tuple[torch.Tensor, bool]:
        nbytes = sum(each.nbytes for each in sources)
        if number == len(self._memory) or len(self._memory[number][0]) < nbytes:
            self._memory[number : number + 1] = [_allocate(nbytes, pins=sources[0].device.type in ("cuda", "xpu"))]
        return self._memory[number]


def _allocate(nbytes: int, *, pins: bool) -> tuple[torch.Tensor, bool]:
    if pins:
        with contextlib.suppress(RuntimeError):  # A host or a container may limit how much is pinned.
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True), True
    return buffers.allocate_tensor("cpu", "torch.uint8", [nbytes]), False
