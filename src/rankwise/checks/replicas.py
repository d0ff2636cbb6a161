"""Which ranks should hold the same values of a tensor, and whether they do."""

import collections
import contextlib
import marshal
import math
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankwise.allowed import way_out
from rankwise.checks import same
from rankwise.checks.digests import checksum, checksums
from rankwise.collectives import accelerator, buffers, payloads
from rankwise.collectives.dispatch import run, uncompiled
from rankwise.collectives.objects import send_from
from rankwise.comm.communicator import Call
from rankwise.comm.headers import DisagreementError, short_hash
from rankwise.errors import MismatchError
from rankwise.torch_internals.groups import all_groups
from rankwise.torch_internals.models import fsdp_shards, ignored_by_ddp, is_compiled, is_dtensor, is_fsdp
from rankwise.torch_internals.state import local_part
from rankwise.wrappers import group_of, unwrap

Holders = str | None
"""A name for the ranks that should hold the same. None if this rank alone has these values."""
ModelKey = tuple[str, ...]
"""The same on all ranks that have the model. It begins with the name that messages show."""
Scope = tuple[str, ...]
"""The ranks that pass the same scope should have the same blocks in it."""
Blocks = Mapping[Scope, Mapping[str, torch.Tensor]]
"""This rank's part of each tensor, by the name that a message shows."""

ROUNDING = 1e-3
"""On GPUs, the copies of a layer that tensor parallelism does not split differ in their last bits."""
WAY_OUT = way_out("different-replicas", "they differ on purpose")
_EVERY_RANK = ""
ADVICE = """The usual causes:
  - Calling model.module(...) or the unwrapped model in training, so that no gradient is averaged. Call the wrapper.
  - Clipping, a scheduler, an optimizer step or load_state_dict on some ranks only. Do it on every rank.
  - A model that rw.ddp has not wrapped, such as a copy or one for fully_shard, made with a seed for each rank, or
    with none. Call rw.init(seed=0), and make the model before the first batch.
  - A parameter that was added or unfrozen after rw.ddp. Wrap the model again: rw.ddp(rw.unwrap(model)).
  - A layer that changes its weight in forward, as nn.Embedding(max_norm=...) does."""

_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, ModelKey] = weakref.WeakKeyDictionary()
_wrappers_by_group: collections.Counter[str] = collections.Counter()


class Comparison(NamedTuple):
    """It is the same on all ranks."""

    holders: Mapping[Scope, Sequence[int]]
    is_exact: bool
    error: MismatchError | None
    """It names the first block that differs by more than the tolerance."""


@uncompiled
def check_replicas(model: Module) -> None:
    """Raise if ranks that should hold the same parameters do not. Every rank of the model's group must call this.

    It compares every bit. It knows DDP's group and ignored parameters, and a DTensor's placements. Buffers are left
    out. It waits for the GPU.

    Args:
        model: Any module: plain, DDP, compiled or FSDP2.

    Raises:
        MismatchError: On every rank, with the parameter, the ranks and the largest difference. The job stays usable.
    """

    def check(call: Call) -> MismatchError | None:
        unwrap(model)  # It refuses what is no module.
        return compare(call, _blocks_of(("model",), model) if call.size > 1 else {}, tolerance=0, is_strict=True).error

    accelerator.meet_first("check_replicas", group_of(model))
    if error := run("check_replicas", group_of(model), check):
        raise error


def find_drift(call: Call, models: Mapping[ModelKey, Module]) -> MismatchError | None:
    """The check that runs by itself. Every rank must call this, though they may have different models."""
    blocks: dict[Scope, Mapping[str, torch.Tensor]] = {}
    for key, model in models.items() if call.size > 1 else ():
        with contextlib.suppress(Exception):  # A model that cannot be read must not stop a save.
            blocks |= _blocks_of(key, model)
    return compare(call, blocks, tolerance=ROUNDING).error


def register(wrapper: DistributedDataParallel, name: str) -> None:
    """The ranks of a group wrap their models in one order, so a model's number is the same on all of them."""
    group = name_holders(dist.get_process_group_ranks(wrapper.process_group)) or "alone"
    _wrappers_by_group[group] += 1
    _wrappers[wrapper] = name, group, str(_wrappers_by_group[group])


