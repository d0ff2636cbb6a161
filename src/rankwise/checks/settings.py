"""Settings that were edited between two runs: the first values in parameter groups and in torch's schedulers.

Loading a state dict brings the saved values back, so without this check an edit would quietly have no effect.
"""

import copy
import math
import numbers
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankwise.checks.complete import held_by
from rankwise.collectives.structure import name_path
from rankwise.messages import table
from rankwise.torch_internals.state import scheduled_rates

Record = dict[str, dict[str, Any]]
"""For each parameter group and scheduler, by its name in messages: its settings, as plain data."""

_HOW_IT_RUNS = {"foreach", "fused", "capturable", "differentiable", "verbose", "param_names"}
_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "best", "num_bad_epochs", "cooldown_counter", "T_cur"}
_NO_SETTINGS = (
    _HOW_IT_RUNS
    | _PROGRESS
    | {"params", "lr_lambdas", "base_lrs", "min_lrs", "_is_initial", "_get_lr_called_within_step"}
)
_STARTS_AS = {"lr": "initial_lr", "T_i": "T_0"}  # These move during a run, so an edit scales them.
_LENGTHS = ("T_max", "total_iters")

_first_seen: weakref.WeakKeyDictionary[Any, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


class Edit(NamedTuple):
    owner: Optimizer | LRScheduler
    number: int
    """The parameter group's number, or 0 for a scheduler."""
    name: str
    key: str
    old: Any
    new: Any


def record(state: Mapping[str, Any], root: str) -> Record:
    """The values at the first call that has seen each object, which is before a restore or a step changes them."""
    return {name: {key: _plain(value) for key, value in first.items()} for _, _, name, first in _settings(state, root)}


def groups_at_start(optimizer: Optimizer) -> int:
    return len(_first_seen.get(optimizer, optimizer.param_groups))


def find_edits(state: Mapping[str, Any], root: str, saved: Record) -> list[Edit]:
    """A setting that only one of the runs has recorded is not compared."""
    return [
        Edit(owner, number, name, key, saved[name][key], new)
        for owner, number, name, first in _settings(state, root)
        for key, new in first.items()
        if key in saved.get(name, ()) and not _is_same(saved[name][key], _plain(new))
    ]


def describe(edits: list[Edit]) -> str:
    rows = [(each.name, each.key, f"was {each.old}, and is now {_plain(each.new)}") for each in edits]
    return table([row for row in rows if row[1] not in ("initial_lr", "T_i")] or rows)


def apply(edits: list[Edit], states: Sequence[Mapping[str, Any]]) -> None:
    """After the saved values have been loaded, let the edited ones win."""
    for owner, number, _, key, old, new in edits:
        values = _live_values(owner)[number]
        values[key] = values[key] * (_plain(new) / old) if key in _STARTS_AS and old else copy.deepcopy(new)
    schedulers = (owner for state in states for owner, *_ in _settings(state, "") if isinstance(owner, LRScheduler))
    for scheduler in schedulers if edits else ():
        values, groups = vars(scheduler), scheduler.optimizer.param_groups
        if "base_lrs" in values:
            values["base_lrs"] = [group.get("initial_lr", group["lr"]) for group in groups]
        if any(each.owner is scheduler and each.key in _LENGTHS and scheduler.last_epoch >= each.old for each in edits):
            # The rate has reached the end of the old schedule, and would stay there.
            for group, rate in zip(groups, scheduled_rates(scheduler) or (), strict=False):
                group["lr"] = group["lr"] * 0 + rate  # A tensor stays one.
        values["_last_lr"] = [copy.copy(group["lr"]) for group in groups]


def _settings(state: Mapping[str, Any], root: str) -> Iterator[tuple[Any, int, str, dict[str, Any]]]:
    for name, outer in state.items():
        for path, owner in (((), outer), *held_by(outer)):
            is_optimizer, where = isinstance(owner, Optimizer), name_path((name, *path), root)
            if is_optimizer or (isinstance(owner, LRScheduler) and type(owner).__module__.startswith("torch.optim.")):
                if owner not in _first_seen:
                    _first_seen[owner] = [_initial(owner, values) for values in _live_values(owner)]
                for number, first in enumerate(_first_seen[owner]):
                    yield owner, number, f"{where}.param_groups[{number}]" if is_optimizer else where, first


def _live_values(owner: Optimizer | LRScheduler) -> list[dict[str, Any]]:
    return owner.param_groups if isinstance(owner, Optimizer) else [vars(owner)]


def _initial(owner: Optimizer | LRScheduler, values: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: values.get(_STARTS_AS.get(key, key), values[key]) for key in values if key not in _NO_SETTINGS}
    found = {key: value for key, value in found.items() if not isinstance(value, str) and _plain(value) is not None}
    states = owner.state.values() if isinstance(owner, Optimizer) else ()
    has_stepped = any(not isinstance(each, dict) or each.get("step", 1) for each in states)
    if has_stepped:  # Then any setting may have moved.
        known = {**getattr(owner, "defaults", {}), **dict.fromkeys(["lr"] * ("initial_lr" in values), found.get("lr"))}
        found = {
            key: value for key, value in found.items() if key == "initial_lr" or _plain(value) == _plain(known.get(key))
        }
    return copy.deepcopy(found)


def _plain(value: Any) -> Any:
    """Numbers and strings, also in lists and dicts. None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.item() if type(value) is torch.Tensor and value.numel() == 1 and not value.requires_grad else None
    if isinstance(value, bool | str):
        return value if type(value) in (bool, str) else None
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping | list | tuple):
        parts = [*map(_plain, value.items() if isinstance(value, Mapping) else value)]
        return None if None in parts else sorted(parts, key=str) if isinstance(value, Mapping) else parts
    return None


def _is_same(old: Any, new: Any) -> bool:
    """A rate may be a float in one run, and a float32 tensor in the other."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-6) or (math.isnan(old) and math.isnan(new))
    return bool(old == new)
