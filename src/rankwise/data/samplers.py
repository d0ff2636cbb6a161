"""An epoch's order from one of the user's samplers, drawn so that every rank and every resume gets the same."""

import contextlib
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise.collectives.buffers import Array
from rankwise.data.seeded import keeping_streams, seed_streams

_MOST_REPEATS, _LEAST_ENDLESS = 10, 1_000_000  # Of a sampler with no length.


class Drawn(NamedTuple):
    indices: Array
    bounds: Array | None
    """Of a batch sampler: where each batch starts, and where the last one stops."""
    digest: int


class Sampler(NamedTuple):
    source: Iterable[Any]
    makes_batches: bool
    dataset_length: int

    @property
    def name(self) -> str:
        return f"The {'batch_' * self.makes_batches}sampler ({type(self.source).__name__})"

    def check(self, epoch: int, seed: int) -> None:
        if any(getattr(each, "num_replicas", 1) not in (1, None) for each in layers_of(self.source)):
            raise ValueError(
                f"{self.name} divides the data among the ranks, but TrainLoader does that itself. Pass a sampler for "
                "one process, or none."
            )
        if self.draw(epoch, seed).digest != self.draw(epoch, seed).digest:
            raise ValueError(
                f"{self.name} gives another order each time, so a resume could not draw it again. In its __iter__, "
                "take random numbers from torch, random or np.random, or from the epoch that set_epoch passes."
            )

    def draw(self, epoch: int, seed: int) -> Drawn:
        with self._seeded(seed):
            for each in (each for each in layers_of(self.source) if hasattr(each, "set_epoch")):
                each.set_epoch(epoch)
            is_sized = isinstance(self.source, Sized) and _has_length(self.source)
            most = 2 * len(self.source) + 1000 if is_sized else self._most_samples  # type: ignore[arg-type]
            flat, bounds = self._read(itertools.islice(self.source, most + 1), most, is_sized=is_sized)
        try:
            indices = np.fromiter(map(operator.index, flat), np.int64, len(flat))
            digest = zlib.crc32(indices.data)
        except TypeError:  # Such as pairs of an index and a resolution.
            indices, digest = np.fromiter(flat, object, len(flat)), zlib.crc32(ascii(flat).encode())
        return Drawn(indices, bounds, digest if bounds is None else zlib.crc32(bounds.data, digest))

    @property
    def _most_samples(self) -> int:
        return _MOST_REPEATS * self.dataset_length + _LEAST_ENDLESS

    def _read(self, items: Iterator[Any], most: int, *, is_sized: bool) -> tuple[list[Any], Array | None]:
        flat, bounds = [] if self.makes_batches else [*items], [0]
        for batch in items:
            flat.extend(batch)
            bounds += [len(flat)] * (len(flat) > bounds[-1])
            if not is_sized and len(flat) > most:
                break
        if (len(bounds) - 1 if is_sized and self.makes_batches else len(flat)) > most:
            raise ValueError(f"{self.name} does not seem to end. Make it yield one epoch, and give it that length.")
        return flat, np.array(bounds, np.int64) if self.makes_batches else None

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """torch's samplers may have a generator of their own, which would go on from epoch to epoch."""
        own = {getattr(each, "generator", None) for each in layers_of(self.source)} - {torch.default_generator}
        with keeping_streams(), contextlib.ExitStack() as undo:
            seed_streams(seed)
            for generator in (each for each in own if isinstance(each, torch.Generator)):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed ^ generator.initial_seed())
            yield


def layers_of(sampler: Any) -> list[Any]:
    """A batch sampler, and the sampler inside it."""
    inner = getattr(sampler, "sampler", None)
    return [sampler, *(layers_of(inner) if inner is not None and inner is not sampler else ())]


def _has_length(sampler: Sized) -> bool:
    """A BatchSampler has `__len__` even if the sampler inside has none."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sampler) > 0
    return False
