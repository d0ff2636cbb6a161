"""The things that can be saved, each with its state dict under names that outlast wrappers and sharding."""

import contextlib
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checkpoints import in_place
from rankwise.checks.complete import held_by
from rankwise.collectives.structure import Path, name_path
from rankwise.torch_internals.models import fsdp2_modules, ignored_by_ddp
from rankwise.torch_internals.state import is_zero, keeping_optimizer_dtypes, module_versions, set_module_versions
from rankwise.wrappers import unwrap

OURS = "rankwise"
"""The name of the entries that are not the user's."""
ON_META = "is on the meta device, and has no values. Call rw.load_into, or .to_empty(device=rw.device()) on it first."

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)(?:\.|$)")

ParameterNames = Mapping[torch.Tensor, tuple[str, str]]
"""For each parameter, the name of its module in the state, and its own name in that."""


class Owner(NamedTuple):
    """An object that is saved: one of `state` or `per_rank`, or a part of one."""

    root: str
    path: Path
    value: Any
    is_own: bool
    """Whether each rank saves its own."""

    def where(self, *path: Any) -> str:
        return name_path((*self.path, *path), self.root)


def owners_in(state: Mapping[str, Any], per_rank: Mapping[str, Any]) -> list[Owner]:
    roots = {"state": state, "per_rank": per_rank}
    for root, values in roots.items():
        _check_kinds(values, root)
    return [Owner(root, (name,), roots[root][name], root == "per_rank") for root in roots for name in roots[root]]


def _check_kinds(state: Any, root: str) -> None:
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


def parameter_names(owners: Sequence[Owner]) -> ParameterNames:
    names: dict[torch.Tensor, tuple[str, str]] = {}
    modules = [(str(each.path[0]), each.value) for each in owners if isinstance(each.value, Module)]
    for name, module in sorted(modules, key=lambda each: each[0]):
        for part in fsdp2_modules(module):
            part.reshard()  # After an evaluation, its parameters are not those of the optimizer.
        for key, parameter in unwrap(module).named_parameters():
            names.setdefault(parameter, (name, plain_key(key)))
    return names


def state_dict_of(owner: Any, names: ParameterNames) -> Any:
    if isinstance(owner, Module):
        own = unwrap(owner).state_dict()
        state = OrderedDict((plain_key(key), value) for key, value in own.items())
        versions = module_versions(own)
        set_module_versions(state, {plain_key(key): version for key, version in versions.items()})
        return state
    if isinstance(owner, Optimizer):
        # ZeRO's own call needs all state on one rank. Its groups are saved here, and its state as a hidden part.
        numbered = Optimizer.state_dict(owner) if is_zero(owner) else owner.state_dict()
        return _renumbered(numbered, [*named_parameters(owner, names)])
    return owner.state_dict() if hasattr(owner, "load_state_dict") else dict(owner)


def load_into(owner: Any, state: Any) -> None:
    if isinstance(owner, Module):
        _load_module(unwrap(owner), state)
    elif isinstance(owner, Optimizer):
        _load_optimizer(owner, state)
    elif hasattr(owner, "load_state_dict"):
        owner.load_state_dict(state)
    else:
        in_place.update(owner, state, set())


@contextlib.contextmanager
def keeping_groups(owners: Sequence[Owner]) -> Iterator[None]:
    """Loading gives an optimizer new groups and a new state. But a wrapper often shares them with the one inside."""
    holders = (each for owner in owners for each in (owner.value, *(inner for _, inner in held_by(owner.value))))
    before = [
        (attributes, key, attributes[key])
        for attributes in (getattr(each, "__dict__", {}) for each in holders)
        for key in ("param_groups", "state")
        if isinstance(attributes.get("param_groups"), list) and key in attributes
    ]
    yield
    for attributes, key, old in before:
        if (new := attributes[key]) is not old:
            pairs = [(old, new)] if key == "state" else [*zip(old, new, strict=False)]
            if all(isinstance(each, dict) for pair in pairs for each in pair) and (
                key == "state" or len(old) == len(new)
            ):
                for kept, loaded in pairs:
                    entries = dict(loaded)
                    kept.clear()
                    kept.update(entries)
                attributes[key] = old


def traits_of(owner: Any) -> list[str]:
    """What its state dict does not show, and what a checkpoint must have had too to fit it."""
    if isinstance(owner, Optimizer | LRScheduler):
        return [f"is of the class {type(owner).__name__}"]
    if not isinstance(owner, Module):
        return []
    first = {parameter: key for key, parameter in unwrap(owner).named_parameters()}
    keys = ((key, first[parameter]) for key, parameter in unwrap(owner).named_parameters(remove_duplicate=False))
    return [f"has {plain_key(key)} tied to {plain_key(other)}" for key, other in keys if key != other]


def tied_keys(traits: Sequence[str]) -> set[str]:
    """From a module's traits, the keys whose tensors it also has under earlier keys."""
    return {found[1] for each in traits if (found := re.fullmatch(r"has (.+) tied to .+", each))}


def takes(tensor: torch.Tensor, dtype: torch.dtype | None, *, may_cast: bool) -> bool:
    """Weights of one byte are quantized, and mean nothing without their scales."""
    are_floats = (each and each.is_floating_point and each.itemsize > 1 for each in (tensor.dtype, dtype))
    return tensor.dtype == dtype or (may_cast and all(are_floats))


def buffer_names(owner: Any) -> set[str]:
    buffers = unwrap(owner).named_buffers(remove_duplicate=False) if isinstance(owner, Module) else ()
    return {plain_key(key) for key, _ in buffers}


def ignored_paths(owners: Sequence[Owner], names: ParameterNames) -> Iterator[tuple[Owner, Path]]:
    """Where the state dicts have the parameters that DDP ignores, and their optimizers' state. They differ by rank."""
    ignored: set[torch.Tensor] = set()
    for owner in (each for each in owners if isinstance(each.value, Module) and not each.is_own):
        for key, parameter in ignored_by_ddp(unwrap(owner.value)).items():
            ignored.add(parameter)
            yield owner, (plain_key(key),)
    for owner in (each for each in owners if ignored and isinstance(each.value, Optimizer) and not each.is_own):
        named = named_parameters(owner.value, names)
        yield from ((owner, ("state", key)) for key, parameter in named.items() if parameter in ignored)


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


def plain_key(key: str) -> str:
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
    state, versions = OrderedDict((key, saved.get(plain_key(key), own[key])) for key in own), module_versions(saved)
    wrapped = module_versions(own)
    set_module_versions(state, {key: versions.get(plain_key(key), {}) for key in wrapped})
    module.load_state_dict(state)


def _load_optimizer(optimizer: Optimizer, saved: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbered = _renumbered(saved, [*range(len(parameters))])
    if numbered is not saved and type(optimizer).load_state_dict is Optimizer.load_state_dict:
        for group in (each for each in numbered["param_groups"] if each["params"]):
            group["params"] = range(group["params"][0], group["params"][-1] + 1)  # torch searches it for each tensor.
    with keeping_optimizer_dtypes():
        optimizer.load_state_dict(numbered)
    if numbered is saved:  # It is not laid out as torch's are.
        return
    # An older torch casts the state to each parameter's dtype, which would round a bfloat16 model's moments.
    for number, parameter in enumerate(parameters):
        own = optimizer.state.get(parameter, {})
        for key, value in numbered["state"].get(number, {}).items():
            if isinstance(value, torch.Tensor) and getattr(own.get(key), "dtype", value.dtype) != value.dtype:
                own[key] = value.to(own[key].device)
