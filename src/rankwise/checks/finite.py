"""NaN and infinity: finding the rank on which they begin, and keeping them out of checkpoints."""

import cmath
import math
import numbers
import operator
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module, Parameter

from rankwise.allowed import way_out
from rankwise.checks.digests import can_compute_in, pieces
from rankwise.collectives import accelerator, buffers, structure
from rankwise.collectives.dispatch import run, uncompiled
from rankwise.collectives.structure import Field, Path, name_path
from rankwise.comm.communicator import Call
from rankwise.errors import NonFiniteError
from rankwise.messages import name_ranks, rank_table
from rankwise.stacks import call_site
from rankwise.torch_internals.models import is_dtensor
from rankwise.torch_internals.state import largest_magnitudes, live_parameters, local_part

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_PLAIN = (torch.Tensor, Parameter)

Finding = tuple[int, str, str]
"""A rank, its host, and what it has found."""


@uncompiled
def assert_finite(value: object) -> None:
    """Raise on every rank if any rank has a NaN or an infinity. Every rank must call this. It waits for the GPU.

    Args:
        value: Tensors, arrays and numbers, nested too. Of a module, its parameters and their gradients.

    Raises:
        NonFiniteError: With the ranks, and the first such path on each. The job stays usable.

    >>> assert_finite({"batch": batch, "loss": loss})  # before backward, which spreads a NaN to all ranks
    """

    def exchange(call: Call) -> list[Finding]:
        found = _first_non_finite(value)
        return call.combine([(call.rank, socket.gethostname(), found)] if found else [], operator.add)

    accelerator.meet_first("assert_finite", None)
    if findings := run("assert_finite", None, exchange):
        hosts = {rank: host for rank, host, _ in findings}
        shown = rank_table([(rank, found) for rank, _, found in findings], hosts)
        raise NonFiniteError(f"a value is not finite on {name_ranks(hosts)}, at {call_site()}.\n{shown}", hosts)


def non_finite(tensors: Sequence[torch.Tensor]) -> dict[int, str]:
    """By index, "NaN" or "inf" for each tensor that holds one. The host waits once for each device."""
    by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in _suspects(tensors):
        if tensor.device.type == "cuda" and tensor.dtype in _FLOATS and tensor.numel():
            alike.setdefault((tensor.device, tensor.dtype), []).append(index)
        else:
            by_device.setdefault(tensor.device, []).extend((index, extreme) for extreme in _extremes(tensor))
    for (device, _), indices in alike.items():
        largest = largest_magnitudes([tensors[index].detach() for index in indices])
        by_device.setdefault(device, []).extend(zip(indices, largest, strict=True))
    found: dict[int, str] = {}
    for extremes in filter(None, by_device.values()):
        by_dtype: dict[torch.dtype, list[tuple[int, torch.Tensor]]] = {}
        for each in extremes:
            by_dtype.setdefault(each[1].dtype, []).append(each)
        # Converting each value would take a launch for each. With `out`, autocast leaves `stack` alone.
        stacks = [
            torch.stack([value for _, value in same], out=same[0][1].new_empty(len(same))) for same in by_dtype.values()
        ]
        stacked = torch.cat([each.float() if each.itemsize == 2 else each for each in stacks])
        for index, value in zip(
            (index for same in by_dtype.values() for index, _ in same), stacked.tolist(), strict=True
        ):
            if value != value:
                found[index] = "NaN"
            elif value - value != 0:
                found.setdefault(index, "inf")
    return dict(sorted(found.items()))


def _suspects(tensors: Sequence[torch.Tensor]) -> list[tuple[int, torch.Tensor]]:
    """All but those on the CPU whose sum is finite. A sum is the fastest pass there, but it can overflow."""
    with torch.no_grad():
        return [
            (index, each)
            for index, each in enumerate(tensors)
            if not (each.is_cpu and each.dtype in _FLOATS and math.isfinite(each.sum()))
        ]


def stored_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The numbers that this rank holds of any kind of tensor, as a plain one. None if it holds none."""
    if is_dtensor(tensor):
        return stored_values(local_part(tensor))
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return None
    if tensor.is_nested or tensor.layout is not torch.strided:
        return (tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()).values()
    return tensor.detach().clone() if buffers.obstacle(tensor) else tensor


def _first_non_finite(value: object) -> str:
    leaves = [*_leaves(value, (), ())]
    at = [index for index, (_, leaf) in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    found = {at[index]: what for index, what in non_finite([leaves[index][1] for index in at]).items()}
    for index, (_, leaf) in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor) and not np.isfinite(leaf).all():
            found[index] = "NaN" if np.isnan(leaf).any() else "inf"
    if not found:
        return ""
    first, *others = sorted(found)
    return f"{name_path(leaves[first][0])} has {found[first]}" + (f" (and {len(others)} more)" if others else "")


def _leaves(value: Any, path: Path, owners: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
    """Those that may not be finite: plain tensors, arrays and numbers."""
    if isinstance(value, torch.Tensor):
        if (values := stored_values(value)) is not None:
            yield path, values
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        if value.dtype.kind in "fc":
            yield path, value
    elif isinstance(value, numbers.Complex):
        if not isinstance(value, numbers.Rational) and not cmath.isfinite(value):
            yield path, complex(value)
    elif not isinstance(value, str | bytes | None):
        owners = structure.enter(value, path, owners)
        for key, part in _parts(value, path).items():
            yield from _leaves(part, (*path, key), owners)


def _parts(value: Any, path: Path) -> Mapping[Any, Any]:
    if isinstance(value, Module):
        parameters = dict(value.named_parameters())
        gradients = {f"{name}.grad": parameter.grad for name, parameter in parameters.items()}
        return {Field(name): tensor for name, tensor in (parameters | gradients).items()}
    if isinstance(value, np.ndarray):
        return dict(enumerate(value.flat))
    if isinstance(value, Mapping | list | tuple) or structure.is_dataclass(value):
        return structure.children_of(value)
    advice = "Pass its state_dict()." if hasattr(value, "state_dict") else "Pass the numbers that it holds."
    raise TypeError(f"{name_path(path)} is of type {type(value).__name__}, which assert_finite cannot read. {advice}")


def _extremes(tensor: torch.Tensor) -> list[torch.Tensor]:
    """They show any NaN or infinity, and unlike `isfinite` need no room."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not can_compute_in(tensor.dtype):
        return []
    extremes: list[torch.Tensor] = []
    for piece in pieces(tensor):
        if piece.is_complex():
            piece = torch.view_as_real(buffers.dense(piece))
        extremes += torch.aminmax(piece.float() if piece.itemsize == 1 else piece)  # float8 has no such kernel.
    return extremes


