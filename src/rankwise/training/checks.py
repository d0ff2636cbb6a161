"""Checking a model's weights: on request, and by itself before an evaluation or a save."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.nn import Module

from rankwise import runtime
from rankwise.collectives.checksums import non_finite
from rankwise.collectives.groups import run, uncompiled
from rankwise.collectives.warning import warn
from rankwise.comm.call import Call
from rankwise.messages import name_ranks
from rankwise.training import replicas
from rankwise.training.models import group_of, unwrap
from rankwise.training.replicas import ModelKey

Models = Mapping[ModelKey, Module]


class Finding(NamedTuple):
    """The same on all ranks."""

    model: ModelKey
    cause: str
    text: str


@uncompiled
def check_replicas(model: Module) -> None:
    """Raise if ranks that should hold the same parameters do not. Every rank of the model's group must call this.

    It knows DDP's group and ignored parameters, and a DTensor's placements. Buffers are left out. It waits for the GPU.

    Raises:
        MismatchError: On every rank, with the parameter, the ranks and the largest difference. The job stays usable.
    """

    def compare(call: Call) -> replicas.Drift | None:
        return replicas.find_drift(call, {("model",): replicas.weights_of(model)}, is_strict=True)

    if drift := run("check_replicas", group_of(model), compare):
        raise drift.error


def wrapped_models() -> Models:
    """Those from `ddp` that are still in use."""
    return {key: wrapper for wrapper, key in runtime.current().wrappers.items()}


def look_for_drift(call: Call, models: Models, *, only_synchronized: bool = False) -> list[Finding]:
    """Every rank must call this, though they may have different models."""
    weights = {
        key: [weight for weight in replicas.weights_of(model) if weight.is_synchronized or not only_synchronized]
        for key, model in models.items()
    }
    drift = replicas.find_drift(call, weights, is_strict=False)
    return [Finding(drift.model, "drift", str(drift.error))] if drift else []


def look_for_nan(call: Call, models: Models) -> list[Finding]:
    """Every rank must call this, though they may have different models."""
    own: dict[ModelKey, str] = {}
    for key, model in models.items():
        weights = replicas.weights_of(model)
        found = non_finite([weight.tensor for weight in weights])
        if names := [weights[index].name for index, what in found.items() if what == "NaN"]:
            own[key] = names[0]
    by_rank = call.agree(detail=own).details
    findings = []
    for key in sorted({key for found in by_rank for key in found}):
        name = next(found[key] for found in by_rank if key in found)
        ranks = [call.communicator.members[rank] for rank, found in enumerate(by_rank) if found.get(key) == name]
        text = (
            f"{call.name} is about to save weights that are NaN: {key[0]}.{name}, on {name_ranks(ranks)}. Training has "
            "diverged, and this save may take the place of a good one. Go back to an earlier checkpoint. To find where "
            "the NaN begins, call rw.assert_finite(loss) before backward."
        )
        findings.append(Finding(key, "NaN", text))
    return findings


def warn_once(findings: Sequence[Finding], models: Models, *, is_shown: bool) -> None:
    """After the call that has found them."""
    for key, cause, text in findings:
        causes = runtime.current().warned_models.setdefault(unwrap(models[key]), set()) if key in models else set()
        if cause not in causes:
            causes.add(cause)
            warn(text, is_shown=is_shown)
