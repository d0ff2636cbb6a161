"""Copying a rank's share of the state, and writing the copies as one step."""

import contextlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from rankwise.checkpoints import dcp, folders
from rankwise.checkpoints.dcp import Chunk, Item
from rankwise.checkpoints.phases import Phases
from rankwise.collectives import buffers
from rankwise.errors import PeerError
from rankwise.log import notify
from rankwise.messages import summarize


class Copies:
    """Host memory that is used again at each save, since fresh memory takes longer to fault in than to fill."""

    def __init__(self) -> None:
        self._memory: dict[tuple[object, ...], torch.Tensor] = {}

    def of(self, items: Sequence[Item]) -> list[Item]:
        """The earlier copies must have been written."""
        chunks = {_identity(item.key, item.content): item.content for item in items if isinstance(item.content, Chunk)}
        self._memory = {identity: memory for identity, memory in self._memory.items() if identity in chunks}
        with torch.inference_mode(False):  # Or the memory could not be used again outside it.
            for identity, (_, values) in chunks.items():
                if identity not in self._memory:
                    self._memory[identity] = buffers.allocate_tensor("cpu", buffers.dtype_of(values), values.shape)
                self._memory[identity].copy_(values)
        return [*map(self._copied, items)]

    def release(self) -> None:
        self._memory = {}

    def _copied(self, item: Item) -> Item:
        if isinstance(item.content, bytes):
            return item
        return item._replace(content=Chunk(item.content.offsets, self._memory[_identity(item.key, item.content)]))


class Write(NamedTuple):
    """Every rank has its own `directory`, since hosts may mount it in different places."""

    phases: Phases
    directory: Path
    step: int
    items: Sequence[Item]

    def commit(self, prefix: str = "") -> Path:
        """Write the step, and return its folder. If that fails, the disk gets its room back."""
        phases = self.phases
        folder = self.directory / phases.on_main(lambda: folders.begin(self.directory, self.step, prefix).name)
        try:
            parts = phases.collect(phases.on_all(lambda: dcp.write_part(folder, phases.rank, self.items)))
            phases.on_main(lambda: folders.commit(folder, dcp.write_metadata(folder, parts)))
        except Exception as error:
            all_have_stopped = not isinstance(error, PeerError) or error.recoverable
            if phases.rank == 0 and all_have_stopped and folders.is_unfinished(folder):
                with contextlib.suppress(OSError):
                    folders.delete(folder)
            raise
        return folder

    def commit_and_prune(self, keep: int | None, damaged: Collection[int], *, warns: bool) -> None:
        """If it `warns`, it says when the directory holds a later step, as that of another run."""
        folder = self.commit()

        def prune() -> None:
            try:
                later = [each.step for each in folders.find(self.directory) if each.step > self.step]
                if later and later[0] not in damaged and warns:
                    notify(
                        f"step {self.step} is saved, but {self.directory} also holds step {later[0]}, which "
                        "restore() would take. Move the later steps away, or use another directory."
                    )
                folders.prune(folder, self.step, keep, damaged)
            except OSError as error:
                notify(f"step {self.step} is saved, but an older checkpoint cannot be deleted ({summarize(error)}).")

        self.phases.on_main(prune)


def _identity(key: str, chunk: Chunk) -> tuple[object, ...]:
    return key, chunk.offsets, chunk.values.shape, chunk.values.dtype
