"""One save: check that the state is good and may be written, copy this rank's share, and write the copies."""

from __future__ import annotations

import heapq
import math
import operator
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rankwise import attempt, runtime, world
from rankwise.allowed import allowed, way_out
from rankwise.checkpoints import dcp, folders, frozen
from rankwise.checkpoints.capture import Capture, Role, Shared, as_own_buffer
from rankwise.checkpoints.copies import Copies
from rankwise.checkpoints.dcp import Item, Part
from rankwise.checkpoints.directory import Directory, Elsewhere, Keep
from rankwise.checkpoints.folders import Score, StepFolder
from rankwise.checkpoints.phases import Phases
from rankwise.checkpoints.trees import Leaf
from rankwise.checks import finite, replicas, same
from rankwise.checks.digests import checksums, fingerprints
from rankwise.checks.replicas import Scope
from rankwise.collectives import accelerator
from rankwise.comm.communicator import Call, Communicator, first_given
from rankwise.comm.headers import short_hash
from rankwise.errors import MismatchError, PeerError, RankwiseError, lasting
from rankwise.messages import summarize
from rankwise.process.output import counting_bytes
from rankwise.stacks import call_site, labelled
from rankwise.timeouts import run_into
from rankwise.torch_internals.state import local_part

_PER_RANK = "`state` must be the same on all ranks. Put what differs between them in `per_rank`."
_OWN_MODEL = f"{replicas.ADVICE}\nIf each rank has a model of its own, put it in `per_rank`."


class Refusal(NamedTuple):
    """Why a state is not saved. It is the same on all ranks."""

    error: RankwiseError
    way_out: str = ""

    def with_lines(self, *lines: str) -> RankwiseError:
        self.error.args = ("\n".join(filter(None, [str(self.error), *lines, self.way_out])),)
        return self.error


class Division(NamedTuple):
    """What a rank needs to know of the others to write each thing once."""

    entries: Mapping[Scope, Sequence[Shared]]
    holders: Mapping[Scope, Sequence[int]]
    own_buffers: Sequence[str]
    """The keys of its buffers that differ from rank 0's."""


def meet(call: Call) -> frozenset[str]:
    """The first header of a save or a restore. Returns the checks that any rank has switched off."""
    checks_off = call.combine(allowed(), operator.or_)
    accelerator.require_same_order(call)
    return checks_off


class Save(NamedTuple):
    """Every rank has its own `directory`, as hosts may mount it in different places. Only the main rank's decides."""

    phases: Phases
    allowed: Collection[str]
    directory: Directory
    step: int
    score: Score | None
    captured: Capture
    copies: Copies
    hashes: frozen.Hashes

    def start(self, keep: Keep, elsewhere: Elsewhere | None, left_out: str | None) -> Future[None]:
        """Returns the write, which runs in a thread. `left_out` says what the state lacks, if anything."""
        may_overwrite = "overwrite" in self.allowed
        last_kept = self.phases.on_main(lambda: self.directory.claim(self.step, elsewhere, may_overwrite=may_overwrite))
        verdict = self._check(last_kept, left_out)
        if isinstance(verdict, Refusal):
            raise verdict.with_lines(self._keep_aside(gives_up_directory=last_kept is None))
        assert last_kept is not None
        write = self._copy(verdict)
        timer = runtime.current().activity.timer
        note = attempt.Saved(self.step, timer.optimizer_steps if timer else 0, time.time())
        return _in_a_thread(lambda: write.as_step(last_kept, keep, note))

    def _check(self, last_kept: int | None, left_out: str | None) -> Refusal | Division | None:
        phases, captured, call = self.phases, self.captured, f"{self.phases.name} at {call_site()}"
        if last_kept is None:
            error = RankwiseError(f"{call} {phases.on_main(self._describe_other_run)}")
            return Refusal(lasting(error), way_out("overwrite", "you mean to save over it"))
        if "nonfinite-weights" not in self.allowed:
            found = phases.on_all(lambda: finite.diverged(captured.contents, captured.only_weights))
            if diverged := finite.divergence_error(
                phases.name, phases.run(lambda call: call.agree(detail=found).details)
            ):
                return Refusal(diverged, finite.WAY_OUT)
        if left_out:
            return Refusal(
                lasting(RankwiseError(f"{call}: {left_out}")),
                way_out("incomplete-state", "that is on purpose"),
            )
        return compare_ranks(phases, captured, self.allowed)

    def _describe_other_run(self) -> str:
        path, newest = self.directory.path, self.directory.whole_steps()[-1]
        if self.directory.bookmark:
            return (
                f"would overwrite another job's work: it has saved step {newest} in {path} since this one restored or "
                "saved. Start this job again to go on from there, or use another directory."
            )
        return (
            f"would overwrite an earlier run: {path} holds step {newest}, and this job has not called restore(). Call "
            "restore() first to go on with that run, or use another directory."
        )

    def _keep_aside(self, *, gives_up_directory: bool) -> str:
        """Write the state under another name, since the error may end the job. Returns a line for the message."""
        try:
            kept = f"This state is kept in {self._copy(None).as_refused()}."
        except (OSError, RankwiseError) as error:
            kept = f"This state could not be kept ({summarize(error)})."
        if gives_up_directory:
            self.directory.lease.release()
        return f"{_untouched(self.phases.on_main(self.directory.whole_steps))}{kept}"

    def _copy(self, division: Division | None) -> _Write:
        rank, group = self.phases.rank, runtime.default_group()
        items = self.phases.on_all(lambda: self.copies.of(_share_of(self.captured, division, rank)))
        if aborted := self.phases.first(accelerator.aborted_work):
            raise RankwiseError(f"{self.phases.name} at {call_site()} has written nothing: {aborted}.")
        own = runtime.current().communicators.separate(group, "checkpoints") if group else Communicator.alone()
        phases = Phases(f"the write of step {self.step}", rank, own)
        return _Write(phases, self.directory, self.step, self.score, items, self.hashes)


