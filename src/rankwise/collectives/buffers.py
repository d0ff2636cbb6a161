"""Tensors and NumPy arrays as plain memory.

This goes through pointers, because `Tensor.numpy()` knows few dtypes and makes its tensor unresizable.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from rankwise.torch_internals.models import is_dtensor
from rankwise.world import joined_world

Array: TypeAlias = npt.NDArray[Any]
Block: TypeAlias = torch.Tensor | Array
"""Values that lie in order, with no gaps."""
Packed = TypeVar("Packed")

CPU = torch.device("cpu")
DTYPE_NAMES = {dtype: str(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

SMALLEST_MESSAGE = 32 << 10  # Below this, a message of its own costs more than a copy.
_BYTES_IN_A_PACK = 128 << 20
_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why a tensor is more than a block of values, and the call that would make it one."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "a nested tensor. Call .unbind()" if tensor.is_nested else "a sparse tensor. Call .to_dense()"
    if tensor.is_quantized:
        return "a quantized tensor. Call .dequantize()"
    if tensor.is_meta:
        return "on the meta device, and has no values. Load or initialise it first"
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return None
    if is_dtensor(tensor):
        return "a DTensor. Call .full_tensor() for the whole, or .to_local() for this rank's part"
    return f"a {type(tensor).__name__}. Pass a plain tensor"


def or_as_object(tensor: torch.Tensor) -> str:
    """To follow an obstacle. A DTensor belongs to its own rank's mesh."""
    return "" if is_dtensor(tensor) else ", or use all_gather_object"


def is_only_a_part(value: Any) -> bool:
    """Whether it is a DTensor of which this rank has a part or a summand, which is all that `.item()` would read."""
    if not is_dtensor(value):
        return False
    return any(not each.is_replicate() and value.device_mesh.size(dim) > 1 for dim, each in enumerate(value.placements))


def kind_of(block: Block) -> str:
    """Where it lives: "numpy", "cpu", "cuda" and so on."""
    return "numpy" if isinstance(block, np.ndarray) else "cpu" if block.is_cpu else block.device.type


def is_on_host(block: Block) -> bool:
    return isinstance(block, np.ndarray) or block.is_cpu


def dtype_of(block: Block) -> str:
    return block.dtype.str if isinstance(block, np.ndarray) else DTYPE_NAMES[block.dtype]


def is_plain(array: Array) -> bool:
    """Whether its bytes are its values, at a width that does not depend on them."""
    return array.dtype.kind in "biufcmM"


def own_device(kind: str) -> torch.device:
    """This rank's device of that kind, or the CPU if it has none."""
    world = joined_world()
    if world and world.device.type == kind:
        return world.device
    module = torch.get_device_module(kind)
    if kind == "cpu" or not module.is_available():
        return CPU
    return torch.device(kind, module.current_device() if hasattr(module, "current_device") else 0)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values as a block, outside autograd. It copies only if it has to."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def is_dense(tensor: torch.Tensor) -> bool:
    # Conjugates, negations and autograd's zeros are flags, with no memory that holds the values.
    is_a_flag = tensor.is_conj() or tensor.is_neg() or (tensor.is_cpu and not tensor.data_ptr())
    return not is_a_flag and tensor.is_contiguous()


def contiguous(block: Block) -> Block:
    return np.ascontiguousarray(block) if isinstance(block, np.ndarray) else dense(block)


def item_size(dtype: str) -> int:
    return DTYPES[dtype].itemsize if dtype in DTYPES else np.dtype(dtype).itemsize


def allocate(kind: str, dtype: str, shape: Sequence[int]) -> Block:
    return np.empty(shape, dtype) if kind == "numpy" else allocate_tensor(kind, dtype, shape)


def allocate_tensor(kind: str, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    tensor = torch.empty(size=shape, dtype=DTYPES[dtype], device=CPU if kind == "cpu" else own_device(kind))
    if _madvise and kind == "cpu" and tensor.nbytes >= 2 * _HUGE_PAGE:
        # Faulting fresh memory in 4 KB at a time costs more than the transfer that fills it.
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        _madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def read(block: Block) -> bytes:
    """The bytes of a small block on the host."""
    return block.tobytes() if isinstance(block, np.ndarray) else ctypes.string_at(block.data_ptr(), block.nbytes)


def from_bytes(data: bytes, dtype: str, shape: Sequence[int]) -> Block:
    """A small block on the host, with memory of its own."""
    if dtype not in DTYPES:
        return np.frombuffer(data, dtype).reshape(shape).copy()
    tensor = torch.empty(size=shape, dtype=DTYPES[dtype], device=CPU)
    if len(data) != tensor.nbytes:
        raise ValueError(f"{len(data)} bytes do not fill {tensor.nbytes}.")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def write(block: Block, offset: int, data: bytes | Block) -> None:
    """Copy `data` into a block on the host, `offset` bytes in."""
    source, nbytes = (data, len(data)) if isinstance(data, bytes) else (_address(data), data.nbytes)
    if offset + nbytes > block.nbytes:
        raise ValueError(f"{nbytes} bytes at offset {offset} do not fit in {block.nbytes}.")
    ctypes.memmove(_address(block) + offset, source, nbytes)


def as_tensor(block: Block) -> torch.Tensor:
    """A block on the host as gloo takes it: a tensor of any dtype over the same memory. It must not be empty."""
    if isinstance(block, torch.Tensor):
        return block
    # torch lacks some of NumPy's dtypes, and warns about a read-only array, though sending never writes.
    memory: Any = (ctypes.c_char * block.nbytes).from_address(_address(block))
    memory.owner = block
    return torch.frombuffer(memory, dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view, which any backend can move whatever the dtype."""
    # Not view(-1), which keeps the stride of an axis of length one.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def in_packs(blocks: Iterable[Packed], tensor_of: Callable[[Packed], torch.Tensor]) -> Iterator[list[Packed]]:
    """In order, as many from one device as fit in 128 MiB. A launch or a wait for each would cost more than a copy."""
    pack: list[Packed] = []
    room = 0
    for block in blocks:
        tensor = tensor_of(block)
        if pack and (tensor.nbytes > room or tensor.device != tensor_of(pack[0]).device):
            yield pack
            pack = []
        room = (room if pack else _BYTES_IN_A_PACK) - tensor.nbytes
        pack.append(block)
    if pack:
        yield pack


def joined_bytes(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their bytes end to end, in one launch if they are contiguous."""
    parts = [as_bytes(dense(each)) for each in tensors]
    return torch.cat(parts) if parts[1:] else parts[0]


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a block on the CPU, with no copy. The view keeps the tensor alive."""
    if not tensor.numel():
        return memoryview(b"")
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def split_bytes(data: torch.Tensor, like: Sequence[torch.Tensor]) -> list[memoryview]:
    """The reverse of `joined_bytes`, on the host, with no copy."""
    memory, ends = memory_of(data), accumulate((each.nbytes for each in like), initial=0)
    return [memory[start:stop] for start, stop in pairwise(ends)]


def _address(block: Block) -> int:
    return block.ctypes.data if isinstance(block, np.ndarray) else block.data_ptr()
