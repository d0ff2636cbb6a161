"""Once the ranks know that a tensor differs: by how much."""

import collections
import marshal
import math
from collections.abc import Mapping

import numpy as np
import torch

from rankwise.collectives import payloads
from rankwise.collectives.buffers import Block, as_bytes, dense
from rankwise.collectives.checksums import can_compute_in, pieces
from rankwise.collectives.objects import send_from
from rankwise.comm.call import Call


def measure(call: Call, digests: Mapping[int, str], own: Block | None) -> dict[int, str]:
    """For each rank in `digests`, how far its values are from those that most of them have. Every rank must call this.

    `own` is this rank's tensor, if it is among them. All have one shape. Ranks count within the call's group.
    """
    ((commonest, _),) = collections.Counter(digests.values()).most_common(1)
    reference = min(rank for rank, digest in digests.items() if digest == commonest)
    tensor = None if own is None else _as_tensor(own)
    arrived = send_from(call, reference, tensor.cpu() if tensor is not None and call.rank == reference else None)
    differs = digests.get(call.rank, commonest) != commonest
    distance = _distance(tensor, payloads.unpack(arrived)) if differs and arrived and tensor is not None else 0.0
    distances = call.agree(detail=distance).details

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


def by_variant(call: Call, words: Mapping[int, str]) -> dict[int, str]:
    """Words by rank, as a DisagreementError takes them. Every rank must call this."""
    return dict(enumerate(map(marshal.loads, call.agree(marshal.dumps(words.get(call.rank, ""), 2)).forms)))


def _as_tensor(block: Block) -> torch.Tensor:
    if isinstance(block, torch.Tensor):
        tensor = block.detach().as_subclass(torch.Tensor)
        return tensor if can_compute_in(tensor.dtype) else as_bytes(dense(tensor))
    return torch.from_numpy(block.astype(np.complex128 if block.dtype.kind == "c" else np.float64, order="C"))


def _distance(own: torch.Tensor, other: torch.Tensor) -> float:
    """NaN if only one of them has a NaN somewhere."""
    wide = torch.complex128 if own.is_complex() else torch.float64
    largest = torch.zeros((), dtype=torch.float64, device="cpu")
    for own_piece, other_piece in zip(pieces(own), pieces(other), strict=True):
        first, second = own_piece.cpu().to(wide), other_piece.to(wide)
        are_equal = (first == second) | (first.isnan() & second.isnan())
        largest = torch.maximum(largest, (first - second).abs().masked_fill(are_equal, 0).max())
    return largest.item()
