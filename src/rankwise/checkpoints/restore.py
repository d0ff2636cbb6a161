"""One restore: choose the newest step that verifies, check that it fits the program, and only then load it."""

import contextlib
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from rankwise import seeds, world
from rankwise.allowed import way_out
from rankwise.checkpoints import dcp, folders, frozen, hidden, in_place, state_dicts, trees
from rankwise.checkpoints.capture import Position, own_buffer_key, part_name, stored_path
from rankwise.checkpoints.directory import Directory
from rankwise.checkpoints.folders import DamagedError, StepFolder
from rankwise.checkpoints.phases import Phases
from rankwise.checkpoints.plain import empty, read_index, read_trees
from rankwise.checkpoints.reader import Reader
from rankwise.checkpoints.state_dicts import Owner
from rankwise.checkpoints.trees import TENSOR_KINDS, Node, key_of
from rankwise.checks import settings
from rankwise.collectives import buffers
from rankwise.collectives.structure import Path, name_path
from rankwise.data.streams import POSITION, StreamShard
from rankwise.errors import PeerError, RankwiseError, RankwiseWarning, lasting
from rankwise.messages import MOST_ROWS, notify
from rankwise.torch_internals.models import is_dtensor
from rankwise.torch_internals.state import loads_by_copying
from rankwise.training import models
from rankwise.wrappers import unwrap

ONLY_THE_REST = way_out("incomplete-state", "the rest is to be loaded, as for a new head")


class Program(NamedTuple):
    """What a step is loaded into."""

    state: MutableMapping[str, Any]
    per_rank: MutableMapping[str, Any]
    position: Position
    allowed: Collection[str]
    takes_random: bool
    """Whether its random state is restored too."""
    were_meta: Mapping[Path, Collection[str]] | None = None
    """Only for `load_into`, which takes some entries, in its own dtypes: by module, the keys with no values yet."""


class Outcome(NamedTuple):
    """It is the same on all ranks."""

    step: int | None
    """The one that has been loaded."""
    skipped: Mapping[int, str]
    """The newer steps, each with what is wrong with it."""


def restore(phases: Phases, directory: Directory, asked: int | None, program: Program) -> Outcome:
    """If a writer prunes the chosen step meanwhile, it quietly begins again."""
    while True:
        candidates, step = phases.on_main(lambda: directory.candidates(asked))
        if step is not None and not candidates:
            raise FileNotFoundError(
                f"{directory.path} has no checkpoint of step {step}. To go back to a step that a rollback has left, "
                "pass its set-aside folder as the directory."
            )
        skipped: dict[int, str] = {}
        for folder in candidates:
            try:
                damage = folder.damage or load_step(phases, directory.path, folder, program)
            except Exception as error:  # If one rank has raised, all have.
                if (isinstance(error, PeerError) and not error.recoverable) or not _is_gone(phases, directory, folder):
                    raise
                break
            if damage is None:
                return Outcome(folder.step, skipped)
            if _is_gone(phases, directory, folder):
                break
            skipped.setdefault(folder.step, damage)
        else:
            return Outcome(None, skipped)


def report_skipped(outcome: Outcome, directory: FilePath) -> None:
    """Warn of each damaged step, at the line that called `restore`. Raise if there was no other."""
    if outcome.skipped and outcome.step is None:
        shown = "\n  ".join([*outcome.skipped.values()][:MOST_ROWS])
        raise RankwiseError(
            f"No checkpoint in {directory} can be restored:\n  {shown}\n"
            "Repair one. To start from zero, move them all out of the directory."
        )
    for step, damage in outcome.skipped.items():
        text = f"The checkpoint of step {step} is skipped: {damage}. Step {outcome.step} is restored."
        warnings.warn(text, RankwiseWarning, stacklevel=3)


def _is_gone(phases: Phases, directory: Directory, folder: StepFolder) -> bool:
    path, manifest = directory.path / folder.name, folder.manifest
    return manifest is not None and not phases.on_main(lambda: folders.still_has(path, manifest))


