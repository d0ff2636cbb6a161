"""`checkpoints.loop`: the batches of all epochs, and between two of them the saves and the stop that are due."""

import contextlib
import time
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise import runtime, seeds
from rankwise.allowed import allowed, way_out
from rankwise.checkpoints.capture import Position
from rankwise.checkpoints.folders import Score
from rankwise.checkpoints.rehearsal import Rehearsal
from rankwise.checks.complete import held_by
from rankwise.collectives.dispatch import run
from rankwise.comm.communicator import greatest
from rankwise.coordination.stop import StopSignal, block_for_loop, end_program, received
from rankwise.data.hugging_face import forgets_its_buffer
from rankwise.data.loader import TrainLoader
from rankwise.data.samplers import layers_of
from rankwise.data.seeded import keeping_streams
from rankwise.data.streams import hides_epoch_from_workers, keeps_its_place
from rankwise.data.uneven import until_shortest
from rankwise.errors import RankwiseError
from rankwise.torch_internals.loaders import resuming, stay_in_saved_epoch
from rankwise.torch_internals.state import times_changed

_MOST_PASSES_TO_A_STEP = 1024  # No hook sees the steps that a CUDA graph replays.


class Schedule(NamedTuple):
    epochs: int | None
    steps: int | None
    seconds: float | None
    save_steps: int | None
    keep_every: int | None

    def passes_left(self, loader: Any, step: int) -> int | None:
        """None if the loader does not tell."""
        ends = [self.steps, self.epochs * len(loader) if self.epochs and isinstance(loader, TrainLoader) else None]
        return min((each - step for each in ends if each is not None), default=None)


class _Vote(NamedTuple):
    """What a rank knows after a pass. The job goes by the greatest of each."""

    signal: int
    is_time: bool
    has_stepped: bool


class _Request(NamedTuple):
    """A save that the body has asked for."""

    score: Score | None
    versions: list[int]
    """Of the weights, as far as the pass is known to have changed them."""


