"""`load_into`: some entries of a checkpoint, or pretrained weights, into the program's own objects."""

import contextlib
import copy
import os
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from rankwise import world
from rankwise.arguments import path_to_read
from rankwise.checkpoints import dcp, in_place, sources, state_dicts
from rankwise.checkpoints.capture import Position
from rankwise.checkpoints.folders import DamagedError
from rankwise.checkpoints.manager import make_saves_left_by_break, note_warm_start
from rankwise.checkpoints.phases import Phases
from rankwise.checkpoints.reader import cut
from rankwise.checkpoints.restore import ONLY_THE_REST, Program, load_step
from rankwise.checkpoints.save import meet
from rankwise.checkpoints.single_file import read_file
from rankwise.checkpoints.state_dicts import Owner, plain_key
from rankwise.collectives import buffers
from rankwise.collectives.dispatch import run
from rankwise.errors import RankwiseError, lasting
from rankwise.process.output import counting_bytes
from rankwise.runtime import current
from rankwise.stacks import labelled
from rankwise.torch_internals.models import is_dtensor, offloaded_by_fsdp
from rankwise.torch_internals.state import loads_by_copying
from rankwise.wrappers import unwrap

_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay"}  # They tell torch's optimizers apart, in any version.


@labelled("checkpoint")
def load_into(state: Mapping[str, Any] | Module, path: str | os.PathLike[str]) -> None:
    """Load only the named entries, in place, and on each rank only its shard. Every rank must call this.

    Weights take the model's dtype. Those on the meta device get memory on this rank's device, and tied ones stay tied.
    The random states are left alone.

    Args:
        state: By name, as for `Checkpoints`. A module alone stands for `{"model": module}`.
        path: A step's folder, a directory of steps (its newest), or a file from `save_checkpoint` or `torch.save`. For
            one module also a safetensors file or a Hugging Face folder. All ranks must see it.

    Raises:
        FileNotFoundError: If there is nothing to load at `path`.
        RankwiseError: Before it changes anything, if the files are damaged or do not fit, or if a tensor on the meta
            device is in none of them.

    >>> load_into({"model": model}, "runs/a/step-00000500")
    """
    named = {"model": state} if isinstance(state, Module) else state
    owners, source = state_dicts.owners_in(named, {}), path_to_read(path).absolute()
    make_saves_left_by_break()
    checks_off, phases = run("load_into", None, meet), Phases("load_into", world.rank())
    current().saves.finish_writing()
    newest = phases.on_main(lambda: sources.steps_at(source)[1][:1], OSError)
    state_dicts.parameter_names(owners)  # It reshards.
    modules = [each for each in owners if isinstance(each.value, Module)]
    with contextlib.ExitStack() as undo:
        were_meta = phases.on_all(lambda: {each.path: _materialize(each, undo) for each in modules})
        program = Program(dict(named), {}, Position(), checks_off, takes_random=False, were_meta=were_meta)
        if not newest:
            _load_files(phases, source, owners, were_meta, checks_off)
        folder = source.resolve().parent if sources.is_step(source) else source
        while newest and (damage := newest[0].damage or load_step(phases, folder, newest[0], program)):
            # A job that still runs may have pruned it.
            earlier, newest = newest, phases.on_main(lambda: sources.steps_at(source)[1][:1], OSError)
            if newest in ([], earlier):
                raise DamagedError(f"{source} cannot be loaded: {damage}.")
        undo.pop_all()
    if "incomplete-state" not in checks_off:  # Or the files may lack what is trained, as they lack an adapter.
        note_warm_start([each.value for each in modules], source)


