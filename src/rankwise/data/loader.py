"""A training loader whose batches do not depend on the ranks or the workers, and that resumes in mid-epoch."""

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from rankwise import meshes, runtime, seeds, world
from rankwise.arguments import integer
from rankwise.checks import complete
from rankwise.collectives.buffers import Array
from rankwise.collectives.dispatch import Group
from rankwise.coordination import workers
from rankwise.coordination.stop import caught_signals
from rankwise.data.order import Order, Sample, deal_evenly
from rankwise.data.samplers import Drawn, Sampler
from rankwise.data.seeded import SeededDataset, keeping_streams
from rankwise.data.shards import note_split, part_of
from rankwise.errors import RankwiseError, lasting
from rankwise.messages import notify
from rankwise.stacks import call_site
from rankwise.training.models import is_evaluating

_IN_LAST_BATCH = "in_last_batch"  # The code after the `for` loop has yet to run for that epoch.
_ORDER = "order"


class _Place(NamedTuple):
    step: int = 0
    epoch: int = 0
    position: int = 0
    """How many samples of the epoch's order all ranks have been handed."""


class _Epoch(NamedTuple):
    """Its order, and how that is cut into global batches."""

    order: Order
    size: int | None
    drops_last: bool
    drawn: Drawn | None

    def bounds(self, position: int) -> Any:
        """Where each batch that is left starts, and where the last one stops."""
        if self.size is None:
            assert self.drawn is not None
            assert self.drawn.bounds is not None
            return self.drawn.bounds[np.searchsorted(self.drawn.bounds, position) :]
        return range(position, self.order.length + (1 if self.drops_last else self.size), self.size)

    def batches_left(self, position: int) -> int:
        return max(0, len(self.bounds(position)) - 1)


class _BatchSampler:
    """What the DataLoader asks for its batches. It is told before each pass which those are."""

    order: Order
    bounds: Iterable[int]
    rank: int
    ranks: int
    lengths: Array | None

    def __iter__(self) -> Iterator[list[Sample]]:
        batches = itertools.starmap(range, itertools.pairwise(self.bounds))
        if self.lengths is None:
            return self.order.samples(map(self._own_part, batches))
        return map(self._dealt, self.order.samples(batches))

    def _own_part(self, batch: Any) -> Any:
        """A rank that would have no sample repeats one, as it must take part in the step."""
        part = part_of(len(batch), self.rank, self.ranks)
        return batch[part.start : part.stop] or batch[self.rank % len(batch) :][:1]

    def _dealt(self, batch: list[Sample]) -> list[Sample]:
        assert self.lengths is not None
        if len(batch) <= self.ranks:
            return self._own_part(batch)  # type: ignore[no-any-return]
        counts = [len(part_of(len(batch), rank, self.ranks)) for rank in range(self.ranks)]
        places = deal_evenly(self.lengths[[index for index, _ in batch]].tolist(), counts)[self.rank]
        return [batch[place] for place in sorted(places)]