# Before a save


class _Saved(NamedTuple):
    path: Path
    values: torch.Tensor
    spoilt_by: tuple[str, ...] | None
    """Which of "NaN" and "inf" show that training has diverged. None for a tensor that only its name describes."""


WAY_OUT = way_out("nonfinite-weights", "you mean to save it")
_EITHER, _ONLY_NAN = ("NaN", "inf"), ("NaN",)
STATISTICS = ("running_mean", "running_var")
_MOST_LEVELS = 20


def diverged(roots: Mapping[str, Any], only_weights: Collection[str] = ()) -> str | None:
    """The first of this rank's weights that is not finite, as in `state["model"].0.weight has NaN`.

    Weights are parameters, optimizer state and running statistics. Other tensors may well be infinite or NaN: a mask,
    or the score of a class that has no samples. `roots` holds modules and state dicts, by the name that a message
    shows. In the roots that `only_weights` names, every tensor counts.
    """
    walks = (_tensors_in(roots[root], (root,), frozenset(), is_weight=root in only_weights) for root in roots)
    saved = [each for walk in walks for each in walk]
    found = non_finite([each.values for each in saved])
    parameters = _parameters_by_address() if any(saved[index].spoilt_by is None for index in found) else {}
    for index, what in found.items():
        (root, *path), values, spoilt_by = saved[index]
        if what in (spoilt_by or parameters.get(values.data_ptr()) or _by_name(path)):
            return f"{name_path(tuple(path), str(root))} has {what}"
    return None


def divergence_error(call: str, findings: Sequence[str | None]) -> NonFiniteError | None:
    """`findings` is what `diverged` has returned, by rank."""
    first = next(filter(None, findings), None)
    if first is None:
        return None
    where = f", on {name_ranks(rank for rank, each in enumerate(findings) if each == first)}" * (len(findings) > 1)
    return NonFiniteError(f"{call} at {call_site()}: {first}{where}.", (at for at, each in enumerate(findings) if each))


def plain_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """`stored_values`, for checks that nobody has asked for. None for a freed tensor, or a library's own kind."""
    local = tensor if type(tensor) in _PLAIN or not is_dtensor(tensor) else local_part(tensor)
    if type(local) in _PLAIN and not buffers.obstacle(local) and local.data_ptr():  # The usual case, at once.
        return local
    values = stored_values(local) if type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else None
    return None if values is None or (values.numel() and not values.untyped_storage().nbytes()) else values


def _tensors_in(value: Any, path: Path, owners: frozenset[int], *, is_weight: bool) -> Iterator[_Saved]:
    if isinstance(value, Module):
        yield from _weights_of(value, path)
    elif isinstance(value, torch.Tensor):
        if (values := plain_values(value)) is not None:
            # An optimizer may keep a best loss, which starts as infinity.
            yield _Saved(path, values, (_EITHER if values.dim() else _ONLY_NAN) if is_weight else None)
    elif isinstance(value, Mapping | list | tuple) and len(path) < _MOST_LEVELS and id(value) not in owners:
        is_optimizer = isinstance(value, Mapping) and "param_groups" in value
        children: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, child in (pair for pair in children if not isinstance(pair[1], int | float | str)):
            inside = is_weight or (is_optimizer and key == "state")
            yield from _tensors_in(child, (*path, key), owners | {id(value)}, is_weight=inside)


def _weights_of(module: Module, path: Path) -> Iterator[_Saved]:
    statistics = ((name, each) for name, each in module.named_buffers() if name.endswith(STATISTICS))
    for name, tensor in (*module.named_parameters(), *statistics):
        if (values := plain_values(tensor)) is not None:
            yield _Saved((*path, Field(name)), values, _spoilers_of(tensor))


def _spoilers_of(weight: torch.Tensor) -> tuple[str, ...]:
    """A frozen parameter may be a mask. It may also be an average of the trained weights, so NaN counts."""
    return _ONLY_NAN if isinstance(weight, Parameter) and not weight.requires_grad else _EITHER


def _parameters_by_address() -> dict[int, tuple[str, ...]]:
    """A state dict does not say which of its tensors are parameters, but it shares their memory."""
    pairs = ((plain_values(each), each) for each in live_parameters(Parameter))
    return {values.data_ptr(): _spoilers_of(each) for values, each in pairs if values is not None}


def _by_name(path: Sequence[Any]) -> tuple[str, ...]:
    """Masks are called `bias` too, and a loss's `weight` is infinite for a class with no samples."""
    name = str(path[-1]).rpartition(".")[2] if path else ""
    return _EITHER if name in STATISTICS else _ONLY_NAN if name in ("weight", "bias") else ()
