"""The random streams of Python, NumPy and torch: shared during set-up, then split by data, and kept for a resume."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from rankwise import meshes, runtime, world
from rankwise.arguments import integer
from rankwise.errors import RankwiseError, lasting

if TYPE_CHECKING:
    from rankwise.world import Group


@dataclass
class _Streams:
    """What rankwise has done to this process's generators."""

    first_seed: int | None = None
    seed: int | None = None
    """The seed that was set last."""
    was_shared: bool = False
    kind: Literal["shared", "per rank", "by data"] | None = None
    count: int = 0
    """If they are by data: how many different streams the ranks have. 0 during set-up."""
    next_seed: int | None = None
    """If the next batch is for another number of streams, the ranks split from this seed."""
    mark: dict[str, Any] | None = None
    """The CPU's generators at the start of an epoch."""


_streams = _Streams()


def seed(value: int, *, per_rank: bool | None = None, group: Group | None = None) -> None:
    """Seed the random generators of Python, NumPy and torch. It communicates nothing.

    Most programs need only `init(seed=)`. The seed is hashed, so rank 1 of run 0 does not repeat rank 0 of run 1. A
    rank's random numbers do not depend on the world size.

    Args:
        value: Any integer. Pass the same one on all ranks.
        per_rank: True gives each rank different random numbers, and False gives all the same. By default they differ,
            except among ranks to which a loader's `group` gives the same data.
        group: The data-parallel group. Ranks with the same number in their groups get the same random numbers.

    Raises:
        TypeError: If `value` is no integer.
        RankwiseError: On several ranks, if neither option is passed and no shared seed has come before. The ranks
            would split the data and build the model differently.
    """
    value = integer(value, "A seed")
    if per_rank is False and group is not None:
        raise ValueError("per_rank=False gives all ranks the same random numbers, so it takes no group.")
    is_bare = per_rank is None and group is None
    if is_bare and not _streams.was_shared and world.world_size() > 1 and not _is_a_ranks_child():
        text = (
            f"rw.seed({value}) gives each rank different random numbers. In the set-up, the ranks would then split the "
            f"data differently, and test samples would be trained on. Call rw.init(seed={value}) instead. If the ranks "
            f"should differ from here on, as for sampling, call rw.seed({value}, per_rank=True)."
        )
        raise lasting(RankwiseError(text))
    is_set_up = _streams.kind == "by data" and not _streams.count
    _set(value, -1 if per_rank is False else world.rank(group))
    _streams.first_seed, _streams.seed = value if _streams.first_seed is None else _streams.first_seed, value
    _streams.was_shared |= per_rank is False
    if per_rank is False and is_set_up:
        _streams.next_seed = value
    else:
        _streams.kind = "by data" if is_bare else "shared" if per_rank is False else "per rank"
        _streams.count, _streams.next_seed = world.world_size(), value if is_bare else None


def job_seed() -> int | None:
    return _streams.seed


def share_until_training(value: int) -> RemovableHandle:
    """For `init(seed=)`. Returns the hook by which the first optimizer step ends the set-up, if no batch has."""
    forget()
    _streams.kind = "by data"
    seed(value, per_rank=False)

    def on_step(*arguments: object) -> None:
        if not torch.compiler.is_compiling():
            end_set_up()

    return register_optimizer_step_post_hook(on_step)


def end_set_up() -> None:
    """With no loader of ours to say who gets the same data, that is the ranks which hold parts of one model."""
    if _streams.next_seed is not None and not _streams.count:
        peers = meshes.tensor_parallel_ranks() or [world.rank()]
        _split(min(peers), world.world_size() // len(peers))


def note_batch(group: Group | None) -> None:
    """A loader hands out a batch, which the ranks of `group` divide."""
    if _streams.next_seed is not None:
        _split(world.rank(group), world.world_size(group))


def device_seeder() -> Callable[[int], object]:
    """The function that seeds this rank's accelerator alone."""
    device = _accelerator()
    return torch.get_device_module(device).manual_seed if device else int


def forget() -> None:
    global _streams
    _streams = _Streams()


# Resuming


def capture() -> dict[str, Any]:
    """This rank's random state, in types that `torch.load(weights_only=True)` reads."""
    state = _capture_cpu() | ({"mark": _streams.mark} if _streams.mark else {})
    if device := _accelerator():
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if _streams.seed is not None:
        state["streams"] = {name: value for name, value in vars(_streams).items() if name not in ("was_shared", "mark")}
    return state


def mark() -> None:
    """An epoch of a loader that is not ours begins. After a resume, its stream may have to shuffle again as now."""
    _streams.mark = _capture_cpu()


@contextlib.contextmanager
def back_at_mark() -> Iterator[None]:
    now = _capture_cpu()
    _restore_cpu(_streams.mark or now)
    try:
        yield
    finally:
        _restore_cpu(now)


def is_of_this_run(saved: Mapping[str, Any]) -> bool:
    """Of a state's "streams": False if this run has another seed. A run may seed again in each epoch."""
    return not saved or _streams.seed in (None, saved["first_seed"], saved["seed"])


def restore(state: Mapping[str, Any]) -> None:
    _restore_cpu(state)
    _streams.mark = state.get("mark")
    if (device := _accelerator()) and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    saved = state.get("streams", {"kind": None, "count": 0, "next_seed": None})
    _streams.kind, _streams.count, _streams.next_seed = saved["kind"], saved["count"], saved["next_seed"]


def restore_from_step(own: Mapping[str, Any], of_rank_0: Mapping[str, Any], saved_size: int) -> None:
    """A new rank has rank 0's as its `own`. New streams depend on the checkpoint, so that a resume can be repeated."""
    restore(own)
    common = _hash(bytes(of_rank_0["torch"].tolist()).hex()) % 2**63
    if _streams.kind == "by data" and _streams.count:  # The ranks may now divide the data in another way.
        _streams.next_seed = common if _streams.next_seed is None else _streams.next_seed
        if saved_size != world.world_size():
            _set(common, -1)
            _streams.count, _streams.next_seed = 0, common
    elif _streams.kind in (None, "per rank") and world.rank() >= saved_size:
        _set(common, world.rank())


def _capture_cpu() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": _converted(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }


def _restore_cpu(state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(_converted(state["numpy"]))
    torch.set_rng_state(state["torch"])


def _split(number: int, count: int) -> None:
    assert _streams.next_seed is not None
    if count != _streams.count:
        _set(_streams.next_seed, number)
    _streams.count, _streams.next_seed = count, None


def _set(value: int, number: int) -> None:
    # torch keeps 32 bits of a seed on the CPU, so among thousands of ranks two hashes could collide.
    # Stepping from one hash by an odd number never returns to it.
    step = _hash(value, "step") | 1
    torch.manual_seed((_hash(value, "torch") + number * step) % 2**64)
    random.seed(_hash(value, "python", number))
    np.random.seed([(_hash(value, "numpy", number) >> shift) % 2**32 for shift in range(0, 256, 32)])


def _is_a_ranks_child() -> bool:
    """Such as a loader worker that was spawned, and so knows nothing of the rank's seeds."""
    return runtime.current().world is None and world.joined_world() is not None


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
