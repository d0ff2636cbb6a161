"""One attempt on this node: its ranks run until all nodes have finished, or until any node raises the alarm."""

import signal
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rankwise import attempt
from rankwise.cli.ranks import FailedRank, Ranks, Signal
from rankwise.cli.restarts.nodes import Agreement
from rankwise.cli.restarts.progress import Progress
from rankwise.cli.restarts.verdict import STUCK, Failure, most_telling_first
from rankwise.cli.status import OwnStatus
from rankwise.timeouts import Deadline

_GRACE = 2.0  # For the ranks to print their errors.
_GRACE_AFTER_A_SIGNAL = 30.0  # They are leaving by themselves, and may have to clean up.
_SECONDS_TO_DIE = 60.0  # A killed process that the kernel still holds runs no more code.
_STOP_CODES = {128 + each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")}


class Attempt:
    """`first_exit` is set when a rank has failed, or all have finished. `signals` grows."""

    def __init__(
        self,
        ranks: Ranks,
        nodes: Agreement,
        progress: Progress,
        folder: Path,
        first_exit: threading.Event,
        signals: Sequence[Signal],
        status: OwnStatus,
    ) -> None:
        self._ranks, self._nodes, self._progress, self._folder = ranks, nodes, progress, folder
        self._first_exit, self._signals, self._status = first_exit, signals, status
        self.stuck: Failure | None = None

    def run(self) -> list[Failure]:
        """Returns when this node's ranks are gone."""
        ranks = self._ranks
        while self._nodes.grace is None and not ranks.have_ended:
            self.tend()
            has_failed = self._first_exit.is_set() and ranks.running
            if has_failed or attempt.read(self._folder, attempt.Raised).keys() & {each.pid for each in ranks.running}:
                self._raise_alarm()
        if ranks.have_ended and not ranks.failures():
            return []
        self._raise_alarm()
        ended_at, were_running = time.time(), {each.pid for each in ranks.running}
        grace = Deadline(self._nodes.grace or 0)
        while not ranks.have_ended and grace.left > 0:
            ranks.tend()
        dying = Deadline(_SECONDS_TO_DIE)
        ranks.kill()
        while not ranks.have_ended and dying.left > 0:
            ranks.tend()
            ranks.kill()
        if not ranks.have_ended:
            return [Failure(1, f"a rank on {socket.gethostname()} has not ended, even on SIGKILL.", ended_at)]
        raised, failed = attempt.read(self._folder, attempt.Raised), ranks.failures()
        found = [_failure(each, raised.get(each.pid), ended_at, is_later=each.pid in were_running) for each in failed]
        if self._nodes.grace == 0:  # The node that has found it may have sent its report before.
            found.append(Failure(STUCK, "the job is stuck.", 0, "consequence"))
        return [*{each.kind: each for each in reversed(most_telling_first(found))}.values()]

    def tend(self) -> None:
        """Wait a moment, and raise the alarm if the job is stuck. A node whose ranks have finished goes on with it."""
        self._ranks.tend()
        if self._nodes.grace is None and (why := self._progress.why_stuck(self._ranks.running, self._nodes)):
            self.stuck = Failure(STUCK, why, time.time(), details=self._status.describe_stall())
            self._nodes.raise_alarm(0)

    def _raise_alarm(self) -> None:
        self._nodes.raise_alarm(_GRACE_AFTER_A_SIGNAL if self._signals else _GRACE)


def _failure(rank: FailedRank, raised: attempt.Raised | None, ended_at: float, *, is_later: bool) -> Failure:
    """`is_later` says that it still ran when the attempt was known to have failed."""
    code, text = rank.exit.code, rank.exit.text
    if raised and raised.is_interrupt:
        return Failure(128 + signal.SIGINT, f"{rank.name} was interrupted.", raised.time, "stop")
    if raised:
        text = f"{rank.name} raised {raised.summary}"
        if raised.follows_another:
            return Failure(1, text, raised.time, "consequence")
        return Failure(1, text, raised.time, "refusal" if raised.would_repeat else "fault", raised.traceback)
    if rank.code in _STOP_CODES:
        return Failure(code, text, ended_at, "stop")
    return Failure(code, text, ended_at, "consequence" if is_later else "fault")
