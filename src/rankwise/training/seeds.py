"""The random streams of Python, NumPy and torch: seeding them, and keeping them for a resume."""

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rankwise import world


def seed(value: int, *, per_rank: bool = True) -> None:
    """Seed the random generators of Python, NumPy and torch. It communicates nothing.

    The seed is hashed, so rank 1 of run 0 does not repeat rank 0 of run 1. A rank's random numbers do not depend on
    the world size.

    Args:
        value: Any integer. Pass the same one on all ranks.
        per_rank: Whether each rank gets different random numbers, as dropout needs. Pass False before you split the
            data or build the model.

    Raises:
        TypeError: If `value` is no integer.
    """
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"A seed must be an integer, not {value!r}.")
    rank = world.rank() if per_rank else -1
    # torch keeps 32 bits of a seed on the CPU, so among thousands of ranks two hashes could collide.
    # Stepping from one hash by an odd number never returns to it.
    step = _hash(value, "step") | 1
    torch.manual_seed((_hash(value, "torch") + rank * step) % 2**64)
    random.seed(_hash(value, "python", rank))
    np.random.seed([(_hash(value, "numpy", rank) >> shift) % 2**32 for shift in range(0, 256, 32)])


def capture() -> dict[str, Any]:
    """This rank's random state, in types that `torch.load(weights_only=True)` reads."""
    version, words, gauss = random.getstate()
    state = {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": _converted(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }
    if device := _accelerator():
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(_converted(state["numpy"]))
    torch.set_rng_state(state["torch"])
    if (device := _accelerator()) and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest(), "big")


def _converted(state: Any) -> Any:
    """Arrays as tensors, or back. As lists, a large job's would take seconds to load."""
    if isinstance(state, dict):
        return {key: _converted(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        return torch.from_numpy(state)
    return state.numpy() if isinstance(state, torch.Tensor) else state


def _accelerator() -> torch.device | None:
    if joined := world.joined_world():
        return None if joined.device.type == "cpu" else joined.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
