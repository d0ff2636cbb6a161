"""The stacks of a rank's loader workers.

A thread in each worker sends its stack to the rank while it loads. Unlike a signal, that disturbs no system call, and
works while the worker waits for a dead file server.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankwise import stacks
from rankwise.monitor import threads, times
from rankwise.monitor.protocol import LoaderWorker
from rankwise.monitor.sockets import NO_SIGPIPE
from rankwise.timeouts import ServiceThread
from rankwise.torch_internals.loaders import frames_of_loading, when_loader_worker_starts

_MOST_WORKERS = 4


class _Heard(NamedTuple):
    time: float
    stack: Sequence[str]


class WorkerStacks:
    """The rank's end. Workers get `sender`."""

    def __init__(self) -> None:
        self._receiver, self.sender = socket.socketpair(type=socket.SOCK_DGRAM)
        self._receiver.setblocking(False)
        self.sender.setblocking(False)
        self._heard: dict[int, _Heard] = {}  # by pid

    def receive(self, now: float) -> None:
        with contextlib.suppress(OSError, ValueError):
            while True:
                pid, stack = json.loads(self._receiver.recv(1 << 16))
                self._heard[pid] = _Heard(now, stack)
        self._heard = {pid: heard for pid, heard in self._heard.items() if now - heard.time < 3 * times.WORKER_STACK}

    def describe(self, workers: Sequence[tuple[int, int]]) -> list[LoaderWorker]:
        """Of these ids and pids, the first, whose batch is awaited, and the others that are loading."""
        stack_of = {pid: heard.stack for pid, heard in self._heard.items()}
        known = [LoaderWorker(number, pid, stack_of.get(pid, ())) for number, pid in workers]
        return [*known[:1], *(worker for worker in known[1:] if worker.stack)][:_MOST_WORKERS]

    def close(self) -> None:
        self._receiver.close()
        self.sender.close()

    def leave_to_parent(self) -> None:
        """Prepares a forked child, which may become a worker."""
        self._receiver.close()
        when_loader_worker_starts(lambda: send_stacks(self.sender))


def send_stacks(sender: socket.socket) -> None:
    """Starts the thread with which a worker sends its stack."""

    def run() -> None:
        while True:
            time.sleep(times.WORKER_STACK)
            if frames := frames_of_loading(threads.frames_of_main_thread()):
                with contextlib.suppress(OSError):  # The rank may have left the job.
                    message = json.dumps([os.getpid(), stacks.condense(frames)]).encode()
                    sender.send(message, socket.MSG_DONTWAIT | NO_SIGPIPE)

    with contextlib.suppress(RuntimeError):  # No thread is free.
        ServiceThread(run, "rankwise-stacks").start()


def send_stacks_and_call(sender: socket.socket, users_own: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn`, for workers that are not forked."""
    send_stacks(sender)
    if users_own:
        users_own(worker_id)