# Comparing the ranks, and dividing the writing among them


def compare_ranks(phases: Phases, captured: Capture, allowed: Collection[str]) -> Refusal | Division | None:
    """None if the replicas differ, and that is allowed."""
    scopes = _by_scope(captured)
    if world.world_size() == 1:
        return Division(scopes, dict.fromkeys(scopes, (0,)), [])

    def compare(role: Role, tolerance: float, advice: str = _OWN_MODEL) -> replicas.Comparison:
        blocks = {scope: _blocks(entries) for scope, entries in scopes.items() if scope[0] == role}
        return phases.run(lambda call: replicas.compare(call, blocks, tolerance=tolerance, advice=advice))

    weights = compare("weight", replicas.ROUNDING)
    # Where gradients are rounded differently, a small moment can differ by much. The weights show whether that matters.
    moments = weights if weights.error else compare("moment", replicas.ROUNDING if weights.is_exact else math.inf)
    if moments.error and "different-replicas" not in allowed:
        return Refusal(moments.error, replicas.WAY_OUT)
    entries = (each for each in captured.shared.values() if not moments.error or each.role in ("buffer", "other"))
    texts = {each.name: _describe(each) for each in entries}
    try:
        phases.run(lambda call: same.require_same_texts(call, texts, _PER_RANK))
    except MismatchError as error:
        return Refusal(error)
    if moments.error:
        return None
    # What is computed from weights that differ by rounding, such as their average, differs as they do.
    others = compare("other", 0 if weights.is_exact else replicas.ROUNDING, _PER_RANK)
    if others.error:
        return Refusal(others.error)
    holders = {**weights.holders, **moments.holders, **others.holders}
    return Division(scopes, holders, phases.run(lambda call: _own_buffers(call, captured)))


def _by_scope(captured: Capture) -> dict[Scope, list[Shared]]:
    """This rank's blocks, in sets that any other rank holds either whole or not at all.

    Tensors with one mesh and one placement form such a set. Its name says which blocks it has.
    """
    by_layout: dict[tuple[Any, ...], list[Shared]] = {}
    for entry in captured.shared.values():
        kind, _, tensor, _ = entry.leaf
        if entry.role != "buffer" and kind != "value" and entry.items:
            layout = (tensor.device_mesh, tensor.placements) if kind == "sharded" and tensor.numel() else ()
            by_layout.setdefault((entry.role, *layout), []).append(entry)
    return {
        (role, short_hash(sorted(item.identity for each in entries for item in each.items)).hex()): entries
        for (role, *_), entries in by_layout.items()
    }


def _blocks(entries: Iterable[Shared]) -> dict[str, torch.Tensor]:
    leaves = {each.name: each.leaf for each in entries if _may_have_replicas(each.leaf)}
    return {name: local_part(each.value) if each.kind == "sharded" else each.value for name, each in leaves.items()}


def _may_have_replicas(leaf: Leaf) -> bool:
    if leaf.kind != "sharded":
        return True
    is_on_all = leaf.value.device_mesh.size() == world.world_size()
    return not is_on_all or any(placement.is_replicate() for placement in leaf.value.placements)


