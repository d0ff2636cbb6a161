"""Checkpoints that are whole, that can be read, and that resume every rank's random streams.

The file is one `torch.save` of a dict:

    rankwise_checkpoint   the format's version, 1
    state                 the main rank's state
    random                each rank's random state, by rank
"""

import io
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from rankwise import world
from rankwise.collectives import payloads
from rankwise.collectives.call import Call
from rankwise.collectives.structure import name_path
from rankwise.coordination.main_rank import once
from rankwise.errors import RankwiseError
from rankwise.messages import summarize
from rankwise.training import seeds, storages
from rankwise.training.atomic import replacing

_FORMAT = "rankwise_checkpoint"
_VERSION = 1


def save_checkpoint(state: Any, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write the main rank's `state`, and every rank's random state, atomically. Every rank must call this.

    It returns once the file is there. If it raises, which it then does on every rank, the earlier file is
    whole. With `weights_only`, it refuses whatever `torch.load(weights_only=True)` would.
    """
    with Call("save_checkpoint", None) as call:
        target, own = _local(path), payloads.pack(call, seeds.capture())
        replies = call.agree(os.fsencode(target.name), own.label)
        arrived = payloads.deliver(call, own, replies.details, destination=0)

    def write() -> None:
        content = {_FORMAT: _VERSION, "state": state, "random": [payloads.unpack(p) for p in arrived if p]}
        with replacing(target) as draft, _naming_the_culprit(state, weights_only):
            with draft.open("wb") as file:
                _write(content, file)
            if weights_only:
                _try_loading(draft)

    _on_main("save_checkpoint", write)
    if len(replies.forms) > 1:  # No error, as the names may only hold different times of day.
        names = ", ".join(map(os.fsdecode, replies.forms[:3]))
        warnings.warn(
            f"The ranks named different files ({names}), but only the first was written, with the main rank's state.",
            stacklevel=2,
        )


def load_checkpoint(path: str | os.PathLike[str], *, restore_random: bool = True, weights_only: bool = True) -> Any:
    """The state that was saved, on every rank, with its tensors on the CPU. Every rank must call this.

    Only the main rank reads the file. With `weights_only`, no code in it is run. A plain `torch.save`
    file loads as it is.
    """
    content = None

    def read() -> storages.Packed | None:
        nonlocal content
        content = _read(_local(path), weights_only)
        return storages.take_apart(content) if world.world_size() > 1 else None

    packed = _on_main("load_checkpoint", read)
    state, streams = content or storages.put_together(packed)
    rank, size = world.rank(), world.world_size()
    if restore_random and streams is not None:
        if rank < len(streams):
            seeds.restore(streams[rank])
        if len(streams) != size:
            warnings.warn(
                f"{path} was saved at world size {len(streams)}, and is loaded at world size {size}, so the run "
                "will not repeat exactly. Ranks that it has no random state for keep their own.",
                stacklevel=2,
            )
    return state


def _local(path: str | os.PathLike[str]) -> Path:
    if re.match(r"\w\w+://", os.fspath(path)):
        raise ValueError(f"{path} is a URL, but checkpoints are files. Save to a mounted folder, and copy from there.")
    return Path(path).expanduser()


def _on_main(name: str, work: Callable[[], Any]) -> Any:
    """`once`, but an OSError is raised as itself on every rank: `except FileNotFoundError` works at any size."""

    def attempt() -> Any:
        try:
            return work()
        except OSError as error:
            return error

    outcome = once(name, attempt)
    if isinstance(outcome, OSError):
        raise outcome
    return outcome


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and type(value).__name__ in ("DTensor", "ShardedTensor"):
            raise TypeError(
                f"it is a {type(value).__name__}, of which the main rank holds only its own part. "
                "Sharded state belongs to torch.distributed.checkpoint"
            )
        return NotImplemented


def _write(content: Any, file: IO[bytes]) -> None:
    try:
        torch.save(content, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    except RuntimeError as error:  # torch hides a full disk behind a failed check of its own.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _try_loading(draft: Path) -> None:
    """Only loading proves that it loads. From a mapped file, no tensor is read."""
    try:
        torch.load(draft, map_location="cpu", weights_only=True, mmap=sys.platform != "win32")
    except (OSError, RuntimeError):  # Not every file system can map a file.
        torch.load(draft, map_location="cpu", weights_only=True)


@contextmanager
def _naming_the_culprit(state: Any, weights_only: bool) -> Iterator[None]:
    def attempt(part: Any) -> None:
        file = io.BytesIO()
        _write(part, file)
        if weights_only:
            torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)

    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        where = name_path(payloads.culprit(state, attempt), "state")
        if isinstance(error, pickle.UnpicklingError):
            raise TypeError(
                f"{where} holds {_refused(error)}, which torch.load(weights_only=True) refuses. Store tensors, "
                "numbers, strings, lists and dicts, or pass weights_only=False to both save and load."
            ) from None
        raise TypeError(f"{where} cannot be saved ({summarize(error)}).") from error


def _read(path: Path, weights_only: bool) -> tuple[Any, list[Any] | None]:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=weights_only)
        except MemoryError:
            raise
        except (ImportError, AttributeError) as error:
            raise RankwiseError(f"{path} needs code that this program lacks ({summarize(error)})") from error
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise RankwiseError(
                    f"{path} holds {_refused(error)}, and loading that could run code. If you trust the file, "
                    "pass weights_only=False."
                ) from None
            raise RankwiseError(f"{path} is truncated, damaged or not a checkpoint ({summarize(error)})") from error
    if not isinstance(content, Mapping) or _FORMAT not in content:
        return content, None
    if content[_FORMAT] != _VERSION:
        raise RankwiseError(
            f"{path} has checkpoint format {content[_FORMAT]!r}, which is newer than this rankwise reads "
            f"({_VERSION}). Upgrade rankwise."
        )
    return content["state"], content["random"]


def _refused(error: pickle.UnpicklingError) -> str:
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else "a value"
