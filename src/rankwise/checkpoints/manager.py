"""`Checkpoints`: a directory of steps, from which a job resumes exactly."""

from __future__ import annotations

import gc
import math
import os
import weakref
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from rankwise import runtime, world
from rankwise.arguments import integer, optional_integer, path_to_write, scratch_folder
from rankwise.checkpoints import dcp, folders, frozen, rehearsal, state_dicts
from rankwise.checkpoints.capture import Capture, Position, capture
from rankwise.checkpoints.copies import Copies
from rankwise.checkpoints.directory import Bookmark, Directory, Elsewhere, Keep, checked_directory, require_shared
from rankwise.checkpoints.folders import Score
from rankwise.checkpoints.loop import Loop, Schedule, adopt_loader
from rankwise.checkpoints.phases import Phases, without_collections
from rankwise.checkpoints.restore import Program, report_skipped, restore
from rankwise.checkpoints.save import Refusal, Save, compare_ranks, meet
from rankwise.checks import complete, settings
from rankwise.collectives.dispatch import run
from rankwise.comm.communicator import first_given
from rankwise.data.seeded import keeping_streams
from rankwise.errors import PeerError
from rankwise.messages import notify, summarize
from rankwise.stacks import call_site, labelled
from rankwise.timeouts import Duration, to_seconds
from rankwise.torch_internals.loaders import resuming
from rankwise.wrappers import unwrap


class _Use(NamedTuple):
    """What a `Checkpoints` leaves for a later one on the same directory, with the same names."""

    modules: list[weakref.ref[Module]]
    directory: Directory


_last_uses: dict[tuple[Path, frozenset[str]], _Use] = {}
_resumed: weakref.WeakKeyDictionary[object, Directory] = weakref.WeakKeyDictionary()
"""The directory of each `Checkpoints` that has restored, and of its optimizers."""


