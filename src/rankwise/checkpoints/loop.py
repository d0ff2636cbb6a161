"""`checkpoints.loop`: the batches of all epochs, and between two of them the saves and the stop that are due."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from rankwise import seeds
from rankwise.checkpoints.capture import Position
from rankwise.checkpoints.folders import Score
from rankwise.checkpoints.rehearsal import Rehearsal
from rankwise.checks.complete import held_by
from rankwise.collectives.groups import run
from rankwise.coordination.stop import StopSignal, end_program, innermost_block, own_block, received
from rankwise.data.loader import TrainLoader
from rankwise.data.seeded import keeping_streams
from rankwise.data.uneven import until_shortest
from rankwise.errors import RankwiseError

_MOST_PASSES_TO_A_FIRST_STEP = 1024  # No hook sees the steps that a CUDA graph replays.


class Schedule(NamedTuple):
    epochs: int | None
    steps: int | None
    seconds: float | None
    multiples: Sequence[int]
    """A save is due at the multiples of each."""

    def passes_left(self, loader: Any, step: int) -> int | None:
        """None if the loader does not tell."""
        ends = [self.steps, self.epochs * len(loader) if self.epochs and isinstance(loader, TrainLoader) else None]
        return min((each - step for each in ends if each is not None), default=None)


class _Vote(NamedTuple):
    """What a rank knows after a pass. The job goes by the greatest of each."""

    signal: int
    is_time: bool
    has_stepped: bool
    is_asked: bool


class Loop:
    """`owners` are the objects of the state, and `save` writes a step."""

    def __init__(
        self,
        loader: Any,
        position: Position,
        schedule: Schedule,
        owners: Sequence[object],
        save: Callable[[int, Score | None], None],
    ) -> None:
        self._loader, self._position, self._schedule, self._save = loader, position, schedule, save
        self._optimizers = _innermost_optimizers(owners)
        self._has_stepped = self._has_ever_stepped = False
        self._is_asked = False
        self.score: Score | None = None
        """That of the save which the current pass has asked for."""
        self.is_running = False
        self._versions_at_break: list[int] | None = None
        self._batches: weakref.ref[Generator[Any, None, None]] | None = None  # Weak, so that `break` closes it.

    @property
    def step(self) -> int:
        return int(self._loader.step) if isinstance(self._loader, TrainLoader) else self._position.step

    def ask_for_save(self, score: Score | None) -> None:
        self._is_asked, self.score = True, score or self.score

    def batches(self, wait: Callable[[], None], rehearsal: Rehearsal | None) -> Iterator[Any]:
        self._batches = weakref.ref(batches := self._run(wait, rehearsal))
        return batches

    def close(self) -> None:
        """The program may still hold the iterator of a loop that it has left."""
        if self._batches and (batches := self._batches()):
            batches.close()

    def finish(self) -> None:
        """Make the save that the pass before a `break` has asked for. Until now that might have been an exception."""
        versions, self._versions_at_break = self._versions_at_break, None
        if versions is None or not self._vote(None, time.monotonic()).is_asked:
            return
        if versions != self._versions():
            raise RankwiseError(
                f"Step {self.step} is not saved: the weights have changed between the loop's `break` and the save that "
                "its last pass has asked for. Call checkpoints.wait() right after the loop."
            )
        self._save_now()

    def _run(self, wait: Callable[[], None], rehearsal: Rehearsal | None) -> Generator[Any, None, None]:
        with contextlib.ExitStack() as stack:
            stop = innermost_block()
            if stop is None and threading.current_thread() is threading.main_thread():
                stop = stack.enter_context(own_block())
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_post_hook(self._note_step))
            self.is_running = True
            stack.callback(setattr, self, "is_running", False)

            saved_step, saved_time, is_due = self.step, time.monotonic(), False
            for passes, batch in enumerate(self._remaining(), 1):
                self._has_stepped = False
                try:
                    yield batch
                except GeneratorExit:
                    self._versions_at_break = self._versions()
                    raise
                vote = self._vote(stop, saved_time)
                self._has_ever_stepped |= vote.has_stepped
                sees_steps = self._optimizers and (self._has_ever_stepped or passes < _MOST_PASSES_TO_A_FIRST_STEP)
                is_whole = vote.has_stepped or not sees_steps  # Otherwise gradients have added up, which no save holds.
                if rehearsal:
                    rehearsal.after_pass(self.step, batch, is_whole, self._save_now)
                stops = is_whole and vote.signal and not self._is_finished()
                is_due |= vote.is_time or any(self.step % each == 0 for each in self._schedule.multiples)
                if vote.is_asked or stops or (is_due and is_whole):
                    self._save_now()
                    saved_step, saved_time, is_due = self.step, time.monotonic(), is_due and not is_whole
                if stops and stop:
                    wait()
                    end_program(stop, vote.signal)
            if self.step != saved_step:
                self._save_now()
            wait()  # While a signal still cannot end the process.

    def _remaining(self) -> Iterator[Any]:
        """A TrainLoader that was saved at an epoch's last batch first makes one empty pass."""
        is_resumed, was_empty = self._position.step > 0, False
        while not self._is_finished():
            first_step = self.step
            for batch in self._loader if isinstance(self._loader, TrainLoader) else self._epoch_of_other(is_resumed):
                yield batch
                if self._schedule.steps is not None and self.step >= self._schedule.steps:
                    return
            if was_empty and self.step == first_step:
                raise ValueError("The loader has no batches on some rank, so the loop would never end.")
            is_resumed, was_empty = False, self.step == first_step

    def _epoch_of_other(self, is_resumed: bool) -> Iterator[Any]:
        # Starting a DataLoader draws a seed. The run that was saved has drawn this epoch's already.
        with keeping_streams() if is_resumed else contextlib.nullcontext():
            batches = iter(self._loader)
        for batch in until_shortest(batches):
            seeds.end_set_up()
            self._position.step += 1
            yield batch
        self._position.epoch += 1

    def _is_finished(self) -> bool:
        epochs, steps, *_ = self._schedule
        epoch = self._loader.epoch if isinstance(self._loader, TrainLoader) else self._position.epoch
        return (epochs is not None and epoch >= epochs) or (steps is not None and self.step >= steps)

    def _vote(self, stop: StopSignal | None, saved_time: float) -> _Vote:
        seconds = self._schedule.seconds
        is_time = seconds is not None and time.monotonic() - saved_time >= seconds
        own = int(received(stop)) if stop else 0, is_time, self._has_stepped, self._is_asked
        return _Vote(*run("Checkpoints.loop", None, lambda call: call.combine(own, _greatest)))

    def _save_now(self) -> None:
        score, self.score, self._is_asked, self._position.step = self.score, None, False, self.step
        self._save(self.step, score)

    def _versions(self) -> list[int]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [parameter._version for group in groups for parameter in group["params"]]

    def _note_step(self, *arguments: object) -> None:
        self._has_stepped = True


def _greatest(earlier: Any, later: Any) -> Any:
    return tuple(map(max, earlier, later))


def _innermost_optimizers(owners: Sequence[object]) -> list[Optimizer]:
    """A wrapper may take a step in each pass, and pass it on only when the gradients have added up."""
    held = (each for owner in owners for each in (owner, *(inner for _, inner in held_by(owner))))
    optimizers = [each for each in held if isinstance(each, Optimizer) and "state" in vars(each)]
    return [each for each in optimizers if not any(isinstance(inner, Optimizer) for _, inner in held_by(each))]
