"""`rankwise checkpoint show` and `export`. They need no launcher."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tqdm import tqdm

from rankwise.arguments import local_path
from rankwise.checkpoints import files, folders, plain, sources, state_dicts
from rankwise.checkpoints.folders import DamagedError, StepFolder
from rankwise.checkpoints.reader import Reader, verified
from rankwise.checkpoints.single_file import read_file
from rankwise.collectives import buffers
from rankwise.errors import RankwiseError
from rankwise.messages import printable, table


def show(given: str, *, as_json: bool) -> int:
    """Exits with 1 if anything is damaged."""
    with _refusing():
        directory, steps = _steps_at(path := local_path(given))
        known: set[object] = set()
        described = [_describe_step(directory, each, known) for each in reversed(steps)]
        rows = [*filter(None, described)] if steps else [_describe_file(path)]
    best = next(iter(folders.best_first(folders.scores(steps))), None)
    if as_json:
        print(json.dumps({"best": best, "steps": rows}, indent=2))
    else:
        lines = [["step", "score", "size", "ranks", "entries", "verifies"], *(_line(each, best) for each in rows)]
        print(table([[*map(printable, line)] for line in lines], most=len(lines)))
    return int(any(each["damage"] for each in rows))


def export(given: str, out: str, name: str, *, takes_best: bool) -> int:
    with _refusing():
        directory, steps = _steps_at(path := local_path(given))
        if out.endswith((".pt", ".pth", ".bin", ".ckpt")):
            raise RankwiseError(
                f"export writes safetensors. In the place of {out}, name a folder or a .safetensors file."
            )
        target = local_path(out) if out.endswith(".safetensors") else local_path(out) / "model.safetensors"
        if target.exists() or (target.name == "model.safetensors" and Path(f"{target}.index.json").exists()):
            raise RankwiseError(f"{out} already holds weights. Delete them, or name another place.")
        if takes_best:
            best = folders.best_first(folders.scores(steps))[:1]
            if not (steps := [each for each in steps if each.step in best]):
                raise RankwiseError(f"No step in {path} has a score. Pass score= or loss= to save().")
        path = directory / steps[0].name if steps else path
        weights = _weights_of_step(path, name) if steps else _weights_of_file(path, name)
        if odd := [
            key for key, each in weights.items() if not isinstance(each, torch.Tensor) or buffers.obstacle(each)
        ]:
            raise RankwiseError(f"{name} in {path} has {odd[0]}, but safetensors holds only a module's dense tensors.")
        with files.replacing(target) as draft:
            draft.touch()
            mode = draft.stat().st_mode  # safetensors would make it private, whatever the umask.
            safetensors.torch.save_file(weights, draft, {"format": "pt"})
            draft.chmod(mode)
    print(printable(f"Wrote {name} of {path} to {target}: {len(weights)} tensors, {_size(target.stat().st_size)}."))
    return 0


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise RankwiseError(str(error)) from None


def _steps_at(path: Path) -> tuple[Path, list[StepFolder]]:
    directory, steps = sources.steps_at(path)
    if not steps and sources.safetensors_at(path):
        raise RankwiseError(f"{path} holds safetensors, and no checkpoint.")
    return directory, steps


def _describe_step(directory: Path, step: StepFolder, known: set[object]) -> dict[str, Any] | None:
    """None if a running job has pruned it. `known` has the files that are whole, as steps may share one."""
    path, manifest = directory / step.name, step.manifest
    row = _row(path, sum(each.size for each in manifest.files.values()) if manifest else 0)
    row |= {"step": step.step, "damage": step.damage}
    if manifest is None:
        return row
    row |= [manifest.score] if manifest.score else []
    try:
        with contextlib.closing(Reader(path, manifest)) as reader:
            reader.open()
            for name, checksum in manifest.files.items():
                file = (path / name).stat().st_ino, checksum
                if file not in known and (damage := reader.verify([name])):
                    raise DamagedError(damage[name])
                known.add(file)
            index = plain.read_index(reader)
    except (DamagedError, FileNotFoundError) as error:
        return row | {"damage": str(error)} if folders.still_has(path, manifest) else None
    return row | {"ranks": index["world_size"], "entries": [*index["state"]]}


def _describe_file(path: Path) -> dict[str, Any]:
    row = _row(path, path.stat().st_size)
    try:
        state, streams = read_file(path, maps=True)
    except RankwiseError as error:
        return row | {"damage": str(error)}
    return row | {
        "ranks": streams and len(streams),
        "entries": [*map(str, state)] if isinstance(state, Mapping) else [],
    }


def _row(path: Path, size: int) -> dict[str, Any]:
    unknown = dict.fromkeys(["step", "score", "loss", "ranks", "damage"])
    return {"path": str(path), **unknown, "bytes": size, "entries": []}


def _line(row: Mapping[str, Any], best: int | None) -> list[str]:
    score = "".join(f"{kind} {row[kind]:.6g}" for kind in ("score", "loss") if row[kind] is not None)
    return [
        "-" if row["step"] is None else str(row["step"]),
        f"{score} (best)" if score and row["step"] == best else score or "-",
        _size(row["bytes"]),
        str(row["ranks"] or "-"),
        ", ".join(row["entries"]) or "-",
        f"no: {row['damage']}" if row["damage"] else "yes",
    ]


def _size(nbytes: int) -> str:
    return tqdm.format_sizeof(nbytes, "B")


def _weights_of_step(path: Path, name: str) -> dict[str, Any]:
    try:
        with verified(path) as reader:
            record = sources.entry_of(plain.read_index(reader)["state"], name, path)
            (kind, pairs, _), tied = record["node"], state_dicts.tied_keys(record.get("traits", ()))
            if kind not in ("dict", "OrderedDict"):
                raise RankwiseError(f"{name} in {path} is not the state dict of a module.")
            return plain.read_trees(reader, {str(key): node for key, node in pairs if key not in tied})
    except DamagedError as error:
        raise RankwiseError(f"Nothing is exported, as {error}. Name another step's folder.") from None


def _weights_of_file(path: Path, name: str) -> dict[str, Any]:
    """safetensors takes no tensors that share memory. Of tied ones the first is kept, and other views are copied."""
    weights, views, storages = {}, set(), set()
    for key, each in sources.weights_in(read_file(path, maps=True)[0], name, path).items():
        if not isinstance(each, torch.Tensor) or buffers.obstacle(each) or not each.numel():
            weights[key] = each
        elif (view := (each.data_ptr(), each.dtype, each.shape, each.stride())) not in views:
            storage = each.untyped_storage().data_ptr()
            weights[key] = (each.clone() if storage in storages else each).contiguous()
            views.add(view)
            storages.add(storage)
    return weights
