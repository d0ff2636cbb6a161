"""A checkpoint directory as the main rank sees it: one writer, and one history."""

import contextlib
import errno
import operator
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankwise import world
from rankwise.arguments import local_path
from rankwise.checkpoints import folders
from rankwise.checkpoints.files import creating
from rankwise.checkpoints.folders import Checksum, Manifest, Score, StepFolder
from rankwise.checkpoints.lease import Lease
from rankwise.checkpoints.phases import Phases
from rankwise.errors import RankwiseError
from rankwise.keys import nonce
from rankwise.launchers.schedulers import attempt_of, follows
from rankwise.messages import notify, rank_table, summarize
from rankwise.timeouts import Deadline

Newest = tuple[int, Manifest] | None
"""The last step of a history, if it has one."""


class Bookmark(NamedTuple):
    """Where a program's state stands in the directory's history."""

    step: int
    """The last that it has restored or saved. -1 if it has found none."""
    newest: Newest
    """The directory's newest step at that time. If that changes, another job has saved."""
    writers: tuple[str, ...]
    """The starts of the job that have led to that step, and this one."""
    started_from: int | None = None
    """The step that was passed to `restore` before the first save."""
    has_saved: bool = False


class Elsewhere(NamedTuple):
    """The job has not restored from this directory, but from others. So this one may be its best model's."""

    bookmarks: Sequence[Bookmark]
    is_certain: bool
    """False if this may as well be a run's own directory, and the others only its warm start."""


class Keep(NamedTuple):
    """The steps that pruning spares."""

    newest: int | None
    best: int
    every: int | None


def last_step_to_keep(
    step: int,
    bookmark: Bookmark | None,
    found: Sequence[StepFolder],
    elsewhere: Elsewhere | None,
    *,
    may_overwrite: bool,
) -> int | None:
    """The steps up to this one stay in the history when `step` is saved. None if that would overwrite another run."""
    newest = _newest(found)
    if newest is None:
        return step
    if bookmark and bookmark.newest == newest:
        return bookmark.step if bookmark.step <= step else step - 1
    if bookmark is None and elsewhere:
        # A start that has only read from a directory is no part of that directory's run.
        writers = {name for each in elsewhere.bookmarks for name in each.writers[: None if each.has_saved else -1]}
        own = [
            each.step
            for each in folders.history(found)
            if each.manifest and writers.intersection(each.manifest.writers)
        ]
        if own or elsewhere.is_certain:
            resumed_at = max(each.step for each in elsewhere.bookmarks)
            return max((each for each in own if each < step and each <= resumed_at), default=-1)
    return step if may_overwrite else None


