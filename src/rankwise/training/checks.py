"""Checking a model's replicas: on request, and by itself before an evaluation or a save."""

import contextlib
from collections.abc import Mapping, Sequence

from torch.nn import Module

from rankwise import runtime
from rankwise.collectives.groups import run, uncompiled
from rankwise.collectives.warning import warn
from rankwise.comm.call import Call
from rankwise.training import replicas
from rankwise.training.models import group_of, unwrap
from rankwise.training.replicas import Drift, ModelKey

Models = Mapping[ModelKey, Module]


@uncompiled
def check_replicas(model: Module) -> None:
    """Raise if ranks that should hold the same parameters do not. Every rank of the model's group must call this.

    It knows DDP's group and ignored parameters, and a DTensor's placements. Buffers are left out. It waits for the GPU.

    Args:
        model: Any module: plain, DDP, compiled or FSDP2.

    Raises:
        MismatchError: On every rank, with the parameter, the ranks and the largest difference. The job stays usable.
    """

    def compare(call: Call) -> list[Drift]:
        unwrap(model)  # It refuses what is no module.
        weights = replicas.weights_of(model) if call.size > 1 else []
        return replicas.find_drift(call, replicas.read(("model",), weights), is_strict=True)

    for drift in run("check_replicas", group_of(model), compare):
        assert drift.error is not None
        raise drift.error


def wrapped_models() -> Models:
    """Those from `ddp` that are still in use."""
    return {key: wrapper for wrapper, key in runtime.current().wrappers.items()}


def look_for_drift(call: Call, models: Models, *, only_synchronized: bool = False) -> list[Drift]:
    """Every rank must call this, though they may have different models."""
    readings: dict[replicas.Scope, replicas.Reading] = {}
    for key, model in models.items() if call.size > 1 else ():
        with contextlib.suppress(Exception):  # Nobody has asked for this check, so it must not stop a save.
            weights = [each for each in replicas.weights_of(model) if each.is_synchronized or not only_synchronized]
            readings |= replicas.read(key, weights, is_known=unwrap(model) in runtime.current().drifted_models)
    return replicas.find_drift(call, readings, is_strict=False)


def warn_of_drift(drifts: Sequence[Drift], models: Models, *, is_shown: bool, ending: str = "") -> None:
    """After the call that has found them. A warning that is raised as an error comes again the next time."""
    for key, error in drifts:
        if error is not None:
            warn(f"{error}{ending}", is_shown=is_shown)
            if key in models:
                runtime.current().drifted_models.add(unwrap(models[key]))
