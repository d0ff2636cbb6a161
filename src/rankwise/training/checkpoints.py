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

from rankwise import runtime, torch_internals, world
from rankwise.collectives import payloads
from rankwise.collectives.groups import run
from rankwise.collectives.structure import name_path
from rankwise.comm.call import Call
from rankwise.coordination.main_rank import once
from rankwise.errors import MismatchError, PeerError, RankwiseError
from rankwise.messages import summarize
from rankwise.training import seeds, storages
from rankwise.training.atomic import replacing

_FORMAT = "rankwise_checkpoint"
_VERSION = 1


def save_checkpoint(state: Any, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write the main rank's `state`, and every rank's random state, atomically. Every rank must call this.

    It returns once the file is there. If it raises, which it then does on every rank, the file is whole: the
    earlier one, or the new one. With `weights_only`, it refuses whatever `torch.load(weights_only=True)` would.

    After a failure, such as a rank's death or Ctrl-C in a collective, the main rank still writes `state`, with its
    own random state only. The PeerError is then raised only if the program has not met the failure before.
    """
    is_after_failure = sys.exc_info()[1] is not None or runtime.current().failure is not None
    has_tried = False

    def write(random_states: list[Any]) -> None:
        nonlocal has_tried
        has_tried = True
        _write_file(_local(path), state, random_states, weights_only)

    try:
        names, arrived = run("save_checkpoint", None, lambda call: _collect_random_states(call, _local(path)))
        _on_main("save_checkpoint", lambda: write([payloads.unpack(payload) for payload in arrived if payload]))
    except (PeerError, MismatchError) as error:
        # An exception can leave the ranks in different calls. Otherwise a mismatch is a mistake in the program.
        is_broken = is_after_failure if isinstance(error, MismatchError) else not error.recoverable
        if not is_broken or has_tried:
            raise
        if not world.is_main():
            _warn_after_failure(f"rank {world.rank()} cannot tell whether the main rank has written {path}", error)
        else:
            write([seeds.capture()])
            _warn_after_failure(f"{path} is written without the other ranks' random states", error)
        if not is_after_failure:
            raise
        return
    if len(names) > 1:  # No error, as the names may only hold different times of day.
        shown = ", ".join(map(os.fsdecode, names[:3]))
        warnings.warn(
            f"The ranks named different files ({shown}), but only the first was written, with the main rank's state.",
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
                f"{path} was saved at world size {len(streams)}{' or after a failure' if len(streams) == 1 else ''}, "
                f"and is loaded at world size {size}, so the run will not repeat exactly. "
                "Ranks that it has no random state for keep their own.",
                stacklevel=2,
            )
    return state


def _collect_random_states(call: Call, target: Path) -> tuple[tuple[bytes, ...], list[payloads.Payload | None]]:
    """The distinct file names; and on the main rank, every rank's random state."""
    own = payloads.pack(call, seeds.capture())
    replies = call.agree(os.fsencode(target.name), own.label)
    return replies.forms, payloads.deliver(call, own, replies.details, destination=0)


def _write_file(target: Path, state: Any, random_states: list[Any], weights_only: bool) -> None:
    content = {_FORMAT: _VERSION, "state": state, "random": random_states}
    with replacing(target) as draft, _naming_the_culprit(state, weights_only):
        with draft.open("wb") as file:
            _write(content, file)
        if weights_only:
            _try_loading(draft)


def _warn_after_failure(what: str, error: RankwiseError) -> None:
    warnings.warn(f"The job has failed, so {what}. {error}", stacklevel=3)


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
    handled = sys.exc_info()[1]
    try:
        torch.save(content, file, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    except RuntimeError as error:  # torch hides a full disk behind a failed check of its own.
        hidden = error.__context__
        if isinstance(hidden, OSError) and hidden is not handled:
            raise hidden from handled
        raise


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
            ) from error.__context__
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
            if isinstance(error, pickle.UnpicklingError) and torch_internals.refused_global(error):
                raise RankwiseError(
                    f"{path} holds {_refused(error)}, and loading that could run code. If you trust the file, "
                    "pass weights_only=False."
                ) from error.__context__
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
    return torch_internals.refused_global(error) or "a value"
