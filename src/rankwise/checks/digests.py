"""Short texts that are equal in two processes exactly if the values are.

A pickle will not do: its bytes depend on the order of keys, on hash seeds and on which objects are shared.
"""

import collections
import copyreg
import enum
import operator
import re
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from rankwise.collectives import buffers, structure
from rankwise.collectives.structure import Field, Path, name_path
from rankwise.messages import summarize

_BY_REPR = (str, bytes, bytearray, int, float, complex, types.NoneType, range, PurePath, torch.dtype)
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
BYTES_IN_A_PIECE = 16 << 20
_WORDS_IN_A_ROW = 1023  # Odd, or a change to the top bit of every word would cancel out.


def checksum(tensors: Sequence[torch.Tensor]) -> str:
    """One text for all the tensors. On a device it takes three launches for each 128 MiB, and one wait.

    A device adds up the rows and the columns of the bits. One changed bit always changes a sum. So do two swapped
    values, as they are in one word, in two rows, or in two columns.

    Equal tensors on different kinds of devices may get different texts. `checksums` tells those apart.
    """
    on_devices = (piece for each in tensors if not each.is_cpu for piece in pieces(each))
    sums: dict[torch.device, list[torch.Tensor]] = {}
    zeros: dict[torch.device, torch.Tensor] = {}
    for pack in buffers.in_packs(on_devices, lambda each: each):
        device, row = pack[0].device, 8 * _WORDS_IN_A_ROW
        if device not in zeros:
            zeros[device] = torch.zeros(row, dtype=torch.uint8, device=device)
        filling = zeros[device][: -sum(each.nbytes for each in pack) % row]
        matrix = buffers.joined_bytes([*pack, filling]).view(torch.int64).view(-1, _WORDS_IN_A_ROW)
        sums.setdefault(device, []).extend([matrix.sum(1), matrix.sum(0)])
        del matrix  # Or two packs would be on the device at once.
    digest = xxhash.xxh3_128()
    for piece in (piece for each in tensors if each.is_cpu for piece in pieces(each)):
        digest.update(buffers.memory_of(buffers.dense(piece)))
    for parts in sums.values():
        digest.update(buffers.read(torch.cat(parts).cpu()))
    return digest.hexdigest()


