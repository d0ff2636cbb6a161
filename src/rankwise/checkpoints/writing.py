"""Copying a rank's share of the state, and writing the copies as one step."""

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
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
from rankwise.timeouts import run_into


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
        """Write the step, and return its folder. If that fails, the unfinished files are deleted."""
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

    def commit_and_prune(self, keep: int | None, damaged: Collection[int], *, is_first_save: bool) -> None:
        """A run's first save also points out a later step in the directory, which may be another run's."""
        folder = self.commit()

        def prune() -> None:
            try:
                newest = max((each.step for each in folders.find(self.directory)), default=self.step)
                if is_first_save and newest > self.step and newest not in damaged:
                    notify(
                        f"step {self.step} is saved, but {self.directory} also holds step {newest}, which "
                        "restore() would take. Move the later steps elsewhere, or use another directory."
                    )
                folders.prune(folder, self.step, keep, damaged)
            except OSError as error:
                notify(f"step {self.step} is saved, but an older checkpoint cannot be deleted ({summarize(error)}).")

        self.phases.on_main(prune)


def in_a_thread(write: Callable[[], None]) -> Future[None]:
    """Python waits for the thread at exit."""
    future: Future[None] = Future()
    threading.Thread(target=run_into, args=(future, write), name="checkpoint-writer", daemon=False).start()
    return future


def _identity(key: str, chunk: Chunk) -> tuple[object, ...]:
    return key, chunk.offsets, chunk.values.shape, chunk.values.dtype
