"""Loading each sample under random streams of its own. Only a dataset that draws from them pays for that."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from rankwise.data.order import Sample


class SeededDataset:
    """It stands in for the dataset's attributes too, since `worker_init_fn`s use `get_worker_info().dataset`."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_seeded"] = _Reading(dataset)

    def __getitem__(self, sample: Sample) -> Any:
        return self._seeded.one_by_one([sample])[0]

    def __getitems__(self, samples: Sequence[Sample]) -> list[Any]:
        return self._seeded.batch(samples)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._seeded.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_seeded":
            raise AttributeError(name)
        return getattr(self._seeded.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._seeded.dataset, name, value)


class _Reading:
    """Whichever way a batch is read, it has the values, and leaves the random state, of `one_by_one`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._draws: bool | None = None
        self._reads_at_once = False

    def batch(self, samples: Sequence[Sample]) -> list[Any]:
        indices, (_, seed) = [index for index, _ in samples], samples[-1]
        if self._draws is False:
            untouched = _first_draws(seed)
            batch = self.dataset.__getitems__(indices) if self._reads_at_once else self._under_torchs_seeds(samples)
            if _draw() == untouched:
                seed_streams(seed)  # For `collate_fn`.
                return batch
            self._draws = True
        batch = self.one_by_one(samples)
        if self._draws is None:
            with keeping_streams():
                self._draws = _draw() != _first_draws(seed)
                self._reads_at_once = not self._draws and len(batch) > 1 and self._is_same_at_once(indices, batch)
        return batch

    def one_by_one(self, samples: Sequence[Sample]) -> list[Any]:
        batch = []
        for index, seed in samples:
            seed_streams(seed)
            batch.append(self.dataset[index])
        return batch

    def _under_torchs_seeds(self, samples: Sequence[Sample]) -> list[Any]:
        """That one is cheap to set, and `fork_rng` or `initial_seed` use it with no trace."""
        if type(_inside_subsets(self.dataset)) in (TensorDataset, torch.Tensor, list):
            return [self.dataset[index] for index, _ in samples]
        batch = []
        for index, seed in samples:
            torch.default_generator.manual_seed(seed & 0xFFFFFFFF)
            batch.append(self.dataset[index])
        return batch

    def _is_same_at_once(self, indices: list[int], batch: list[Any]) -> bool:
        """A `__getitems__` may collate or pad. Hugging Face's gives the whole batch to the user's transform."""
        inner = _inside_subsets(self.dataset)
        with contextlib.suppress(Exception):
            has_transform = isinstance(form := getattr(inner, "format", None), dict) and form.get("type") == "custom"
            if hasattr(inner, "__getitems__") and not has_transform:
                return _is_same(self.dataset.__getitems__(indices), batch)
        return False


def seed_streams(seed: int) -> None:
    """Those on the CPU, from 64 bits."""
    random.seed(seed)
    # From equal seeds, these two would draw equal numbers.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


@contextlib.contextmanager
def keeping_streams() -> Iterator[None]:
    """Afterwards, the generators that `seed_streams` seeds are as they were."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        if "key" in of_numpy["state"]:  # NumPy reads a list ten times as fast as its own array.
            of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def _inside_subsets(dataset: Any) -> Any:
    return _inside_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def _first_draws(seed: int) -> tuple[float, ...]:
    """It leaves the streams freshly seeded. A draw tells a stream's state much faster than its 2.5 KB would."""
    seed_streams(seed)
    draws = _draw()
    seed_streams(seed)
    return draws


def _draw() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor | np.ndarray):
        is_alike = (one.dtype, one.shape) == (other.dtype, other.shape)
        return is_alike and bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, Mapping):
        return [*one] == [*other] and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other or (one != one and other != other))