def _materialize(owner: Owner, undo: contextlib.ExitStack) -> set[str]:
    """Returns the keys that were on the meta device. `to_empty` would untie weights, and wipe the other tensors."""
    module = unwrap(owner.value)
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    on_meta = {plain_key(key) for key, each in tensors if each.is_meta}
    if not on_meta:
        return set()
    if unfilled := sorted(on_meta - state_dicts.state_dict_of(module, {}).keys()):
        raise lasting(
            RankwiseError(
                f"{owner.where()}.{unfilled[0]} is on the meta device, and no file fills it, as it is not "
                "in the state dict. Compute it on a real device first, or make the model inside "
                "accelerate.init_empty_weights(), which leaves buffers alone."
            )
        )
    offloaded = offloaded_by_fsdp(module)
    for tensor in {each for _, each in tensors if each.is_meta or (each.is_cpu and not isinstance(each, Parameter))}:
        if tensor.device != (device := buffers.CPU if id(tensor) in offloaded else world.device()):
            real = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
            real = Parameter(real, tensor.requires_grad) if isinstance(tensor, Parameter) else real
            vars(real).update(vars(tensor))
            torch.utils.swap_tensors(tensor, real)
            undo.callback(torch.utils.swap_tensors, tensor, real)
    return on_meta


def _load_files(
    phases: Phases,
    path: Path,
    owners: Collection[Owner],
    were_meta: Mapping[Any, Collection[str]],
    allowed: Collection[str],
) -> None:
    def prepare() -> tuple[list["_Weights"], list[tuple[Any, Any]]]:
        if files := sources.safetensors_at(path):
            if len(owners) != 1 or not were_meta:
                raise TypeError(f'{path} holds the weights of one module. Pass only that, as in {{"model": model}}.')
            saved = sources.map_safetensors(files)
        else:
            saved, _ = read_file(path, maps=True)
        modules = (each for each in owners if each.path in were_meta)
        weights = [
            _Weights(each, sources.weights_in(saved, str(each.path[0]), path), path, were_meta[each.path], allowed)
            for each in modules
        ]
        others = (each for each in owners if each.path not in were_meta)
        return weights, [(each.value, _whole_entry(each, saved, path)) for each in others]

    def apply() -> None:
        for each in weights:
            each.load()
        for value, saved in others:
            state_dicts.load_into(value, saved)

    before = phases.on_all(lambda: _version_of(path))
    weights, others = phases.on_all(prepare)
    versions = phases.on_all(lambda: {before, _version_of(path)})
    if len(phases.run(lambda call: call.combine(versions, set.union))) > 1:
        raise RankwiseError(f"{path} is not the same file on all ranks, or was replaced while they opened it.")
    phases.on_all(apply)


def _version_of(path: Path) -> int:
    """A job that still runs may replace its file, and each host may have a copy of its own."""
    if sources.safetensors_at(path) or not zipfile.is_zipfile(path):
        return 0
    with zipfile.ZipFile(path) as archive:
        return hash(tuple(each.CRC for each in archive.infolist()))


def _whole_entry(owner: Owner, state: Any, path: Path) -> Any:
    """Of anything but a module. A file does not record what a step does, so little can be checked."""
    own = owner.value if isinstance(owner.value, dict) else owner.value.state_dict()
    saved = copy.deepcopy(sources.entry_of(state, str(owner.path[0]), path))  # It must not depend on the mapped file.
    groups = owner.value.param_groups if isinstance(owner.value, Optimizer) else []
    held = [each for _, each in in_place.parts_of(own if isinstance(owner.value, dict) else groups)]
    if any(is_dtensor(each) or (isinstance(each, torch.Tensor) and not groups) for each in held):
        raise TypeError(
            f"{owner.where()} holds tensors that {path} cannot fill in place. Load it from a step of Checkpoints, or "
            "read the file with load_checkpoint."
        )
    theirs = saved.get("param_groups", ()) if isinstance(saved, dict) else ()
    is_alike = len(groups) == len(theirs) and all(
        len(one["params"]) == len(other["params"]) and _OPTIONS & one.keys() == _OPTIONS & other.keys()
        for one, other in zip(groups, theirs, strict=True)
    )
    if isinstance(own, dict) != isinstance(saved, dict) or (groups and not is_alike):
        raise lasting(
            RankwiseError(f"{path} does not fit this program: its {owner.where()} is of another kind or size.")
        )
    return saved


