"""Whether this rank makes progress, as `rankwise run --restarts` needs to know it."""

import math
import os

from rankwise import attempt, runtime
from rankwise.monitor import diagnosis, times
from rankwise.monitor.protocol import LoaderWorker, RankState


def is_moving(state: RankState, timeout: float) -> bool:
    """Whether its stack or its counts have just changed, or it stands still for a good reason. Pure.

    `timeout` is the job's. A rank that only waits for one with such a reason has none itself: that one may have hung.
    """
    thread = diagnosis.thread_for(state, "")
    if thread is None or not state.idle or state.is_in_debugger:
        return True
    waits = [each for each in state.operations if each.is_certain]
    if thread.inside == "checkpoint" and not waits and thread.still < max(times.LONGEST_SAVE, timeout):
        return True
    own = [each for each in state.operations if each.thread == thread.id]
    if any(each.seconds < each.timeout != timeout for each in own):
        return True
    # Some of our own waits are loops.
    return not thread.still and not any(each.owner == "rankwise" and each.seconds for each in own)


class ProgressNotes:
    """Only the monitor's thread may use it."""

    def __init__(self, timeout: float) -> None:
        self.patience = times.SUSPECT if attempt.FOLDER in os.environ else math.inf
        """After so long, a wait must show, as it may have a timeout of its own."""
        self._timeout, self._moves = timeout, 0
        self._workers: tuple[LoaderWorker, ...] = ()

    def review(self, state: RankState, optimizer_steps: int) -> None:
        workers, self._workers = self._workers, tuple(state.workers)
        has_its_turn = runtime.current().turn is not None  # In `main_first` or `run_on_main`.
        if not self._moves or has_its_turn or workers != self._workers or is_moving(state, self._timeout):
            self._moves += 1
            attempt.tell(attempt.Moved(self._moves, optimizer_steps, self._timeout))

    def close(self) -> None:
        attempt.take_back(attempt.Moved)
