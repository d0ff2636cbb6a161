"""Any picklable value on its way: a pickle, and beside it the tensors and arrays that are worth no copy."""

import functools
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rankwise import keys
from rankwise.collectives import accelerator, buffers
from rankwise.collectives.buffers import Block
from rankwise.collectives.structure import Path, name_path
from rankwise.comm import algorithms
from rankwise.comm.communicator import Call
from rankwise.messages import summarize

Form = tuple[str, str, tuple[int, ...]]
"""The kind of device on which a block travels, its dtype and its shape."""
Label = tuple[bytes | tuple[int, bytes], list[Form]]
"""For the header: the pickle if it is small, else its length and digest; and each block's form."""


class Payload(NamedTuple):
    stream: bytes | buffers.Array
    """An array if it travels as a block."""
    blocks: list[Block]
    """One on a device is the program's own tensor, until `deliver` has made a block of it."""
    forms: list[Form]
    tensors: Sequence[torch.Tensor] = ()
    """All that the value holds. Their graphs and tangents stay behind."""
    digest: bytes = b""
    """Of a stream that travels as a block. It is from the header."""

    @property
    def label(self) -> Label:
        return self.stream if isinstance(self.stream, bytes) else (len(self.stream), self.digest), self.forms


def pack(call: Call, value: Any, *, shown_as: Any = None) -> Payload:
    """`shown_as` is the user's value, if `value` holds only parts of it."""
    try:
        stream, pickler = _dump(value)
    except Exception as error:
        path = culprit(value if shown_as is None else shown_as, _dump)
        raise TypeError(
            f"{name_path(path)} cannot be pickled ({summarize(error)}). Send plain data in its place."
        ) from error
    fits = len(stream) <= call.communicator.inline_limit or call.size == 1
    forms = [
        (accelerator.travels_as(call, buffers.kind_of(block)), buffers.dtype_of(block), tuple(block.shape))
        for block in pickler.blocks
    ]
    payload = Payload(stream, pickler.blocks, forms, pickler.tensors)
    return payload if fits else payload._replace(stream=np.frombuffer(stream, np.uint8), digest=keys.digest(stream))


def deliver(
    call: Call, own: Payload | None, labels: Sequence[Label | None], destination: int | None = None
) -> list[Payload | None]:
    """Every rank's payload: on every rank, or on `destination` alone."""
    rank, kinds = call.rank, [kind for label in labels if label for kind, _, _ in label[1]]
    accelerator.require_same_order_for(call, kinds)
    if own:
        own.blocks[:] = [each if buffers.is_on_host(each) else accelerator.stage(call, each) for each in own.blocks]  # type: ignore[arg-type]
    payloads = [
        own if sender == rank else _make_room(label) if label and destination in (None, rank) else None
        for sender, label in enumerate(labels)
    ]
    if all(label is None or _is_whole(label) for label in labels):
        return payloads
    blocks = [[part for part in (p.stream, *p.blocks) if not isinstance(part, bytes)] if p else [] for p in payloads]
    on_host = [[buffers.as_tensor(block) for block in owned if buffers.is_on_host(block)] for owned in blocks]
    on_device: Any = [[block for block in owned if not buffers.is_on_host(block)] for owned in blocks]

    def pieces(first: int, stop: int) -> list[torch.Tensor]:
        return [piece for owned in on_host[first:stop] for piece in owned]

    device_kind = next((kind for kind in kinds if kind not in ("cpu", "numpy") and call.size > 1), None)
    if destination is None:
        if device_kind:
            accelerator.spread(call, on_device)
        algorithms.spread(call.peers, pieces, on_host[rank])
    else:
        if device_kind:
            accelerator.collect(call, on_device, destination, device_kind)
        algorithms.collect(call.peers, pieces, destination)
    for payload in payloads:
        if payload and payload is not own and not isinstance(payload.stream, bytes):
            keys.verify_digest(payload.stream.data, payload.digest)
    return payloads


def deliver_from(call: Call, source: int, own: Payload | None, label: Label) -> Payload | None:
    """One rank's payload, on every rank. For a small one, the work does not grow with their number."""
    if _is_whole(label):
        return own or _make_room(label)
    return deliver(call, own, [label if rank == source else None for rank in range(call.size)])[source]


