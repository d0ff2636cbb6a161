"""Evaluating each sample exactly once: contiguous shards, which `all_gather` puts back in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, Sampler, Subset

from rankwise import world
from rankwise.collectives import rows, structure
from rankwise.comm.headers import DisagreementError
from rankwise.messages import table

Items = TypeVar("Items", bound=Sized)


def shard(sequence: Items) -> Items:
    """This rank's contiguous part of `sequence`: a slice, or of a dataset a Subset. Nothing is padded.

    >>> shard([0, 1, 2, 3, 4])
    [3, 4]  # on rank 1 of 2
    """
    is_indexed = hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")
    if not is_indexed or isinstance(sequence, Mapping | IterableDataset):
        raise TypeError(f"shard needs a sequence or a dataset with a length, not {type(sequence).__name__}.")
    own = _own_indices(len(sequence))
    items: Any = sequence
    # A dataset may take no slice, or answer one with its columns.
    can_slice = isinstance(items, Sequence) or hasattr(items, "__array__")
    part: Items = items[own.start : own.stop] if can_slice else Subset(items, own)  # type: ignore[assignment]
    return part


class ShardSampler(Sampler[int]):
    """The indices of `shard(dataset)`, for evaluation.

    Ranks may get different numbers of batches, so train with TrainLoader instead.
    """

    def __init__(self, dataset: Sized) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"ShardSampler needs a dataset with a length, not {type(dataset).__name__}.")
        self._dataset = dataset

    def __iter__(self) -> Iterator[int]:
        return iter(_own_indices(len(self._dataset)))

    def __len__(self) -> int:
        return len(_own_indices(len(self._dataset)))


def concat_batches(batches: Iterable[Any]) -> Any:
    """Join this rank's batches by the rules of `all_gather`. No batches give None.

    >>> concat_batches([{"id": tensor([4, 5])}, {"id": tensor([9])}])
    {'id': tensor([4, 5, 9])}
    """
    if isinstance(batches, Mapping) or hasattr(batches, "__array__"):
        raise TypeError(f"concat_batches needs a list of batches, not one {type(batches).__name__}.")
    batches = list(batches)
    if not batches:
        return None
    specs, leaves = zip(*(rows.flatten(batch, 0) for batch in batches), strict=True)
    variants = {spec: variant for variant, spec in enumerate(dict.fromkeys(specs))}
    try:
        tree, plan = rows.plan(tuple(variants))
    except DisagreementError as error:
        firsts = {spec: specs.index(spec) for spec, variant in variants.items() if variant in error.passed}
        shown = table([(f"batch {first}", error.passed[variants[spec]]) for spec, first in firsts.items()])
        raise ValueError(f"The batches cannot be joined: {error.what}.\n{shown}") from error.__context__
    results = []
    for joined in plan:
        indices = (joined.sources.get(variants[spec]) for spec in specs)
        parts = [own[index] for own, index in zip(leaves, indices, strict=True) if index is not None]
        results.append(rows.concatenate(joined, parts))
    return structure.rebuild(tree, results, batches[0])


def part_of(length: int, rank: int, size: int) -> range:
    """The rank's contiguous part. The first ranks get one more, if the size does not divide the length."""
    each, extra = divmod(length, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _own_indices(length: int) -> range:
    return part_of(length, world.rank(), world.world_size())
