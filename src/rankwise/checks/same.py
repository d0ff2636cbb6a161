"""Proving that the ranks hold the same value, and measuring by how much a tensor differs."""

import collections
import marshal
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from rankwise.checks.digests import can_compute_in, fingerprints, pieces
from rankwise.collectives import accelerator, payloads
from rankwise.collectives.buffers import Block, as_bytes, dense
from rankwise.collectives.dispatch import Group, run, uncompiled
from rankwise.collectives.objects import send_from
from rankwise.comm.communicator import Call
from rankwise.comm.headers import DisagreementError, short_hash


class Distance(NamedTuple):
    """Both numbers are NaN if only one of the tensors has a NaN somewhere."""

    largest: float
    relative: float
    """The norm of the difference, over the norm of the reference."""


@uncompiled
def assert_same(value: object, *, group: Group | None = None) -> None:
    """Check that all ranks have the same value. Every rank must call this.

    Only digests are sent, unless a tensor differs. The error then gives the largest difference.

    Args:
        value: Nested values. Tensors are compared bit for bit, a model by its layers and its `state_dict`, and
            another object by what pickle would store.
        group: A torch process group. The default is the whole job.

    Raises:
        MismatchError: On every rank, with the first path at which the values differ.
        TypeError: If a part of `value` cannot be compared.
        PeerError: If another rank has failed, has left, or does not come within the timeout.

    >>> assert_same({"config": vars(args), "model": model})
    """

    def compare(call: Call) -> None:
        blocks: dict[str, Block] = {}
        own = fingerprints(value, blocks)
        require_same_texts(call, own, "Give every rank the same, or broadcast one rank's.", blocks)

    accelerator.meet_first("assert_same", group)
    run("assert_same", group, compare)


def require_same_texts(
    call: Call, own: Mapping[str, str], advice: str, blocks: Mapping[str, Block] | None = None
) -> None:
    """Name the first path whose text differs between the ranks. If none does, it takes one small header.

    If that path is among `blocks`, the error gives the largest difference.
    """
    if len(call.agree(short_hash(sorted(own.items()))).forms) == 1:
        return
    replies = call.agree(marshal.dumps(dict(own), 2))
    versions = [*map(marshal.loads, replies.forms)]
    for path in (path for version in versions for path in version):
        passed = {variant: version.get(path, "missing") for variant, version in enumerate(versions)}
        if len(set(passed.values())) > 1:
            words = {rank: passed[variant] for rank, variant in enumerate(replies.variants)}
            if blocks is not None and _have_one_layout(call, blocks.get(path)):
                words = measure(call, words, blocks[path])
            raise DisagreementError(f"{path} differs", by_variant(call, words), advice)


def _have_one_layout(call: Call, own: Block | None) -> bool:
    """Whether all ranks have numbers of one dtype and shape. Every rank must call this."""
    has_numbers = isinstance(own, torch.Tensor) or (own is not None and own.dtype.kind in "biufc")
    layouts = call.agree(layout_of(own).encode() if own is not None and has_numbers else b"").forms
    return len(layouts) == 1 and bool(layouts[0])


def layout_of(block: Block) -> str:
    return f"{block.dtype} {list(block.shape)}"


def measure(call: Call, digests: Mapping[int, str], own: Block | None) -> dict[int, str]:
    """For each rank in `digests`, how far its values are from those that most of them have. Every rank must call this.

    `own` is this rank's tensor, if it is among them. All have one shape. Ranks count within the call's group.
    """
    reference = reference_among(digests)
    commonest = digests[reference]
    tensor = None if own is None else _as_tensor(own)
    arrived = send_from(call, reference, tensor.cpu() if tensor is not None and call.rank == reference else None)
    differs = digests.get(call.rank, commonest) != commonest
    found = distance(tensor, payloads.unpack(arrived)).largest if differs and arrived and tensor is not None else 0.0
    distances = call.agree(detail=found).details

    name = f"rank {call.communicator.members[reference]}"
    largest = max((each for each in distances if not math.isnan(each)), default=0.0)
    words = {}
    for rank, digest in digests.items():
        if digest == commonest:
            words[rank] = "the reference" if rank == reference else f"equal to {name}"
        elif math.isnan(distances[rank]):
            words[rank] = f"has NaN where {name} has none, or the reverse"
        elif distances[rank]:
            words[rank] = f"the largest difference from {name} is {largest:.3g}"
        else:
            words[rank] = f"differs from {name} in bits that a subtraction does not show, as with 0.0 and -0.0"
    return words


def reference_among(digests: Mapping[int, str]) -> int:
    """The first of the ranks that have the commonest digest."""
    ((commonest, _),) = collections.Counter(digests.values()).most_common(1)
    return min(rank for rank, digest in digests.items() if digest == commonest)


def distance(own: torch.Tensor, reference: torch.Tensor) -> Distance:
    wide = torch.complex128 if own.is_complex() else torch.float64
    largest, squares, scale = torch.zeros(3, dtype=torch.float64, device="cpu")
    for own_piece, other_piece in zip(pieces(_as_tensor(own)), pieces(_as_tensor(reference)), strict=True):
        first, second = own_piece.cpu().to(wide), other_piece.to(wide)
        gaps = (first - second).abs().masked_fill((first == second) | (first.isnan() & second.isnan()), 0)
        largest, squares = torch.maximum(largest, gaps.max()), squares + gaps.square().sum()
        scale = scale + second.abs().nan_to_num(0, 0).square().sum()
    return Distance(largest.item(), (squares / scale).sqrt().item() if squares else 0.0)


def by_variant(call: Call, words: Mapping[int, str]) -> dict[int, str]:
    """Words by rank, as a DisagreementError takes them. Every rank must call this."""
    return dict(enumerate(map(marshal.loads, call.agree(marshal.dumps(words.get(call.rank, ""), 2)).forms)))


def _as_tensor(block: Block) -> torch.Tensor:
    if isinstance(block, torch.Tensor):
        tensor = block.detach().as_subclass(torch.Tensor)
        return tensor if can_compute_in(tensor.dtype) else as_bytes(dense(tensor))
    return torch.from_numpy(block.astype(np.complex128 if block.dtype.kind == "c" else np.float64, order="C"))
