"""Reading large tensors where they are, a piece at a time: their checksums, and whether they are finite."""

import hashlib
import io
import re
from collections.abc import Iterator, Sequence

import torch

from rankwise.collectives import buffers

_BYTES_IN_A_PIECE = 16 << 20
_ROWS_AT_ONCE = 256  # They are read twice, and the second time from the cache.
_WORDS_IN_A_ROW = 1023  # Odd, or a change to the top bit of every word would cancel out.
_BYTES_FETCHED_AT_ONCE = 64 << 10


def checksums(tensors: Sequence[torch.Tensor]) -> list[str]:
    """A short text for each tensor, which depends on its bits, and not on its strides or its device.

    The device sums the rows and the columns of the bits, and the host hashes those sums. One changed bit always changes
    a sum. So do two swapped values, as they are in one word, in two rows, or in two columns.
    """
    hashes = [hashlib.sha256() for _ in tensors]
    for owners, parts in _in_batches(tensors):
        fetched = io.BytesIO(buffers.read(torch.cat(parts).cpu()))
        for index, nbytes in owners:
            hashes[index].update(fetched.read(nbytes))
    return [each.hexdigest()[:16] for each in hashes]


def non_finite(tensors: Sequence[torch.Tensor]) -> dict[int, str]:
    """By index, "NaN" or "inf" for each tensor that holds one. The host waits once for each device."""
    by_device: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        by_device.setdefault(tensor.device, []).extend((index, extreme) for extreme in _extremes(tensor))
    found: dict[int, str] = {}
    for extremes in filter(None, by_device.values()):
        indices, values = zip(*extremes, strict=True)
        # Under autocast, `stack` refuses float16 beside bfloat16.
        stacked = torch.stack([value.float() if value.itemsize == 2 else value for value in values])
        for index, value in zip(indices, stacked.tolist(), strict=True):
            if value != value:
                found[index] = "NaN"
            elif value - value != 0:
                found.setdefault(index, "inf")
    return dict(sorted(found.items()))


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most 16 MiB, in row-major order, so that a copy of one needs little room. None is empty."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.nbytes <= _BYTES_IN_A_PIECE:
        yield from [tensor] if tensor.numel() else ()
        return
    dim = next(dim for dim, length in enumerate(tensor.shape) if length > 1)
    for part in tensor.split(max(1, tensor.shape[dim] * _BYTES_IN_A_PIECE // tensor.nbytes), dim):
        yield from pieces(part)


def can_compute_in(dtype: torch.dtype) -> bool:
    """Packed dtypes, such as float4, can only be stored."""
    return bool(re.fullmatch(r"torch\.(bool|float8_\w+|(u?int|b?float|complex)(8|16|32|64|128))", str(dtype)))


def _in_batches(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[list[tuple[int, int]], list[torch.Tensor]]]:
    """The sums, in batches that are each on one device. With them, which tensor each run of their bytes belongs to."""
    owners: list[tuple[int, int]] = []
    parts: list[torch.Tensor] = []
    total = 0
    for index, tensor in enumerate(tensors):
        for piece in pieces(tensor):
            if parts and (total > _BYTES_FETCHED_AT_ONCE or parts[0].device != piece.device):
                yield owners, parts
                owners, parts, total = [], [], 0
            sums = _sums(piece)
            owners.append((index, nbytes := sum(each.nbytes for each in sums)))
            parts += sums
            total += nbytes
    if parts:
        yield owners, parts


def _sums(piece: torch.Tensor) -> list[torch.Tensor]:
    """As words. What does not fill a row stays as it is."""
    block = buffers.dense(piece)
    if block.nbytes % 8 or block.storage_offset() * block.itemsize % 8:
        data = buffers.as_bytes(block)
        block = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = block.as_strided((block.numel(),), (1,)).view(torch.int64)
    rows, rest = divmod(words.numel(), _WORDS_IN_A_ROW)
    sums = [words[-rest:].clone()] if rest else []  # A view would keep a copied piece alive.
    for first in range(0, rows, _ROWS_AT_ONCE):
        shape, offset = (min(_ROWS_AT_ONCE, rows - first), _WORDS_IN_A_ROW), first * _WORDS_IN_A_ROW
        matrix = words.as_strided(shape, (_WORDS_IN_A_ROW, 1), words.storage_offset() + offset)
        sums += matrix.sum(1), matrix.sum(0)
    return sums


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