class TrainLoader:
    """A data loader for training, which resumes in mid-epoch. It never communicates.

    Each rank gets a contiguous part of every global batch. The samples of a global batch, and the random numbers that
    each sample is loaded with, do not depend on the number of ranks or workers. Iterating yields the rest of the
    current epoch.

    Args:
        dataset: Any dataset with a length and indices. It must be the same on all ranks of `group`.
        global_batch_size: The number of samples in one batch, over all ranks of `group`. None with `batch_sampler`.
        seed: Decides the order of the samples and their random numbers. It must be the same on all ranks. By default
            the job's seed, or 0, or that of the state that is restored.
        shuffle: Whether each epoch has a new random order.
        drop_last: If false, an epoch's last batch is filled from the start of its order.
        group: The data-parallel group, if that is not the whole job.
        sampler: Any sampler for one process. It gives each epoch's order, in the place of `shuffle`.
        batch_sampler: The same for the global batches, which may then differ in size.
        lengths: A number for each sample, such as its tokens. Each batch is dealt out so that the ranks' sums are even.
        loader_options: For torch's DataLoader, such as `num_workers` and `collate_fn`.

    Raises:
        TypeError: If `dataset` has no length or no indices.
        ValueError: If a rank would get no sample, or a sampler's order could not be drawn again.
        RankwiseError: On iterating, if a model uses tensor parallelism, and there is no `group`.

    >>> loader = TrainLoader(data, global_batch_size=256, num_workers=4)
    >>> while loader.epoch < 90:
    ...     for batch in loader:
    ...         train(batch)
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int | None = None,
        *,
        seed: int | None = None,
        shuffle: bool = True,
        drop_last: bool = True,
        group: Group | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        lengths: Iterable[float] | None = None,
        **loader_options: Any,
    ) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        if batch_sampler is not None and (global_batch_size is not None or sampler is not None):
            raise ValueError("A batch_sampler makes the global batches, so pass no global_batch_size and no sampler.")
        self._length, source = len(dataset), sampler if batch_sampler is None else batch_sampler
        self._batch_size = integer(global_batch_size, "global_batch_size") if batch_sampler is None else None
        self._users_sampler = None if source is None else Sampler(source, batch_sampler is not None, self._length)
        self._given_seed = self._chosen_seed = None if seed is None else integer(seed, "seed")
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._group, self._options = group, _checked(loader_options)
        self._place, self._sampler = _Place(), _BatchSampler()
        self._sampler.lengths = None if lengths is None else _checked_lengths(lengths, self._length)
        self._known_epoch: _Epoch | None = None
        self._saved_digest: int | None = None  # Of the sampler's order, in a state from the middle of an epoch.
        if self._users_sampler:
            self._users_sampler.check(0, 0)
        self._check_sizes(world.world_size(group))
        self._name, self._maker, self._has_begun = f"TrainLoader at {call_site()}", threading.get_ident(), False
        self._note_split()
        self._pass: weakref.ref[_Pass] | None = None  # Weak, as `break` only drops the loop's iterator.
        self._owes_empty_pass = self._has_told_of_repeats = False
        self._shielded_from: Sequence[int] = ()
        self._loader = self._new_loader()

    @property
    def step(self) -> int:
        """The number of batches that the loop has got, in all epochs. Prefetched batches do not count."""
        return self._place.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs. An epoch is finished once the loop has got its last batch."""
        return self._place.epoch - self._owes_empty_pass

    @property
    def ends_epoch(self) -> bool:
        """Whether the batch that the loop has just got is the last of its epoch."""
        return self._place.step > 0 and self._place.position == 0

    def __len__(self) -> int:
        """The batches of the whole current epoch."""
        return self._epoch.batches_left(0)

    def __iter__(self) -> Iterator[Any]:
        self._pass = weakref.ref(batches := _Pass(self))
        return batches

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def skip(self, batches: int) -> None:
        """Move on without loading, as after a loss spike. Every rank must call this. `step` stays as it is.

        Args:
            batches: How many global batches to leave out. They may reach into later epochs.
        """
        left, epoch = integer(batches, "batches", least=0), self._place.epoch
        running = self._pass() if self._pass else None
        self._chosen_seed = self._seed
        has_ended = running is not None and running.last is self._place
        while left:
            if self._users_sampler:
                self._draw_again(self._users_sampler)
            count = min(left, self._epoch.batches_left(self._place.position))
            self._move(count, steps=0)
            left -= count
        if running and (has_ended or self._place.epoch > epoch):
            running.last = self._place

    def state_dict(self) -> dict[str, int]:
        """The position in the data, as a few numbers that are the same on every rank."""
        complete.note_saved(self)
        running = self._pass() if self._pass else None
        is_in_last_batch = self._owes_empty_pass or (running is not None and running.last is self._place)
        state = self._place._asdict() | self._identity() | ({_IN_LAST_BATCH: True} if is_in_last_batch else {})
        if self._users_sampler and self._place.position:
            state[_ORDER] = self._saved_digest or self._digest
        return state

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on at the next sample, with any batch size and any number of ranks. It communicates nothing.

        Args:
            state: What `state_dict` has returned.

        Raises:
            ValueError: If it is no TrainLoader's state, or has another dataset length, `seed` or `shuffle`.
        """
        if missing := {*_Place._fields, "length", "seed", "shuffle"} - state.keys():
            raise ValueError(f"This is not a TrainLoader's state: it lacks {', '.join(sorted(missing))}.")
        state = {"sampler": False, **state}
        for name, own in ({"sampler": False} | self._identity()).items():
            if state[name] != own and (name != "seed" or self._given_seed is not None):
                raise ValueError(
                    f"The state comes from a loader with {name}={state[name]}, but this one has {name}={own}, so "
                    "samples would be missed or repeated. Use the same dataset and options, or start a new run."
                )
        self._place, self._known_epoch = _Place(*(state[name] for name in _Place._fields)), None
        self._chosen_seed, self._owes_empty_pass = state["seed"], bool(state.get(_IN_LAST_BATCH))
        self._saved_digest = state.get(_ORDER)  # It is checked later, as the sampler's weights may yet be restored.
        if not self._users_sampler:
            self._move(0, steps=0)

    @property
    def _seed(self) -> int:
        """Until the first batch, it follows the job's."""
        return (seeds.job_seed() or 0) if self._chosen_seed is None else self._chosen_seed

    @property
    def _batches_done(self) -> int:
        """`progress` starts its bar here."""
        return len(self) - self._epoch.batches_left(self._place.position) + self._owes_empty_pass * len(self)

    def _identity(self) -> dict[str, int]:
        identity = {"length": self._length, "seed": self._seed, "shuffle": self._shuffle}
        return identity | {"sampler": True, "shuffle": True} if self._users_sampler else identity

    @property
    def _epoch(self) -> _Epoch:
        """The current one. A sampler is drawn when that is first needed."""
        known, number = self._known_epoch, self._place.epoch
        if known is None or (known.order.epoch, known.order.seed) != (number, self._seed):
            order, drawn = Order(self._length, self._seed, self._shuffle, number), None
            if self._users_sampler:
                drawn = self._users_sampler.draw(number, order.seed_for("sampler"))
                order = dataclasses.replace(order, length=len(drawn.indices), drawn=drawn.indices)
            known = self._known_epoch = _Epoch(order, self._batch_size, self._drop_last, drawn)
        return known

    @property
    def _digest(self) -> int:
        return drawn.digest if (drawn := self._epoch.drawn) else 0

    def _note_split(self) -> None:
        options = f", global_batch_size={self._batch_size}, seed={self._seed}, shuffle={self._shuffle}"
        if self._sampler.lengths is not None:
            options += f", lengths {zlib.crc32(self._sampler.lengths.data):x}"
        note_split(self._name, self.dataset, self._group, options)

    def _begin(self) -> None:
        """The model and the last seed often come after the loader."""
        if self._group is None:
            meshes.require_group_under_tensor_parallelism(self._name)
        if self._chosen_seed is None:
            self._chosen_seed = self._seed
            self._note_split()
        self._has_begun = True

    def _check_use(self) -> None:
        is_inexact = self._batch_size and self._epoch.order.length % self._batch_size
        if (not self._shuffle or self._users_sampler) and (is_inexact or self._has_small_batch()) and is_evaluating():
            raise RankwiseError(
                f"{self._name} is used inside evaluating, but it drops or repeats samples to fill its batches. To "
                "score each sample once, use DataLoader(dataset, batch_size, sampler=rw.ShardSampler(dataset))."
            )
        if not self._loader.num_workers and threading.get_ident() not in (self._maker, threading.main_thread().ident):
            raise RankwiseError(
                f"{self._name} is read from another thread. It seeds the global generators for each sample, so the "
                "training loop would draw from those seeds too. To load ahead, pass num_workers, and use no thread."
            )

    def _move(self, batches: int, steps: int) -> None:
        """On to the start of the next epoch, if no batch is left in this one."""
        (step, epoch, _), bounds = self._place, self._epoch.bounds(self._place.position)
        is_over = len(bounds) <= batches + 1
        self._place = _Place(step + steps, epoch + is_over, 0 if is_over else int(bounds[batches]))
        self._saved_digest = None if is_over else self._saved_digest

    def _draw_again(self, sampler: Sampler) -> None:
        """The program may have changed the sampler since it has last asked for `len`."""
        if not self._place.position or self._saved_digest:
            self._known_epoch = None
        if self._saved_digest not in (None, self._digest):
            raise lasting(
                RankwiseError(
                    f"{sampler.name} now gives another order for epoch {self._place.epoch} than before the resume, so "
                    "samples would be missed or repeated. Use the same sampler. If the run changes it, as with weights "
                    "from the loss, do so only between two epochs, and put those in the state."
                )
            )
        self._saved_digest = None
        if self._place.position and not self._epoch.batches_left(self._place.position):  # The batches are larger now.
            self._move(0, steps=0)
        self._require_a_batch()
        note_split(f"the sampler of {self._name}", self.dataset, self._group, f", in the order {self._digest:x}")
        if self._has_small_batch() and world.is_main() and not self._has_told_of_repeats:
            self._has_told_of_repeats = True
            notify(f"{self._name} has a batch with fewer samples than ranks, so some ranks repeat one of them.")

    def _has_small_batch(self) -> bool:
        return self._batch_size is None and bool(np.diff(self._epoch.bounds(0)).min() < world.world_size(self._group))

    def _open(self) -> Iterator[Any]:
        if not self._has_begun:
            self._begin()
        if self._users_sampler:
            self._draw_again(self._users_sampler)
        self._check_use()
        if len(self.dataset) != self._length:
            raise ValueError(
                f"The dataset had {self._length} samples, and now has {len(self.dataset)}. "
                "Make a new TrainLoader when its length changes."
            )
        self._sampler.order, self._sampler.bounds = self._epoch.order, self._epoch.bounds(self._place.position)
        self._sampler.rank, self._sampler.ranks = world.rank(self._group), world.world_size(self._group)
        if self._loader.num_workers and (signals := caught_signals()) != self._shielded_from:
            self._shielded_from = signals
            self._loader = self._new_loader()  # Persistent workers have to start again.
        start_method = _start_method(self._loader.multiprocessing_context)
        if "generator" not in self._options and self._loader.generator:
            self._loader.generator.manual_seed(self._epoch.order.seed_for(f"workers of rank {self._sampler.rank}"))
        # torch draws a seed with this generator, into a tensor on the default device.
        # Forked workers inherit the context, which slows each of their torch calls.
        own = self._loader.generator
        device = own.device if own and own.device != torch.get_default_device() else contextlib.nullcontext()
        with workers.starting(self._shielded_from, start_method), _showing_stacks(self._loader, start_method), device:
            return iter(self._loader)

    def _new_loader(self) -> DataLoader[Any]:
        # Without a generator, torch would draw the workers' seed from the training loop's stream.
        options: dict[str, Any] = {"generator": torch.Generator()} | self._options
        if self._shielded_from:
            users_own = options.get("worker_init_fn")
            options["worker_init_fn"] = functools.partial(workers.shield_and_call, self._shielded_from, users_own)
            if _start_method(options.get("multiprocessing_context")) == "forkserver":
                options["multiprocessing_context"] = "spawn"  # The signal would end the server, and so its workers.
        return DataLoader(SeededDataset(self.dataset), batch_sampler=self._sampler, **options)  # type: ignore[arg-type]

    def _check_sizes(self, ranks: int) -> None:
        if self._batch_size is not None and self._batch_size < ranks:
            raise ValueError(f"global_batch_size is {self._batch_size}, but each of {ranks} rank(s) needs a sample.")
        self._require_a_batch()
        if (self._batch_size or 0) % ranks and world.is_main():
            notify(
                f"{ranks} ranks do not divide global_batch_size={self._batch_size}, so some get one sample more. For "
                "the exact gradient, sum the loss on each rank, and multiply it by world_size / global_batch_size."
            )

    def _require_a_batch(self) -> None:
        if not len(self):
            length = self._epoch.order.length
            subject = self._users_sampler.name if self._users_sampler else "The dataset"
            size = f" of {self._batch_size}" if self._batch_size else ""
            advice = " Use a smaller one, or drop_last=False." if length else ""
            raise ValueError(f"{subject} has {length} samples, too few for a batch{size}.{advice}")


