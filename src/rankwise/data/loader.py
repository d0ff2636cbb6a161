"""A training loader whose batches do not depend on the ranks or the workers, and that resumes in mid-epoch."""

import contextlib
import functools
import multiprocessing
import random
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from rankwise import meshes, runtime, seeds, world
from rankwise.arguments import integer
from rankwise.checks import complete
from rankwise.collectives.dispatch import Group
from rankwise.coordination import workers
from rankwise.coordination.stop import caught_signals
from rankwise.data.order import Order, Sample
from rankwise.data.shards import note_split, part_of
from rankwise.errors import RankwiseError
from rankwise.messages import notify
from rankwise.stacks import call_site
from rankwise.training.models import is_evaluating

_IN_LAST_BATCH = "in_last_batch"  # The code after the `for` loop has yet to run for that epoch.


class _Place(NamedTuple):
    step: int = 0
    epoch: int = 0
    position: int = 0
    """How many samples of the epoch's order all ranks have been handed."""


class _BatchSampler:
    """What the DataLoader asks for its batches. It is told before each pass which those are."""

    order: Order
    starts: range
    part: range

    def __iter__(self) -> Iterator[list[Sample]]:
        return self.order.batches(self.starts, self.part)


class TrainLoader:
    """A data loader for training, which resumes in mid-epoch. It never communicates.

    Each rank gets a contiguous part of every global batch. The samples of a global batch, and the random numbers that
    each sample is loaded with, do not depend on the number of ranks or workers. Iterating yields the rest of the
    current epoch.

    Args:
        dataset: Any dataset with a length and indices. It must be the same on all ranks of `group`.
        global_batch_size: The number of samples in one batch, over all ranks of `group`.
        seed: Decides the order of the samples and their random numbers. It must be the same on all ranks. By default
            the job's seed, or 0, or that of the state that is restored.
        shuffle: Whether each epoch has a new random order.
        drop_last: If false, an epoch's last batch is filled from the start of its order.
        group: The data-parallel group, if that is not the whole job.
        loader_options: For torch's DataLoader, such as `num_workers` and `collate_fn`.

    Raises:
        TypeError: If `dataset` has no length or no indices.
        ValueError: If a rank would get no sample, or an option such as `sampler` would choose other batches.
        RankwiseError: On iterating, if a model uses tensor parallelism, and there is no `group`.

    >>> loader = TrainLoader(data, global_batch_size=256, num_workers=4)
    >>> while loader.epoch < 90:
    ...     for batch in loader:
    ...         train(batch)
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        seed: int | None = None,
        shuffle: bool = True,
        drop_last: bool = True,
        group: Group | None = None,
        **loader_options: Any,
    ) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        self._length, self._batch_size = len(dataset), integer(global_batch_size, "global_batch_size")
        self._given_seed = self._chosen_seed = None if seed is None else integer(seed, "seed")
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._group, self._options = group, _checked(loader_options)
        self._place, self._sampler = _Place(), _BatchSampler()
        self._check_sizes(world.world_size(group))
        self._name, self._maker, self._has_begun = f"TrainLoader at {call_site()}", threading.get_ident(), False
        self._note_split()
        self._pass: weakref.ref[_Pass] | None = None  # Weak, as `break` only drops the loop's iterator.
        self._owes_empty_pass = False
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
        """The batches of a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        self._pass = weakref.ref(batches := _Pass(self))
        return batches

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pass": None}

    def state_dict(self) -> dict[str, int]:
        """The position in the data, as a few numbers that are the same on every rank."""
        complete.note_saved(self)
        running = self._pass() if self._pass else None
        is_in_last_batch = self._owes_empty_pass or (running is not None and running.last is self._place)
        return self._place._asdict() | self._identity() | ({_IN_LAST_BATCH: True} if is_in_last_batch else {})

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on at the next sample, with any batch size and any number of ranks. It communicates nothing.

        Args:
            state: What `state_dict` has returned.

        Raises:
            ValueError: If it is no TrainLoader's state, or has another dataset length, `seed` or `shuffle`.
        """
        if missing := {*_Place._fields, *self._identity()} - state.keys():
            raise ValueError(f"This is not a TrainLoader's state: it lacks {', '.join(sorted(missing))}.")
        for name, own in self._identity().items():
            if state[name] != own and (name != "seed" or self._given_seed is not None):
                raise ValueError(
                    f"The state comes from a loader with {name}={state[name]}, but this one has {name}={own}, so "
                    "samples would be missed or repeated. Use the same dataset and options, or start a new run."
                )
        self._place = self._normalized(_Place(*(state[name] for name in _Place._fields)))
        self._chosen_seed, self._owes_empty_pass = state["seed"], bool(state.get(_IN_LAST_BATCH))

    @property
    def _seed(self) -> int:
        """Until the first batch, it follows the job's."""
        return (seeds.job_seed() or 0) if self._chosen_seed is None else self._chosen_seed

    @property
    def _batches_done(self) -> int:
        """`progress` starts its bar here."""
        return len(self) - len(self._starts(self._place.position)) + self._owes_empty_pass * len(self)

    def _identity(self) -> dict[str, int]:
        return {"length": self._length, "seed": self._seed, "shuffle": self._shuffle}

    def _note_split(self) -> None:
        options = f", global_batch_size={self._batch_size}, seed={self._seed}, shuffle={self._shuffle}"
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
        if not self._shuffle and self._length % self._batch_size and is_evaluating():
            raise RankwiseError(
                f"{self._name} is used inside evaluating, but it drops or repeats samples to fill its batches. To "
                "score each sample once, use DataLoader(dataset, batch_size, sampler=rw.ShardSampler(dataset))."
            )
        if not self._loader.num_workers and threading.get_ident() not in (self._maker, threading.main_thread().ident):
            raise RankwiseError(
                f"{self._name} is read from another thread. It seeds the global generators for each sample, so the "
                "training loop would draw from those seeds too. To load ahead, pass num_workers, and use no thread."
            )

    def _starts(self, position: int) -> range:
        """Where each batch that is left in the epoch starts."""
        return range(position, self._length - (self._batch_size - 1 if self._drop_last else 0), self._batch_size)

    def _normalized(self, place: _Place) -> _Place:
        """The start of the next epoch, if no batch is left in this one."""
        return place if self._starts(place.position) else _Place(place.step, place.epoch + 1, 0)

    def _open(self) -> Iterator[Any]:
        if not self._has_begun:
            self._begin()
        self._check_use()
        if len(self.dataset) != self._length:
            raise ValueError(
                f"The dataset had {self._length} samples, and now has {len(self.dataset)}. "
                "Make a new TrainLoader when its length changes."
            )
        self._sampler.order = Order(self._length, self._seed, self._shuffle, self._place.epoch)
        self._sampler.starts = self._starts(self._place.position)
        self._sampler.part = part_of(self._batch_size, world.rank(self._group), world.world_size(self._group))
        if self._loader.num_workers and (signals := caught_signals()) != self._shielded_from:
            self._shielded_from = signals
            self._loader = self._new_loader()  # Persistent workers have to start again.
        start_method = _start_method(self._loader.multiprocessing_context)
        if "generator" not in self._options and self._loader.generator:
            self._loader.generator.manual_seed(self._sampler.order.seed_of_workers(world.rank(self._group)))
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
        if self._batch_size < ranks:
            raise ValueError(f"global_batch_size is {self._batch_size}, but each of {ranks} rank(s) needs a sample.")
        if not len(self):
            advice = " Use a smaller one, or drop_last=False." if self._length else ""
            raise ValueError(
                f"The dataset has {self._length} samples, too few for a batch of {self._batch_size}.{advice}"
            )
        if self._batch_size % ranks and world.is_main():
            notify(
                f"{ranks} ranks do not divide global_batch_size={self._batch_size}, so some get one sample more. For "
                "the exact gradient, sum the loss on each rank, and multiply it by world_size / global_batch_size."
            )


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
        step, epoch, position = loader._place
        place = self._expected = loader._place = loader._normalized(
            _Place(step + 1, epoch, position + loader._batch_size)
        )
        self.last = place if place.epoch > epoch else None
        complete.note_batch(loader, is_mid_epoch=place.position > 0)


