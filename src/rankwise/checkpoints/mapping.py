"""`map`: a function over many items, shared among the ranks, and resumed after any stop."""

import bisect
import contextlib
import itertools
import json
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankwise import attempt, runtime, seeds, world
from rankwise.allowed import way_out
from rankwise.arguments import integer, optional_integer, path_to_write
from rankwise.checkpoints import files, folders, results
from rankwise.checkpoints.directory import Directory, require_shared
from rankwise.checkpoints.phases import Phases
from rankwise.checkpoints.results import Chunk, Results, Span
from rankwise.checkpoints.save import meet
from rankwise.collectives.dispatch import pass_failure_on, run
from rankwise.comm.communicator import Wait
from rankwise.coordination.main_rank import taking_turns
from rankwise.coordination.stop import StopSignal, block_for_loop, end_program, received
from rankwise.data.identity import hash_of_items
from rankwise.data.order import Order
from rankwise.data.seeded import seed_streams
from rankwise.errors import MismatchError, RankwiseError, lasting
from rankwise.messages import notify, summarize
from rankwise.process.output import progress
from rankwise.stacks import call_site
from rankwise.torch_internals import instances_of
from rankwise.torch_internals.groups import store_of
from rankwise.torch_internals.models import communicating_kinds, is_dtensor, is_fsdp

_RECORD, _FORMAT, _VERSION = "rankwise-map.json", "rankwise_map", 1
_SECONDS_BETWEEN_LOOKS = 0.25
# A kill loses what a rank has not written. That grows with the job, so that a long one has few files.
_SHORTEST_CHUNK, _LONGEST_CHUNK, _PART_OF_THE_JOB = 0.25, 60.0, 0.1
_MOST_BYTES = 16 << 20
_FOR_THE_OTHERS = Wait(on_purpose=True, report_after=900)
_CHUNKS_LEFT_FOR_EACH = 4  # The last chunks are small, so that the ranks finish together.


def map(
    fn: Callable[[Any], Any],
    items: Any,
    directory: str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    seed: int | None = None,
) -> Sequence[Any]:
    """Call `fn` for every item, on whichever rank is free, and keep the results on disk. Every rank must call this.

    A new start, on any number of ranks, does only the rest. On a stop signal it writes what is done, requeues a Slurm
    job, and exits, as `Checkpoints.loop` does. Inside such a loop it finishes, and the loop then stops. It leaves the
    random states as they were.

    Args:
        fn: It gets an item, and returns tensors, arrays, numbers or strings, also in dicts, lists and tuples.
        items: Anything with a length and indices. It must be the same on all ranks, and at every start.
        directory: For these items and this function alone. All ranks must see it.
        batch_size: With it, `fn` gets a list of up to that many items, and returns as many results.
        seed: With the index of a call's first item, it decides the call's random numbers. By default the job's, or 0.

    Returns:
        On every rank, the results in order, as a sequence that reads them from the disk. Tensors are on the CPU.

    Raises:
        RankwiseError: If `fn` raises, with the item's index; the other ranks raise a PeerError. Also if the directory
            is for other items or is in use, or if `fn` calls a collective or a sharded model.

    >>> embeddings = map(embed, texts, "embeddings", batch_size=64)
    """
    is_unordered = isinstance(items, Mapping | Set | str) or hasattr(items, "iloc")
    if is_unordered or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(f"map needs items with a length and indices, not {type(items).__name__}. Pass a list of them.")
    batch_size = optional_integer(batch_size, "batch_size", least=1)
    seed = seeds.job_seed() or 0 if seed is None else integer(seed, "seed")
    place, phases = Directory(path_to_write(directory).absolute()), Phases("map", world.rank())
    allowed = run("map", None, meet)
    with contextlib.ExitStack() as stack:
        stack.callback(seeds.restore, seeds.capture())
        stack.callback(place.lease.release)
        own = phases.on_all(lambda: (len(items), seed, hash_of_items(items)))
        record = _agree(phases, (*own, batch_size), compares_items="different-data" not in allowed)
        require_shared(place, phases)
        token, spans = phases.on_main(lambda: (os.urandom(8).hex(), _open(place, record, "different-data" in allowed)))
        if todo := results.gaps(spans, len(items)):
            # Inside a training loop, an exit would lose the steps since its last save. It stops after this pass.
            stop = None if runtime.current().saves.loops else stack.enter_context(block_for_loop())
            calls = _Calls(todo, batch_size or 1)
            worker = _Worker(fn, items, place.path, batch_size, seed, calls, _counters(token), stop)
            number, written = _share_work(worker, stop)
            spans += written
            if results.gaps(spans, len(items)):
                if not (stop and number):
                    raise RankwiseError("map has left items out, as something else has written to the job's store.")
                runtime.current().saves.count += 1
                end_program(stop, number)
    return Results(place.path, spans)


