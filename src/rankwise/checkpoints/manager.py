"""`Checkpoints`: a directory of steps, from which a job resumes exactly."""

from __future__ import annotations

import contextlib
import numbers
import operator
import os
import socket
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module
from torch.optim import Optimizer

from rankwise import runtime, world
from rankwise.checkpoints import dcp, folders, state_dicts
from rankwise.checkpoints.capture import Capture, capture
from rankwise.checkpoints.copies import Copies
from rankwise.checkpoints.directory import Bookmark, Directory, Elsewhere
from rankwise.checkpoints.files import creating
from rankwise.checkpoints.phases import Phases
from rankwise.checkpoints.restore import Program, report_skipped, restore
from rankwise.checkpoints.save import Refusal, Save, compare_ranks, meet
from rankwise.checks import complete, settings
from rankwise.collectives.groups import run
from rankwise.errors import PeerError, RankwiseError
from rankwise.log import notify
from rankwise.messages import rank_table, summarize
from rankwise.paths import local_path
from rankwise.timeouts import Deadline
from rankwise.wrappers import unwrap

_SECONDS_TO_APPEAR = 5.0  # A network file system may remember for a moment that a folder was not there.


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
        keep: How many steps to keep, or None for all.
        background: Whether `save` returns before the files are written, inside a `with` block.

    Raises:
        TypeError: If an object cannot be restored in place, as a bare number cannot.
        ValueError: If `directory` is a URL or one step's folder, `keep` is below 1, or a name is "rankwise" or no
            string.
        RankwiseError: On entering, or at the first call, if a rank cannot see `directory`.

    >>> with Checkpoints("runs/a", {"model": model, "optimizer": optimizer, "loader": loader}) as checkpoints:
    ...     checkpoints.restore()
    ...     for batch in loader:
    ...         train(batch)
    ...         if loader.step % 500 == 0:
    ...             checkpoints.save(loader.step)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int | None = 3,
        background: bool = True,
    ) -> None:
        self._directory = Directory(_checked_directory(directory))
        self._state, self._per_rank = state, {} if per_rank is None else per_rank
        state_dicts.owners_in(self._state, self._per_rank)
        self._settings: dict[str, settings.Record] = {"state": {}, "per_rank": {}}
        self._note_settings()
        self._keep = None if keep is None else _whole_number(keep, "keep", least=1)
        self._background, self._open_blocks = background, 0
        self._copies = Copies()
        self._write: Future[None] | None = None  # until its outcome has been raised
        self._damaged: set[int] = set()  # The steps that `restore` has skipped.
        self._is_directory_checked = self._is_state_checked = self._has_saved = False
        self._unjudged: tuple[int, complete.Changes] | None = (
            None  # From a restore until the state is known to be whole.
        )
        dcp.torchs_metadata()  # Not in the writer's thread, which may run while the program forks or exits.
        weakref.finalize(self, self._directory.lease.release)

    def __enter__(self) -> Checkpoints:
        self._begin("Checkpoints")
        self._open_blocks += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._open_blocks -= 1
        try:
            self.wait()
        except Exception:  # It has been logged. Whatever may end in an exit code of 0 must give way to it.
            if not isinstance(error, Exception) and not (isinstance(error, SystemExit) and error.code):
                raise
        finally:
            if not self._open_blocks and self._write is None:
                self._copies.release()
                self._directory.lease.release()

    @property
    def steps(self) -> list[int]:
        """The complete steps, oldest first. It waits for the write. Only `restore` verifies checksums."""
        runtime.current().finish_writing()
        path = self._directory.path
        found = {each.step for each in folders.history(folders.scan(path)) if folders.looks_whole(path, each)}
        return sorted(found - self._damaged)

    def save(self, step: int) -> None:
        """Wait for the earlier write, check and copy the state, and write the copy. Every rank must call this.

        A state that is refused is kept in the folder `refused-step-N`, and no step is replaced or pruned.

        Args:
            step: The checkpoint's number, from 0 up. A step that exists is replaced. Steps later than the one that was
                restored are set aside.

        Raises:
            NonFiniteError: If weights, an optimizer's state or running statistics are NaN or infinite.
            MismatchError: If the replicas have drifted apart, or anything else in `state` differs between the ranks.
            RankwiseError: If another job uses the directory, if it holds a run that was not restored, or if the job's
                optimizer or loader is not in the state.
            TypeError: If a value cannot be saved, on the ranks that have it. The others raise a PeerError.
            OSError: If a write has failed, on the ranks where it has. The others raise a PeerError.
        """
        step = _whole_number(step, "step", least=0)
        phases, checks_off = self._begin(f"Checkpoints.save({step})")
        self._take_over_from_earlier_use(step)
        captured = phases.on_all(self._capture)
        left_out = None if "incomplete-state" in checks_off else self._left_out(phases, captured)
        save = Save(phases, checks_off, self._directory, step, captured, self._copies)
        self._write = runtime.current().write = save.start(self._keep, self._elsewhere(), left_out)
        self._note_use()
        self._damaged, self._has_saved = {each for each in self._damaged if each < step}, True
        if self._unjudged and step > self._unjudged[0]:
            self._unjudged = None
        if self._background and self._open_blocks:
            self._write.add_done_callback(_log_failure)
        else:  # Nothing would be left to raise the write's error.
            self._copies.release()
            self.wait()

    def wait(self) -> None:
        """Wait until the last `save` is on disk. Every rank must call this.

        Raises:
            OSError: If the write has failed, on the ranks where it has. The others raise a PeerError.
        """
        if self._write:
            wait([self._write])  # Ctrl-C leaves the outcome for the next call.
            write, self._write = self._write, None
            write.result()

    def restore(self, step: int | None = None) -> int:
        """Load a checkpoint in place, with the random states. Every rank must call this. It needs no write access.

        The first call also checks that the state can be saved, and raises as `save` would.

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
        step = None if step is None else _whole_number(step, "step", least=0)
        phases, checks_off = self._begin(f"Checkpoints.restore({'' if step is None else step})")
        program = Program(self._state, self._per_rank, checks_off, takes_random=not self._follows_another_restore())
        outcome = restore(phases, self._directory, step, program)
        self._damaged = self._damaged.union(outcome.skipped) - {outcome.step}
        report_skipped(outcome, self._directory.path)
        if not self._is_state_checked:  # Better now than at the first save, hours later.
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
        return outcome.step or 0

    def _begin(self, name: str) -> tuple[Phases, frozenset[str]]:
        """Returns the checks that any rank allows. A rank that does not come is reported in the usual time."""
        checks_off = run(name, None, meet)
        runtime.current().finish_writing()  # That of another Checkpoints too.
        self.wait()
        phases = Phases(name, world.rank())
        if not self._is_directory_checked:
            _require_shared(self._directory, phases)
            self._is_directory_checked = True
        return phases, checks_off

    def _capture(self) -> Capture:
        self._note_settings()
        return capture(self._state, self._per_rank, self._settings)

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
        owners = [value for each in _resumed if isinstance(each, Checkpoints) for value in each._values()]
        return phases.first(lambda: complete.left_out(owners, captured.addresses, before))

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


def _checked_directory(directory: str | os.PathLike[str]) -> Path:
    path = local_path(directory).absolute()
    name = folders.NAME.fullmatch(path.name)
    is_a_step = os.path.exists(path / folders.MANIFEST)
    if name and not name[1] and (is_a_step or (len(name[2]) >= 8 and not os.path.exists(path))):
        call = f'rw.Checkpoints("{Path(directory).parent}", state).restore({int(name[2])})'
        raise ValueError(f"{directory} is one step, and not a directory of steps. To resume from it, call {call}.")
    if is_a_step:
        raise ValueError(
            f"{directory} is one step, and not a directory of steps. To resume from it, move it into a directory under "
            "a name such as step-00000500, and pass that directory."
        )
    if os.path.isfile(path):
        raise ValueError(f"{directory} is a file, and not a directory of steps. Read it with rw.load_checkpoint.")
    return path


def _require_shared(directory: Directory, phases: Phases) -> None:
    """The main rank puts a file there that the others must find. A job that cannot do that may still read."""
    probe = f".rankwise-probe-{os.urandom(8).hex()}"

    def leave_probe() -> str | None:
        directory.path.mkdir(parents=True, exist_ok=True)
        directory.lease.watch()
        with contextlib.suppress(OSError):
            if world.world_size() > 1:
                with creating(directory.path / probe):
                    return probe
        return None

    try:
        name = phases.on_main(leave_probe)
        own = phases.on_all(lambda: (socket.gethostname(), _look_for(directory.path / name) if name else ""))
        by_rank = phases.run(lambda call: call.combine([(call.rank, *own)] if own[1] else [], operator.add))
    finally:
        with contextlib.suppress(OSError):
            (directory.path / probe).unlink()
    if by_rank:
        rows = rank_table([(rank, fault) for rank, _, fault in by_rank], {rank: host for rank, host, _ in by_rank})
        raise RankwiseError(
            f"Every rank writes its part of a checkpoint, so all must share the directory.\n{rows}\n"
            "Pass the same path on all ranks, on a shared file system. Without one, use save_checkpoint."
        )


def _look_for(probe: Path) -> str:
    """Returns the fault, or an empty text."""
    deadline = Deadline(_SECONDS_TO_APPEAR)
    while not os.path.exists(probe):
        if deadline.left <= 0:
            return f"cannot see in {probe.parent} what rank 0 has written"
        time.sleep(deadline.pause)
        for folder in (probe.parent.parent, probe.parent):
            with contextlib.suppress(OSError):  # Listing a folder makes NFS look at it anew.
                os.listdir(folder)
    return ""


def _log_failure(write: Future[None]) -> None:
    """The next call raises it, but that may be hours away. The ranks that only hear of it are silent."""
    if (error := write.exception()) and not (isinstance(error, PeerError) and error.recoverable):
        notify(f"the last checkpoint was not written ({summarize(error)}).")


def _whole_number(value: Any, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
