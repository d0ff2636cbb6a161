"""Joining one rank's batches, as `all_gather` joins the ranks'."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from rankwise.collectives import rows, structure
from rankwise.comm.headers import DisagreementError
from rankwise.messages import table


def concat_batches(batches: Iterable[Any], *, dim: int = 0, pad: Any = None) -> Any:
    """Join this rank's batches by the rules of `all_gather`, with their gradient. It communicates nothing.

    A batch that is a list of tensors, as a DataLoader's `[x, y]`, is taken for fields, and comes back as a tuple.
    If they all have one shape and dtype, they may as well be samples, and are refused.

    Args:
        batches: Tensors, arrays, numbers or lists, nested too. All must have the same structure.
        dim: The dimension to join along.
        pad: A number with which the other dimensions are filled at their end, or numbers nested like a batch.

    Returns:
        One value with the structure of a batch, or None if there are no batches.

    Raises:
        TypeError: If it gets one batch in the place of several, or a list that may be either samples or fields.
        ValueError: If the batches differ in structure, dtype or shape.

    >>> concat_batches([{"id": tensor([4, 5])}, {"id": tensor([9])}])
    {'id': tensor([4, 5, 9])}
    """
    if isinstance(batches, Mapping) or hasattr(batches, "__array__") or structure.is_dataclass(batches):
        raise TypeError(f"concat_batches needs a list of batches, not one {type(batches).__name__}. Put it in a list.")
    batches, dim = list(batches), operator.index(dim)
    if not batches:
        return None
    try:
        specs, leaves = zip(*(rows.flatten(batch, dim, pad, lists_are_fields=True) for batch in batches), strict=True)
    except rows.AmbiguousListError as error:
        raise rows.advice_on_ambiguous_list(error) from error.__context__
    variants = {spec: variant for variant, spec in enumerate(dict.fromkeys(specs))}
    try:
        plan = rows.plan(tuple(variants))
    except DisagreementError as error:
        firsts = {spec: specs.index(spec) for spec, variant in variants.items() if variant in error.passed}
        shown = table([(f"batch {first}", error.passed[variants[spec]]) for spec, first in firsts.items()])
        fix = f"\n{error.advice}" if error.kind == "shapes" else ""  # The others speak of ranks.
        raise ValueError(f"The batches cannot be joined: {error.what}.\n{shown}{fix}") from error.__context__
    by_output = rows.by_output(plan, [variants[spec] for spec in specs], leaves, absent=None)
    results = [
        rows.concatenate(joined, [part for part in parts if part is not None])
        for joined, parts in zip(plan.outputs, by_output, strict=True)
    ]
    return structure.rebuild(plan.tree, results, next((batch for batch in batches if batch is not None), None))