class Checkpoints:
    """Save a job's state and its random states, and resume from them. Every rank must make the same calls.

    Inside a `with` block, files are written in the background, and leaving the block waits for them.

    Args:
        directory: A directory that all ranks see. Each step is a folder in it. One job at a time can save there.
        state: By name: modules, optimizers, dicts, and whatever has `state_dict` and `load_state_dict`. It must be the
            same on all ranks, or sharded over them.
        per_rank: The same kinds of objects, with values that may differ between the ranks.
        keep: How many of the newest steps to keep, or None for all.
        keep_best: How many of the steps with the best `score` or `loss` to keep beside those.
        keep_every: The multiples of this step are kept too, and `loop` saves them.
        background: Whether `save` returns before the files are written, inside a `with` block.

    Raises:
        TypeError: If an object cannot be restored in place, as a bare number cannot.
        ValueError: If `directory` is a URL or one step's folder, `keep` is below 1, or a name is "rankwise" or no
            string.
        RankwiseError: On entering, or at the first call, if a rank cannot see `directory`.

    >>> with Checkpoints("runs/a", {"model": model, "optimizer": optimizer}) as checkpoints:
    ...     for batch in checkpoints.loop(loader, epochs=90):
    ...         train(batch)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int | None = 3,
        keep_best: int = 1,
        keep_every: int | None = None,
        background: bool = True,
    ) -> None:
        self._given_path = checked_directory(directory)
        self._directory = Directory(path_to_write(self._given_path))
        per_rank = {} if per_rank is None else per_rank
        state_dicts.owners_in(state, per_rank)
        # The loop's loader is added to the first map, and the program's own dict stays as it is.
        self._state, self._per_rank = ChainMap[str, Any]({}, state), ChainMap[str, Any]({}, per_rank)  # type: ignore[arg-type]
        self._position = Position()
        self._loop: Loop | None = None
        self._settings: dict[str, settings.Record] = {"state": {}, "per_rank": {}}
        self._note_settings()
        self._keep = Keep(
            optional_integer(keep, "keep", least=1),
            integer(keep_best, "keep_best", least=0),
            optional_integer(keep_every, "keep_every", least=1),
        )
        self._background, self._open_blocks = background, 0
        self._copies, self._hashes = Copies(), frozen.Hashes()
        self._write: Future[None] | None = None  # until its outcome has been raised
        self._damaged: set[int] = set()  # The steps that `restore` has skipped.
        self._is_directory_checked = self._is_state_checked = self._has_saved = False
        # From a restore until the state is known to be whole.
        self._unjudged: tuple[int, complete.Changes] | None = None
        self._undone: str | None = None  # Says how the program has undone its restore, if it has.
        saves = runtime.current().saves
        saves.has_step = bool(saves.has_step)
        dcp.torchs_metadata()  # Not in the writer's thread, which may run while the program forks or exits.
        weakref.finalize(self, self._directory.lease.release)

    def __enter__(self) -> Checkpoints:
        self._begin("Checkpoints")
        self._open_blocks += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._open_blocks -= 1
        has_failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and bool(error.code))
        try:
            if self._loop and not self._open_blocks:
                loop, self._loop = self._loop, None
                loop.close()
                if not has_failed and not isinstance(error, KeyboardInterrupt):
                    loop.finish()
            self.wait()
        except Exception:  # It has been logged. Whatever may end in an exit code of 0 must give way to it.
            if not has_failed:
                raise
        finally:
            if not self._open_blocks and self._write is None:
                self._copies.release()
                self._directory.lease.release()

    @property
    def steps(self) -> list[int]:
        """The complete steps, oldest first. It waits for the write. Only `restore` verifies checksums."""
        return sorted({each.step for each in self._whole_steps()})

    @property
    def best(self) -> int | None:
        """The step with the highest `score` or the lowest `loss`, or None if none has one. It waits for the write."""
        scored = folders.scores(self._whole_steps())
        if self._loop and self._loop.request and self._loop.request.score:
            scored[self._loop.step] = self._loop.request.score
        return next(iter(folders.best_first(scored)), None)

    def loop(
        self,
        loader: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        save_every: Duration | None = "10m",
        save_steps: int | None = None,
    ) -> Iterator[Any]:
        """Restore unless that was done, and yield the remaining batches of all epochs. Every rank must call this.

        Between two passes of the body it saves when that is due, once an optimizer of the state has stepped. It also
        saves at the end. On a stop signal it saves, requeues a Slurm job, and exits with 128 + the signal's number. An
        enclosing `StopSignal` chooses the signals, and whether to requeue.

        Args:
            loader: A `TrainLoader`, or any loader with `state_dict` and `load_state_dict`. It is added to the state.
            epochs: The loop ends after this many epochs, counted from the run's start.
            steps: Or after this many batches, if that comes first. With neither, it goes on for ever.
            save_every: The time between two saves, in seconds or as a text such as "10m". None for no such saves.
            save_steps: It also saves at the multiples of this step.

        Returns:
            An iterator over the batches. A checkpoint's step is the number of batches before it.

        Raises:
            RuntimeError: Outside the `with` block.
            TypeError: If `loader` has no `state_dict`.
            RankwiseError: As `restore` and `save` do.
        """
        schedule = Schedule(
            optional_integer(epochs, "epochs", least=0),
            optional_integer(steps, "steps", least=0),
            None if save_every is None else to_seconds(save_every, "save_every"),
            optional_integer(save_steps, "save_steps", least=1),
            self._keep.every,
        )
        if not self._open_blocks:
            raise RuntimeError("Call loop inside `with rw.Checkpoints(...) as checkpoints:`.")
        if self._loop:
            self._loop.close()
        self.wait()
        roots, is_resumed = {"state": self._state, "per_rank": self._per_rank}, self in _resumed or self._has_saved
        adopt_loader(
            loader, roots, self._position, None if is_resumed else self.restore, counts_epochs=epochs is not None
        )
        self._loop = loop = Loop(loader, self._position, schedule, self._values, self._save)
        passes = schedule.passes_left(loader, loop.step)
        return loop.batches(
            self.wait, rehearsal.Rehearsal(loop.step, passes, self._capture) if scratch_folder() else None
        )

    def save(
        self, step: int | None = None, *, score: SupportsFloat | None = None, loss: SupportsFloat | None = None
    ) -> None:
        """Wait for the earlier write, check and copy the state, and write the copy. Every rank must call this.

        Inside `loop`, that happens once the pass has finished. A state that is refused is kept in the folder
        `refused-step-N`, and no step is replaced or pruned.

        Args:
            step: The checkpoint's number, from 0 up. A step that exists is replaced. Steps later than the one that was
                restored are set aside. Inside or after `loop`, it is the loop's step, and can be left out.
            score: How good the step is, if higher is better. The main rank's value counts, and NaN counts as none.
            loss: The same, if lower is better.

        Raises:
            NonFiniteError: If weights, an optimizer's state or running statistics are NaN or infinite.
            MismatchError: If the replicas have drifted apart, or anything else in `state` differs between the ranks.
            RankwiseError: If another job uses the directory, if it holds a run that was not restored, or if the job's
                optimizer or loader is not in the state.
            TypeError: If a value cannot be saved, on the ranks that have it. The others raise a PeerError.
            OSError: If a write has failed, on the ranks where it has. The others raise a PeerError.
        """
        loop, rated = self._loop, _rating(score, loss)
        step = integer(loop.step if loop and step is None else step, "step", least=0)
        if not loop or not loop.is_running:
            self._save(step, rated)
        elif step == loop.step:
            own = tuple(rated) if rated and world.is_main() else None
            of_main: Any = run(f"Checkpoints.save({step})", None, lambda call: call.combine(own, first_given))
            loop.ask_for_save(of_main and Score(*of_main))
        else:
            raise ValueError(
                f"The loop counts batches, and is at step {loop.step}, not {step}. Call save() with no step."
            )

    @labelled("checkpoint")
    def _save(self, step: int, score: Score | None) -> None:
        phases, checks_off = self._begin(f"Checkpoints.save({step})")
        self._take_over_from_earlier_use(step)
        saves = runtime.current().saves
        with without_collections():
            self._write = saves.write = self._start_save(phases, checks_off, step, score)
        saves.count, saves.has_step = saves.count + 1, True
        self._note_use()
        self._damaged, self._has_saved = {each for each in self._damaged if each < step}, True
        if self._unjudged and step > self._unjudged[0]:
            self._unjudged = None
        if self._background and self._open_blocks:
            self._write.add_done_callback(_log_failure)
        else:  # Nothing would be left to raise the write's error.
            self._copies.release()
            self.wait()

    def _start_save(self, phases: Phases, checks_off: frozenset[str], step: int, score: Score | None) -> Future[None]:
        captured = phases.on_all(self._capture)
        left_out = None if "incomplete-state" in checks_off else self._left_out(phases, captured)
        save = Save(phases, checks_off, self._directory, step, score, captured, self._copies, self._hashes)
        return save.start(self._keep, self._elsewhere(), left_out)

    @labelled("checkpoint")
    def wait(self) -> None:
        """Wait until the last `save` is on disk. Every rank must call this.

        Raises:
            OSError: If the write has failed, on the ranks where it has. The others raise a PeerError.
        """
        if self._loop:
            self._loop.finish()
        if self._write:
            wait([self._write])  # Ctrl-C leaves the outcome for the next call.
            write, self._write = self._write, None
            write.result()

    @labelled("checkpoint")
    def restore(self, step: int | None = None) -> int:
        """Load a checkpoint in place, with the random states. Every rank must call this. It needs no write access.

        If there is none, it checks that the state can be saved, and raises as `save` would.

        Args:
            step: The step to load. By default the newest one; damaged steps are then skipped with a warning. If the job
                is requeued or restarted after it has gone on from `step`, the same call loads its newest step.

        Returns:
            On every rank, the step that was loaded, or 0 if there is no checkpoint.

        Raises:
            FileNotFoundError: If there is no such `step`.
            RankwiseError: If `step` or every checkpoint is damaged, if the checkpoint does not fit the state, or if
                settings such as the learning rate have been edited.
        """
        step = optional_integer(step, "step", least=0)
        phases, checks_off = self._begin(f"Checkpoints.restore({'' if step is None else step})")
        program = Program(
            self._state, self._per_rank, self._position, checks_off, takes_random=not self._follows_another_restore()
        )
        source = self._directory
        if scratch_folder() and not self._has_saved:
            source, step = rehearsal.source_of(source, self._given_path, step, is_a_run=bool(self._values(Optimizer)))
        with without_collections():
            outcome = restore(phases, source, step, program)
        runtime.current().saves.has_step = runtime.current().saves.has_step or outcome.step is not None
        self._damaged = self._damaged.union(outcome.skipped) - {outcome.step}
        report_skipped(outcome, self._directory.path)
        for loader in self._values(DataLoader):
            with keeping_streams(), resuming(loader):  # It draws a seed as it starts, as the saved run has already.
                loader.state_dict()
        is_all_loaded = outcome.step is not None and "incomplete-state" not in checks_off
        if not self._is_state_checked and not is_all_loaded:  # Better now than at the first save, hours later.
            with keeping_streams():  # Asking a loader for its state may start it.
                verdict = compare_ranks(phases, phases.on_all(self._capture), checks_off)
            if isinstance(verdict, Refusal):
                raise verdict.with_lines()
            self._is_state_checked = True
        self._directory.note_restored(outcome.step, step)
        self._note_use()
        for each in (self, *self._values(Optimizer)):
            _resumed[each] = self._directory
        if not self._has_saved:
            self._unjudged = outcome.step or 0, complete.begin()
            self._undone = None
        return outcome.step or 0

    @labelled("checkpoint")
    def _whole_steps(self) -> list[folders.StepFolder]:
        runtime.current().saves.finish_writing()
        path = self._directory.path
        found = folders.history(folders.scan(path))
        return [each for each in found if each.step not in self._damaged and folders.looks_whole(path, each)]

    @labelled("checkpoint")
    def _begin(self, name: str) -> tuple[Phases, frozenset[str]]:
        """Returns the checks that any rank allows. A rank that does not come is reported in the usual time."""
        if self._loop:
            self._loop.finish()
        checks_off = run(name, None, meet)
        runtime.current().saves.finish_writing()  # That of another Checkpoints too.
        self.wait()
        phases = Phases(name, world.rank())
        if not self._is_directory_checked:
            require_shared(self._directory, phases)
            self._is_directory_checked = True
        return phases, checks_off

    def _capture(self) -> Capture:
        self._note_settings()
        return capture(self._state, self._per_rank, self._settings, self._position)

    def _note_settings(self) -> None:
        """The first under each name count, as the next start has those, even if the run replaces its optimizer."""
        for root, state in ("state", self._state), ("per_rank", self._per_rank):
            self._settings[root] = settings.record(state, root) | self._settings[root]

    def _values(self, kind: type[Any] = object) -> list[Any]:
        return [each for each in (*self._state.values(), *self._per_rank.values()) if isinstance(each, kind)]

    # What the job's other Checkpoints mean for this one

    def _left_out(self, phases: Phases, captured: Capture) -> str | None:
        """A job may divide its state among several that it resumes from."""
        if self._unjudged is None:
            return None
        _, before = self._unjudged
        if sum(isinstance(each, Checkpoints) for each in _resumed) > 1:
            gc.collect()  # One that the program has dropped saves nothing.
        owners = [value for each in _resumed if isinstance(each, Checkpoints) for value in each._values()]
        return phases.first(lambda: self._undone or complete.left_out(owners, captured.addresses, before))

    def _others(self) -> dict[object, Bookmark]:
        """What the job has restored from other directories."""
        pairs = _resumed.items()
        return {key: each.bookmark for key, each in pairs if each.bookmark and each.path != self._directory.path}

    def _elsewhere(self) -> Elsewhere | None:
        """With an optimizer that nothing has restored, this is a run's own directory, and not the best model's."""
        others, optimizers = self._others(), self._values(Optimizer)
        if not others or any(each not in others for each in optimizers):
            return None
        has_open_block = any(isinstance(each, Checkpoints) and each._open_blocks for each in others)
        return Elsewhere([*others.values()], is_certain=has_open_block or not optimizers)

    def _follows_another_restore(self) -> bool:
        """Whether this is such as a teacher or the best model, whose random state would undo the resumed run's."""
        is_resumed = any(isinstance(key, Optimizer) and each.step >= 0 for key, each in self._others().items())
        return is_resumed and not self._values(Optimizer)

    def _note_use(self) -> None:
        modules = [weakref.ref(unwrap(each)) for each in self._values(Module)]
        _last_uses[self._directory.path, frozenset(self._state)] = _Use(modules, self._directory)

    def _take_over_from_earlier_use(self, step: int) -> None:
        """A program may make a new `Checkpoints` for each save. One with other models is another run."""
        use = _last_uses.get((self._directory.path, frozenset(self._state)))
        bookmark: Bookmark | None = use.directory.bookmark if use else None
        if use and bookmark and self._directory.bookmark is None:
            has_same_models = [each() for each in use.modules] == [*map(unwrap, self._values(Module))]
            if has_same_models and (use.modules or step > bookmark.step):
                self._directory.bookmark = bookmark