def forget_wrappers() -> None:
    """Their groups end with the job, so they say nothing of the next one."""
    _wrappers.clear()
    _wrappers_by_group.clear()


def wrapped_models() -> dict[ModelKey, Module]:
    """The models from `ddp` that are still in use."""
    return {key: wrapper for wrapper, key in _wrappers.items()}


def name_holders(ranks: Sequence[int]) -> Holders:
    return None if len(ranks) == 1 else short_hash(sorted(ranks)).hex()


# Comparing


def compare(
    call: Call, blocks: Blocks, *, tolerance: float, is_strict: bool = False, advice: str = ADVICE
) -> Comparison:
    """If all blocks are equal, it takes one small header. It waits for the device.

    `tolerance` is a part of a block's norm. Ranks that have other names or shapes in a scope, as a pipeline's stages
    do, are compared only if `is_strict`.
    """
    own_digests = {scope: _digests(tensors) for scope, tensors in blocks.items()}
    holders: dict[Scope, list[int]] = {}
    alike: dict[tuple[Scope, bytes], dict[int, str]] = {}
    for rank, digests in enumerate(call.agree(detail=own_digests).details):
        for scope, (layout, values) in digests.items():
            holders.setdefault(scope, []).append(rank)
            alike.setdefault((scope, b"" if is_strict else layout), {})[rank] = values

    differing = [(scope, values) for (scope, _), values in alike.items() if len(set(values.values())) > 1]
    for scope, values in differing if tolerance < math.inf else ():
        own = blocks[scope] if call.rank in values else {}
        own_texts = (
            dict(zip(own, zip(map(same.layout_of, own.values()), checksums([*own.values()]), strict=True), strict=True))
            or None
        )
        reference = same.reference_among(values)
        names = _differing_names(call, reference, own_texts)
        if name := _first_beyond(call, reference, names, own, tolerance) if tolerance else next(iter(names), None):
            others = f", as do those of {len(names) - 1} more" if len(names) > 1 else ""
            passed, is_layout = _describe(call, own_texts and own_texts.get(name, ("missing", "")), own.get(name))
            fix = "Build the same model on every rank." if is_layout else advice
            disagreement = DisagreementError(f"the replicas of {name} differ{others}", passed, fix)
            return Comparison(holders, False, call.explain(disagreement))
    return Comparison(holders, not differing, None)


def _digests(tensors: Mapping[str, torch.Tensor]) -> tuple[bytes, str]:
    """One of the layout alone, and one with the values."""
    names = sorted(tensors)
    layout = short_hash([(name, same.layout_of(tensors[name])) for name in names])
    return layout, layout.hex() + checksum([tensors[name] for name in names])


def _differing_names(call: Call, reference: int, own: Mapping[str, tuple[str, str]] | None) -> list[str]:
    theirs = _value_of(call, reference, own)
    found = {name for name in {*own, *theirs} if own.get(name) != theirs.get(name)} if own else set()
    found = call.combine(found, operator.or_)
    return [*filter(found.__contains__, theirs), *sorted(found.difference(theirs))]


def _first_beyond(
    call: Call, reference: int, names: Sequence[str], own: Mapping[str, torch.Tensor], tolerance: float
) -> str | None:
    """The reference rank sends its blocks, a few at a time, until one differs by more than rounding."""
    while names:
        pack = next(buffers.in_packs(names, own.__getitem__)) if call.rank == reference else []
        batch = _value_of(call, reference, {name: own[name].cpu() for name in pack})
        is_compared = bool(own) and call.rank != reference
        beyond = (
            at for at, name in enumerate(batch) if is_compared and not _is_close(own[name], batch[name], tolerance)
        )
        if (first := call.combine(next(beyond, len(batch)), min)) < len(batch):
            return names[first]
        names = names[len(batch) :]
    return None


def _is_close(own: torch.Tensor, reference: torch.Tensor, tolerance: float) -> bool:
    is_rounded = own.is_floating_point() or own.is_complex()
    return same.distance(own, reference).relative <= (tolerance if is_rounded else 0)


