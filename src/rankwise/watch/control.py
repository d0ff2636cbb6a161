"""Starting and stopping the watch, and asking it. With the watch off, asking yields nothing."""

import json
import os
import socket
from collections.abc import Sequence

from rankwise.messages import notify
from rankwise.rendezvous.meeting import Meeting
from rankwise.rendezvous.network import listen
from rankwise.watch import activity
from rankwise.watch.state import Cause, Ending, State, Wait
from rankwise.watch.watcher import Watcher

_watcher: Watcher | None = None


def start(meeting: Meeting, rank: int, size: int, threshold: float, *, asynchronous: bool) -> None:
    """Every rank must call this. A `threshold` of 0 leaves the watch off."""
    global _watcher
    watcher = Watcher(rank, size, threshold, asynchronous=asynchronous) if threshold else None
    judges = (0, meeting.assignment.backup_coordinator)  # So that one is left if a host fails.
    if rank in judges:
        post = None
        if watcher:
            listener, token = listen(meeting.address, 0), os.urandom(16).hex()
            watcher.preside(listener, token)
            host = socket.gethostname()
            post = [meeting.address or host, listener.getsockname()[1], token, host, os.getpid()]
        meeting.store.set(f"judge/{rank}", json.dumps(post))
    if watcher is None:
        return
    for judge in judges:
        if post := json.loads(meeting.store.get(f"judge/{judge}")):
            address, port, token, host, pid = post
            try:
                watcher.report_to(State(judge, host, pid), socket.create_connection((address, port), 30), token)
            except OSError as error:
                notify(f"rank {rank} cannot send heartbeats to {address} ({error}); reports will lack it.")
    watcher.start()
    _watcher = watcher


def explain(*, timed_out: bool, wait: Wait | None = None) -> Cause | None:
    return _watcher.explain(timed_out=timed_out, wait=wait) if _watcher else None


def give_up(cause: Cause) -> None:
    """Pass a cause on, so that those who wait for this rank name the first cause, not this rank."""
    end(Ending("gave up", cause.text, tuple(cause.ranks)))


def end(ending: Ending, stack: Sequence[str] = ()) -> None:
    if _watcher:
        _watcher.end(ending, stack)


def stop(linger: float = 0) -> None:
    global _watcher
    if _watcher:
        _watcher.end(Ending("left"))
        _watcher.stop(linger)
    _watcher = None
    activity.done.clear()


def _forget() -> None:
    """In a forked child, which has the watcher's sockets but not its thread."""
    global _watcher
    if _watcher:
        _watcher.close()
    _watcher = None
    activity.calls.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