class _Pass:
    """One `for` loop over the loader. Unlike a generator, it goes on after a sample has raised."""

    def __init__(self, loader: TrainLoader) -> None:
        self._loader, self._is_over = loader, False
        self._batches: Iterator[Any] | None = None
        self._expected: _Place | None = None
        self.last: _Place | None = None
        """The loader's place, while the loop has the epoch's last batch."""

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        loader = self._loader
        if self._is_over or self.last is loader._place or loader._owes_empty_pass:
            loader._owes_empty_pass &= self._is_over
            self._is_over, self.last, self._batches = True, None, None
            raise StopIteration
        if self._batches is None or loader._place is not self._expected:  # The loop may have restored a checkpoint.
            self._batches = loader._open()
        seeds.note_batch(loader._group)
        try:
            with contextlib.nullcontext() if loader._loader.num_workers else keeping_streams():
                batch = next(self._batches)
        except StopIteration as error:  # It would end the epoch early, on this rank alone.
            raise RuntimeError("A sample of the dataset has raised StopIteration.") from error
        except Exception:  # The other ranks have got their parts of this batch.
            self._advance()
            raise
        self._advance()
        return batch

    def _advance(self) -> None:
        loader = self._loader
        epoch = loader._place.epoch
        loader._move(1, steps=1)
        place = self._expected = loader._place
        self.last = place if place.epoch > epoch else None
        complete.note_batch(loader, is_mid_epoch=place.position > 0)


