"""Which of the program's own tensors a restore may overwrite. The others are replaced by new ones."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.optim import Optimizer

from rankwise.checkpoints import trees
from rankwise.collectives.structure import Path


def tensors_to_reuse(owner: Any, state_dict: Any) -> dict[Path, torch.Tensor]:
    """By their path in the owner's state dict."""
    leaves: dict[str, trees.Leaf] = {}
    trees.flatten(state_dict, (), leaves)
    tensors = {leaf.path: leaf.value for leaf in leaves.values() if leaf.kind in ("tensor", "sharded")}
    return _without_partial_views(tensors) if isinstance(owner, dict) else tensors


class MemoryInUse:
    """The memory of the tensors that one restore has asked about so far."""

    def __init__(self) -> None:
        self._spans: dict[int, list[range]] = {}  # by storage

    def may_overwrite(self, owner: Any, tensor: torch.Tensor) -> bool:
        """Not if it overlaps an earlier tensor, or if an unknown `load_state_dict` would be handed its own memory."""
        local = tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
        span, taken = _span_of(local), self._spans.setdefault(local.untyped_storage().data_ptr(), [])
        is_shared = any(max(span.start, other.start) < min(span.stop, other.stop) for other in taken)
        taken.append(span)
        if any(length > 1 and not stride for length, stride in zip(local.shape, local.stride(), strict=True)):
            return False  # It is expanded.
        if isinstance(owner, Module):  # Its tied weights must stay tied.
            return True
        return isinstance(owner, Optimizer | dict) and not is_shared and not local.is_inference()


def _without_partial_views(tensors: Mapping[Path, torch.Tensor]) -> dict[Path, torch.Tensor]:
    """Leave out the views of a storage that the tensors together do not fill, such as a row of the dataset."""
    plain = {path: tensor for path, tensor in tensors.items() if not isinstance(tensor, DTensor)}
    distinct = {(each.untyped_storage().data_ptr(), each.data_ptr(), each.nbytes) for each in plain.values()}
    filled: Counter[int] = Counter()
    for storage, _, nbytes in distinct:
        filled[storage] += nbytes
    storages = {path: tensor.untyped_storage() for path, tensor in plain.items()}
    partial = {path for path, storage in storages.items() if filled[storage.data_ptr()] < storage.nbytes()}
    return {path: tensor for path, tensor in tensors.items() if path not in partial or tensor.requires_grad}


def _span_of(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize) if tensor.numel() else range(0)