class Loop:
    """`owners` returns the objects of the state, and `save` writes a step."""

    def __init__(
        self,
        loader: Any,
        position: Position,
        schedule: Schedule,
        owners: Callable[[], Sequence[object]],
        save: Callable[[int, Score | None], None],
    ) -> None:
        self._loader, self._position, self._schedule = loader, position, schedule
        self._owners, self._save = owners, save
        self._known: tuple[Sequence[object], list[Optimizer]] = (), []
        self._has_stepped = self._is_closed = False
        self._running = runtime.current().saves.loops
        self._saved_step, self._saved_time = self.step, time.monotonic()
        self._batches: weakref.ref[Generator[Any, None, None]] | None = None  # Weak, so that `break` closes it.
        self.request: _Request | None = None

    @property
    def is_running(self) -> bool:
        return self in self._running

    @property
    def step(self) -> int:
        return int(self._loader.step) if isinstance(self._loader, TrainLoader) else self._position.step

    def batches(self, wait: Callable[[], None], rehearsal: Rehearsal | None) -> Iterator[Any]:
        self._batches = weakref.ref(batches := self._run(wait, rehearsal))
        yield from batches
        if self._is_closed:
            raise RuntimeError("This loop cannot go on, as another one has begun, or its `with` block has ended.")

    def close(self) -> None:
        """The program may still hold the iterator of a loop that it has left, as in a progress bar."""
        self._is_closed = True
        if self._batches and (batches := self._batches()):
            batches.close()

    def ask_for_save(self, score: Score | None = None) -> None:
        groups = (group for optimizer in self._optimizers() for group in optimizer.param_groups)
        versions = [times_changed(parameter) for group in groups for parameter in group["params"]]
        self.request = _Request(score or (self.request.score if self.request else None), versions)

    def finish(self) -> None:
        """Make a save that is asked for now. A `break` cannot, since it looks just like an exception."""
        if asked := self.request:
            self.ask_for_save()
            if self.request != asked:
                self.request = None
                raise RankwiseError(
                    f"Step {self.step} is not saved: the weights have changed since the loop's last pass, which has "
                    "asked for that. After a `break`, call checkpoints.wait() first."
                )
            self._save_now()

    def _run(self, wait: Callable[[], None], rehearsal: Rehearsal | None) -> Generator[Any, None, None]:
        with contextlib.ExitStack() as stack:
            stop = stack.enter_context(block_for_loop())
            stack.enter_context(register_optimizer_step_post_hook(self._note_step))
            self._running.add(self)
            stack.callback(self._running.discard, self)
            is_due, passes_since_step = False, 0

            for batch in self._remaining():
                self._has_stepped = False
                try:
                    yield batch
                except GeneratorExit:
                    if self.request and not self._is_closed:
                        self.ask_for_save()
                    raise
                vote = self._vote(stop)
                passes_since_step = 0 if vote.has_stepped else passes_since_step + 1
                # Between two optimizer steps gradients have added up, which no save holds.
                is_whole = not 0 < passes_since_step < _MOST_PASSES_TO_A_STEP or not self._optimizers()
                if rehearsal:
                    rehearsal.after_pass(self.step, batch, is_whole, self._save_now)
                stops = is_whole and vote.signal and not self._is_finished()
                is_due |= vote.is_time or self._is_at_multiple(self._schedule.save_steps)
                if self.request or self._is_at_multiple(self._schedule.keep_every) or stops or (is_due and is_whole):
                    self._save_now()
                    is_due = not is_whole
                if stops and stop:
                    wait()
                    end_program(stop, vote.signal)
            if rehearsal:
                rehearsal.end_program()
            if self.step != self._saved_step:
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
        seeds.end_set_up()
        parts = (getattr(self._loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))
        for each in {id(each): each for part in parts for each in layers_of(part)}.values():
            if hasattr(each, "set_epoch"):
                each.set_epoch(self._position.epoch)
        if is_resumed:
            batches = self._saved_epoch()
        if not (is_resumed and self._position.is_in_epoch):
            if hides_epoch_from_workers(self._loader):
                self._loader.load_state_dict({})  # They start again.
            seeds.mark()
            batches = iter(self._loader)
        self._position.is_in_epoch = True
        for batch in until_shortest(batches):
            self._position.step += 1
            yield batch
        if self._position.step and keeps_its_place(self._loader):
            _use_up(batches)
        self._position.epoch, self._position.is_in_epoch = self._position.epoch + 1, False

    def _saved_epoch(self) -> Iterator[Any]:
        """Starting a DataLoader draws a seed, and a stream that is read again may shuffle: both as in the saved run."""
        has_more = not self._position.is_in_epoch and stay_in_saved_epoch(self._loader)
        with seeds.back_at_mark():
            with resuming(self._loader):
                batches: Iterator[Any] = iter(self._loader)
            if not self._position.is_in_epoch and not keeps_its_place(self._loader):
                next(batches, None)  # A sampler takes up its saved place only now.
            elif has_more:
                _use_up(batches)
        return batches

    def _is_finished(self) -> bool:
        epochs, steps, *_ = self._schedule
        epoch = self._loader.epoch if isinstance(self._loader, TrainLoader) else self._position.epoch
        return (epochs is not None and epoch >= epochs) or (steps is not None and self.step >= steps)

    def _is_at_multiple(self, steps: int | None) -> bool:
        return steps is not None and self.step % steps == 0

    def _vote(self, stop: StopSignal | None) -> _Vote:
        seconds = self._schedule.seconds
        is_time = seconds is not None and time.monotonic() - self._saved_time >= seconds
        own = int(received(stop)) if stop else 0, is_time, self._has_stepped
        return _Vote(*run("Checkpoints.loop", None, lambda call: call.combine(own, greatest)))

    def _save_now(self) -> None:
        request, self.request, self._position.step = self.request, None, self.step
        self._save(self.step, request.score if request else None)
        self._saved_step, self._saved_time = self.step, time.monotonic()

    def _optimizers(self) -> list[Optimizer]:
        """The program may replace one in the state."""
        owners = self._owners()
        if [*map(id, owners)] != [*map(id, self._known[0])]:
            self._known = owners, _innermost_optimizers(owners)
        return self._known[1]

    def _note_step(self, optimizer: Optimizer, *arguments: object) -> None:
        if optimizer in self._optimizers():
            self._has_stepped = True
            if self.request:
                self.ask_for_save()


