"""A checkpoint in one file, which is whole, can be read, and resumes every rank's random streams.

The file is one `torch.save` of a dict:

    rankwise_checkpoint   the format's version, 1
    state                 the main rank's state
    random                each rank's random state, by rank
"""

import os
import pickle
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from rankwise import runtime, torch_internals, world
from rankwise.checkpoints import atomic, divergence, pickles, storages
from rankwise.checkpoints.atomic import local_path
from rankwise.collectives import payloads
from rankwise.collectives.groups import run
from rankwise.collectives.objects import scatter_from
from rankwise.comm.call import Call
from rankwise.coordination.main_rank import once
from rankwise.errors import MismatchError, PeerError, RankwiseError
from rankwise.messages import summarize
from rankwise.training import checks, seeds
from rankwise.training.replicas import Drift

_FORMAT = "rankwise_checkpoint"
_VERSION = 1


class _Exchanged(NamedTuple):
    """What the ranks tell each other before a save."""

    names: tuple[bytes, ...]
    """The distinct names of their files."""
    random_states: list[payloads.Payload | None]
    """On the main rank."""
    drifts: list[Drift]
    nan: str | None
    """The first of the main rank's weights that is NaN."""


def save_checkpoint(state: Any, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write the main rank's `state`, and every rank's random state, to one file. Every rank must call this.

    It returns once the file is there. The file is never half written: after an error it is the earlier or the new one.
    If weights in `state` are NaN, or a model from `ddp` differs between the ranks, it first gives a RankwiseWarning.

    After a failure, such as a rank's death or Ctrl-C in a collective, the main rank still writes `state`, with its
    own random state only.

    Args:
        state: What to save, usually a dict of state dicts. Only the main rank's is written.
        path: The file. Only the main rank uses it, so no shared file system is needed.
        weights_only: Whether to refuse what `torch.load(weights_only=True)` would refuse.

    Raises:
        OSError: On every rank, if the file cannot be written.
        TypeError: On the main rank, if a value cannot be saved or loaded. The others raise a PeerError.
        ValueError: If `path` is a URL.
        PeerError: After the write, if another rank has failed and this call is the first to notice.
    """
    is_after_failure = sys.exc_info()[1] is not None or runtime.current().failure is not None
    has_tried = False

    def write(random_states: list[Any]) -> None:
        nonlocal has_tried
        has_tried = True
        _write_file(local_path(path), state, random_states, weights_only)

    nan = divergence.find_nan(state) if world.is_main() else []
    first_nan = next(iter(nan), None)
    # After a failure the other ranks leave their devices alone, as those may be stuck.
    models = {} if is_after_failure else checks.wrapped_models()

    try:
        told = run("save_checkpoint", None, lambda call: _exchange(call, local_path(path), models, first_nan))
        divergence.warn_of_nan("save_checkpoint", [told.nan], nan, is_shown=world.is_main())
        checks.warn_of_drift(told.drifts, models, is_shown=world.is_main())
        _on_main("save_checkpoint", lambda: write([payloads.unpack(each) for each in told.random_states if each]))
    except (PeerError, MismatchError) as error:
        # An exception can leave the ranks in different calls. Otherwise a mismatch is a mistake in the program.
        is_broken = is_after_failure if isinstance(error, MismatchError) else not error.recoverable
        if not is_broken or has_tried:
            raise
        if not world.is_main():
            _warn_after_failure(f"rank {world.rank()} cannot tell whether the main rank has written {path}", error)
        else:
            divergence.warn_of_nan("save_checkpoint", [first_nan], nan, is_shown=True)
            write([seeds.capture()])
            _warn_after_failure(f"{path} is written without the other ranks' random states", error)
        if not is_after_failure:
            raise
        return
    if len(told.names) > 1:  # No error, as the names may only hold different times of day.
        shown = ", ".join(map(os.fsdecode, told.names[:3]))
        warnings.warn(
            f"The ranks named different files ({shown}), but only the first was written, with the main rank's state.",
            stacklevel=2,
        )


def load_checkpoint(path: str | os.PathLike[str], *, restore_random: bool = True, weights_only: bool = True) -> Any:
    """Read a checkpoint on the main rank, and send it to the others. Every rank must call this.

    Args:
        path: A file from `save_checkpoint` or `torch.save`, or the folder of one step of `Checkpoints`.
        restore_random: Whether to restore each rank's random state. Only a file from `save_checkpoint` does that.
        weights_only: Whether to refuse a file that could run code. A step's folder is always read in that way.

    Returns:
        On every rank, the saved state, with its tensors on the CPU. Of a step's folder, unsharded state dicts by name.

    Raises:
        OSError: On every rank, if the file is missing or cannot be read.
        RankwiseError: If it is damaged, has a newer format, or could run code. The other ranks raise a PeerError.
    """
    size = world.world_size()
    state: Any = None
    streams: list[Any] | None = None

    def read() -> tuple[storages.Packed | None, int | None]:
        nonlocal state, streams
        state, streams = _read(local_path(path), weights_only)
        return storages.take_apart(state) if size > 1 else None, None if streams is None else len(streams)

    packed, saved_size = _on_main("load_checkpoint", read)
    if not world.is_main():
        state = storages.put_together(packed)
    if saved_size is not None:
        own = _scatter_random_states(streams or [], size)
        if restore_random and own is not None:
            seeds.restore(pickles.loads(own))
        if restore_random and saved_size != size:
            warnings.warn(
                f"{path} was saved at world size {saved_size}{' or after a failure' if saved_size == 1 else ''}, "
                f"and is loaded at world size {size}, so the run will not repeat exactly. "
                "Ranks that it has no random state for keep their own.",
                stacklevel=2,
            )
    return state


def _scatter_random_states(streams: list[Any], size: int) -> bytes | None:
    """From the main rank. None on a rank that the file has no random state for."""
    messages = [pickles.dumps(each, must_load=False) for each in streams[:size]]
    return run("load_checkpoint", None, lambda call: scatter_from(call, 0, messages))


def _exchange(call: Call, target: Path, models: checks.Models, nan: str | None) -> _Exchanged:
    own = payloads.pack(call, seeds.capture())
    drifts = checks.look_for_drift(call, models)
    replies = call.agree(os.fsencode(target.name), (own.label, nan))
    labels, nans = zip(*replies.details, strict=True)
    return _Exchanged(replies.forms, payloads.deliver(call, own, labels, destination=0), drifts, nans[0])


def _write_file(target: Path, state: Any, random_states: list[Any], weights_only: bool) -> None:
    content = {_FORMAT: _VERSION, "state": state, "random": random_states}
    advice = "pass weights_only=False to both save and load."
    with atomic.replacing(target) as draft:
        try:
            with draft.open("wb") as file:
                pickles.write(content, file)
            if weights_only:
                _try_loading(draft)
        except (OSError, MemoryError):
            raise
        except pickle.UnpicklingError as error:  # The error may end the job, so the draft is kept.
            kept = target.with_name(f"{target.name}.refused")
            atomic.move(draft, kept)
            advice += f" What was written is kept as {kept}, which loads with weights_only=False."
            raise pickles.explain(error, state, (), "state", must_load=True, advice=advice) from error.__context__
        except Exception as error:
            raise pickles.explain(error, state, (), "state", must_load=weights_only, advice=advice) from error


def _warn_after_failure(what: str, error: RankwiseError) -> None:
    warnings.warn(f"The job has failed, so {what}. {error}", stacklevel=3)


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


def _try_loading(draft: Path) -> None:
    """Only loading proves that it loads. From a mapped file, no tensor is read."""
    try:
        torch.load(draft, map_location="cpu", weights_only=True, mmap=sys.platform != "win32")
    except (OSError, RuntimeError):  # Not every file system can map a file.
        torch.load(draft, map_location="cpu", weights_only=True)


def _read(path: Path, weights_only: bool) -> tuple[Any, list[Any] | None]:
    if path.is_dir():
        from rankwise.checkpoints.restoring import read_plain  # It takes a second to import what that needs.

        return read_plain(path), None
    with path.open("rb") as file:
        try:
            _verify_checksums(file)
            content = torch.load(file, map_location="cpu", weights_only=weights_only)
        except MemoryError:
            raise
        except (ImportError, AttributeError) as error:
            raise RankwiseError(f"{path} needs code that this program lacks ({summarize(error)})") from error
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and torch_internals.refused_global(error):
                raise RankwiseError(
                    f"{path} holds {pickles.refused_in(error)}, and loading that could run code. If you trust the "
                    "file, pass weights_only=False."
                ) from error.__context__
            drafts = "".join(f" A save has left {draft}, which may be whole." for draft in atomic.drafts_of(path))
            raise RankwiseError(
                f"{path} is truncated, damaged or not a checkpoint ({summarize(error)}).{drafts}"
            ) from error
    if not isinstance(content, Mapping) or _FORMAT not in content:
        return content, None
    if content[_FORMAT] != _VERSION:
        raise RankwiseError(
            f"{path} has checkpoint format {content[_FORMAT]!r}, which is newer than this rankwise reads "
            f"({_VERSION}). Upgrade rankwise."
        )
    return content["state"], content["random"]


def _verify_checksums(file: IO[bytes]) -> None:
    """torch writes a zip, but does not check its CRC-32s. They are 0 if the program has switched them off."""
    if file.seekable() and file.read(4) == b"PK\x03\x04":
        with zipfile.ZipFile(file) as archive:
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as data:
                    while data.read(1 << 20):
                        pass
    file.seek(0)
