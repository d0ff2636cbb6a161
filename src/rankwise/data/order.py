"""The order of the samples, and each sample's seed. Pure.

Any place in any epoch is computed directly, with no list of all indices. Saved positions refer to this order, so it
must never change.
"""

import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Numbers = npt.NDArray[np.uint64]
Sample = tuple[int, int]
"""An index in the dataset, and a seed of 64 bits."""

_ROUNDS = 8
_SAMPLES_AT_ONCE = 4096  # NumPy's cost for a call is then small beside its cost for the samples.


@dataclass(frozen=True)
class Order:
    length: int
    seed: int
    shuffle: bool
    epoch: int
    drawn: npt.NDArray[Any] | None = None
    """The indices from a sampler. As it may repeat one, a sample's seed then depends on its position."""

    def samples(self, batches: Iterable[range]) -> Iterator[list[Sample]]:
        """For each range, the samples at those positions. Past the end, positions go on from 0."""
        waiting = iter(batches)
        for first in waiting:
            some = [first, *itertools.islice(waiting, _SAMPLES_AT_ONCE // len(first))]
            positions = np.fromiter(itertools.chain(*some), np.uint64) % np.uint64(self.length)
            numbers = self._shuffled(positions) if self.shuffle and self.drawn is None else positions
            indices = numbers if self.drawn is None else self.drawn[positions]
            found = zip(indices.tolist(), _mix(_mix(numbers) ^ self._key("sample")).tolist(), strict=True)
            yield from ([*itertools.islice(found, len(each))] for each in some)

    def seed_for(self, purpose: str) -> int:
        return int(self._key(purpose)) >> 1

    def _shuffled(self, positions: Numbers) -> Numbers:
        """A Feistel network permutes the numbers below a power of 4. It is repeated on those that land past the end."""
        keys = [self._key(f"round {number}") for number in range(_ROUNDS)]
        half_bits = max(2, ((self.length - 1).bit_length() + 1) // 2)
        shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
        indices, pending = positions.copy(), np.arange(len(positions))
        while len(pending):
            left, right = indices[pending] >> shift, indices[pending] & mask
            for key in keys:
                left, right = right, (left + _mix(right ^ key)) & mask
            indices[pending] = left << shift | right
            pending = pending[indices[pending] >= self.length]
        return indices

    def _key(self, purpose: str) -> np.uint64:
        digest = hashlib.sha256(f"{self.seed}/{self.epoch}/{purpose}".encode()).digest()
        return np.uint64(int.from_bytes(digest[:8], "big"))


def deal_evenly(lengths: Sequence[float], counts: Sequence[int]) -> list[list[int]]:
    """For each rank, `counts[rank]` places in `lengths`. Longest first, each goes to the rank that has least so far."""
    loads, dealt = [(0.0, rank) for rank in range(len(counts))], [list[int]() for _ in counts]
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        load, rank = heapq.heappop(loads)
        dealt[rank].append(place)
        if len(dealt[rank]) < counts[rank]:
            heapq.heappush(loads, (load + lengths[place], rank))
    return dealt


def _mix(numbers: Numbers) -> Numbers:
    """The hash of SplitMix64."""
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ numbers >> np.uint64(31)
