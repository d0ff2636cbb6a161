"""Finding the rank on which a NaN begins."""

import cmath
import numbers
import operator
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rankwise import torch_internals
from rankwise.collectives import buffers, structure
from rankwise.collectives.checksums import non_finite
from rankwise.collectives.groups import run, uncompiled
from rankwise.collectives.structure import Field, Path, name_path
from rankwise.comm.call import Call
from rankwise.errors import NonFiniteError
from rankwise.messages import name_ranks, rank_table
from rankwise.monitor.threads import call_site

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

    if findings := run("assert_finite", None, exchange):
        hosts = {rank: host for rank, host, _ in findings}
        shown = rank_table([(rank, found) for rank, _, found in findings], hosts)
        raise NonFiniteError(f"a value is not finite on {name_ranks(hosts)}, at {call_site()}.\n{shown}", hosts)


def stored_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The numbers that this rank holds of any kind of tensor, as a plain one. None if it holds none."""
    if torch_internals.is_dtensor(tensor):
        return stored_values(tensor.detach().to_local())  # type: ignore[attr-defined]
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
    if isinstance(value, torch.nn.Module):
        parameters = dict(value.named_parameters())
        gradients = {f"{name}.grad": parameter.grad for name, parameter in parameters.items()}
        return {Field(name): tensor for name, tensor in (parameters | gradients).items()}
    if isinstance(value, np.ndarray):
        return dict(enumerate(value.flat))
    if isinstance(value, Mapping | list | tuple) or structure.is_dataclass(value):
        return structure.children_of(value)
    advice = "Pass its state_dict()." if hasattr(value, "state_dict") else "Pass the numbers that it holds."
    raise TypeError(f"{name_path(path)} is of type {type(value).__name__}, which assert_finite cannot read. {advice}")
