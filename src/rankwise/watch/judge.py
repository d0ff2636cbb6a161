"""The judge hears every rank's heartbeat, passes on who has ended, and reports stalls.

Rank 0 runs one, and so does the last rank that is not on its node. The second speaks only if rank 0 is silent or gone.
"""

import json
import selectors
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from rankwise.messages import notify
from rankwise.watch import stacks
from rankwise.watch.link import Link
from rankwise.watch.report import describe_stalls
from rankwise.watch.state import Ending, State, decode, encode
from rankwise.watch.verdict import culprits, find_stalls, has_failed

INQUIRY_SECONDS = 1.0
_MOST_RELAYED = 64
_LONGEST_PAUSE = 1800.0


@dataclass
class _Inquiry:
    """A report needs fresh states, so the judge first asks everyone, and waits a moment."""

    started: float
    pending: set[int]
    askers: set[int] = field(default_factory=set)
    dumps: dict[int, list[stacks.Frame]] | None = None


class Judge:
    def __init__(
        self,
        listener: socket.socket,
        selector: selectors.BaseSelector,
        rank: int,
        size: int,
        token: str,
        threshold: float,
    ) -> None:
        self._listener, self._selector = listener, selector
        self._rank, self._size, self._token, self._threshold = rank, size, token, threshold
        self._links: dict[Link, int | None] = {}  # None until it has shown the token
        self._states: dict[int, State] = {}
        self._heard: dict[int, float] = {}
        self.ended: dict[int, State] = {}  # in order of ending
        self._failed = False
        self.inquiry: _Inquiry | None = None
        self._polls = 0
        self._quiet_until = 0.0
        self._reported: dict[int, int] = {}  # the serials of the waits in the last report
        self._stalled_since: float | None = None  # None for a wait on purpose
        self._unexplained: dict[int, int] = {}
        self._ticked = time.monotonic()
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ, self._accept)

    def tick(self, now: float) -> None:
        if now - self._ticked >= self._threshold:  # This rank was frozen, and the other judge has said so.
            self.inquiry, self._quiet_until = None, now + self._threshold
        self._ticked = now
        inquiry = self.inquiry
        if inquiry is None:
            return
        if not inquiry.pending or now - inquiry.started >= INQUIRY_SECONDS:
            self.inquiry = None
            self._conclude(inquiry, now)
        elif inquiry.dumps is None and now - inquiry.started >= INQUIRY_SECONDS / 2:
            inquiry.dumps = {}
            for link in self._links_of(inquiry.pending):
                link.nudge()

    def close(self, final: State) -> None:
        """Say how this rank ended, or the others would take the closed socket for its death."""
        self._accept()
        if final.rank not in self.ended:
            self._record(final)
        for link in self._links:
            link.send({"ended": encode(self.ended[final.rank])})
            link.close()
        self._selector.unregister(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            self._links[Link(connection, self._selector, self._on_line, self._on_end)] = None

    def _on_line(self, link: Link, line: bytes) -> None:
        rank = self._links[link]
        if rank is not None and not line.startswith(b"{"):
            frame = stacks.frame_in_dump(line.decode(errors="replace"))
            if frame and self.inquiry and self.inquiry.dumps is not None:
                self.inquiry.dumps.setdefault(rank, []).insert(0, frame)
            return
        try:
            message = json.loads(line)
            if rank is not None or message["token"] == self._token:
                state = decode(message["state"])
                self._links[link] = state.rank
                self._on_beat(link, state, message.get("ask"), message.get("poll"))
                return
        except (ValueError, LookupError, TypeError):
            pass
        if rank is None:  # A stranger.
            del self._links[link]
            link.close()

    def _on_end(self, link: Link, closed: bool) -> None:
        rank = self._links.pop(link)
        if closed and rank is not None and rank not in self.ended:
            self._record(replace(self._states[rank], wait=None, ending=Ending("killed")))

    def _on_beat(self, link: Link, state: State, ask: str | None, poll: int | None) -> None:
        if state.rank in self.ended:
            return
        # An earlier beat will not do: a judge that was frozen finds a pile of them, all out of date.
        if self.inquiry and poll == self._polls:
            self.inquiry.pending.discard(state.rank)
        if ask:  # Its wait has ended in an error, so the job does not move again.
            self._reported = {}
        self._record(state)
        wait, now = state.wait, time.monotonic()
        if wait is None or state.ending or not (ask or wait.seconds):
            return
        guilty = culprits(state, self.ended.values())
        for other in guilty[:_MOST_RELAYED]:
            link.send({"ended": encode(other)}, droppable=True)
        if ask == "report":
            self._inquire(now).askers.add(state.rank)
        elif wait.seconds >= self._threshold and now >= self._quiet_until and not any(map(has_failed, guilty)):
            self._inquire(now)

    def _record(self, state: State) -> None:
        now = self._heard[state.rank] = time.monotonic()
        self._states[state.rank] = state
        if state.ending:
            self.ended[state.rank] = state
            if self.inquiry:
                self.inquiry.pending.discard(state.rank)
            # Everyone hears of the first failure. Clean endings go only to those who wait for them:
            # otherwise every job would end in N * N messages.
            if has_failed(state) and not self._failed:
                self._failed, self.inquiry = True, None
                self._tell(self._links, {"ended": encode(state)})
        serial = state.wait.serial if state.wait else None
        if self._reported.get(state.rank, serial) != serial:
            if self._stalled_since is not None and not self._failed:
                notify(f"the job moves again, after {now - self._stalled_since:.0f} s.")
            self._reported, self._quiet_until = {}, 0.0

    def _inquire(self, now: float) -> _Inquiry:
        if self.inquiry is None:
            self.inquiry = _Inquiry(now, set(self._states) - set(self.ended))
            self._polls += 1
            self._tell(self._links, {"poll": self._polls})
        return self.inquiry

    def _conclude(self, inquiry: _Inquiry, now: float) -> None:
        self._quiet_until = max(self._quiet_until, now + self._threshold / 2)
        if self._rank != 0 and 0 not in self.ended and 0 not in inquiry.pending:
            return
        states = dict(self._states)
        for rank in inquiry.pending:
            dump = (inquiry.dumps or {}).get(rank)
            stack = stacks.condense(dump) if dump else states[rank].stack
            states[rank] = replace(states[rank], stack=stack, silent=now - self._heard[rank])
        if inquiry.askers:
            stalls = [s for s in find_stalls(states, self._size, 0) if inquiry.askers.intersection(s.ranks)]
            if stalls:
                self._tell(self._links_of(inquiry.askers), {"cause": vars(describe_stalls(stalls, states))})
            return
        stalls = find_stalls(states, self._size, self._threshold)
        if not stalls or self._rank in self.ended:
            return
        longest = stalls[0].wait
        serials = {rank: wait.serial for rank in stalls[0].ranks if (wait := states[rank].wait)}
        if not stalls[0].late and serials != self._unexplained:  # The late rank may have come just now.
            self._unexplained = serials
            return
        notify(describe_stalls(stalls, states).text)
        self._quiet_until = now + min(longest.seconds, _LONGEST_PAUSE)  # So after 2, 4, 8, ... minutes.
        self._reported = serials
        self._stalled_since = None if longest.kind == "patient" else now - longest.seconds

    def _links_of(self, ranks: set[int]) -> list[Link]:
        return [link for link, rank in self._links.items() if rank in ranks]

    def _tell(self, links: Iterable[Link], message: dict[str, Any]) -> None:
        for link in links:
            if self._links[link] is not None:
                link.send(message)
