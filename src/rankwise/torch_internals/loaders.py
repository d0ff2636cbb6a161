"""The workers of torch's DataLoader."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from rankwise.torch_internals import instances_of, optional
from rankwise.torch_internals.frames import Stack

LOADER_WORKER_NAME = "pt_data_worker"
_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")
_QUEUES = os.path.join("multiprocessing", "queues.py")


@optional("naming the loader worker that a rank waits for", lambda frames: [])
def awaited_workers(frames: Sequence[FrameType]) -> list[tuple[int, int]]:
    """If a stack waits for a DataLoader: the ids and pids of its workers, first the one whose batch is next."""
    for frame in frames:
        if frame.f_code.co_name == "_get_data" and frame.f_code.co_filename.endswith(_LOADER):
            if (batches := frame.f_locals.get("self")) is None:  # It has returned meanwhile.
                break
            awaited = batches._task_info.get(batches._rcvd_idx, (None,))[0]
            return sorted(enumerate(worker.pid for worker in batches._workers), key=lambda each: each[0] != awaited)
    return []


def init_function_of_worker(frames: Iterable[FrameType]) -> Any:
    """In a loader worker, with the frames of its stack: the loader's `worker_init_fn`."""
    return next((each.f_locals.get("init_fn") for each in frames if is_worker_loop(each)), None)


def is_worker_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_worker_loop"


def frames_of_loading(frames: Stack) -> Stack:
    """Of a worker's stack, what its loop has called. Nothing while it waits for work."""
    start = next((index for index, (_, _, function) in enumerate(frames) if function == "_worker_loop"), len(frames))
    called = frames[start + 1 :]
    is_idle = any(file.endswith(_QUEUES) for file, _, _ in called[:1])
    return () if is_idle else called


@optional("finding a DataLoader's workers", list)
def loader_workers() -> list[Any]:
    """The processes of the iterators that are alive."""
    kind = torch.utils.data.dataloader._BaseDataLoaderIter  # That of torchdata's loader too.
    return [worker for each in instances_of(kind) for worker in vars(each).get("_workers", ())]


@contextlib.contextmanager
def hiding_loader_worker() -> Iterator[None]:
    """Inside, `get_worker_info` gives None."""
    earlier = _swap_worker_info(None)
    try:
        yield
    finally:
        _swap_worker_info(earlier)


@optional("sharding a stream that divides itself among loader workers", lambda info: None)
def _swap_worker_info(info: object) -> object:
    worker: Any = torch.utils.data._utils.worker
    earlier, worker._worker_info = worker._worker_info, info
    return earlier


@optional("shielding the workers of torch's DataLoader", lambda call: None)
def when_loader_worker_starts(call: Callable[[], None]) -> None:
    """In a forked child. If it becomes a DataLoader's worker, `call` runs once torch has set its signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        set_handlers()
        call()

    handling._set_worker_signal_handlers = set_handlers_and_call


def stay_in_saved_epoch(loader: Any) -> bool:
    """Keep torchdata's loader from starting the next epoch as it resumes. Returns whether the saved one has more."""
    if not (state := getattr(loader, "next_iter_state", None)):
        return False
    loader.next_iter_state = state | {"_iterator_finished": False}
    return not state.get("_iterator_finished")


@contextlib.contextmanager
def resuming(loader: Any) -> Iterator[None]:
    """torchdata's loader counts twice the batches that it reads again, so the next resume would skip as many."""
    state = getattr(loader, "next_iter_state", None) or {}
    if state and (workers := len(state.get("_snapshot", {}).get("_worker_snapshots", ()))) != loader.num_workers:
        raise ValueError(f"This loader's place was saved with num_workers={workers}, and fits no other number.")
    saved = state.get("_snapshot", {}).get("_snapshot_step") or state.get("_num_yielded")
    yield
    if saved and getattr(loader._iterator, "_num_yielded", None) == 2 * saved + state.get("_steps_since_snapshot", 0):
        loader._iterator._num_yielded -= saved
        if "_snapshot" in state:
            loader._iterator._snapshot["_snapshot_step"] -= saved
