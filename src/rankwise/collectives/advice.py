"""What to do with a list that cannot be gathered as it is. Only calls that work on those very items are named."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from rankwise.collectives import buffers, rows
from rankwise.collectives.structure import name_path
from rankwise.comm.headers import DisagreementError


def for_ambiguous_list(error: rows.AmbiguousListError) -> TypeError:
    items = error.items
    are_alike = _are_alike(items)
    is_ragged = are_alike and len({item.shape for item in items}) > 1
    library = "torch" if isinstance(items[0], torch.Tensor) else "np"
    ways = []
    if _can_join([items]) or (are_alike and not is_ragged and items[0].ndim):
        ways.append("Pass a tuple if they are fields, as in a DataLoader's [x, y]: tuple(value).")
    if is_ragged:
        tensors = "value" if library == "torch" else "[torch.tensor(each) for each in value]"
        ways.append(f"If each is one sequence, pass pad_sequence({tensors}, batch_first=True), with pad=0.")
    elif are_alike:
        ways.append(f"If each is one sample, pass {library}.stack(value).")
    if is_ragged and items[0].ndim == 1:  # They are most likely sequences, which joining would fuse into one.
        ways.append(f"If each holds one number a sample, pass {library}.concatenate(value).")
    elif call := _call_that_joins([items]):
        ways.append(f"If each is a batch, pass {call}.")
    ways.append("To keep the list as it is, use all_gather_object.")
    lead = f"{name_path(error.path)} is a list of tensors or arrays, which could be fields or rows."
    return TypeError("\n  ".join([lead, *ways]))


def for_lost_gradient(lists: Iterable[Sequence[Any]]) -> TypeError:
    call = _call_that_joins([*lists])
    return TypeError(
        "A list holds tensors that require grad, but gradients cannot flow through a list's items. "
        + (f"If each item is a batch, pass {call}. " if call else "")
        + "If you need no gradient, gather under torch.no_grad()."
    )


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether they differ at most in their lengths."""
    if not all(rows.is_block(item) and (isinstance(item, np.ndarray) or not buffers.obstacle(item)) for item in items):
        return False
    return len({(buffers.kind_of(item), item.dtype, item.ndim, item.shape[1:]) for item in items}) == 1


def _call_that_joins(lists: Sequence[Sequence[Any]]) -> str | None:
    for pad, call in (None, "concat_batches(value)"), (0, "concat_batches(value, pad=0)"):
        if any(_can_join(batches, pad) for batches in lists):
            return call
    return None


def _can_join(batches: Sequence[Any], pad: Any = None) -> bool:
    try:
        rows.plan(tuple({rows.flatten(batch, 0, pad, lists_are_fields=True)[0] for batch in batches}))
    except (TypeError, ValueError, DisagreementError):
        return False
    return bool(batches)