class Directory:
    """Reading needs no lease and no write access. A writer lists the steps once, and then knows what it has changed."""

    def __init__(self, path: Path) -> None:
        self.path, self.lease = path, Lease(path)
        self.bookmark: Bookmark | None = None
        self._found: list[StepFolder] = []
        self._name = os.urandom(6).hex()
        self._writers: tuple[str, ...] = ()  # Those of the step that is being saved.

    # Reading

    def candidates(self, step: int | None) -> tuple[list[StepFolder], int | None]:
        """The folders that `restore(step)` may load, newest first, and the step that it has to find."""
        self.lease.watch()
        self._found = folders.scan(self.path)
        newest, is_first = _newest(self._found), not (self.bookmark and self.bookmark.has_saved)
        is_repeated = step is not None and is_first and newest is not None and newest[1].started_from == step
        if newest and is_repeated and follows(attempt_of(os.environ), newest[1].attempt):
            notify(f"an earlier attempt of this job has gone on from step {step}, so its newest step is restored.")
            step = None
        return [each for each in folders.history(self._found) if step in (None, each.step)], step

    def note_restored(self, found: int | None, asked: int | None) -> None:
        earlier = self.bookmark if self.bookmark and self.bookmark.has_saved else Bookmark(-1, None, (), asked)
        manifests = (each.manifest for each in folders.history(self._found) if each.step == found and each.manifest)
        writers = tuple(dict.fromkeys([*next((each.writers for each in manifests), ()), self._name]))
        self.bookmark = earlier._replace(
            step=-1 if found is None else found, newest=_newest(self._found), writers=writers
        )

    # Writing

    def claim(self, step: int, elsewhere: Elsewhere | None, *, may_overwrite: bool) -> int | None:
        """Become the writer, and return `last_step_to_keep`."""
        if not self.lease.is_held():
            self.lease.take()
            self._found = folders.scan(self.path)
        beside = (each.writers[-1] for each in elsewhere.bookmarks) if elsewhere else ()
        self._writers = self.bookmark.writers if self.bookmark else (*beside, self._name)
        return last_step_to_keep(step, self.bookmark, self._found, elsewhere, may_overwrite=may_overwrite)

    def whole_steps(self) -> list[int]:
        return sorted({each.step for each in folders.history(self._found) if each.manifest})

    def frozen_files(self) -> dict[str, str]:
        """By the hash of its content, the newest file of frozen weights, as a path in the directory."""
        steps = ((each.name, each.manifest.files) for each in reversed(self._found) if each.manifest)
        return {each.content: f"{step}/{name}" for step, files in steps for name, each in files.items() if each.content}

    def begin(self, step: int, *, is_refused: bool) -> StepFolder:
        """What earlier writes have left unfinished goes first, to make room."""
        taken = folders.refused(self.path) if is_refused else self._found
        self._delete([each for each in taken if each.is_unfinished])
        self._found = [each for each in self._found if is_refused or not each.is_unfinished]
        return folders.begin(self.path, step, taken, folders.REFUSED * is_refused)

    def commit(
        self, folder: StepFolder, files: Mapping[str, Checksum], last_kept: int | None, score: Score | None
    ) -> StepFolder:
        """Make the step whole. That also leaves the steps after `last_kept`. A refused state has None."""
        self._require_lease()
        if not folders.is_begun(self.path / folder.name):
            raise RankwiseError(f"{self.path / folder.name} was deleted while it was written. Save again.")
        rollbacks = folders.rollbacks_in(self._found)
        if last_kept is not None and any(each.step > last_kept for each in folders.history(self._found)):
            rollbacks += (last_kept,)
        if score is None and last_kept == folder.step:  # The same step is saved again.
            same = (each.manifest for each in folders.history(self._found) if each.step == folder.step)
            score = next((each.score for each in same if each), None)
        started_from = self.bookmark and self.bookmark.started_from
        folder = folder._replace(
            manifest=Manifest(files, rollbacks, attempt_of(os.environ), started_from, self._writers, score, nonce())
        )
        assert folder.manifest is not None
        folders.commit(self.path / folder.name, folder.manifest)
        if last_kept is not None:
            self.bookmark = Bookmark(
                folder.step, (folder.step, folder.manifest), self._writers, started_from, has_saved=True
            )
            self._found = sorted([folder, *self._found], key=lambda each: (each.step, each.generation), reverse=True)
        return folder

    def discard(self, folder: StepFolder) -> None:
        """Delete a folder whose write has failed."""
        with contextlib.suppress(OSError):
            if self.lease.is_held() and all(each.name != folder.name for each in self._found):
                folders.delete(self.path / folder.name)

    def prune(self, new: StepFolder, last_kept: int, keep: Keep) -> None:
        """Set aside what a rollback has left. Delete what `new` replaces, and the steps that are not to be kept."""
        self._require_lease()
        assert new.manifest is not None
        history = {each.name for each in folders.history(self._found) if each.step <= last_kept}
        earlier = [each for each in self._found if each.name in history and each.step != new.step]
        whole = (each for each in earlier if folders.looks_whole(self.path, each))
        spared = {each.name for each in _to_keep([new, *(whole if keep.newest else earlier)], earlier, keep)}
        for folder in (each for each in self._found if each.name != new.name and each.name not in history):
            folders.set_aside(self.path, folder, len(new.manifest.rollbacks))
        outdated = [each for each in self._found if each.name in history - spared - {new.name}]
        older = [each for each in earlier if each.name in spared]
        self._delete(outdated)
        self._found = [folders.take_plain_name(self.path, new), *older]

    def keep_only_refused(self, new: StepFolder) -> Path:
        """Delete the earlier refused states, and return the new one's folder."""
        self._require_lease()
        self._delete([each for each in folders.refused(self.path) if each.name != new.name])
        return self.path / folders.take_plain_name(self.path, new).name

    def _require_lease(self) -> None:
        if not self.lease.is_held():
            self.lease.keep()
            if _newest(folders.scan(self.path)) not in (None, _newest(self._found)):
                self.lease.release()
                raise RankwiseError(
                    f"Another job has saved in {self.path} meanwhile, so this one writes no more there. Start it again "
                    "to go on from that job's step, or use another directory."
                )

    def _delete(self, outdated: Sequence[StepFolder]) -> None:
        for folder in outdated:
            try:
                folders.delete(self.path / folder.name)
            except OSError as error:
                hint = " A mount of a bucket may need an option such as --allow-delete." * (error.errno == errno.EPERM)
                notify(f"{self.path / folder.name} is outdated, but cannot be deleted ({summarize(error)}).{hint}")


def _to_keep(whole: Sequence[StepFolder], earlier: Sequence[StepFolder], keep: Keep) -> list[StepFolder]:
    """Both are newest first. A damaged step does not count, and stays as long as an older whole one does."""
    steps = [*dict.fromkeys(each.step for each in whole)]
    oldest = steps[keep.newest - 1] if keep.newest and len(steps) >= keep.newest else 0
    scored = folders.scores(whole)
    # A score says nothing about the best loss.
    by_kind = ({step: each for step, each in scored.items() if each.kind == kind} for kind in ("score", "loss"))
    best = [step for alike in by_kind for step in folders.best_first(alike)[: keep.best]]
    return [
        each
        for each in earlier
        if each.step >= oldest or each.step in best or (keep.every and each.step % keep.every == 0)
    ]


def _newest(found: Sequence[StepFolder]) -> Newest:
    return next(((each.step, each.manifest) for each in folders.history(found) if each.manifest), None)


# Whether a path can be a job's checkpoint directory: it is no step and no file, and all ranks see it

_SECONDS_TO_APPEAR = 5.0  # A network file system may remember for a moment that a folder was not there.


def checked_directory(directory: str | os.PathLike[str]) -> Path:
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


def require_shared(directory: Directory, phases: Phases) -> None:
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