def checksums(tensors: Sequence[torch.Tensor]) -> list[str]:
    """The XXH3-128 of each tensor's values in row-major order. What is on a device is fetched, in packs."""
    hashes = [xxhash.xxh3_128() for _ in tensors]
    for pack in buffers.in_packs(
        ((at, piece) for at, each in enumerate(tensors) for piece in pieces(each)), operator.itemgetter(1)
    ):
        blocks = [piece for _, piece in pack]
        on_cpu = (buffers.memory_of(buffers.dense(each)) for each in blocks)
        views = on_cpu if blocks[0].is_cpu else buffers.split_bytes(buffers.joined_bytes(blocks).cpu(), blocks)
        for (at, _), view in zip(pack, views, strict=True):
            hashes[at].update(view)
    return [each.hexdigest() for each in hashes]


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most 16 MiB, in row-major order, so that a copy of one needs little room. None is empty."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.nbytes <= BYTES_IN_A_PIECE:
        yield from [tensor] if tensor.numel() else ()
        return
    dim = next(dim for dim, length in enumerate(tensor.shape) if length > 1)
    for part in tensor.split(max(1, tensor.shape[dim] * BYTES_IN_A_PIECE // tensor.nbytes), dim):
        yield from pieces(part)


def can_compute_in(dtype: torch.dtype) -> bool:
    """Packed dtypes, such as float4, can only be stored."""
    return bool(re.fullmatch(r"torch\.(bool|float8_\w+|(u?int|b?float|complex)(8|16|32|64|128))", str(dtype)))


def fingerprints(value: object, blocks: dict[str, buffers.Block] | None = None) -> dict[str, str]:
    """By path, outermost first. The tensors and arrays are also put into `blocks`."""
    found: dict[str, str] = {}
    repeats: collections.Counter[str] = collections.Counter()
    for path, text, part in _walk(value, (), ()):
        name = name_path(path)
        repeats[name] += 1  # Keys can look alike: an optimizer's are its parameters.
        if repeats[name] > 1:
            name += f" (number {repeats[name]})"
        found[name] = text
        if blocks is not None and isinstance(part, torch.Tensor | np.ndarray | np.generic):
            blocks[name] = part if isinstance(part, torch.Tensor) else np.asarray(part)
    return found


def _walk(value: Any, path: Path, owners: tuple[int, ...]) -> Iterator[tuple[Path, str, Any]]:
    if id(value) in owners:
        yield path, f"a reference to level {owners.index(id(value))}", None
        return
    text, parts = _take_apart(value, path)
    yield path, text, value
    for key, part in parts.items():
        structure.require_shallow(path)
        yield from _walk(part, (*path, key), (*owners, id(value)))


def _take_apart(value: Any, path: Path) -> tuple[str, Mapping[Any, Any]]:
    if isinstance(value, np.generic):
        value = np.asarray(value) if isinstance(item := value.item(), np.generic) else item
    if isinstance(value, enum.Enum):
        return f"{_name(type(value))}.{value.name}", {Field("value"): value.value}
    if isinstance(value, _BY_REPR):
        text = repr(value)
        return text if len(text) <= 60 else f"{text[:40]}... {_digest(text.encode(errors='replace'))}", {}
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:  # Its name does not say which it is.
        return f"{_name(value)} of line {value.__code__.co_firstlineno}", _parts_of_function(value)
    if isinstance(value, types.CodeType):
        return f"code {_digest(value.co_code)}", {Field("constants"): value.co_consts, Field("names"): value.co_names}
    if isinstance(value, _BY_NAME):
        return _name(value), {}
    if isinstance(value, torch.Tensor):
        return _tensor(value, path), {}
    if isinstance(value, np.ndarray):
        return _array(value)
    if isinstance(value, torch.nn.Module):
        layers = {Field(name): _layer(layer) for name, layer in value.named_modules(remove_duplicate=False) if name}
        return _layer(value), layers | value.state_dict()
    if isinstance(value, Mapping):
        return "a dict", value
    if isinstance(value, list | tuple):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}", dict(enumerate(value))
    if isinstance(value, Set):
        items = sorted(repr(sorted(fingerprints(item).items())) for item in value)
        return f"a set of {len(value)} {_digest(repr(items).encode())}", {}
    return _name(type(value)), _state(value, path)


def _name(value: Any) -> str:
    """With its module. A spawned process knows the main script by another name."""
    name, module = getattr(value, "__qualname__", value.__name__), getattr(value, "__module__", None)
    return str(name) if module in (None, "builtins", "__main__", "__mp_main__") else f"{module}.{name}"


def _parts_of_function(function: types.FunctionType) -> dict[Field, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    parts = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__", "__code__")}
    return {Field(name): part for name, part in ({name: cell.cell_contents for name, cell in cells} | parts).items()}


def _layer(module: torch.nn.Module) -> str:
    """torch's layers show their options. Another's text may name its rank or its device."""
    options = module.extra_repr() if type(module).__module__.startswith("torch.nn.") else ""
    return f"{_name(type(module))}({re.sub(r' at 0x[0-9a-f]+', '', options)})"


def _array(array: buffers.Array) -> tuple[str, Mapping[Any, Any]]:
    """Only the bytes that hold values count. Those between a record's fields, or after a long double, are arbitrary."""
    if array.dtype.names:
        return f"records {list(array.shape)}", {name: array[name] for name in array.dtype.names}
    if array.dtype.hasobject:
        return f"objects {list(array.shape)}", dict(enumerate(array.flat))
    data = array.tobytes()
    if array.dtype.char in "gG" and np.finfo(np.longdouble).nmant == 63:  # x86's has ten bytes.
        data = np.frombuffer(data, np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, :10].tobytes()
    return f"{array.dtype} {list(array.shape)} {_digest(data)}", {}


def _tensor(tensor: torch.Tensor, path: Path) -> str:
    if obstacle := buffers.obstacle(tensor):
        raise TypeError(f"{name_path(path)} is {obstacle}.")
    return f"{tensor.dtype} {list(tensor.shape)} {_digest(buffers.memory_of(buffers.dense(tensor.detach().cpu())))}"


def _state(value: Any, path: Path) -> dict[Field, Any]:
    """What pickle would store of any other object."""
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception as error:
        raise TypeError(f"{name_path(path)} cannot be compared ({summarize(error)}). Leave it out.") from error
    if isinstance(recipe, str):
        return {Field("name"): recipe}
    _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    parts = dict(state) if isinstance(state, dict) else {"<state>": state}
    parts |= {"<arguments>": arguments, "<items>": list(items or ()), "<pairs>": dict(pairs or ())}
    return {Field(name): part for name, part in parts.items()}


def _digest(data: bytes | memoryview) -> str:
    return f"(digest {xxhash.xxh3_64_hexdigest(data)})"