def _check_dataset(dataset: Any) -> None:
    has_indices = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not has_indices or isinstance(dataset, IterableDataset):
        fix = " For a stream, use until_shortest(DataLoader(shard(stream)))." if isinstance(dataset, Iterable) else ""
        raise TypeError(f"TrainLoader needs a dataset with a length and indices, not {type(dataset).__name__}.{fix}")


def _checked_lengths(lengths: Any, count: int) -> Array:
    array = np.asarray(lengths if hasattr(lengths, "shape") else [*lengths]).astype(np.float64)
    if array.shape != (count,) or not np.isfinite(array).all():
        raise ValueError(f"lengths must have one finite number for each of the {count} samples.")
    return array


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    refused = ["batch_size"] * ("batch_size" in options)
    if not options.get("in_order", True):
        refused.append("in_order")
    if refused:
        raise ValueError(f"TrainLoader chooses the batches and their order itself, so it takes no {refused[0]}.")
    return options


@contextlib.contextmanager
def _showing_stacks(loader: DataLoader[Any], start_method: str) -> Iterator[None]:
    """Workers that start inside send their stacks to the monitor. Forked ones do so anyway."""
    monitor, before = runtime.current().activity.monitor, loader.worker_init_fn
    if start_method != "fork" and monitor:
        loader.worker_init_fn = monitor.watch_workers(before)
    try:
        yield
    finally:
        loader.worker_init_fn = before


def _start_method(context: Any) -> str:
    if context is None:  # Asking without `allow_none` would fix it.
        return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return context if isinstance(context, str) else str(context.get_start_method())
