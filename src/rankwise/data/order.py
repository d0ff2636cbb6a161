"""The order of the samples, and each sample's seed. Pure.

Any place in any epoch is computed directly, with no list of all indices. Saved positions refer to this order, so it
must never change.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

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

    def batches(self, starts: range, part: range) -> Iterator[list[Sample]]:
        """For each start, the samples at the positions `start + part`. Past the end, positions go on from 0."""
        count = max(1, _SAMPLES_AT_ONCE // len(part))
        for first in range(0, len(starts), count):
            positions = np.add.outer(starts[first : first + count], part).astype(np.uint64) % np.uint64(self.length)
            indices = self._shuffled(positions.ravel()).reshape(positions.shape) if self.shuffle else positions
            seeds = _mix(_mix(indices) ^ self._key("sample"))
            for row in zip(indices.tolist(), seeds.tolist(), strict=True):
                yield list(zip(*row, strict=True))

    def seed_of_workers(self, rank: int) -> int:
        return int(self._key(f"workers of rank {rank}")) >> 1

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


def _mix(numbers: Numbers) -> Numbers:
    """The hash of SplitMix64."""
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ numbers >> np.uint64(31)