def load_step(phases: Phases, directory: FilePath, folder: StepFolder, program: Program) -> str | None:
    """Returns the damage, if the step has any. A rank verifies the files that it is most likely to load."""
    assert folder.manifest is not None
    reader, files = Reader(directory / folder.name, folder.manifest), folder.manifest.files

    def find_damage() -> dict[str, str]:
        try:
            reader.open()
        except DamagedError as error:
            return {folders.METADATA: str(error)}
        return reader.verify([name for name in files if folders.writer_of(name) % world.world_size() == phases.rank])

    with contextlib.closing(reader), contextlib.ExitStack() as undo:
        found = phases.on_all(find_damage)
        damage = dict(sorted(phases.run(lambda call: call.combine(found, operator.or_)).items()))
        contents = {name: content for name in damage if (content := files[name].content)}
        if fatal := [text for name, text in damage.items() if name not in contents]:
            return fatal[0]
        restoration = phases.on_all(lambda: _Restoration(reader, program, undo))
        if damage:
            text, reader.skipped = next(iter(damage.values())), contents
            if not frozen.are_held(phases, reader, contents, restoration.chunks):
                return text
            if phases.rank == 0:
                notify(f"{text}. The program's own frozen weights match its hash, so the job goes on with those.")
        phases.on_all(lambda: restoration.apply(folder.step))
        undo.pop_all()
    restoration.restore_buckets()
    return None


class _Saved(NamedTuple):
    """One of the program's objects, and what the checkpoint has for it."""

    owner: Owner
    node: Node
    traits: Sequence[str] = ()