def _describe(call: Call, text: Any, own: torch.Tensor | None) -> tuple[dict[int, str], bool]:
    """What each variant has of one block, and whether even its dtype or shape differs."""
    replies = call.agree(marshal.dumps(text, 2))
    texts = {rank: marshal.loads(replies.forms[variant]) for rank, variant in enumerate(replies.variants)}
    layouts, digests = ({rank: each[part] for rank, each in texts.items() if each} for part in (0, 1))
    is_layout = len(set(layouts.values())) > 1
    return same.by_variant(call, layouts if is_layout else same.measure(call, digests, own)), is_layout


def _value_of(call: Call, source: int, value: Any) -> Any:
    arrived = send_from(call, source, value)
    return value if arrived is None else payloads.unpack(arrived)


# Who holds what


def _blocks_of(key: ModelKey, model: Module) -> Blocks:
    """Each parameter that has values and replicas, once."""
    blocks: dict[Scope, dict[str, torch.Tensor]] = {}
    walk, seen = _Walk(model), set()
    for name, parameter, holders in walk.parameters(model, "", walk.outermost):
        tensor = parameter
        if is_dtensor(parameter):
            holders, tensor = walk.holders_of(parameter), local_part(parameter)
        has_values = not torch.nn.parameter.is_lazy(tensor) and not buffers.obstacle(tensor)
        if holders is not None and has_values and id(parameter) not in seen:
            seen.add(id(parameter))
            blocks.setdefault((*key, holders), {})[f"{key[0]}.{name}"] = tensor.detach()
    return blocks


class _Context(NamedTuple):
    """What the wrappers around a module say of its plain parameters."""

    holders: Holders
    ignored: frozenset[int] = frozenset()
    """The ids of the parameters that DDP ignores."""


class _Walk:
    def __init__(self, model: Module) -> None:
        self._wrappers = {id(wrapper.module): wrapper for wrapper in _wrappers}
        self._shards = fsdp_shards(model)
        self._holders: dict[Any, Holders] = {}
        # The ranks outside a mesh may be other stages of a pipeline.
        meshes = (each.device_mesh for each in model.parameters() if is_dtensor(each))  # type: ignore[attr-defined]
        mesh = next(meshes, None)
        self.outermost = _Context(_EVERY_RANK if mesh is None else name_holders(mesh.mesh.flatten().tolist()))

    def parameters(self, module: Module, prefix: str, context: _Context) -> Iterator[tuple[str, Any, Holders]]:
        context = self._inside(module, context)
        for name, parameter in module.named_parameters(recurse=False):
            is_own = id(parameter) in context.ignored or getattr(parameter, "tensor_model_parallel", False)  # Megatron
            shard = self._shards.get((id(module), name), parameter)
            yield prefix + name, shard, None if is_own else context.holders
        is_wrapper = isinstance(module, DistributedDataParallel) or is_compiled(module)
        for name, child in module.named_children():
            yield from self.parameters(child, prefix if is_wrapper else f"{prefix}{name}.", context)

    def holders_of(self, tensor: Any) -> Holders:
        """The ranks that share this rank's place in the mesh, but for the dimensions along which it is replicated."""
        mesh, key = tensor.device_mesh, (id(tensor.device_mesh), tensor.placements)
        if key not in self._holders:
            place = mesh.get_coordinate()
            steps = zip(tensor.placements, place or (), strict=False)
            line = tuple(slice(None) if placement.is_replicate() else index for placement, index in steps)
            self._holders[key] = name_holders(mesh.mesh[line].flatten().tolist()) if place else None
        return self._holders[key]

    def _inside(self, module: Module, context: _Context) -> _Context:
        if is_fsdp(module):  # What it has not made a DTensor, it ignores, or has flattened.
            return _Context(None)
        wrapper = module if isinstance(module, DistributedDataParallel) else self._wrappers.get(id(module))
        ignored = context.ignored | {id(each) for each in ignored_by_ddp(wrapper or module).values()}
        if wrapper is None:
            return context._replace(ignored=ignored)
        if wrapper.process_group not in all_groups():  # It has been destroyed.
            return _Context(None)
        return _Context(name_holders(dist.get_process_group_ranks(wrapper.process_group)), ignored)
