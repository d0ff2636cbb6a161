"""The inner state of tensors, optimizers and torch's checkpoints."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rankwise.torch_internals import optional

PORTABLE_TENSOR_PROPERTIES = 5  # The fields that every supported torch unpickles. 2.16 writes a sixth, but needs none.
STORAGE_LOADER = ("torch.storage", "_load_from_bytes")  # What a pickled storage calls, with the bytes of a torch.save.


def refused_global(error: BaseException) -> str | None:
    """The class or function that `torch.load(weights_only=True)` has refused."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else None


def storage_info(file: str, offset: int, length: int) -> object:
    """Where an entry is stored, as `.metadata` records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def times_changed(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. Most optimizers' kernels count."""
    return 0 if tensor.is_inference() else tensor._version


@optional("reading many tensors in one launch", lambda tensors: [each.abs().max() for each in tensors])
def largest_magnitudes(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """One for each tensor. It is NaN if the tensor has one."""
    return torch._foreach_norm(tensors, float("inf"))


def storage_id(tensor: torch.Tensor) -> int:
    """It is the same for a tensor's views, also if there is no memory."""
    return int(tensor.untyped_storage()._cdata)


def is_zero(optimizer: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, without the import."""
    return isinstance(optimizer, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ()))


def scheduled_rates(scheduler: Any) -> list[Any] | None:
    """The rates at the scheduler's step by its formula, if it has one. Its own steps build on the last rate."""
    return scheduler._get_closed_form_lr() if hasattr(scheduler, "_get_closed_form_lr") else None


def keeping_optimizer_dtypes() -> contextlib.AbstractContextManager[None]:
    """From 2.16, torch can be told not to cast the state that an optimizer loads, and warns if it is not."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)()


def dtensor_chunks(tensor: Any) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """Each block that this rank holds, with its offsets in the whole, as torch.distributed.checkpoint asks for them."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    chunks = enumerate(tensor.__create_chunk_list__())
    return [
        (tuple(each.offsets), tensor.__get_tensor_shard__(MetadataIndex("", each.offsets, at))) for at, each in chunks
    ]


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """By module name. `load_state_dict` reads them to convert old entries."""
    return getattr(state_dict, "_metadata", {})


def set_module_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    state_dict._metadata = versions
