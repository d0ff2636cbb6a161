"""The things that can be saved, each with its state dict under names that outlast wrappers and sharding."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise import torch_internals
from rankwise.training.models import unwrap

OURS = "rankwise"
"""The name of the entries that are not the user's."""

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)(?:\.|$)")

ParameterNames = Mapping[torch.Tensor, tuple[str, str]]
"""For each parameter, the name of its module in the state, and its own name in that."""


def check_kinds(state: Any, root: str) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f'{root} must be a dict such as {{"model": model}}, not {type(state).__name__}.')
    for name, owner in state.items():
        if not isinstance(name, str) or name == OURS:
            raise ValueError(f'The names in {root} must be strings other than "{OURS}", but one is {name!r}.')
        if not isinstance(owner, dict) and not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
            raise TypeError(
                f'{root}["{name}"] is of type {type(owner).__name__}, which cannot be restored in place. Put it in a '
                "dict, or give it state_dict and load_state_dict."
            )


def parameter_names(state: Mapping[str, Any]) -> ParameterNames:
    names: dict[torch.Tensor, tuple[str, str]] = {}
    for name, module in sorted((name, owner) for name, owner in state.items() if isinstance(owner, Module)):
        for part in module.modules():
            if isinstance(part, FSDPModule):  # After an evaluation, its parameters are not those of the optimizer.
                part.reshard()
        for key, parameter in unwrap(module).named_parameters():
            names.setdefault(parameter, (name, _plain(key)))
    return names


def state_dict_of(owner: Any, names: ParameterNames) -> Any:
    if isinstance(owner, Module):
        own = unwrap(owner).state_dict()
        state = OrderedDict((_plain(key), value) for key, value in own.items())
        versions = torch_internals.module_versions(own)
        torch_internals.set_module_versions(state, {_plain(key): version for key, version in versions.items()})
        return state
    if isinstance(owner, Optimizer):
        return _renumbered(owner.state_dict(), [*named_parameters(owner, names)])
    return owner.state_dict() if hasattr(owner, "load_state_dict") else dict(owner)


def load_into(owner: Any, state: Any) -> None:
    if isinstance(owner, Module):
        _load_module(unwrap(owner), state)
    elif isinstance(owner, Optimizer):
        _load_optimizer(owner, state)
    elif hasattr(owner, "load_state_dict"):
        owner.load_state_dict(state)
    else:
        _updated(owner, state)


def traits_of(owner: Any) -> list[str]:
    """What its state dict does not show, and what a checkpoint must have had too to fit it."""
    if isinstance(owner, Optimizer | LRScheduler):
        return [f"is of the class {type(owner).__name__}"]
    if not isinstance(owner, Module):
        return []
    first = {parameter: key for key, parameter in unwrap(owner).named_parameters()}
    keys = ((key, first[parameter]) for key, parameter in unwrap(owner).named_parameters(remove_duplicate=False))
    return [f"has {_plain(key)} tied to {_plain(other)}" for key, other in keys if key != other]


def buffer_names(owner: Any) -> set[str]:
    buffers = unwrap(owner).named_buffers(remove_duplicate=False) if isinstance(owner, Module) else ()
    return {_plain(key) for key, _ in buffers}


def ignored_paths(state: Mapping[str, Any], names: ParameterNames) -> set[tuple[str, ...]]:
    """Where the state has the parameters that DDP ignores, and their optimizers' state. Each rank has its own."""
    modules = {name: unwrap(owner) for name, owner in state.items() if isinstance(owner, Module)}
    ignored = {
        (name, _plain(key)): parameter
        for name, module in modules.items()
        for key, parameter in torch_internals.ignored_by_ddp(module).items()
    }
    paths: set[tuple[str, ...]] = set(ignored)
    parameters = set(ignored.values())
    for name, owner in state.items():
        if ignored and isinstance(owner, Optimizer):
            named = named_parameters(owner, names)
            paths |= {(name, "state", key) for key, parameter in named.items() if parameter in parameters}
    return paths


def named_parameters(optimizer: Optimizer, names: ParameterNames) -> dict[str, torch.Tensor]:
    """In the optimizer's order. One that is in no module of the state goes by its number."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    known = [names[parameter] for parameter in parameters if parameter in names]
    has_one_module = len({module for module, _ in known}) == 1
    named = {}
    for number, parameter in enumerate(parameters):
        module, key = names.get(parameter, ("", ""))
        name = key if has_one_module else f"{module}.{key}"
        named[name if key and name not in named else f"parameter {number}"] = parameter
    return named


def listed_parameters(state: Any) -> list[list[Any]] | None:
    """Of each group in an optimizer's state dict. None if that is not laid out as torch's are."""
    if not isinstance(state, dict) or not isinstance(state.get("state"), dict):
        return None
    groups = state.get("param_groups")
    return [group["params"] for group in groups] if groups and all("params" in group for group in groups) else None


def _plain(key: str) -> str:
    return _WRAPPERS.sub("", key).removesuffix(".")


def _renumbered(state: Any, new_keys: list[Any]) -> Any:
    """An optimizer's state dict, with other keys for its parameters."""
    old_keys = [key for group in listed_parameters(state) or () for key in group]
    if not old_keys or len(old_keys) != len(new_keys):
        return state
    new = dict(zip(old_keys, new_keys, strict=True))
    return state | {
        "state": {new.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [group | {"params": [new[key] for key in group["params"]]} for group in state["param_groups"]],
    }


def _load_module(module: Module, saved: Mapping[str, Any]) -> None:
    own = module.state_dict()
    state, versions = OrderedDict((key, saved[_plain(key)]) for key in own), torch_internals.module_versions(saved)
    wrapped = torch_internals.module_versions(own)
    torch_internals.set_module_versions(state, {key: versions.get(_plain(key), {}) for key in wrapped})
    module.load_state_dict(state)


def _load_optimizer(optimizer: Optimizer, saved: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbered = _renumbered(saved, [*range(len(parameters))])
    with torch_internals.keeping_optimizer_dtypes():
        optimizer.load_state_dict(numbered)
    if numbered is saved:  # It is not laid out as torch's are.
        return
    # An older torch casts the state to each parameter's dtype, which would round a bfloat16 model's moments.
    for number, parameter in enumerate(parameters):
        own = optimizer.state.get(parameter, {})
        for key, value in numbered["state"].get(number, {}).items():
            if isinstance(value, torch.Tensor) and getattr(own.get(key), "dtype", value.dtype) != value.dtype:
                own[key] = value.to(own[key].device)


def _updated(own: Any, saved: Any) -> Any:
    """`saved`, but in the dicts and lists of `own`, to which the program may have other references."""
    if isinstance(own, dict) and isinstance(saved, dict):
        entries = {key: _updated(own.get(key), value) if _is_alone(own, key) else value for key, value in saved.items()}
        own.clear()
        for key, value in entries.items():
            own[key] = value
        return own
    if isinstance(own, list) and isinstance(saved, list):
        own[:] = saved
        return own
    return saved


def _is_alone(own: dict[Any, Any], key: Any) -> bool:
    """Whether it is a dict or a list that no other key has, as they do after `dict.fromkeys(keys, [])`."""
    value = own.get(key)
    return isinstance(value, dict | list) and sum(other is value for other in own.values()) == 1
