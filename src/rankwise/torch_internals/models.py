"""What DDP, FSDP2 and the compiler keep to themselves of a model."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

from rankwise.torch_internals import instances_of, optional


def _has_plain_buckets(wrapper: Any) -> bool:
    """With unused parameters they never change. A static graph, or a hook with a state, would notice an extra pass."""
    others = wrapper.find_unused_parameters, wrapper.static_graph, wrapper._comm_hooks, wrapper.mixed_precision
    return not any(others) and not wrapper._delay_all_reduce_params and not wrapper._use_python_reducer


@optional("resuming with DDP's buckets", lambda wrapper: None)
def ddp_bucket_order(wrapper: Any) -> list[int] | None:
    if not _has_plain_buckets(wrapper):
        return None
    if not wrapper._get_ddp_logging_data().get("has_rebuilt_buckets"):
        # The next forward passes would do both.
        wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
        if wrapper._has_rebuilt_buckets:
            wrapper.logger.set_runtime_stats_and_log()
    listed = wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(index) for index in re.findall(r"\d+", listed)] or None


@optional("resuming with DDP's buckets", lambda wrapper, order: None)
def set_ddp_bucket_order(wrapper: Any, order: Sequence[int]) -> None:
    """DDP takes the order from its first backward pass. So it is shown one, of zeros, in which no model code runs."""
    parameters, are_sparse = wrapper._build_params_for_reducer()
    if not _has_plain_buckets(wrapper) or sorted(order) != [*range(len(parameters))] or any(are_sparse):
        return
    reducer, gradients = wrapper.reducer, [parameter.grad for parameter in parameters]

    def mark_ready(gradient: torch.Tensor) -> None:
        for index in order:
            reducer._autograd_hook(index)

    with torch.inference_mode(False), torch.enable_grad():
        trigger = torch.zeros((), device=parameters[0].device, requires_grad=True)
        trigger.register_hook(mark_ready)
        for parameter in parameters:
            parameter.grad = None
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        trigger.clone().backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def is_dtensor(value: object) -> bool:
    """It avoids importing DTensor, which takes a second."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_fsdp(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return any(isinstance(module, getattr(fsdp, name, ())) for name in ("FSDPModule", "FullyShardedDataParallel"))


def communicating_kinds() -> list[type]:
    """The classes, among those that are loaded, of the modules and parameters that communicate in a forward pass."""
    homes = {"tensor": "DTensor", "fsdp": "FullyShardedDataParallel"}
    loaded = (getattr(sys.modules.get(f"torch.distributed.{home}"), name, None) for home, name in homes.items())
    return [torch.nn.parallel.DistributedDataParallel, *filter(None, loaded)]


def fsdp2_modules(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if hasattr(type(each), "reshard") and is_fsdp(each)]


@optional("checking FSDP2's parameters while they are unsharded", lambda model: {})
def fsdp_shards(model: torch.nn.Module) -> dict[tuple[int, str], torch.Tensor]:
    """By the module's id and the parameter's name. After a forward pass, a module may hold a whole copy instead."""
    shards = {}
    for module in fsdp2_modules(model):
        for each in (each for group in _fsdp_groups(module) for each in group.fsdp_params):
            shards[id(each._module_info.module), each._module_info.param_name] = each.sharded_param
    return shards


@optional("telling tensor parallelism from FSDP2", lambda: None)
def fsdp_meshes() -> list[Any] | None:
    """The meshes over which FSDP2 shards and replicates this process's models."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    groups = [group for module in (instances_of(kind) if kind else ()) for group in _fsdp_groups(module)]
    return [each.mesh for group in groups for each in (group.mesh_info, group.post_forward_mesh_info) if each]


@optional("keeping FSDP2's offloaded parameters on the CPU", lambda model: set())
def offloaded_by_fsdp(model: torch.nn.Module) -> set[int]:
    """The ids of those parameters."""
    groups = (group for module in fsdp2_modules(model) for group in _fsdp_groups(module))
    return {id(each.sharded_param) for group in groups for each in group.fsdp_params if each.offload_to_cpu}


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return [
        *filter(None, state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
    ]


def ignored_by_ddp(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By name, the parameters that a DDP wrapper leaves alone, or that one around this module would."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        module = module.module
    names = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return (
        {name: each for name, each in module.named_parameters(remove_duplicate=False) if name in names} if names else {}
    )


def pass_on_ignored(model: torch.nn.Module, holder: Any, prefix: str) -> None:
    """Make DDP ignore in `holder` what it would in its child `model`."""
    names = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    holder._ddp_params_and_buffers_to_ignore = [*names, *(prefix + name for name in names)]


def compiler_is_loaded() -> bool:
    """It takes seconds to import, and without it nothing has been compiled."""
    return "torch._dynamo" in sys.modules


@optional("loading the compiler ahead of the tests", lambda: None)
def load_compiler() -> None:
    importlib.import_module("torch._dynamo")


@optional("unwrapping a compiled model", lambda model: False)
def is_compiled(model: torch.nn.Module) -> bool:
    return compiler_is_loaded() and isinstance(model, sys.modules["torch._dynamo"].OptimizedModule)