def _describe(entry: Shared) -> str:
    """For a tensor, this covers all but its values."""
    kind, _, value, _ = entry.leaf
    if entry.role == "buffer":
        return "a buffer"
    if kind != "value":
        return f"{'sharded ' * (kind == 'sharded')}{value.dtype} {list(value.shape)}"
    try:
        parts = fingerprints(value)
    except TypeError:  # Such as a sparse tensor.
        return type(value).__name__
    return parts["value"] + (f" (digest {short_hash(sorted(parts.items())).hex()[:8]})" if len(parts) > 1 else "")


def _own_buffers(call: Call, captured: Capture) -> list[str]:
    tensors = {key: each.leaf.value for key, each in captured.shared.items() if each.role == "buffer"}
    sums = checksums([*tensors.values()])
    own = {key: f"{each.dtype} {each.shape} {text}" for (key, each), text in zip(tensors.items(), sums, strict=True)}
    main = call.combine(own if call.rank == 0 else {}, first_given)
    return [key for key in own if own[key] != main[key]]


def _share_of(captured: Capture, division: Division | None, rank: int) -> list[Item]:
    """What this rank writes. With no `division`, that is its shards and buffers, and all else is rank 0's."""
    share = [*captured.indices, *(item for each in captured.own for item in each.items)]
    for key, entry in captured.shared.items():
        if entry.role == "buffer" and rank and (division is None or key in division.own_buffers):
            share += [as_own_buffer(item, rank) for item in entry.items]
        elif division is None or entry.role == "buffer" or entry.leaf.kind == "value":
            share += entry.items if rank == 0 or entry.leaf.kind == "sharded" else ()
    if division is None:
        return share
    for scope, entries in division.entries.items():
        share += _part_for([item for each in entries for item in each.items], division.holders[scope], rank)
    return share


def _part_for(items: Sequence[Item], ranks: Iterable[int], rank: int) -> list[Item]:
    """Largest first, each item goes to the rank that has least so far."""
    loads, own = [(0, each) for each in ranks], []
    for item in sorted(items, key=lambda item: (-item.content.nbytes, item.key, item.offsets)):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + item.content.nbytes, taker))
        if taker == rank:
            own.append(item)
    return own


# Writing


class _Write(NamedTuple):
    phases: Phases
    directory: Directory
    step: int
    score: Score | None
    items: Sequence[Item]
    hashes: frozen.Hashes

    @labelled("checkpoint")
    def as_step(self, last_kept: int, keep: Keep, note: attempt.Saved) -> None:
        folder = self._commit(last_kept)
        if self.phases.rank == 0:
            attempt.tell(note)
        self.phases.on_main(lambda: self.directory.prune(folder, last_kept, keep))

    def as_refused(self) -> Path:
        folder = self._commit(None)
        return self.phases.on_main(lambda: self.directory.keep_only_refused(folder))

    def _commit(self, last_kept: int | None) -> StepFolder:
        """If it fails, the unfinished files are deleted."""
        phases, directory = self.phases, self.directory
        folder, earlier = phases.on_main(
            lambda: (directory.begin(self.step, is_refused=last_kept is None), directory.frozen_files())
        )
        path = directory.path / folder.name
        try:
            parts = [each for own in phases.collect(phases.on_all(lambda: self._write(path, earlier))) for each in own]
            return phases.on_main(
                lambda: directory.commit(folder, dcp.write_metadata(path, parts), last_kept, self.score)
            )
        except Exception as error:
            all_have_stopped = not isinstance(error, PeerError) or error.recoverable
            if phases.rank == 0 and all_have_stopped:
                directory.discard(folder)
            raise

    def _write(self, folder: Path, earlier: Mapping[str, str]) -> list[Part]:
        rank, (others, unchanged, content) = self.phases.rank, self.hashes.sort_out(self.items)
        with counting_bytes("saving", sum(len(each.content) for each in self.items if each.dtype)) as advance:
            parts = [dcp.write_part(folder / folders.data_file(rank), others, advance)]
            if unchanged:
                path = folder / folders.data_file(rank, is_frozen=True)
                source = self.directory.path / earlier[content] if content in earlier else None
                parts.append(frozen.link_or_write(path, unchanged, content, source, advance))
        return parts


def _in_a_thread(write: Callable[[], None]) -> Future[None]:
    """Python waits for the thread at exit."""
    future: Future[None] = Future()
    threading.Thread(target=run_into, args=(future, write), name="checkpoint-writer", daemon=False).start()
    return future


def _untouched(steps: Sequence[int]) -> str:
    if len(steps) < 2:
        return "".join(f"Step {step} is untouched. " for step in steps)
    *earlier, last = steps if len(steps) <= 5 else ["...", *steps[-4:]]
    return f"Steps {', '.join(map(str, earlier))} and {last} are untouched. "
