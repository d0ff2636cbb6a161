"""State that an object has, but leaves out of its state dict. It is saved beside the object, as a part of it."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from rankwise.checkpoints.state_dicts import Owner, ParameterNames, named_parameters, plain_key
from rankwise.checks import complete
from rankwise.collectives.structure import Field
from rankwise.torch_internals.state import is_zero
from rankwise.wrappers import unwrap

_KEPT_BY_WRAPPERS = ("min_val", "max_val", "_num_vals_seen")  # MinMaxMetric and Running do not declare these as states.


class OwnParameters:
    """Tensors that an optimizer steps and no module of the state has, such as the float32 copies of a model's."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach() for name, tensor in self._tensors.items()}

    def load_state_dict(self, saved: Mapping[str, torch.Tensor]) -> None:
        for name in saved.keys() & self._tensors.keys():
            self._tensors[name].detach().copy_(saved[name])


class MetricStates:
    """What a torchmetrics metric has added up on this rank."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def state_dict(self) -> dict[str, Any]:
        other = {name: value for name, value in vars(self._metric).items() if name in _KEPT_BY_WRAPPERS}
        return {"updates": self._metric.update_count, "states": self._metric.metric_state, "other": other}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._metric.reset()
        for name in saved["states"].keys() & self._metric.metric_state.keys():
            value, device = saved["states"][name], self._metric.device
            setattr(self._metric, name, value if isinstance(value, list) else value.to(device))
        self._metric._update_count = saved["updates"]
        vars(self._metric).update(saved["other"])

    def merged(self, by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
        """The state dicts of any number of ranks as one. None if no rank could stand for several, as with a mean."""
        states = {}
        by_rank = [each for each in by_rank if each["updates"]]
        for name in by_rank[0]["states"] if by_rank else ():
            values, reduce = [each["states"][name] for each in by_rank], self._metric._reductions.get(name)
            if isinstance(values[0], list):
                states[name] = [item for value in values for item in value]
            elif getattr(reduce, "__name__", "") in ("dim_zero_sum", "dim_zero_max", "dim_zero_min"):
                states[name] = reduce(torch.stack(values))
            else:
                return None
        return {
            "updates": sum(each["updates"] for each in by_rank),
            "states": states,
            "other": by_rank[0]["other"] if by_rank else {},
        }


def parts_of(owners: Sequence[Owner], names: ParameterNames, saved: Collection[int] | None = None) -> Iterator[Owner]:
    """`saved` has the addresses of the tensors that the owners' state dicts hold. Those are not saved again.

    Without it, the parts are all that a checkpoint may have.
    """
    seen = {id(each.value) for each in owners}
    for owner in owners:
        yield from _metrics_in(owner)
        yield from _optimizers_in(owner, names, saved, seen)


def _metrics_in(owner: Owner) -> Iterator[Owner]:
    library: Any = sys.modules.get("torchmetrics")
    for name, module in unwrap(owner.value).named_modules() if library and isinstance(owner.value, Module) else ():
        if isinstance(module, library.MetricCollection):
            module.values(copy_state=False)  # It brings up to date the metrics that share another's states.
        elif isinstance(module, library.Metric):
            path = *owner.path, *map(Field, filter(None, [plain_key(name)])), Field("metric_state")
            yield Owner(owner.root, path, MetricStates(module), is_own=True)


def _optimizers_in(
    owner: Owner, names: ParameterNames, saved: Collection[int] | None, seen: set[int]
) -> Iterator[Owner]:
    """Many wrappers, such as SAM's, do not pass on the state of the optimizer inside. ZeRO's differs by rank."""
    optimizers = [owner] if isinstance(owner.value, Optimizer) else []
    for path, inner in complete.held_by(owner.value) if hasattr(type(owner.value), "step") else ():
        if isinstance(inner, Optimizer) and id(inner) not in seen:
            seen.add(id(inner))
            is_own = owner.is_own or any(is_zero(each.value) for each in optimizers)
            optimizers.append(part := Owner(owner.root, (*owner.path, *path), inner, is_own))
            if saved is None or not complete.is_saved(inner, saved):
                yield part
    taken: set[int] = set()
    for each in optimizers:
        tensors = {
            name: tensor
            for name, tensor in named_parameters(each.value, names).items()
            if tensor not in names and id(tensor) not in taken
            if saved is None or (_is_stepped(tensor, each.value) and complete.address_of(tensor) not in saved)
        }
        taken.update(map(id, tensors.values()))
        if tensors:
            yield Owner(each.root, (*each.path, Field("params")), OwnParameters(tensors), each.is_own)


def _is_stepped(tensor: torch.Tensor, optimizer: Optimizer) -> bool:
    """A state that holds only an adapter should not get the frozen model. A copy may get its gradient by hand."""
    return tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter) or tensor in optimizer.state
