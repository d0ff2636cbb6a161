"""What this process is doing, as seen from another thread."""

import linecache
import os
import re
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rankwise.watch import stacks
from rankwise.watch.state import State, Wait, WaitKind
from rankwise.watch.torch_groups import issued_counts

_WAITS_FOR_A_RESULT = re.compile(r"\.(wait|item|to|cuda|cpu|tolist|synchronize)\(|_synchronize\(")


class Call(NamedTuple):
    """A rankwise collective in progress."""

    name: str
    group: str
    number: int
    members: Sequence[int] | None
    patient: bool
    interrupt: Callable[[], None]


# The collectives write these, and the watch reads them. It costs a call two dictionary updates.
calls: dict[int, Call] = {}  # by thread
done: dict[str, int] = {}  # by group


class Sampler:
    """Takes this rank's State, and times how long it has stood still."""

    def __init__(self, rank: int, *, asynchronous: bool) -> None:
        self.identity = State(rank, socket.gethostname(), os.getpid())
        self._asynchronous = asynchronous
        self._position: object = None
        self._serial = 0
        self._seconds = 0.0

    def counts(self) -> State:
        return replace(self.identity, done=done.copy(), issued=issued_counts())

    def sample(self, elapsed: float) -> State:
        """`elapsed` is the time since the last sample."""
        thread, call = next(iter(calls.copy().items()), (0, None))
        running = sys._current_frames()
        top = running.get(threading.main_thread().ident or 0)
        frames = stacks.frames_of(top)
        if call and running.get(thread) is not top:  # On a GPU, backward runs on a thread of its own.
            frames += stacks.frames_of(running.get(thread))
        state = self.counts()
        position = (call.group, call.number) if call else (frames, top and top.f_lasti, state)
        del running, top  # Frames keep tensors alive.
        if position == self._position:
            self._seconds += elapsed
        else:
            self._position, self._serial, self._seconds = position, self._serial + 1, 0.0
        wait = None
        if call:
            kind: WaitKind = "patient" if call.patient else "ours"
            wait = Wait(kind, call.name, "", group=call.group, number=call.number, members=call.members)
        # Without torch's counts, a busy loop would look like one long wait. There are none before the first group.
        elif frames and (state.issued or stacks.torch_call(frames) == "torch.distributed.init_process_group"):
            wait = self._wait_in_torch(frames)
        if wait:
            wait = replace(wait, site=stacks.site(frames), seconds=self._seconds, serial=self._serial)
        return replace(state, stack=stacks.condense(frames), wait=wait)

    def _wait_in_torch(self, frames: Sequence[stacks.Frame]) -> Wait | None:
        file, line, _ = frames[-1]
        if call := stacks.torch_call(frames):
            return Wait("likely" if call == "backward" else "raw", call, "")
        if self._seconds and _WAITS_FOR_A_RESULT.search(linecache.getline(file, line)):
            return Wait("likely", "a torch.distributed call", "")
        return Wait("possible", "a torch.distributed call", "") if self._asynchronous else None