class _Weights:
    """Making it checks that a file's tensors fit a module. `load` then copies this rank's part of them."""

    def __init__(
        self, owner: Owner, saved: Mapping[str, Any], path: Path, were_meta: Collection[str], allowed: Collection[str]
    ) -> None:
        self._module, self._path, self._where = unwrap(owner.value), path, owner.where
        self._own = state_dicts.state_dict_of(owner.value, {})
        self._saved = saved = _with_prefix_of(self._module, self._own, saved)
        self._layouts: dict[object, Any] = {}
        tied: dict[object, list[str]] = {key: [key] for key in self._own}
        for key, parameter in self._module.named_parameters(remove_duplicate=False):
            tied.setdefault(parameter, []).extend(tied.pop(plain_key(key), ()))
        missing = []
        for keys in filter(None, tied.values()):
            found = [key for key in keys if key in saved]
            missing += [] if found else keys
            for key in found:
                self._require_fit(key, found[0])
        extra = [key for key in saved if key not in self._own and not _is_computed(self._module, key)]
        if unfilled := [key for key in missing if key in were_meta]:
            raise self._misfit(f"it lacks {self._name(unfilled)}. That is on the meta device, and has no values")
        if (missing or extra) and ("incomplete-state" not in allowed or not saved.keys() & self._own.keys()):
            what = f"it {'lacks' if missing else 'also has'} {self._name(missing or extra)}"
            raise self._misfit(what, *[ONLY_THE_REST] * ("incomplete-state" not in allowed))

    def load(self) -> None:
        keys = [key for key in self._own if key in self._saved]
        pairs = [pair for key in keys if isinstance(self._own[key], torch.Tensor) for pair in self._pairs(key)]
        with counting_bytes("loading", sum(source.nbytes for _, source in pairs)) as advance:
            for target, source in pairs:
                target.copy_(source)
                advance(source.nbytes)
        if not loads_by_copying(self._module):
            self._own.update((key, self._saved[key]) for key in keys if not isinstance(self._own[key], torch.Tensor))
            state_dicts.load_into(self._module, self._own)

    def _pairs(self, key: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """This rank's blocks, each with its values in the file."""
        chunks, saved = dcp.local_chunks(self._own[key], self._layouts), self._saved[key]
        return [(each.values, cut(saved, (0,) * saved.dim(), each)) for each in chunks]

    def _require_fit(self, key: str, tied_to: str) -> None:
        own, saved = self._own[key], self._saved[key]
        if not isinstance(own, torch.Tensor):
            return
        if not isinstance(saved, torch.Tensor):
            raise self._misfit(f"its {self._where(key)} is no tensor")
        if saved.shape != own.shape or not state_dicts.takes(own, saved.dtype, may_cast=True):
            layouts = f"{saved.dtype} {list(saved.shape)}, and not {own.dtype} {list(own.shape)}"
            raise self._misfit(f"its {self._where(key)} is {layouts}")
        pairs = zip(self._pairs(key), self._pairs(tied_to), strict=True) if key != tied_to else ()
        if not all(torch.equal(one, other) for (_, one), (_, other) in pairs):
            raise self._misfit(f"its {self._where(key)} and {self._where(tied_to)} differ, but the model ties them")

    def _name(self, keys: list[str]) -> str:
        return self._where(keys[0]) + (f", and {len(keys) - 1} more" if keys[1:] else "")

    def _misfit(self, what: str, *more: str) -> RankwiseError:
        return lasting(RankwiseError("\n".join([f"{self._path} does not fit this program: {what}.", *more])))


def _with_prefix_of(module: Module, own: Collection[str], saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A Hugging Face model may have a head where its file has none, or the reverse."""
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    is_own, is_saved = (any(key.startswith(prefix) for key in keys) for keys in (own, saved))
    if is_own and not is_saved:
        return {key if key in own else prefix + key: value for key, value in saved.items()}
    if is_saved and not is_own:
        return {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
    return saved


def _is_computed(module: Module, key: str) -> bool:
    """An older version of the model may have saved a buffer that this one makes itself."""
    patterns = (*(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()), r"rotary_emb\.inv_freq$")
    with contextlib.suppress(AttributeError):
        return any(re.search(each, key) for each in patterns) or module.get_buffer(key) is not None
    return False
