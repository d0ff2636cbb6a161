"""Which ranks should hold the same value of each parameter, and whether they do."""

import marshal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankwise import runtime, torch_internals
from rankwise.collectives import buffers, differences
from rankwise.collectives.checksums import checksums
from rankwise.comm.call import Call
from rankwise.comm.headers import DisagreementError, short_hash
from rankwise.errors import MismatchError

Holders = str | None
"""Stands for the ranks that should hold the same. None if this rank alone has these values."""
ModelKey = tuple[str, ...]
"""The same on all ranks that have the model. It begins with the name that messages show."""
Scope = tuple[ModelKey, str]
"""A model, and some of its holders."""

_EVERY_RANK = ""
_ADVICE = """The usual causes:
  - Calling model.module(...) or the unwrapped model in training, so that no gradient is averaged. Call the wrapper.
  - Clipping, a scheduler, an optimizer step or load_state_dict on some ranks only. Do it on every rank.
  - A model that rw.ddp has not wrapped, such as a copy or one for fully_shard, made after rw.seed(0), which gives each
    rank its own seed. Call rw.seed(0, per_rank=False) before it is made, and rw.seed(0) after it.
  - A parameter that was added or unfrozen after rw.ddp. Wrap the model again: rw.ddp(rw.unwrap(model)).
  - A layer that changes its weight in forward, as nn.Embedding(max_norm=...) does."""


class Weight(NamedTuple):
    name: str
    tensor: torch.Tensor
    """This rank's values."""
    holders: Holders
    is_synchronized: bool
    """Whether DDP or a DTensor's placement says who holds it. Otherwise that is a guess."""


class Reading(NamedTuple):
    """Of the weights that one set of ranks should have in common."""

    tensors: Mapping[str, torch.Tensor]
    texts: Mapping[str, tuple[str, str]]
    """By name: the dtype and shape, and the checksum."""
    is_known: bool
    """Whether this model's drift has been reported before."""


class Drift(NamedTuple):
    model: ModelKey
    error: MismatchError | None
    """None if it has been reported before."""


def weights_of(model: Module) -> list[Weight]:
    """Each parameter that has values, once."""
    found: dict[int, Weight] = {}
    walk = _Walk(model)
    for name, parameter, holders, is_synchronized in walk.parameters(model, "", walk.outermost):
        if torch_internals.is_dtensor(parameter):
            holders, is_synchronized = walk.holders_of(parameter), True
            tensor = parameter.detach().to_local()
        else:
            tensor = parameter
        if not torch.nn.parameter.is_lazy(tensor) and not buffers.obstacle(tensor):
            found.setdefault(id(parameter), Weight(name, tensor.detach(), holders, is_synchronized))
    return [*found.values()]


def read(model: ModelKey, weights: Sequence[Weight], *, is_known: bool = False) -> dict[Scope, Reading]:
    """The local part of a comparison. It waits for the device."""
    shared: dict[Scope, dict[str, torch.Tensor]] = {}
    for weight in weights:
        if weight.holders is not None:
            shared.setdefault((model, weight.holders), {})[weight.name] = weight.tensor
    return {scope: Reading(tensors, _describe(tensors), is_known) for scope, tensors in shared.items()}


def find_drift(call: Call, readings: Mapping[Scope, Reading], *, is_strict: bool) -> list[Drift]:
    """The models whose replicas differ, alike on all ranks. If there are none, it takes one small header.

    Ranks whose models have other names or shapes, as a pipeline's stages do, are compared only if `is_strict`.
    """
    own = {scope: (*_digests(reading.texts), reading.is_known) for scope, reading in readings.items()}
    by_rank = call.agree(detail=own).details
    known = {model for digests in by_rank for (model, _), (_, _, is_known) in digests.items() if is_known}
    alike: dict[tuple[Scope, str], dict[int, str]] = {}
    for rank, digests in enumerate(by_rank):
        for scope, (layout, values, _) in digests.items():
            alike.setdefault((scope, "" if is_strict else layout), {})[rank] = values

    drifts: dict[ModelKey, MismatchError | None] = {}
    for (scope, _), values in alike.items():
        model, _ = scope
        model_name, *_ = model
        if len(set(values.values())) > 1 and model not in drifts:
            reading = readings[scope] if call.rank in values else None
            drifts[model] = None if model in known else call.explain(_explain(call, model_name, reading))
    return [Drift(*each) for each in drifts.items()]


