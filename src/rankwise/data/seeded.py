"""Loading a sample under random streams of its own."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rankwise.data.order import Sample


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
