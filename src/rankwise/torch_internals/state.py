"""The inner state of tensors, optimizers and torch's checkpoints."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from rankwise.torch_internals import instances_of, optional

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


def local_part(dtensor: Any) -> torch.Tensor:
    """As `to_local`, but outside autograd, and a hundred times as fast."""
    local: torch.Tensor = dtensor._local_tensor
    return local.detach() if local.requires_grad else local


def dtensor_chunks(tensor: Any, known: dict[object, Any]) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """Each block that this rank holds, with its offsets in the whole, as torch.distributed.checkpoint asks for them.

    That is slow, so `known` keeps the offsets for each layout.
    """
    local, layout = local_part(tensor), (id(tensor.device_mesh), tensor.placements, tensor.shape)
    if type(local) is torch.Tensor:
        if layout not in known:
            known[layout] = [tuple(map(int, each.offsets)) for each in tensor.__create_chunk_list__()]
        if len(known[layout]) == 1:
            return [(known[layout][0], local)]

    from torch.distributed.checkpoint.metadata import MetadataIndex

    blocks = (MetadataIndex("", each.offsets, at) for at, each in enumerate(tensor.__create_chunk_list__()))
    return [(tuple(map(int, each.offset or ())), tensor.detach().__get_tensor_shard__(each)) for each in blocks]


@functools.lru_cache(maxsize=4096)
def envelope(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after the values of such a tensor. torch ignores that their CRC is 0."""
    parts = [bytearray()]
    file = SimpleNamespace(
        write=lambda data: parts[-1].extend(data), seek=lambda *_: parts.append(bytearray()), flush=lambda: None
    )
    with torch.serialization.skip_data():
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), file)
    before, after = parts if all(shape) else (*parts, bytearray())
    return bytes(before), bytes(after)


@optional("skipping load_state_dict", lambda module: False)
def loads_by_copying(module: torch.nn.Module) -> bool:
    """Whether writing into its state dict's tensors is all that loading does. BatchNorm converts only old data."""
    methods = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "set_extra_state")
    modules = [*module.modules()]
    code = [getattr(kind, name) for kind in set(map(type, modules)) for name in methods]
    for each in modules:
        code += [vars(each)[name] for name in methods if name in vars(each)]
        code += each._state_dict_hooks.values()
        code += (getattr(hook, "hook", hook) for hook in each._load_state_dict_pre_hooks.values())
        code += each._load_state_dict_post_hooks.values()
    harmless = r"torch\.nn\.modules\.(module|batchnorm)|torch\.distributed\.fsdp\._fully_shard\..*"
    return all(re.fullmatch(harmless, str(home)) for home in {getattr(each, "__module__", "") for each in code})


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """By module name. `load_state_dict` reads them to convert old entries."""
    return getattr(state_dict, "_metadata", {})


def set_module_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    state_dict._metadata = versions


def live_parameters(kind: type[Any]) -> list[Any]:
    """Of this class. Older torch hides a tensor from the collector while C++ holds it, so modules are asked too."""
    own = (each for module in instances_of(torch.nn.Module) for each in vars(module).get("_parameters", {}).values())
    found = {id(each): each for each in (*instances_of(kind), *own)}.values()
    return [each for each in found if isinstance(each, kind) and isinstance(each, torch.nn.Parameter)]