def name_holders(ranks: Sequence[int]) -> Holders:
    return None if len(ranks) == 1 else short_hash(sorted(ranks)).hex()


# Who holds what


class _Context(NamedTuple):
    """What the wrappers around a module say of its plain parameters."""

    holders: Holders
    is_synchronized: bool = False
    ignored: frozenset[int] = frozenset()
    """By id."""


class _Walk:
    def __init__(self, model: Module) -> None:
        self._wrappers = {id(wrapper.module): wrapper for wrapper in runtime.current().wrappers}
        self._shards = torch_internals.fsdp_shards(model)
        self._holders: dict[Any, Holders] = {}
        # The ranks outside a mesh may be other stages of a pipeline.
        meshes = (each.device_mesh for each in model.parameters() if torch_internals.is_dtensor(each))  # type: ignore[attr-defined]
        mesh = next(meshes, None)
        self.outermost = _Context(_EVERY_RANK if mesh is None else name_holders(mesh.mesh.flatten().tolist()))

    def parameters(self, module: Module, prefix: str, context: _Context) -> Iterator[tuple[str, Any, Holders, bool]]:
        context = self._inside(module, context)
        for name, parameter in module.named_parameters(recurse=False):
            is_own = id(parameter) in context.ignored or getattr(parameter, "tensor_model_parallel", False)  # Megatron
            shard = self._shards.get((id(module), name), parameter)
            yield prefix + name, shard, None if is_own else context.holders, context.is_synchronized
        is_wrapper = isinstance(module, DistributedDataParallel) or torch_internals.is_compiled(module)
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
        if torch_internals.is_fsdp(module):  # What it has not made a DTensor, it ignores, or has flattened.
            return _Context(None)
        wrapper = module if isinstance(module, DistributedDataParallel) else self._wrappers.get(id(module))
        ignored = context.ignored | {id(each) for each in torch_internals.ignored_by_ddp(wrapper or module).values()}
        if wrapper is None:
            return context._replace(ignored=ignored)
        if wrapper.process_group not in torch_internals.all_groups():  # It has been destroyed.
            return _Context(None)
        return _Context(name_holders(dist.get_process_group_ranks(wrapper.process_group)), True, ignored)


# Comparing


def _describe(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, str]]:
    """By name: the dtype and shape, and the checksum."""
    layouts = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors.values())
    return dict(zip(tensors, zip(layouts, checksums([*tensors.values()]), strict=True), strict=True))


def _digests(texts: Mapping[str, tuple[str, str]]) -> tuple[str, str]:
    """Of the layout alone, and with the values."""
    layouts = sorted((name, layout) for name, (layout, _) in texts.items())
    return short_hash(layouts).hex(), short_hash(sorted(texts.items())).hex()


def _explain(call: Call, model: str, own: Reading | None) -> DisagreementError:
    replies = call.agree(marshal.dumps(own and dict(own.texts), 2))
    versions = [*map(marshal.loads, replies.forms)]
    by_rank = {rank: versions[variant] for rank, variant in enumerate(replies.variants) if versions[variant]}
    distinct = [version for version in versions if version]
    names = dict.fromkeys(name for version in distinct for name in version)
    name, *others = (name for name in names if len({version.get(name) for version in distinct}) > 1)
    what = f"the replicas of {model}.{name} differ" + (f", as do those of {len(others)} more" if others else "")

    layouts, digests = {}, {}
    for rank, version in by_rank.items():
        layouts[rank], digests[rank] = version.get(name, ("missing", ""))
    if len(set(layouts.values())) > 1:
        return DisagreementError(what, differences.by_variant(call, layouts), "Build the same model on every rank.")
    words = differences.measure(call, digests, own.tensors[name] if own else None)
    return DisagreementError(what, differences.by_variant(call, words), _ADVICE)
