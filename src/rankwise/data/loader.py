"""A training loader whose batches do not depend on the ranks or the workers, and that resumes in mid-epoch."""

import contextlib
import functools
import multiprocessing
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from rankwise import runtime, world
from rankwise.checks import complete
from rankwise.collectives import splits
from rankwise.collectives.groups import Group
from rankwise.coordination import workers
from rankwise.coordination.stop import caught_signals
from rankwise.data import identity
from rankwise.data.order import Order, Sample
from rankwise.data.seeded import SeededDataset, keeping_streams
from rankwise.data.shards import part_of
from rankwise.log import notify
from rankwise.monitor.loader_workers import send_stacks_and_call
from rankwise.monitor.threads import call_site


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
        seed: Decides the order of the samples and their random numbers. It must be the same on all ranks.
        shuffle: Whether each epoch has a new random order.
        drop_last: If false, an epoch's last batch is filled from the start of its order.
        group: The data-parallel group, if that is not the whole job.
        loader_options: For torch's DataLoader, such as `num_workers` and `collate_fn`.

    Raises:
        TypeError: If `dataset` has no length or no indices.
        ValueError: If a rank would get no sample, or an option such as `sampler` would choose other batches.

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
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = True,
        group: Group | None = None,
        **loader_options: Any,
    ) -> None:
        _check_dataset(dataset)
        self.dataset = dataset
        self._length, self._batch_size = len(dataset), _integer(global_batch_size, "global_batch_size")
        self._seed, self._shuffle, self._drop_last = _integer(seed, "seed"), bool(shuffle), bool(drop_last)
        self._group, self._options = group, _checked(loader_options)
        self._place, self._sampler = _Place(), _BatchSampler()
        self._check_sizes(world.world_size(group))
        if world.world_size() > 1:
            self._note_split()
        self._shielded_from: Sequence[int] = ()
        self._loader = self._new_loader()

    @property
    def step(self) -> int:
        """The number of batches that the loop has got, in all epochs. Prefetched batches do not count."""
        return self._place.step

    @property
    def epoch(self) -> int:
        """The number of finished epochs. An epoch is finished once the loop has got its last batch."""
        return self._place.epoch

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return len(self._starts(0))

    def __iter__(self) -> Iterator[Any]:
        batches, expected = None, None
        while True:
            if batches is None or self._place is not expected:  # The loop may have restored a checkpoint.
                batches = self._open()
            with contextlib.nullcontext() if self._loader.num_workers else keeping_streams():
                batch = next(batches)
            step, epoch, position = self._place
            expected = self._place = self._normalized(_Place(step + 1, epoch, position + self._batch_size))
            complete.note_batch(self, is_mid_epoch=expected.position > 0)
            yield batch
            if self._place is expected and expected.epoch > epoch:
                return

    def state_dict(self) -> dict[str, int]:
        """The position in the data, as a few numbers that are the same on every rank."""
        complete.note_saved(self)
        return self._place._asdict() | self._identity()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on at the next sample, with any batch size and any number of ranks. It communicates nothing.

        Args:
            state: What `state_dict` has returned.

        Raises:
            ValueError: If it is no TrainLoader's state, or has another dataset length, `seed` or `shuffle`.
        """
        if missing := self.state_dict().keys() - state.keys():
            raise ValueError(f"This is not a TrainLoader's state: it lacks {', '.join(sorted(missing))}.")
        for name, own in self._identity().items():
            if state[name] != own:
                raise ValueError(
                    f"The state comes from a loader with {name}={state[name]}, but this one has {name}={own}, so "
                    "samples would be missed or repeated. Use the same dataset and options, or start a new run."
                )
        self._place = self._normalized(_Place(*(state[name] for name in _Place._fields)))

    def _identity(self) -> dict[str, int]:
        return {"length": self._length, "seed": self._seed, "shuffle": self._shuffle}

    def _note_split(self) -> None:
        options = f"global_batch_size={self._batch_size}, seed={self._seed}, shuffle={self._shuffle}"
        digest = zlib.crc32(options.encode(), identity.digest_of(self.dataset))
        group = 0 if self._group is None else min(dist.get_process_group_ranks(self._group))
        splits.note(f"TrainLoader at {call_site()}", digest, f"{self._length} samples, {options}", group)

    def _starts(self, position: int) -> range:
        """Where each batch that is left in the epoch starts."""
        return range(position, self._length - (self._batch_size - 1 if self._drop_last else 0), self._batch_size)

    def _normalized(self, place: _Place) -> _Place:
        """The start of the next epoch, if no batch is left in this one."""
        return place if self._starts(place.position) else _Place(place.step, place.epoch + 1, 0)

    def _open(self) -> Iterator[Any]:
        if len(self.dataset) != self._length:
            raise ValueError(
                f"The dataset had {self._length} samples, and now has {len(self.dataset)}. "
                "Make a new TrainLoader when its length changes."
            )
        self._sampler.order = Order(self._length, self._seed, self._shuffle, self.epoch)
        self._sampler.starts = self._starts(self._place.position)
        self._sampler.part = part_of(self._batch_size, world.rank(self._group), world.world_size(self._group))
        if self._loader.num_workers and (signals := caught_signals()) != self._shielded_from:
            self._shielded_from = signals
            self._loader = self._new_loader()  # Persistent workers have to start again.
        start_method = _start_method(self._loader.multiprocessing_context)
        # torch draws a seed with this generator, into a tensor on the default device. Forked workers inherit it.
        device = self._loader.generator.device if self._loader.generator else contextlib.nullcontext()
        with workers.starting(self._shielded_from, start_method), _showing_stacks(self._loader, start_method), device:
            return iter(self._loader)

    def _new_loader(self) -> DataLoader[Any]:
        # Without a generator, torch would draw the workers' seed from the training loop's stream.
        options: dict[str, Any] = {"generator": torch.Generator().manual_seed(self._seed % 2**63)} | self._options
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


def _check_dataset(dataset: Any) -> None:
    has_indices = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not has_indices or isinstance(dataset, IterableDataset):
        fix = " For a stream, use until_shortest(DataLoader(shard(stream)))." if isinstance(dataset, Iterable) else ""
        raise TypeError(f"TrainLoader needs a dataset with a length and indices, not {type(dataset).__name__}.{fix}")


def _integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    return int(value)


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
    monitor, before = runtime.current().monitor, loader.worker_init_fn
    if start_method != "fork" and monitor and (sender := monitor.socket_for_workers):
        loader.worker_init_fn = functools.partial(send_stacks_and_call, sender, before)
    try:
        yield
    finally:
        loader.worker_init_fn = before


def _start_method(context: Any) -> str:
    if context is None:  # Asking without `allow_none` would fix it.
        return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return context if isinstance(context, str) else str(context.get_start_method())