def _agree(phases: Phases, own: tuple[int, int, str, int | None], *, compares_items: bool) -> dict[str, Any]:
    by_rank = phases.run(lambda call: call.agree(detail=own).details)
    for at, name in enumerate(["numbers of items", "seeds", "items", "batch sizes"]):
        other = next((rank for rank, each in enumerate(by_rank) if each[at] != by_rank[0][at]), None)
        if other and (compares_items or name != "items"):
            advice = "Pass all items on every rank, in one order: sort lists of files, and seed what is random."
            raise lasting(MismatchError(f"Ranks 0 and {other} pass different {name} to map at {call_site()}. {advice}"))
    return dict(zip(("length", "seed", "items"), by_rank[0], strict=False))


def _open(place: Directory, record: Mapping[str, Any], trusts_items: bool) -> list[Span]:
    """On the main rank. Returns what is done. Only a job that has work left needs write access."""
    spans = _spans_for(place.path, record, trusts_items)
    if results.gaps(spans, record["length"]):
        place.lease.take()
        spans = _spans_for(place.path, record, trusts_items)  # The last owner may have gone on meanwhile.
        results.remove_drafts(place.path)
        if not spans:
            with files.replacing(place.path / _RECORD) as draft:
                draft.write_text(json.dumps({_FORMAT: _VERSION, **record}))
    elif spans:
        notify(f"{place.path} already has all {record['length']:,} results, so map calls nothing.")
    return spans