def make_saves_left_by_break() -> None:
    """Before something else changes the state. Every rank must call this."""
    for each in [*_resumed]:
        if isinstance(each, Checkpoints) and each._loop and not each._loop.is_running:
            each._loop.finish()


def note_warm_start(modules: Sequence[Module], source: Path) -> None:
    """Right after a restore, it undoes the run. Only a save shows that the program does not just evaluate."""
    loaded = {id(parameter) for module in modules for parameter in module.parameters()}
    for each in [*_resumed]:
        if isinstance(each, Checkpoints) and each._unjudged and not each._loop:
            step, before = each._unjudged
            is_own_step = source.resolve().is_relative_to(each._directory.path.resolve())
            if step and loaded & complete.only_restored(each._values(Optimizer), before):
                text = (
                    f"load_into at {call_site()} has replaced the weights that were restored from step {step}. Each "
                    "resume would lose all training. Call load_into before restore."
                )
                each._undone = None if is_own_step else text


def _rating(score: SupportsFloat | None, loss: SupportsFloat | None) -> Score | None:
    if score is not None and loss is not None:
        raise ValueError("Pass either score or loss, and not both.")
    given = (
        Score(kind, float(value.detach() if isinstance(value, Tensor) else value))
        for kind, value in (("score", score), ("loss", loss))
        if value is not None
    )
    return next((each for each in given if not math.isnan(each.value)), None)


def _log_failure(write: Future[None]) -> None:
    """The next call raises it, but that may be hours away. The ranks that only hear of it are silent."""
    if (error := write.exception()) and not (isinstance(error, PeerError) and error.recoverable):
        notify(f"the last checkpoint was not written ({summarize(error)}).")