def _is_whole(label: Label) -> bool:
    """Whether the header holds all of the payload."""
    stream, forms = label
    return isinstance(stream, bytes) and not forms


def unpack(payload: Payload, *, is_own: bool = False) -> Any:
    """A rank's own payload is copied, so that no result shares memory with an input."""
    stream = payload.stream if isinstance(payload.stream, bytes) else payload.stream.data
    if not payload.blocks:
        return pickle.loads(stream)
    return _Unpickler(stream, [*map(_copy, payload.blocks)] if is_own else payload.blocks).load()


def culprit(value: Any, attempt: Callable[[Any], object], path: Path = ()) -> Path:
    """The path of the innermost part of `value` on which `attempt` raises."""
    children = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    )
    for key, child in children if len(path) < 20 else ():  # A value can contain itself.
        try:
            attempt(child)
        except Exception:
            return culprit(child, attempt, (*path, key))
    return path


def _dump(value: Any) -> tuple[bytes, "_Pickler"]:
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5)
    pickler.blocks, pickler.tensors = [], []
    pickler.dump(value)
    return file.getvalue(), pickler


def _make_room(label: Label) -> Payload:
    stream, forms = label
    room, digest = (stream, b"") if isinstance(stream, bytes) else (np.empty(stream[0], np.uint8), stream[1])
    return Payload(room, [buffers.allocate(*form) for form in forms], forms, digest=digest)


def _copy(block: Block) -> Block:
    if isinstance(block, np.ndarray) or not block.is_cpu:
        return block.copy() if isinstance(block, np.ndarray) else block.clone()
    copy = buffers.allocate("cpu", buffers.dtype_of(block), block.shape)
    buffers.write(copy, 0, block)
    return copy


class _Pickler(pickle.Pickler):
    blocks: list[Block]
    tensors: list[torch.Tensor]

    def reducer_override(self, value: Any) -> Any:
        """pickle does not ask about builtin types, so they keep its full speed."""
        kind: Any = type(value)
        if kind is np.ndarray and value.nbytes >= buffers.SMALLEST_MESSAGE and buffers.is_plain(value):
            self.blocks.append(np.ascontiguousarray(value))
            return _from_block, (len(self.blocks) - 1, "numpy", False)
        if kind is np.ndarray and not value.flags.writeable:  # Or only a small one would arrive read-only.
            return value.copy().__reduce_ex__(5)
        # Parameters and sparse tensors take themselves apart into plain tensors, which come back here.
        if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or buffers.obstacle(value):
            return NotImplemented
        if kind is not torch.Tensor or value.__dict__:
            return _as_subclass, (value.as_subclass(torch.Tensor), kind, value.__dict__)
        self.tensors.append(value)
        if value.is_cpu and value.nbytes < buffers.SMALLEST_MESSAGE:
            form = buffers.read(buffers.dense(value)), buffers.DTYPE_NAMES[value.dtype], tuple(value.shape)
            return _leaf_from_bytes if value.requires_grad else buffers.from_bytes, form
        self.blocks.append(buffers.dense(value) if value.is_cpu else value.detach())
        return _from_block, (len(self.blocks) - 1, buffers.kind_of(value), value.requires_grad)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes | memoryview, blocks: Sequence[Block]) -> None:
        super().__init__(io.BytesIO(stream))
        self._blocks = blocks

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self._blocks) if found is _from_block else found


def _from_block(blocks: Sequence[Any], index: int, kind: str, requires_grad: bool) -> Any:
    block = blocks[index] if kind in ("cpu", "numpy") else blocks[index].to(buffers.own_device(kind))
    return block.requires_grad_() if requires_grad else block


def _leaf_from_bytes(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    tensor: Any = buffers.from_bytes(data, dtype, shape)
    return tensor.requires_grad_()


def _as_subclass(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    result = tensor.detach().as_subclass(kind).requires_grad_(tensor.requires_grad)
    result.__dict__.update(attributes)
    return result