def _check_dataset(dataset: Any) -> None:
    has_indices = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not has_indices or isinstance(dataset, IterableDataset):
        fix = " For a stream, use until_shortest(DataLoader(shard(stream)))." if isinstance(dataset, Iterable) else ""
        raise TypeError(f"TrainLoader needs a dataset with a length and indices, not {type(dataset).__name__}.{fix}")


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    refused: list[str] = [name for name in ("batch_size", "sampler", "batch_sampler") if name in options]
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


# Loading a sample under random streams of its own


class SeededDataset:
    """It stands in for the dataset's attributes too, since `worker_init_fn`s use `get_worker_info().dataset`."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_seeded"] = dataset

    def __getitem__(self, sample: Sample) -> Any:
        index, seed = sample
        random.seed(seed)
        # From equal seeds, these two would draw equal numbers.
        np.random.seed(seed >> 32)
        torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
        return self._seeded[index]

    def __len__(self) -> int:
        return len(self._seeded)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_seeded":  # Such as `__getitems__`, which would skip the seeding.
            raise AttributeError(name)
        return getattr(self._seeded, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._seeded, name, value)


@contextlib.contextmanager
def keeping_streams() -> Iterator[None]:
    """Afterwards, the generators that a SeededDataset seeds are as they were."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        if "key" in of_numpy["state"]:  # NumPy reads a list ten times as fast as its own array.
            of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