def _spans_for(directory: Path, record: Mapping[str, Any], trusts_items: bool) -> list[Span]:
    if not (spans := results.spans_in(directory)):
        return []
    try:
        found = dict(json.loads((directory / _RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise lasting(RankwiseError(f"{directory} holds results, but its {_RECORD} is missing or damaged.")) from None
    if found.get(_FORMAT) != _VERSION:
        raise folders.newer_format(directory, found.get(_FORMAT), _VERSION)
    advice = "Use another directory, or delete this one."
    if (found["length"], found["seed"]) != (record["length"], record["seed"]):
        made_for, own = (f"{each['length']:,} items and the seed {each['seed']}" for each in (found, record))
        raise lasting(RankwiseError(f"{directory} was made for {made_for}, and not {own}. {advice}"))
    if found["items"] != record["items"] and not trusts_items:
        text = f"{directory} was made for other items, or for another order. {advice}"
        raise lasting(
            RankwiseError(f"{text}\n{way_out('different-data', 'they are the same, as files that have moved')}")
        )
    return spans


def _counters(token: str) -> Callable[[str, int], int]:
    """Gives the function that adds to one of the job's counters, and returns its sum."""
    meeting, group = runtime.current().meeting, runtime.default_group()
    if world.world_size() > 1 and group:
        return dist.PrefixStore(f"rankwise/map/{token}", meeting.store if meeting else store_of(group)).add
    sums: dict[str, int] = {}

    def add(name: str, amount: int) -> int:
        sums[name] = sums.get(name, 0) + amount
        return sums[name]

    return add


def _share_work(worker: "_Worker", stop: StopSignal | None) -> tuple[int, list[Span]]:
    """Returns the signal that any rank has got, or 0, and what all have written."""
    try:
        with taking_turns("map"), _refusing_sharded_models():
            worker.run()
    except BaseException as error:
        if isinstance(error, Exception):
            pass_failure_on("map", None, error)
        raise
    own = [(received(stop) if stop else 0, worker.written)]
    of_all = run("map", None, lambda call: call.combine(own, operator.add), _FOR_THE_OTHERS)
    worker.finish_bar(sum(stop - start for _, spans in of_all for start, stop in spans))
    return max(number for number, _ in of_all), [span for _, spans in of_all for span in spans]


class _Calls:
    """Those that are left, numbered from 0."""

    def __init__(self, todo: Sequence[Span], size: int) -> None:
        self._todo, self._size = todo, size
        self._firsts = [*itertools.accumulate((len(range(*each, size)) for each in todo), initial=0)]
        self.count, self.items = self._firsts[-1], sum(stop - start for start, stop in todo)

    def between(self, first: int, last: int) -> Iterator[range]:
        """The indices of each call's items."""
        while first < min(last, self.count):
            at = bisect.bisect_right(self._firsts, first) - 1
            (start, stop), size = self._todo[at], self._size
            begins = range(start, stop, size)[first - self._firsts[at] : last - self._firsts[at]]
            yield from (range(begin, min(begin + size, stop)) for begin in begins)
            first += len(begins)


class _Worker:
    """One rank's part. It takes as many calls at a time as it expects to fill a chunk."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        items: Any,
        directory: Path,
        batch_size: int | None,
        seed: int,
        calls: _Calls,
        add: Callable[[str, int], int],
        stop: StopSignal | None,
    ) -> None:
        self._fn, self._items, self._directory, self._is_batched = fn, items, directory, batch_size is not None
        self._calls, self._add, self._stop = calls, add, stop
        self._first_seed = Order(0, seed, False, 0).seed_for("map")
        self._seed_device = seeds.device_seeder()
        self._done_before = len(items) - calls.items
        self._bar: Any = progress((), total=len(items), initial=self._done_before, desc="map")
        self._began = self._chunk_began = self._looked = time.monotonic()
        self._chunk, self._untold = Chunk(0), 0
        self.written: list[Span] = []

    def run(self) -> None:
        try:
            self._work()
        except BaseException:
            with contextlib.suppress(dist.DistError):
                self._add("stop", 1)
            self._bar.close()
            raise
        finally:
            self._write(0)

    def finish_bar(self, done: int) -> None:
        self._bar.update(self._done_before + done - self._bar.n)
        self._bar.close()

    def _work(self) -> None:
        count = 1
        while (first := self._add("taken", count) - count) < self._calls.count:
            began = time.monotonic()
            for indices in self._calls.between(first, first + count):
                if indices.start != self._chunk.stop or self._chunk.nbytes > _MOST_BYTES:
                    self._write(indices.start)
                self._call(indices)
                if time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS and self._look():
                    return
            in_time = count * self._chunk_seconds / max(time.monotonic() - began, 1e-6)
            fair = (self._calls.count - first - count) / (_CHUNKS_LEFT_FOR_EACH * world.world_size())
            count = max(1, int(min(8 * count, in_time, fair)))

    @property
    def _chunk_seconds(self) -> float:
        return min(_LONGEST_CHUNK, max(_SHORTEST_CHUNK, _PART_OF_THE_JOB * (time.monotonic() - self._began)))

    def _call(self, indices: range) -> None:
        seed = (self._first_seed + indices.start * 0x9E3779B97F4A7C15) % 2**64  # No two indices share torch's 32 bits.
        seed_streams(seed)
        self._seed_device(seed)
        try:
            if self._is_batched:
                self._chunk.extend(_one_for_each(self._fn([self._items[at] for at in indices]), len(indices)))
            else:
                self._chunk.extend([self._fn(self._items[indices.start])])
        except Exception as error:
            which = f"items {indices.start} to {indices[-1]}" if indices[1:] else f"item {indices.start}"
            failure = RankwiseError(f"map at {call_site()} has failed for {which}: {summarize(error)}")
            failure.would_repeat = isinstance(error, RankwiseError) and error.would_repeat
            raise failure from error
        self._untold += len(indices)

    def _look(self) -> bool:
        """Tell the others, and hear from them. Returns whether to stop."""
        self._looked = time.monotonic()
        if self._looked - self._chunk_began > self._chunk_seconds:
            self._write(self._chunk.stop)
        done, self._untold = self._add("done", self._untold), 0
        self._bar.update(self._done_before + done - self._bar.n)
        return bool(self._add("stop", bool(self._stop and received(self._stop))))

    def _write(self, next_start: int) -> None:
        chunk, self._chunk, self._chunk_began = self._chunk, Chunk(next_start), time.monotonic()
        if chunk.stop > chunk.start:
            self.written.append(chunk.write(self._directory))
            if runtime.current().saves.has_step is None:  # For `rankwise run --restarts`, this is a higher step.
                attempt.tell(attempt.Saved(self._done_before + chunk.stop - chunk.start, 0, time.time()))


def _one_for_each(returned: Any, count: int) -> Any:
    has_rows = isinstance(returned, list) or bool(getattr(returned, "ndim", None))
    if not has_rows or len(returned) != count:
        what = f"{len(returned)} results" if has_rows else f"a {type(returned).__name__}"
        raise TypeError(f"fn has returned {what} for {count} items. Return a list or a tensor with one for each")
    return returned.detach().cpu() if isinstance(returned, torch.Tensor) else returned


@contextlib.contextmanager
def _refusing_sharded_models() -> Iterator[None]:
    """Their ranks must keep in step. The hook slows every module, so it is there only if such a model exists."""

    def refuse(module: torch.nn.Module, arguments: object) -> None:
        if isinstance(module, DistributedDataParallel):
            if torch.is_grad_enabled() or (module.broadcast_buffers and next(module.buffers(), None) is not None):
                raise lasting(RankwiseError("DDP's forward communicates. Call the model that rw.evaluating gives"))
        elif is_fsdp(module) or any(is_dtensor(each) for each in module.parameters(recurse=False)):
            text = "the ranks of a sharded model must keep in step. Load a whole one on each rank, or use until_longest"
            raise lasting(RankwiseError(text))

    is_needed = world.world_size() > 1 and any(instances_of(kind) for kind in communicating_kinds())
    with torch.nn.modules.module.register_module_forward_pre_hook(refuse) if is_needed else contextlib.nullcontext():
        yield
