"""The copy of a rank's share that is written while training goes on."""

import contextlib
from collections.abc import Sequence

import torch

from rankwise.checkpoints.dcp import Item
from rankwise.collectives import buffers

_LEAST_FOR_THREADS = 256 << 10  # torch can copy on several cores, but takes longer to begin.


class Copies:
    """Host memory that is used again at each save, since it takes longer to pin, or to fault in, than to fill."""

    def __init__(self) -> None:
        self._memory: list[tuple[torch.Tensor, bool]] = []  # For each pack, and whether it is pinned.

    def of(self, items: Sequence[Item]) -> list[Item]:
        """The earlier copies must have been written. It waits once for each device."""
        # Wide dtypes come first, so that each tensor is aligned.
        tensors = sorted(
            (each for each in items if each.dtype), key=lambda each: (each.content.is_cpu, -each.content.itemsize)
        )
        copied, busy = [each for each in items if not each.dtype], set()
        with torch.inference_mode(False):  # Or the memory could not be used again outside it.
            for number, pack in enumerate(buffers.in_packs(tensors, lambda each: each.content)):
                sources = [each.content for each in pack]
                memory, is_pinned = self._memory_for(number, sources)
                copies = buffers.split_bytes(memory, sources)
                if sources[0].is_cpu:
                    for copy, source in zip(copies, sources, strict=True):
                        _copy_on_cpu(source, copy)
                else:
                    data = buffers.joined_bytes(sources)
                    memory[: len(data)].copy_(data, non_blocking=is_pinned)
                    busy |= {data.device} if is_pinned else set()
                    del data  # The next pack can then have its room on the device.
                copied += [item._replace(content=copy) for item, copy in zip(pack, copies, strict=True)]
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


def _copy_on_cpu(source: torch.Tensor, copy: memoryview) -> None:
    if 0 < len(copy) < _LEAST_FOR_THREADS:
        copy[:] = buffers.memory_of(buffers.dense(source))
    elif copy:
        torch.frombuffer(copy, dtype=torch.uint8).view(source.dtype).view(source.shape).copy_(source)


def _allocate(nbytes: int, *, pins: bool) -> tuple[torch.Tensor, bool]:
    if pins:
        with contextlib.suppress(RuntimeError):  # A host or a container may limit how much is pinned.
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True), True
    return buffers.allocate_tensor("cpu", "torch.uint8", [nbytes]), False
