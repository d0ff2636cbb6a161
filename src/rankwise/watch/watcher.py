"""The thread that sends this rank's heartbeat, and wakes the rank when it waits for one that has ended."""

import contextlib
import json
import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from rankwise.messages import notify
from rankwise.watch import activity, stack_dump
from rankwise.watch.judge import INQUIRY_SECONDS, Judge
from rankwise.watch.link import Link
from rankwise.watch.report import describe_endings
from rankwise.watch.state import Cause, Ending, State, Wait, decode, encode
from rankwise.watch.torch_groups import break_gloo_groups, without_gloo
from rankwise.watch.verdict import culprits, has_failed, is_behind

_BEATS_PER_SECOND = 400  # The most that a judge hears. In larger jobs, each rank beats less often.
_SETTLE = 0.5  # A call younger than this may yet finish on data that is already under way.
_EXPLAIN_SECONDS = INQUIRY_SECONDS + 2
_EXIT_AFTER = 3.0


def beat_interval(size: int, threshold: float) -> float:
    return max(min(1.0, threshold / 4), size / _BEATS_PER_SECOND)


class Watcher:
    """Only the watcher's own thread touches the sockets. Other threads set a field and wake it."""

    def __init__(self, rank: int, size: int, threshold: float, *, asynchronous: bool) -> None:
        self._size, self._threshold, self._asynchronous = size, threshold, asynchronous
        self._sampler = activity.Sampler(rank, asynchronous=asynchronous)
        self._selector = selectors.DefaultSelector()
        self._alarm, self._bell = socket.socketpair()
        self._selector.register(self._alarm, selectors.EVENT_READ, lambda: self._alarm.recv(4096))
        self._judge: Judge | None = None
        self._judges: dict[Link, State] = {}
        self._polls: dict[Link, int] = {}  # the last that each judge sent
        self._ended: dict[int, State] = {}  # in order of ending
        self._thread = threading.Thread(target=self._run, name="rankwise-watch", daemon=True)
        self._beat_now = False
        self._ask: tuple[str, Wait | None] | None = None
        self._cause: Cause | None = None
        self._answered = threading.Event()
        self._told = False
        self._interrupted: tuple[int, float] | None = None  # which wait, and when
        self._final: State | None = None
        self._final_sent = threading.Event()
        self._stop_at: float | None = None

    def preside(self, listener: socket.socket, token: str) -> None:
        self._judge = Judge(listener, self._selector, self._sampler.identity.rank, self._size, token, self._threshold)

    def report_to(self, judge: State, connection: socket.socket, token: str) -> None:
        link = Link(connection, self._selector, self._on_line, self._on_end)
        link.send({"token": token, "state": encode(self._sampler.identity)})
        self._judges[link] = judge
        if judge.rank != self._sampler.identity.rank:
            stack_dump.enable(connection)

    def start(self) -> None:
        self._thread.start()

    def explain(self, *, timed_out: bool, wait: Wait | None = None) -> Cause | None:
        """Why the current call has failed. `wait` stands in for a call that has already raised."""
        self._ask = ("report" if timed_out else "cause", wait)
        if self._cause is None:
            self._wake()
            self._answered.wait(_EXPLAIN_SECONDS)
        self._ask, self._told = None, True
        return self._cause

    def end(self, ending: Ending, stack: Sequence[str] = ()) -> None:
        """Tell the job that this rank takes no further part. Only the first word counts."""
        if self._final is None:
            self._final = replace(self._sampler.counts(), stack=stack, ending=ending)
            self._wake()
            self._final_sent.wait(1)

    def stop(self, linger: float) -> None:
        """Call `end` first. This waits up to `linger` seconds for the other ranks to end too."""
        self._stop_at = time.monotonic() + linger
        self._wake()
        self._thread.join()
        self.close()

    def close(self) -> None:
        """Close our copies of the sockets. A forked child that kept them would hide its parent's death."""
        for link in self._judges:
            stack_dump.disable(link.socket)
        for key in list((self._selector.get_map() or {}).values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._bell.close()
        self._selector.close()

    def _wake(self) -> None:
        self._bell.send(b"!")

    def _run(self) -> None:
        interval = beat_interval(self._size, self._threshold)
        step = min(interval, _SETTLE)
        sampled = beaten = time.monotonic()
        while not self._should_stop():
            hurried = self._ask or self._stop_at or (self._judge and self._judge.inquiry)
            for key, _ in self._selector.select(0.05 if hurried else max(0, sampled + step - time.monotonic())):
                key.data()
            now = time.monotonic()
            if self._final and not self._final_sent.is_set():
                self._send(self._final)
                self._final_sent.set()
            elif not self._final and (self._beat_now or now - sampled >= (0.04 if self._ask else step)):
                # Time in which this process was stopped is not time that it waited.
                state = self._sampler.sample(min(now - sampled, 4 * step))
                sampled = now
                ask, stand_in = self._ask or (None, None)
                state = replace(state, wait=stand_in) if stand_in else state
                if self._beat_now or ask or now - beaten >= interval:
                    self._send(state, ask)
                    self._beat_now, beaten = False, now
                self._look_after(state, now, ask)
            elif self._final:
                sampled = now
            if self._judge:
                self._judge.tick(now)
        self._leave()

    def _should_stop(self) -> bool:
        if self._stop_at is None or not self._final_sent.is_set():
            return False
        # Once a rank has failed, staying would only hide from the launcher who ended first.
        if time.monotonic() >= self._stop_at or any(map(has_failed, self._ended.values())):
            return True
        if self._judge:
            return len(self._judge.ended) == self._size
        return not any(link.is_open for link in self._judges)

    def _leave(self) -> None:
        assert self._final is not None
        if self._judge:
            self._judge.close(self._final)
        for link in self._judges:
            link.close()
        # The program may have caught torch's own error, which names nobody.
        unseen = [
            state
            for state in self._ended.values()
            if has_failed(state) and (state.ending == Ending("killed") or is_behind(state, self._final.issued))
        ]
        if unseen and not self._told:
            notify(describe_endings(unseen).text)

    def _send(self, state: State, ask: str | None = None) -> None:
        for link in self._judges:
            if link.is_open:
                beat = {"state": encode(state), "ask": ask, "poll": self._polls.get(link)}
                link.send(beat, droppable=state.ending is None)

    def _on_line(self, link: Link, line: bytes) -> None:
        message = json.loads(line or b"{}")
        if "ended" in message:
            state = decode(message["ended"])
            known = self._ended.get(state.rank)
            if state.rank != self._sampler.identity.rank and not (known and known.stack):
                self._ended[state.rank] = state
        elif "cause" in message and self._ask:
            self._conclude(Cause(**message["cause"]))
        elif "poll" in message:
            self._polls[link], self._beat_now = message["poll"], True

    def _on_end(self, link: Link, closed: bool) -> None:
        judge = self._judges[link]
        stack_dump.disable(link.socket)
        if closed:
            self._ended.setdefault(judge.rank, replace(judge, ending=Ending("killed")))

    def _conclude(self, cause: Cause) -> None:
        self._cause = self._cause or cause
        self._answered.set()

    def _look_after(self, state: State, now: float, ask: str | None) -> None:
        """If this rank waits for one that has ended, wake it; if nothing can, end it."""
        wait = state.wait
        if wait is None or not (ask or wait.seconds >= _SETTLE):
            return
        # gloo notices a clean exit itself, and its counts include sends, so they prove nothing alone.
        telling = without_gloo(state.issued) if self._asynchronous else {}
        guilty = culprits(state if ask else replace(state, issued=telling), self._ended.values())
        if ask == "cause":  # A rank that fails just after a call can take its last message along.
            guilty = guilty or [*filter(has_failed, self._ended.values())]
        if not guilty:
            return
        cause = describe_endings(guilty)
        self._conclude(cause)
        if ask:
            return
        if self._interrupted is None or self._interrupted[0] != wait.serial:
            self._interrupted = wait.serial, now
            for call in activity.calls.copy().values():
                call.interrupt()
            if not wait.is_rankwise:
                self._tell(cause)
                break_gloo_groups()
        elif now - self._interrupted[1] >= _EXIT_AFTER and self._is_surely_stuck(wait):
            self._tell(cause)
            notify(f"rank {state.rank} cannot be woken from {wait.call} at {wait.site}, so it exits.")
            with contextlib.suppress(Exception):
                sys.stdout.flush()
            os._exit(1)

    def _is_surely_stuck(self, wait: Wait) -> bool:
        return wait.kind != "possible" and (wait.kind != "likely" or self._asynchronous)

    def _tell(self, cause: Cause) -> None:
        if not self._told:
            self._told = True
            notify(cause.text)
