"""Whether the state that a job resumes from has the job's optimizers and loaders."""

import gc
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checks.finite import plain_values
from rankwise.collectives.structure import Field, Path
from rankwise.torch_internals import instances_of
from rankwise.torch_internals.state import storage_id, times_changed

Changes = weakref.WeakKeyDictionary[Optimizer, int]
"""For each optimizer that has a state, a number that its steps change."""

_MOST_LEVELS, _MOST_ITEMS = 3, 64
_loaders: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()
"""For each loader: its batches since it was saved, and whether it is in the middle of an epoch."""


def note_batch(loader: object, *, is_mid_epoch: bool) -> None:
    if torch.is_grad_enabled():  # Otherwise it serves an evaluation.
        _loaders[loader] = _loaders.get(loader, (0,))[0] + 1, is_mid_epoch


def note_saved(loader: object) -> None:
    """Something has asked for the loader's position: a save, a wrapper in the state, or the program itself."""
    _loaders[loader] = 0, False


def begin() -> Changes:
    """Call it when the job resumes. What has trained before that, such as a search for the rate, does not count."""
    _loaders.clear()
    return _changes()


def left_out(owners: Sequence[object], addresses: Collection[int], before: Changes) -> str | None:
    """What has trained since `begin`, and is not saved. `addresses` are those of the tensors that are."""
    held = [each for owner in owners for each in (owner, *(inner for _, inner in held_by(owner)))]
    if _optimizer_left_out(held, addresses, before):
        gc.collect()  # It may be one that the program has dropped.
        if name := _optimizer_left_out(held, addresses, before):
            return (
                f"an optimizer ({name}) trains parameters of the state, but its own state is not saved. A resumed run "
                "would go on with other weights. Put the optimizer itself in the state, and not its state_dict(): "
                '{"optimizer": optimizer}.'
            )
    ids = {*map(id, held)}
    unsaved = [use for loader, use in _loaders.items() if use[0] and id(loader) not in ids]
    # Beside a loader that is saved, one that runs whole epochs is a probe's, and a single batch is an example.
    if any(len(unsaved) == len(_loaders) or (batches > 1 and is_mid_epoch) for batches, is_mid_epoch in unsaved):
        return (
            "a TrainLoader has handed out batches, but its position is not saved. A resumed run would repeat the same "
            'batches. Put the loader in the state, as in {"loader": loader}.'
        )
    return None


def only_restored(optimizers: Sequence[Optimizer], before: Changes) -> set[int]:
    """The ids of the parameters that these optimizers had trained by `begin`, and have not trained since."""
    now = _changes()
    return {id(each) for one in optimizers if one in before and before[one] == now.get(one) for each in one.state}


def held_by(owner: object) -> Iterator[tuple[Path, Any]]:
    """The objects with a state dict among a wrapper's attributes, but not a scheduler's optimizer."""
    seen = {id(owner)}
    level: list[tuple[Path, Any]] = [((), owner)]
    for _ in range(_MOST_LEVELS):
        children = [((*path, key), child) for path, parent in level for key, child in _attributes(parent)]
        level = []
        for path, child in children:
            has_state = hasattr(type(child), "state_dict")
            if id(child) not in seen and (has_state or isinstance(child, dict | list | tuple)):
                seen.add(id(child))
                level.append((path, child))
                yield from [(path, child)] * has_state


def address_of(tensor: torch.Tensor) -> int:
    """Where this rank's values begin, or what stands for that if its shard is empty. 0 if they cannot be read."""
    values = plain_values(tensor)
    return 0 if values is None else values.data_ptr() or storage_id(values)


def moments_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The tensors of an optimizer's state."""
    states = (each for each in vars(optimizer).get("state", {}).values() if isinstance(each, dict))
    return [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]


def is_saved(optimizer: Optimizer, addresses: Collection[int]) -> bool:
    """Whether its state is among the tensors at these addresses, as when a wrapper passes on its state dict."""
    return all(address in addresses for each in moments_of(optimizer) if (address := address_of(each)))


def _attributes(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_ITEMS:
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            yield from (pair for pair in pairs if isinstance(pair[0], str | int))
    elif not isinstance(value, Module):
        skipped = "optimizer" if isinstance(value, LRScheduler) else None
        yield from ((Field(name), each) for name, each in getattr(value, "__dict__", {}).items() if name != skipped)


def _changes() -> Changes:
    moments = ((each, moments_of(each)) for each in instances_of(Optimizer))
    return weakref.WeakKeyDictionary((each, sum(map(times_changed, tensors))) for each, tensors in moments if tensors)


def _optimizer_left_out(held: Sequence[object], addresses: Collection[int], before: Changes) -> str | None:
    """One with no state loses nothing. A probe's trains no parameter of the state, and no float32 copy of one."""
    parameters = (each for owner in held if isinstance(owner, Module) for each in owner.parameters())
    halves = {each.shape for each in parameters if each.requires_grad and each.itemsize == 2}
    may_have_copies = not any(isinstance(each, Optimizer) for each in held)
    for optimizer, changes in _changes().items():
        if (
            all(optimizer is not each for each in held)
            and before.get(optimizer) != changes
            and not is_saved(optimizer, addresses)
        ):
            trained = [each for each in optimizer.state if isinstance(each, torch.Tensor)]
            are_copies = may_have_copies and {each.shape for each in trained if each.itemsize == 4} == halves != set()
            if are_copies or any(address and address in addresses for address in map(address_of, trained)):
                return type(optimizer).__name__
    return None