class _Restoration:
    """Making it checks that the checkpoint fits, and changes only what `undo` takes back. `apply` then loads it."""

    def __init__(self, reader: Reader, program: Program, undo: contextlib.ExitStack) -> None:
        state, per_rank, self._position, allowed, self._takes_random, were_meta = program
        self._is_partial, self._were_meta = were_meta is not None, were_meta or {}
        self._reader, self._rank, self._allowed, self._state = reader, world.rank(), allowed, [state, per_rank]
        self._index = read_index(reader)
        self._saved_size = self._index["world_size"]
        self._is_same_size, self._has_own_part = self._saved_size == world.world_size(), self._rank < self._saved_size
        self._own_index = read_index(reader, self._rank if self._has_own_part else 0)
        self._held: Collection[str] = ()
        if not self._is_partial:
            self._make_room_for_loader(undo)
        self._owners = state_dicts.owners_in(state, per_rank)
        self._names = state_dicts.parameter_names(self._owners)
        self._values: dict[str, Any] = {}
        self._targets: dict[str, tuple[str, torch.Tensor]] = {}  # Each with the key to read from.
        self._arrays: dict[str, buffers.Array] = {}
        self._metrics: list[tuple[hidden.MetricStates, Any]] = []
        self._memory = in_place.MemoryInUse()
        self._saved: list[_Saved] = []

        self._edits = settings.find_edits(state, "state", self._index.get("settings", {}))
        self._edits += settings.find_edits(per_rank, "per_rank", self._own_index.get("settings", {}))
        for name, groups in self._index.get("added_groups", {}).items():
            self._add_groups(state.get(name), groups, undo)
        for saved in sorted(
            self._pair_by_name(), key=lambda each: (not isinstance(each.owner.value, Module), each.owner.path)
        ):
            self._prepare(saved)
        parts = [*hidden.parts_of(self._owners, self._names)]
        self._refuse_ignored_parameters_that_differed([*self._owners, *parts])
        for part in parts:
            self._prepare_part(part)
        if self._edits and "changed-settings" not in allowed:
            raise lasting(
                RankwiseError(
                    f"{reader.folder} was saved with other settings, so restoring it would undo these edits:\n"
                    f"{settings.describe(self._edits)}\nChange them back, or use another directory for a new run.\n"
                    + way_out("changed-settings", "the run should go on with the new settings")
                )
            )
        layouts: dict[object, Any] = {}
        self.chunks = [
            (key, each) for key, tensor in self._targets.values() for each in dcp.local_chunks(tensor, layouts)
        ]

    def apply(self, step: int) -> None:
        self._reader.fill(self.chunks)
        entries = self._values | {key: tensor for key, (_, tensor) in self._targets.items()}
        for key, array in self._arrays.items():
            array[...] = entries[key].numpy()
            entries[key] = array
        with state_dicts.keeping_groups(self._owners):
            for owner, node, _ in self._saved:
                try:
                    state_dicts.load_into(owner.value, trees.rebuild(node, entries))
                except Exception as error:
                    raise RankwiseError(
                        f"{owner.where()} cannot be restored from {self._reader.folder}: {error}"
                    ) from error
        for metric, states in self._metrics:
            metric.load_state_dict(states)
        settings.apply(self._edits, self._state)
        vars(self._position).update(asdict(Position()) | self._index.get("loop", {}), step=step)
        # A state of nothing but models is a warm start, which must not undo this run's seed.
        is_a_run = not all(isinstance(each.value, Module) for each in self._owners if each.path[0] not in self._held)
        if self._takes_random and (is_a_run or seeds.is_of_this_run(self._own_index["random"].get("streams", {}))):
            of_rank_0 = (read_index(self._reader, 0) if self._rank else self._own_index)["random"]
            seeds.restore_from_step(self._own_index["random"], of_rank_0, self._saved_size)

    def restore_buckets(self) -> None:
        """It communicates on the models' groups."""
        orders, (state, _) = self._index["bucket_orders"] if self._is_same_size else {}, self._state
        for name in sorted(orders.keys() & state.keys()):
            models.restore_bucket_order(state[name], orders[name])

    # What the checkpoint has for each object

    def _make_room_for_loader(self, undo: contextlib.ExitStack) -> None:
        """The program may pass its loader to `loop` only after this restore. Until then a dict holds its state."""
        root, name = self._index.get("loop", {}).get("loader") or ("", "")
        state = self._state[root == "per_rank"]
        if name and name not in state and (root == "state" or self._is_same_size):
            state[name], self._held = {}, {name}
            undo.callback(state.pop, name)

    def _pair_by_name(self) -> Iterator[_Saved]:
        for root, state, index in zip(("state", "per_rank"), self._state, (self._index, self._own_index), strict=True):
            records = index[root] if root == "state" or self._is_same_size else {}
            streams = self._streams_of_other_size(root, state, index[root])
            if root == "per_rank" and not self._is_same_size and (names := state.keys() & index[root].keys() - streams):
                raise self._other_size(
                    name_path((min(names),), root),
                    "leave it out of per_rank, and the rest is restored. "
                    f'rw.load_checkpoint("{self._reader.folder}/rank-0") returns what rank 0 had',
                )
            if (new := [name for name in state if name not in records]) and self._is_partial:
                raise self._misfit(f"it lacks {name_path((new[0],), root)}, and has {', '.join(records)}")
            if new and "incomplete-state" not in self._allowed:
                what = f"it lacks {name_path((new[0],), root)}"
                raise self._misfit(what, way_out("incomplete-state", "that should start afresh"))
            if (extra := [name for name in records if name not in state]) and not self._is_partial:
                raise self._misfit(
                    f"it also has {name_path((extra[0],), root)}. Put that in the state before restore()"
                )
            owners = (each for each in self._owners if each.root == root and each.path[0] in records.keys() - streams)
            yield from (_Saved(owner, **records[owner.path[0]]) for owner in owners)

    def _streams_of_other_size(self, root: str, state: Mapping[str, Any], saved: Collection[str]) -> set[str]:
        """Only a TrainLoader's position means the same on any number of ranks, even where all ranks had the same."""
        of_loop = self._index.get("loop", {}).get("loader") or ()
        names = (name for name in state if name in saved and not self._is_same_size)
        found = {
            name
            for name in names
            if isinstance(state[name], DataLoader) or ("per_rank", name) == (root, name) == tuple(of_loop)
        }
        if found and "incomplete-state" not in self._allowed:
            advice = (
                'go on with the model and a fresh stream: give it a new seed, and call rw.allow("incomplete-state")'
            )
            raise self._other_size(f"the position of {name_path((min(found),), root)}", advice)
        return found

    def _prepare_part(self, part: Owner) -> None:
        """What a checkpoint has not recorded stays as it is."""
        name = part_name(part)
        record = (self._own_index if part.is_own else self._index).get("parts", {}).get(name)
        if isinstance(part.value, hidden.MetricStates):
            self._prepare_metric(part)
        elif record and part.is_own and not self._is_same_size:
            raise self._other_size(part.where(), "save the whole of it on that number first")
        elif record:
            self._prepare(_Saved(part, **record))

    def _prepare_metric(self, part: Owner) -> None:
        """On another number of ranks, each saved rank's sums go to one of the new ranks."""
        ranks = range(self._rank, self._saved_size, world.world_size())
        indices = (self._own_index if rank == self._rank else read_index(self._reader, rank) for rank in ranks)
        records = filter(None, (each.get("parts", {}).get(part_name(part)) for each in indices))
        by_rank = [
            *read_trees(self._reader, dict(enumerate(each["node"] for each in records)), on_devices=True).values()
        ]
        if not by_rank and part_name(part) not in self._own_index.get("parts", {}):
            return
        states = by_rank[0] if self._is_same_size else part.value.merged(by_rank)
        if states is not None:
            self._metrics.append((part.value, states))
        elif "incomplete-state" not in self._allowed:
            error = self._other_size(part.where(), "reset the metric before each save")
            raise RankwiseError(f"{error}\n{way_out('incomplete-state', 'it should start afresh')}")

    def _add_groups(self, optimizer: Any, groups: Mapping[int, Sequence[Any]], undo: contextlib.ExitStack) -> None:
        """Those that the earlier run has added on the way, as when it unfroze layers."""
        by_name = {name: parameter for parameter, name in self._names.items()}
        for number, members in groups.items() if isinstance(optimizer, Optimizer) else ():
            parameters = [by_name.get((module, key)) for module, key, _ in members]
            taken = {id(each) for group in optimizer.param_groups for each in group["params"]}
            if number == len(optimizer.param_groups) and all(
                each is not None and id(each) not in taken for each in parameters
            ):
                optimizer.add_param_group({"params": parameters})
                undo.callback(optimizer.param_groups.pop)
                for parameter, (_, _, is_trained) in zip(optimizer.param_groups[-1]["params"], members, strict=True):
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(is_trained)

    def _prepare(self, saved: _Saved) -> None:
        """Read what is no tensor, check that it all fits, and choose the memory for each tensor."""
        owner, own = saved.owner, state_dicts.state_dict_of(saved.owner.value, self._names)
        if owner.path in self._were_meta and "incomplete-state" in self._allowed:
            saved, own = _in_common(saved, own, self._were_meta[owner.path])
        leaves = [*trees.leaves_of(saved.node)]
        self._values |= self._reader.values(key for _, (kind, key, _) in leaves if kind in ("value", "generator"))
        parts = dict(in_place.parts_of(own))
        self._require_fit(saved, own, parts)

        current = in_place.blocks_to_reuse(owner.value, parts)
        parameters = (
            state_dicts.named_parameters(owner.value, self._names) if isinstance(owner.value, Optimizer) else {}
        )
        for path, node in leaves:
            kind, key, inner = node
            if kind in TENSOR_KINDS:
                source = self._source_of(key)
                tensor = self._memory_for(owner, path, node, source, current.get(path), _parameter_at(path, parameters))
                self._targets[key] = source, tensor
            elif kind == "object":
                if not trees.has_state_dict(found := parts.get(path)):
                    raise self._misfit(f"it also has an object at {owner.where(*path)}. Make that before restore()")
                self._values[key] = found
                if inner:
                    self._prepare(
                        _Saved(
                            owner._replace(path=(*owner.path, *path), value=found), inner, state_dicts.traits_of(found)
                        )
                    )
        is_in_place = (
            kind in TENSOR_KINDS and self._targets[key][1] is parts.get(path) for path, (kind, key, _) in leaves
        )
        # `load_state_dict` takes a time that grows with the square of a module's children.
        if not (isinstance(owner.value, Module) and all(is_in_place) and loads_by_copying(unwrap(owner.value))):
            self._saved.append(saved)

    def _source_of(self, key: str) -> str:
        own_buffer = own_buffer_key(self._rank, key)
        return own_buffer if self._is_same_size and own_buffer in self._reader.entries else key

    def _memory_for(
        self, owner: Owner, path: Path, node: Node, source: str, current: Any, parameter: torch.Tensor | None
    ) -> torch.Tensor:
        """`current` is the program's tensor or array at `path`. `parameter` is the one whose optimizer state it is."""
        (kind, key, device_kind), entry = node, self._reader.entries[source]
        if kind in ("array", "scalar"):
            tensor = empty(entry, buffers.CPU)
            is_alike = isinstance(current, np.ndarray) and (current.shape, current.dtype) == (
                entry.shape,
                tensor.numpy().dtype,
            )
            if is_alike and self._memory.may_overwrite(owner.value, current):
                self._arrays[key] = current
            return tensor
        if isinstance(current, torch.Tensor) and self._fits(owner, entry, current):
            return current if self._memory.may_overwrite(owner.value, current) else torch.empty_like(current)
        if parameter is not None and parameter.shape == entry.shape and path[-1] != "step":
            return torch.empty_like(parameter, dtype=entry.dtype)
        whole = empty(entry, buffers.own_device(device_kind))
        if kind == "sharded" and is_dtensor(parameter):  # Such as Adafactor's sums over rows.
            from torch.distributed.tensor import DTensor, Replicate

            mesh = parameter.device_mesh  # type: ignore[union-attr]
            return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if kind == "sharded" and parameter is None:
            raise self._misfit(
                f"its {owner.where(*path)} is sharded, and there is no tensor of its shape to load it into"
            )
        return whole

    # Whether it fits

    def _require_fit(self, saved: _Saved, own: Any, parts: Mapping[Path, Any]) -> None:
        """`own` is the object's state dict."""
        owner = saved.owner
        if isinstance(owner.value, Module | Optimizer):
            outline = trees.rebuild(saved.node, self._values)
            if isinstance(owner.value, Optimizer):
                self._require_same_parameters(owner, own, outline)
            else:
                self._require_same_keys(own, outline if isinstance(outline, dict) else (), owner.root, owner.path)
        is_a_stream = isinstance(owner.value, DataLoader) and isinstance(owner.value.dataset, StreamShard)
        has_position = (POSITION in path for path, _ in trees.leaves_of(saved.node))
        if is_a_stream and not any(has_position) and "incomplete-state" not in self._allowed:
            what = f"its {owner.where()} has no position for the stream's shard"
            raise self._misfit(what, way_out("incomplete-state", "the stream should begin its epoch again"))
        self._require_same_shapes(saved, parts)
        for trait in state_dicts.traits_of(owner.value):
            if trait not in saved.traits:
                raise self._misfit(f"{owner.where()} {trait}, which was not so when it was saved")

    def _require_same_keys(self, own: Collection[Any], saved: Collection[Any], root: str, path: Path) -> None:
        missing, extra = [key for key in own if key not in saved], [key for key in saved if key not in own]
        if missing or extra:
            first, *others = missing or extra
            more = f", and {len(others)} more" if others else ""
            what = f"it {'lacks' if missing else 'also has'} {name_path((*path, first), root)}{more}"
            raise self._misfit(what, *[ONLY_THE_REST] * (self._is_partial and "incomplete-state" not in self._allowed))

    def _require_same_shapes(self, saved: _Saved, parts: Mapping[Path, Any]) -> None:
        owner = saved.owner
        has_fixed_shapes = isinstance(owner.value, Module | hidden.OwnParameters)
        may_grow = state_dicts.buffer_names(owner.value)  # Some modules resize their buffers when they load.
        for path, (kind, key, _) in trees.leaves_of(saved.node):
            if kind not in TENSOR_KINDS or not isinstance(tensor := parts.get(path), torch.Tensor):
                continue
            if tensor.is_meta:
                raise RankwiseError(f"{owner.where(*path)} {state_dicts.ON_META}")
            entry, is_fixed = self._reader.entries[key], has_fixed_shapes and len(path) == 1 and path[0] not in may_grow
            if is_fixed and not torch.nn.parameter.is_lazy(tensor) and not self._fits(owner, entry, tensor):
                raise self._misfit(
                    f"its {owner.where(*path)} is {entry.dtype} {list(entry.shape)}, and not "
                    f"{tensor.dtype} {list(tensor.shape)}"
                )

    def _fits(self, owner: Owner, entry: dcp.Entry, tensor: torch.Tensor) -> bool:
        may_cast = self._is_partial and isinstance(owner.value, Module)
        return tensor.shape == entry.shape and state_dicts.takes(tensor, entry.dtype, may_cast=may_cast)

    def _require_same_parameters(self, owner: Owner, own: Any, outline: Any) -> None:
        own_groups, saved_groups = (state_dicts.listed_parameters(state) or [] for state in (own, outline))
        if own_groups and len(saved_groups) > len(own_groups):
            names = ", ".join(map(str, saved_groups[len(own_groups)][:MOST_ROWS]))
            raise self._misfit(
                f"its {owner.where()} has {len(saved_groups)} parameter groups, and not {len(own_groups)}. Before "
                f'restore(), call add_param_group({{"params": [...]}}) with the next group\'s parameters: {names}'
            )
        for number, (own_names, saved_names) in enumerate(zip_longest(own_groups, saved_groups, fillvalue=())):
            for name, earlier in zip_longest(own_names, saved_names, fillvalue="nothing"):
                if name != earlier:
                    raise self._misfit(f"in group {number}, its {owner.where()} has {earlier} in the place of {name}")

    def _refuse_ignored_parameters_that_differed(self, owners: Sequence[Owner]) -> None:
        for owner, path in () if self._is_same_size else state_dicts.ignored_paths(owners, self._names):
            key = key_of((*stored_path(owner, 0), *path))
            if any(own_buffer_key(rank, key) in self._reader.entries for rank in range(self._saved_size)):
                raise self._misfit(f"each of its {self._saved_size} ranks had its own {owner.where(*path)}")

    def _misfit(self, what: str, *more: str) -> RankwiseError:
        advice = "" if self._is_partial else " To take only a part of it, use load_into or load_checkpoint."
        lead = f"{self._reader.folder} does not fit this program: {what}.{advice}"
        return lasting(RankwiseError("\n".join([lead, *more])))

    def _other_size(self, name: str, alternative: str) -> RankwiseError:
        text = (
            f"{self._reader.folder} was saved on {self._saved_size} rank(s), and this job has {world.world_size()}, so "
            f"{name} cannot be restored. Use {self._saved_size} rank(s) again, or {alternative}."
        )
        return lasting(RankwiseError(text))


def _in_common(saved: _Saved, own: Mapping[str, Any], needed: Collection[str]) -> tuple[_Saved, Mapping[str, Any]]:
    """A module's keys that the checkpoint has too, and those that it needs. If there are none, all stay."""
    kind, pairs, versions = saved.node
    common = {key: node for key, node in pairs if key in own} if kind in ("dict", "OrderedDict") else {}
    if not common:
        return saved, own
    kept = {key: value for key, value in own.items() if key in common or key in needed}
    return saved._replace(node=(kind, [*common.items()], versions)), kept


def _parameter_at(path: Path, parameters: Mapping[Any, torch.Tensor]) -> torch.Tensor | None:
    """In an optimizer's state dict, the parameter that a value such as `exp_avg` belongs to."""
    match path:
        case ("state", name, _, *_):
            return parameters.get(name)
    return None
