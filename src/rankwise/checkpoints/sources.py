"""What a path holds: steps, a single file, or safetensors. Tensors in files are mapped, and not read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from rankwise.checkpoints import folders, state_dicts
from rankwise.checkpoints.folders import StepFolder
from rankwise.errors import RankwiseError
from rankwise.messages import summarize


def steps_at(path: Path) -> tuple[Path, list[StepFolder]]:
    """Their directory, and the steps, newest first. None if `path` holds weights in another form."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. rankwise reads only local files, and downloads nothing.")
    if path.is_file():
        return path.parent, []
    if is_step(path):
        path = path.resolve()
        return path.parent, [folders.read_step(path)]
    steps = folders.history(folders.scan(path))
    if not steps and not safetensors_at(path):
        raise FileNotFoundError(f"{path} holds no finished step, and no safetensors file.")
    return path, steps


def is_step(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (folders.MANIFEST, folders.METADATA))


def safetensors_at(path: Path) -> list[Path]:
    """The files of one module."""
    if not path.is_dir():
        return [path] * (path.suffix == ".safetensors")
    if (whole := path / "model.safetensors").exists():  # `from_pretrained` prefers it too.
        return [whole]
    found = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
    if len(found) > 1:
        raise RankwiseError(f"{path} holds {found[0].name} and {found[1].name}. Pass the path of one file.")
    if not found or found[0].suffix != ".json":
        return found
    try:
        return [path / name for name in sorted(set(json.loads(found[0].read_bytes())["weight_map"].values()))]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RankwiseError(f"{found[0]} is damaged ({summarize(error)}).") from None


def map_safetensors(paths: list[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        try:
            tensors |= safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise RankwiseError(f"{path} is truncated, damaged or no safetensors file ({error}).") from None
    return tensors


def weights_in(state: Any, name: str, path: Path) -> dict[str, Any]:
    """A module's state dict from a single file, without its wrappers' prefixes. The file may hold nothing else."""
    is_bare = isinstance(state, Mapping) and all(isinstance(each, torch.Tensor) for each in state.values())
    saved = state if is_bare else entry_of(state, name, path)
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        raise RankwiseError(f"{name} in {path} is not the state dict of a module.")
    plain = {state_dicts.plain_key(key): value for key, value in saved.items()}
    prefix = "module." if all(key.startswith("module.") for key in plain) else ""
    return {key.removeprefix(prefix): value for key, value in plain.items()}


def entry_of(state: Any, name: str, path: Path) -> Any:
    if not isinstance(state, Mapping) or name not in state:
        others = f" It has {', '.join(map(str, [*state][:20]))}." if isinstance(state, Mapping) else ""
        raise RankwiseError(f"{path} has no entry {name}.{others}")
    return state[name]