def _use_up(batches: Iterator[Any]) -> None:
    """Another rank has ended the epoch. What this one has left would otherwise be all of its next."""
    with keeping_streams():
        deque(batches, maxlen=0)


def _innermost_optimizers(owners: Sequence[object]) -> list[Optimizer]:
    """A wrapper may take a step in each pass, and pass it on only when the gradients have added up."""
    held = (each for owner in owners for each in (owner, *(inner for _, inner in held_by(owner))))
    optimizers = [each for each in held if isinstance(each, Optimizer) and "state" in vars(each)]
    return [each for each in optimizers if not any(isinstance(inner, Optimizer) for _, inner in held_by(each))]


# How the loader of `checkpoints.loop` becomes part of the state, and gets its saved position


def adopt_loader(
    loader: Any,
    roots: Mapping[str, ChainMap[str, Any]],
    position: Position,
    restore: Callable[[], object] | None,
    *,
    counts_epochs: bool,
) -> None:
    """`roots` are the state and `per_rank`. `restore` is None if the program has called it.

    A restore puts the loader's state in a dict. Asking torchdata's loader for its state, as a restore would, starts its
    workers before the loop can shield them from the signals.
    """
    if not (hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
        raise TypeError(
            f"loop needs a loader that can resume, but {type(loader).__name__} has no state_dict. Use rw.TrainLoader, "
            "or torchdata's StatefulDataLoader. A progress bar goes around the loop, and not around the loader."
        )
    if forgets_its_buffer(getattr(loader, "dataset", None)) and "incomplete-state" not in allowed():
        raise RankwiseError(
            "This Hugging Face stream has a shuffle buffer, which its state leaves out, so each resume would lose "
            "those samples. Pass the whole stream through rw.shard, which reads up to the saved place again.\n"
            + way_out("incomplete-state", "that loss does not matter")
        )
    is_ours = isinstance(loader, TrainLoader)
    listed = next(((root, name) for root in roots for name, each in roots[root].items() if each is loader), None)
    root, name = listed or position.loader or ("state" if is_ours else "per_rank", "loader")
    if restore:
        roots[root].setdefault(name, {})
        restore()
    if not listed:
        _add(loader, roots[root], name, is_resumed=position.step > 0, is_late=restore is None)
    elif not is_ours and name not in roots[root].maps[0]:
        with keeping_streams():
            loader.load_state_dict(loader.state_dict())  # Its workers start again, inside the loop.
    if position.step and not position.loader and not is_ours:
        if counts_epochs:
            raise RankwiseError("The restored step was not saved by loop, so its epoch is not known. Pass only steps=.")
        position.is_in_epoch = True
    position.loader = root, name


def _add(loader: Any, root: ChainMap[str, Any], name: str, *, is_resumed: bool, is_late: bool) -> None:
    if type(restored := root.maps[0].get(name)) is dict:
        if restored and is_late and isinstance(loader, TrainLoader) and _has_only_skipped(loader.state_dict()):
            raise ValueError(
                "The restored position would undo loader.skip. Put the loader in the state, and skip after restore()."
            )
        if restored:
            loader.load_state_dict(restored)
    elif name in root:
        raise ValueError(f'The state has another loader as "{name}". Pass that one, or make a Checkpoints for each.')
    elif is_resumed and "incomplete-state" not in allowed():
        raise RankwiseError(
            "The restored step has no position for this loader, so the loop would start its data again. Pass the same "
            "loader as before, on as many ranks unless it is a TrainLoader.\n"
            + way_out("incomplete-state", "it should start afresh")
        )
    root[name] = loader


def _has_only_skipped(state: Mapping[str, int]) -> bool:
    return not state["step"] and bool(state["epoch"] or state["position"])
