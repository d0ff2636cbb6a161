"""`Checkpoints`: a directory of steps, from which a job resumes exactly.

The modules that need torch.distributed.checkpoint are imported on first use. It takes a second to load, and a build of
torch may lack it, which must not break `from rankwise import *`.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from rankwise import runtime, torch_internals, world
from rankwise.checkpoints import choosing, divergence, folders, sharing
from rankwise.checkpoints.atomic import local_path
from rankwise.checkpoints.phases import Phases
from rankwise.collectives.groups import run
from rankwise.collectives.structure import name_path
from rankwise.comm.communicator import Communicator
from rankwise.errors import MismatchError, RankwiseError
from rankwise.log import notify
from rankwise.messages import summarize
from rankwise.training import checks

if TYPE_CHECKING:
    from rankwise.checkpoints.capture import Capture
    from rankwise.checkpoints.replicas import Digests, Peers
    from rankwise.checkpoints.writing import Write


class Checkpoints:
    """Save a job's state and its random states, and resume from them. Every rank must make the same calls.

    Leaving the `with` block waits for the write.

    Args:
        directory: A directory that all ranks see. Each step is a folder in it.
        state: By name: modules, optimizers, dicts, and whatever has `state_dict` and `load_state_dict`. It must be the
            same on all ranks, or sharded over them.
        per_rank: The same kinds of objects, with values that may differ between the ranks.
        keep: How many steps to keep, or None for all.
        background: Whether `save` returns before the files are written.

    Raises:
        TypeError: If an object cannot be restored in place, as a bare number cannot.
        ValueError: If `directory` is a URL, `keep` is below 1, or a name is "rankwise" or no string.
        RankwiseError: On entering, or at the first call, if a rank cannot see or write to `directory`.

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
        from rankwise.checkpoints import stateful, writing

        self._directory = local_path(directory).absolute()
        self._state, self._per_rank = state, {} if per_rank is None else per_rank
        stateful.check_kinds(self._state, "state")
        stateful.check_kinds(self._per_rank, "per_rank")
        self._keep = None if keep is None else _whole_number(keep, "keep", least=1)
        self._background = background
        torch_internals.use_up_storage_warning()
        self._copies = writing.Copies()
        self._write: Future[None] | None = None  # until its outcome has been raised
        self._damaged: set[int] = set()  # The steps that `restore` has skipped.
        self._is_directory_checked = self._is_state_checked = False
        self._has_saved = False  # since the last `restore`

    def __enter__(self) -> Checkpoints:
        self._begin("Checkpoints")
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.wait()
        except Exception as failure:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            notify(f"the last checkpoint was not written ({summarize(failure)}).")
        finally:
            self._copies.release()

    @property
    def steps(self) -> list[int]:
        """The complete steps, oldest first. It waits for the write. Only `restore` verifies checksums."""
        runtime.current().finish_writing()
        found = {each.step for each in folders.find(self._directory) if folders.looks_whole(each.path)}
        return sorted(found - self._damaged)

    def save(self, step: int) -> None:
        """Wait for the earlier write, copy the state, and write the copy. Every rank must call this.

        If a model's replicas have drifted apart, or its weights are NaN, it first gives a RankwiseWarning.

        Args:
            step: The checkpoint's number, from 0 up. A step that exists is replaced.

        Raises:
            MismatchError: If anything else in `state` differs between the ranks.
            TypeError: If a value cannot be saved, on the ranks that have it. The others raise a PeerError.
            OSError: If a write has failed, on the ranks where it has. The others raise a PeerError.
        """
        from rankwise.checkpoints.writing import in_a_thread

        step = _whole_number(step, "step", least=0)
        phases = self._begin(f"Checkpoints.save({step})")
        captured, digests = phases.on_all(self._capture)
        peers = self._check(phases, step, captured, digests)
        write = self._copy(phases, step, captured, peers)
        self._damaged.discard(step)
        is_first_save, self._has_saved = not self._has_saved, True
        finish = functools.partial(write.commit_and_prune, self._keep, set(self._damaged), is_first_save=is_first_save)
        self._write = runtime.current().write = in_a_thread(finish)
        if not self._background:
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
        """Load a checkpoint in place, with the random states. Every rank must call this.

        The first call also checks that the state can be saved, and raises as `save` would.

        Args:
            step: The step to load. By default the newest one. Damaged steps are then skipped with a warning.

        Returns:
            On every rank, the step that was loaded, or 0 if there is no checkpoint.

        Raises:
            FileNotFoundError: If there is no such `step`.
            RankwiseError: If `step` or every checkpoint is damaged, or if the checkpoint does not fit the state.
        """
        from rankwise.checkpoints.restoring import Restoration

        step = None if step is None else _whole_number(step, "step", least=0)
        phases = self._begin(f"Checkpoints.restore({'' if step is None else step})")
        choice = choosing.choose(self._directory, step, phases)
        self._damaged |= choice.damaged_steps  # It checks no step that is older than the one it finds.
        choosing.report_skipped(choice, self._directory, step, phases)
        found, self._has_saved = choice.folder, False
        if found:
            self._damaged.discard(found.step)  # It may have been repaired.
            folder, size = self._directory / found.path.name, world.world_size()
            restoration = phases.on_all(lambda: Restoration(folder, self._state, self._per_rank, phases.rank, size))
            phases.on_all(lambda: restoration.apply(found.step))
            restoration.restore_buckets()
        if not self._is_state_checked:  # Better now than at the first save, hours later.
            _, digests = phases.on_all(self._capture)
            _compare(phases, digests)
            self._is_state_checked = True
        return found.step if found else 0

    def _begin(self, name: str) -> Phases:
        """The ranks meet as in any collective, so one that does not come is reported in the usual time."""
        run(name, None, lambda call: call.meet())
        runtime.current().finish_writing()  # That of another Checkpoints too.
        self.wait()
        phases = Phases(name, world.rank())
        if not self._is_directory_checked:
            sharing.require_shared(self._directory, phases)
            self._is_directory_checked = True
        return phases

    def _capture(self) -> tuple[Capture, Digests]:
        from rankwise.checkpoints import capture, replicas

        captured = capture.capture(self._state, self._per_rank, world.rank(), world.world_size())
        return captured, replicas.digests_of(captured, world.world_size())

    def _check(self, phases: Phases, step: int, captured: Capture, digests: Digests) -> Peers | None:
        """Warn of NaN, and compare the ranks.

        Returns None if a model's replicas have drifted apart. Plain torch lets such a job go on, so it only warns.
        """
        nan = divergence.find_nan(self._state)
        firsts = run(phases.name, None, lambda call: call.agree(detail=next(iter(nan), None)).details)
        divergence.warn_of_nan(phases.name, firsts, nan, is_shown=phases.rank == 0)
        try:
            return _compare(phases, digests)
        except MismatchError as error:
            modules = ((name, owner) for name, owner in self._state.items() if isinstance(owner, Module))
            models: checks.Models = {(name_path((name,), "state"),): module for name, module in modules}
            drifts = run(phases.name, None, lambda call: checks.look_for_drift(call, models, only_synchronized=True))
            if not drifts:
                raise MismatchError(f"{error}{self._keep_refused(phases, step, captured)}") from error.__context__
        checks.warn_of_drift(
            drifts, models, is_shown=phases.rank == 0, ending="\nThe checkpoint holds rank 0's values."
        )
        return None

    def _copy(self, phases: Phases, step: int, captured: Capture, peers: Peers | None) -> Write:
        from rankwise.checkpoints import replicas, writing

        share = replicas.share_of(captured, peers, phases.rank, world.world_size())
        copies = phases.on_all(lambda: self._copies.of(share))
        group = runtime.default_group()
        own = runtime.current().communicators.separate(group, "checkpoints") if group else Communicator.alone()
        return writing.Write(Phases(f"the write of step {step}", phases.rank, own), self._directory, step, copies)

    def _keep_refused(self, phases: Phases, step: int, captured: Capture) -> str:
        """Write it under another name, since the error may end the job. Returns a line for the message."""
        with contextlib.suppress(OSError, RankwiseError):
            folder = self._copy(phases, step, captured, None).commit(prefix="refused-")
            return (
                f"\nThe state is kept in {folder}, with rank 0's values. "
                "To resume from it, remove `refused-` from the folder's name."
            )
        return ""


def _compare(phases: Phases, digests: Digests) -> Peers:
    from rankwise.checkpoints import replicas

    return run(phases.name, None, functools.partial(replicas.compare, own=digests))


def _whole_number(value: Any, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
