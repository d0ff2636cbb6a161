"""The warning before weights that are NaN are saved, perhaps over the last good ones."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from rankwise import runtime
from rankwise.collectives.checksums import non_finite
from rankwise.collectives.finite import stored_values
from rankwise.collectives.structure import Field, Path, name_path
from rankwise.collectives.warning import warn
from rankwise.messages import name_ranks
from rankwise.training import replicas

# Other tensors in a state may well be NaN, such as the score of a class that has no samples.
_NAMES_OF_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_MOST_LEVELS, _LONGEST_LIST = 6, 64


def find_nan(state: Any) -> list[str]:
    """The weights that are NaN on this rank, unless those have had their warning, and have not been finite since."""
    current = runtime.current()
    with contextlib.suppress(Exception):  # Nobody has asked for this check, so it must not stop a save.
        trained = {each.tensor.data_ptr() for model in current.wrappers for each in replicas.weights_of(model)}
        weights = {name_path(path, "state"): tensor for path, tensor in _weights(state, (), trained)}
        names = [*weights]
        found = [names[index] for index, what in non_finite([*weights.values()]).items() if what == "NaN"]
        current.nan_weights -= weights.keys() - found
        return found if current.nan_weights.isdisjoint(found) else []
    return []


def warn_of_nan(call: str, firsts: Sequence[str | None], own: Sequence[str], *, is_shown: bool) -> None:
    """`firsts` has each rank's first such weight. A warning that is raised as an error comes again the next time."""
    if name := next(filter(None, firsts), None):
        ranks = [rank for rank, first in enumerate(firsts) if first == name]
        where = f", on {name_ranks(ranks)}" if len(firsts) > 1 else ""
        warn(
            f"{call} is about to save weights that are NaN: {name}{where}. Training has diverged, and this save may "
            "replace a good checkpoint. Go back to an earlier checkpoint. To find where the NaN begins, call "
            "rw.assert_finite on the batch and the loss, before backward.",
            is_shown=is_shown,
        )
        runtime.current().nan_weights.update(own)


def _weights(value: Any, path: Path, trained: set[int]) -> Iterator[tuple[Path, torch.Tensor]]:
    """`trained` has the addresses of the parameters of the models from `ddp`, whatever their names."""
    if isinstance(value, Module):
        yield from (((*path, Field(each.name)), each.tensor) for each in replicas.weights_of(value))
        yield from _weights({Field(name): buffer for name, buffer in value.named_buffers()}, path, trained)
    elif isinstance(value, torch.Tensor) and (values := stored_values(value)) is not None:
        if (path and str(path[-1]).rpartition(".")[2] in _NAMES_OF_WEIGHTS) or values.data_ptr() in trained:
            yield path, values
    elif len(path) < _MOST_LEVELS and isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value[:_LONGEST_LIST]):
            yield from _weights(part, (*path, key), trained)
