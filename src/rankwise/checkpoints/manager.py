"""`Checkpoints`: a directory of steps, from which a job resumes exactly.

The modules that need torch.distributed.checkpoint are imported on first use. It takes a second to load, and a build of
torch may lack it, which must not break `from rankwise import *`.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from rankwise import runtime, torch_internals, world
from rankwise.checkpoints import divergence, folders, sharing
from rankwise.checkpoints.atomic import local_path
from rankwise.checkpoints.folders import Checksum, DamagedError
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
    """Saves and restores a job's state and its random streams. Every rank must make the same calls.

    Leaving the `with` block waits for the write.

    Args:
        directory: One that all ranks see. Each step is a folder in it.
        state: By name: modules, optimizers, dicts, and whatever has `state_dict` and `load_state_dict`. It is the
            same on all ranks, or sharded over them.
        per_rank: The same kinds, where each rank has its own.
        keep: How many steps to keep, or None for all.
        background: Whether `save` returns before the files are written.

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
        self._is_shared = self._is_rehearsed = self._has_saved = False  # The last, since `restore`.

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
        """The whole checkpoints, oldest first, once the write is done. Only `restore` verifies their checksums."""
        runtime.current().finish_writing()
        found = {each.step for each in folders.find(self._directory) if folders.looks_whole(each.path)}
        return sorted(found - self._damaged)

    def save(self, step: int) -> None:
        """Copy the state, and write it as `step`. An earlier write is waited for first.

        If a model's replicas have drifted apart, or its weights are NaN, it first gives a RankwiseWarning.

        Raises:
            MismatchError: If anything else in `state` differs between the ranks.
            TypeError: If a value cannot be saved.
            OSError: If a write has failed, on the ranks where it has. The others raise a PeerError.
        """
        step = _whole_number(step, "step", least=0)
        phases = self._begin(f"Checkpoints.save({step})")
        captured, digests = phases.on_all(self._capture)
        peers = self._check(phases, step, captured, digests)
        write = self._copy(phases, step, captured, peers)
        self._damaged.discard(step)
        is_new_run, self._has_saved = not self._has_saved, True
        finish = functools.partial(write.commit_and_prune, self._keep, set(self._damaged), warns=is_new_run)
        self._write = runtime.current().write = _in_a_thread(finish)
        if not self._background:
            self._copies.release()
            self.wait()

    def wait(self) -> None:
        """Wait until the last `save` is on disk. If its write has failed, this raises on every rank."""
        if self._write:
            wait([self._write])  # Ctrl-C leaves the outcome for the next call.
            write, self._write = self._write, None
            write.result()

    def restore(self, step: int | None = None) -> int:
        """Load the newest whole checkpoint, or `step`, in place. Returns its step, or 0 if there is none.

        The first call also finds what could not be saved, and raises as `save` would.

        Raises:
            FileNotFoundError: If there is no such `step`.
            RankwiseError: If no checkpoint is whole, or if it does not fit `state`.
        """
        from rankwise.checkpoints.restoring import Restoration

        step = None if step is None else _whole_number(step, "step", least=0)
        phases = self._begin(f"Checkpoints.restore({'' if step is None else step})")
        found, self._has_saved = self._newest_whole(phases, step), False
        if found:
            folder, size = self._directory / found.path.name, world.world_size()
            restoration = phases.on_all(lambda: Restoration(folder, self._state, self._per_rank, phases.rank, size))
            phases.on_all(lambda: restoration.apply(found.step))
            restoration.restore_buckets()
        if not self._is_rehearsed:
            _, digests = phases.on_all(self._capture)
            _compare(phases, digests)
            self._is_rehearsed = True
        return found.step if found else 0

    def _begin(self, name: str) -> Phases:
        """The ranks meet as in any collective, so one that does not come is reported in the usual time."""
        run(name, None, lambda call: call.meet())
        runtime.current().finish_writing()  # That of another Checkpoints too.
        self.wait()
        phases = Phases(name, world.rank())
        if not self._is_shared:
            sharing.require_shared(self._directory, phases)
            self._is_shared = True
        return phases

    def _capture(self) -> tuple[Capture, Digests]:
        from rankwise.checkpoints import capture, replicas

        captured = capture.capture(self._state, self._per_rank, world.rank(), world.world_size())
        return captured, replicas.digests_of(captured, world.world_size())

    def _check(self, phases: Phases, step: int, captured: Capture, digests: Digests) -> Peers | None:
        """None if a model's replicas have drifted apart. Such a job goes on under plain torch, so it must here too."""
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
        """The job may be about to end, and this may be all that is left of it."""
        with contextlib.suppress(OSError, RankwiseError):
            folder = self._copy(phases, step, captured, None).commit(prefix="refused-")
            return f"\nThe state is kept in {folder}, with rank 0's values. To resume from it, drop `refused-`."
        return ""

    def _newest_whole(self, phases: Phases, step: int | None) -> folders.StepFolder | None:
        listed = phases.on_main(lambda: [each for each in folders.find(self._directory) if step in (None, each.step)])
        if step is not None and not listed:
            raise FileNotFoundError(f"{self._directory} has no checkpoint of step {step}.")
        faults: list[str] = []
        for folder in listed:
            if (fault := self._verify(phases, folder)) is None:
                break
            faults.append(fault)
        whole = listed[len(faults)] if len(faults) < len(listed) else None
        self._damaged = {folder.step for folder in listed[: len(faults)]} - {whole.step if whole else None}
        # If the very first write was cut short, there has never been a checkpoint, and the job has to start again.
        if faults and not whole and phases.on_main(lambda: step is not None or not _are_all_unfinished(listed)):
            raise RankwiseError(
                "\n  ".join([f"No checkpoint in {self._directory} is whole:", *faults[:8]])
                + "\nRepair one. To start from zero, move them away."
            )
        for folder, fault in zip(listed, faults, strict=False):
            instead = f"Step {whole.step} is restored" if whole else "The job starts from zero"
            warnings.warn(f"The checkpoint of step {folder.step} is skipped: {fault}. {instead}.", stacklevel=3)
        return whole

    def _verify(self, phases: Phases, folder: folders.StepFolder) -> str | None:
        """What is wrong with it. The ranks divide the files among them."""

        def read_manifest() -> dict[str, Checksum] | str:
            try:
                return folders.read_manifest(folder.path)
            except DamagedError as error:
                return str(error)

        files = phases.on_main(read_manifest)
        if isinstance(files, str):
            return files
        share = dict([*files.items()][phases.rank :: world.world_size()])
        faults = phases.collect(phases.on_all(lambda: folders.first_damage(self._directory / folder.path.name, share)))
        return phases.on_main(lambda: next(filter(None, faults), None))


def _compare(phases: Phases, digests: Digests) -> Peers:
    from rankwise.checkpoints import replicas

    return run(phases.name, None, functools.partial(replicas.compare, own=digests))


def _are_all_unfinished(listed: list[folders.StepFolder]) -> bool:
    return all(folders.is_unfinished(folder.path) for folder in listed)


def _whole_number(value: Any, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def _in_a_thread(write: Callable[[], None]) -> Future[None]:
    """Python waits for the thread at exit."""
    future: Future[None] = Future()

    def run_write() -> None:
        try:
            write()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_write, name="checkpoint-writer", daemon=False).start()
    return future
