"""A checkpoint in one file, which is whole, can be read, and resumes every rank's random streams.

The file is one `torch.save` of a dict:

    rankwise_checkpoint   the format's version, 1
    state                 the main rank's state
    random                each rank's random state, by rank
"""

import os
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from rankwise import runtime, seeds, world
from rankwise.allowed import allowed
from rankwise.arguments import local_path, path_to_read, path_to_write
from rankwise.checkpoints import files, folders, pickles, plain
from rankwise.checkpoints.save import Refusal, meet
from rankwise.checks import finite, replicas
from rankwise.collectives import accelerator, payloads
from rankwise.collectives.dispatch import run
from rankwise.collectives.objects import outcome_of, scatter_from
from rankwise.comm.communicator import Call, first_given
from rankwise.coordination.main_rank import once
from rankwise.errors import MismatchError, PeerError, RankwiseError, RankwiseWarning
from rankwise.messages import summarize
from rankwise.stacks import call_site, labelled
from rankwise.timeouts import FOREVER
from rankwise.torch_internals.state import refused_global

_FORMAT = "rankwise_checkpoint"
_VERSION = 1
_SECONDS_FOR_THE_DEVICE = 10.0  # torchrun kills the other ranks 30 s after a failure.


class _Exchanged(NamedTuple):
    """What the ranks tell each other before a save."""

    other_paths: list[str]
    """Some of their paths, if they mean different files."""
    random_states: list[payloads.Payload | None]
    """On the main rank."""
    refusal: Refusal | None


@labelled("checkpoint")
def save_checkpoint(state: Any, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
    """Write the main rank's `state`, and every rank's random state, to one file. Every rank must call this.

    It returns once the file is there. The file is never half written: after an error it is the earlier or the new one.
    A state that is refused is kept as `NAME.refused`, and the earlier file stays.

    After a failure, such as a rank's death or Ctrl-C in a collective, the main rank still writes `state`, with its
    own random state only. But it never replaces the file if nccl has aborted a collective, or one cannot finish.

    Args:
        state: What to save, usually a dict of state dicts. Only the main rank's is written.
        path: The file. Only the main rank uses it, so no shared file system is needed.
        weights_only: Whether to refuse what `torch.load(weights_only=True)` would refuse.

    Raises:
        NonFiniteError: If weights, an optimizer's state or running statistics in `state` are NaN or infinite.
        MismatchError: If a model from `ddp` differs between the ranks. After the write, if they named different files.
        OSError: On every rank, if the file cannot be written.
        TypeError: On the main rank, if a value cannot be saved or loaded. The others raise a PeerError.
        ValueError: If `path` is a URL, or holds a variable that was not expanded.
        PeerError: After the write, if another rank has failed and this call is the first to notice.
    """
    is_after_failure = sys.exc_info()[1] is not None or runtime.current().activity.first_failure is not None
    has_tried = False
    runtime.current().saves.count += 1

    def write(random_states: list[Any], refusal: Refusal | None) -> str:
        nonlocal has_tried
        has_tried, target = True, path_to_write(path)
        _write_file(_refused(target) if refusal else target, state, random_states, weights_only and not refusal)
        return f"{target} is untouched. " * target.exists() + f"This state is kept in {_refused(target)}."

    try:
        told = run("save_checkpoint", None, lambda call: _exchange(call, local_path(path), state, is_after_failure))
        states = [payloads.unpack(each) for each in told.random_states if each and world.is_main()]
        kept = _on_main("save_checkpoint", lambda: write(states, told.refusal))
    except (PeerError, MismatchError) as error:
        # An exception can leave the ranks in different calls. Otherwise a mismatch is a mistake in the program.
        is_broken = is_after_failure if isinstance(error, MismatchError) else not error.recoverable
        if not is_broken or has_tried:
            raise
        if not world.is_main():
            _warn_after_failure(f"rank {world.rank()} cannot tell whether the main rank has written {path}", error)
        else:
            diverged = _look_at(local_path(path), state, allowed(), is_after_failure=True)
            refusal = _refusal_of(accelerator.aborted_work(), diverged)
            kept = write([seeds.capture()], refusal)
            if refusal:
                raise refusal.with_lines(kept) from error
            _warn_after_failure(f"{path} is written without the other ranks' random states", error)
        if not is_after_failure:
            raise
        return
    if told.refusal:
        raise told.refusal.with_lines(kept)
    if told.other_paths:
        raise MismatchError(
            f"The ranks named different files in save_checkpoint ({', '.join(told.other_paths)}), but it writes one "
            "file, with the main rank's state. Only the first was written. For a file on each rank, use torch.save. "
            "Otherwise give all ranks one name: path = rw.broadcast(path)."
        )


@labelled("checkpoint")
def load_checkpoint(path: str | os.PathLike[str], *, restore_random: bool = True, weights_only: bool = True) -> Any:
    """Read a checkpoint on the main rank, and send it to the others. Every rank must call this.

    Args:
        path: A file from `save_checkpoint` or `torch.save`, or the folder of one step of `Checkpoints`. For what
            rank 3 had in `per_rank`, add `/rank-3` to that folder.
        restore_random: Whether to restore each rank's random state. Only a file from `save_checkpoint` does that, and
            only in a run with the same seed, or if either has none.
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

    def read() -> tuple[pickles.Packed | None, int | None, Mapping[str, Any]]:
        nonlocal state, streams
        state, streams = _read(path_to_read(path), weights_only)
        packed = pickles.take_apart(state) if size > 1 else None
        return (packed, len(streams), streams[0].get("streams", {})) if streams else (packed, None, {})

    packed, saved_size, saved_seeds = _on_main("load_checkpoint", read)
    if not world.is_main():
        state = pickles.put_together(packed)
    if saved_size is not None:
        own = _scatter_random_states(streams or [], size)
        restore_random &= seeds.is_of_this_run(saved_seeds)
        if restore_random and own is not None:
            seeds.restore(pickles.loads(own))
        if restore_random and saved_size != size:
            warnings.warn(
                f"{path} was saved at world size {saved_size}{' or after a failure' if saved_size == 1 else ''}, "
                f"and is loaded at world size {size}, so the run will not repeat exactly. "
                "Ranks that it has no random state for keep their own.",
                RankwiseWarning,
                stacklevel=2,
            )
    return state


def _scatter_random_states(streams: list[Any], size: int) -> bytes | None:
    """From the main rank. None on a rank that the file has no random state for."""
    messages = [pickles.dumps(each, must_load=False) for each in streams[:size]]
    return run("load_checkpoint", None, lambda call: scatter_from(call, 0, messages))


def _exchange(call: Call, target: Path, state: Any, is_after_failure: bool) -> _Exchanged:
    checks_off = meet(call)
    own = payloads.pack(call, seeds.capture())
    has_failed = runtime.current().activity.first_failure is not None
    diverged = _look_at(target, state, checks_off, is_after_failure=has_failed) if call.rank == 0 else None
    replies = call.agree(os.fsencode(target), (own.label, diverged))
    labels, findings = zip(*replies.details, strict=True)
    # Only now has the main rank's device finished. Garbage from an abort on any rank may have reached it.
    aborted = call.combine(accelerator.aborted_work(), first_given)
    states = payloads.deliver(call, own, labels, destination=0)
    # After a failure the other ranks leave their devices alone, as those may be stuck.
    models = replicas.wrapped_models() if not is_after_failure and "different-replicas" not in checks_off else {}
    drift = replicas.find_drift(call, models)
    paths = [os.fsdecode(replies.forms[variant]) for variant in replies.variants]
    other_paths = [*dict.fromkeys(paths)][:3] if _are_different_files(paths) else []
    refusal = _refusal_of(aborted, findings[0]) or (Refusal(drift, replicas.WAY_OUT) if drift else None)
    return _Exchanged(other_paths, states, refusal)


def _are_different_files(paths: Sequence[str]) -> bool:
    """By rank. Hosts may mount a folder in different places, so folders count only if they are named for the ranks."""
    numbers = [re.findall(r"(?:rank|gpu|proc\w*|shard|part)\W?_?([0-9]+)", each, re.IGNORECASE) for each in paths]
    are_numbered = any([*map(int, column)] == [*range(len(paths))] for column in zip(*numbers, strict=False))
    return len(set(map(os.path.basename, paths))) > 1 or (are_numbered and len(paths) > 1)


def _look_at(target: Path, state: Any, checks_off: Collection[str], *, is_after_failure: bool) -> str | None:
    """On the main rank. It waits for the device, and returns which weight is not finite."""
    if stuck := accelerator.finish_queued_work(_SECONDS_FOR_THE_DEVICE if is_after_failure else FOREVER):
        raise RankwiseError(f"save_checkpoint at {call_site()} has written nothing: {stuck}. {target} is untouched.")
    return None if "nonfinite-weights" in checks_off else finite.diverged({"state": state})


def _refusal_of(aborted: str | None, diverged: str | None) -> Refusal | None:
    if aborted:
        return Refusal(RankwiseError(f"save_checkpoint at {call_site()} is refused: {aborted}."))
    error = finite.divergence_error("save_checkpoint", [diverged])
    return Refusal(error, finite.WAY_OUT) if error else None


def _refused(target: Path) -> Path:
    return target.with_name(f"{target.name}.refused")


def _write_file(target: Path, state: Any, random_states: list[Any], weights_only: bool) -> None:
    content = {_FORMAT: _VERSION, "state": state, "random": random_states}
    advice = "pass weights_only=False to both save and load."
    with files.replacing(target) as draft:
        try:
            with draft.open("wb") as file:
                pickles.write(content, file)
            if weights_only:
                _try_loading(draft)
        except (OSError, MemoryError):
            raise
        except pickle.UnpicklingError as error:  # The error may end the job, so the draft is kept.
            files.move(draft, kept := _refused(target))
            advice += f" What was written is kept as {kept}, which loads with weights_only=False."
            raise pickles.explain(error, state, (), "state", must_load=True, advice=advice) from error.__context__
        except Exception as error:
            raise pickles.explain(error, state, (), "state", must_load=weights_only, advice=advice) from error


def _warn_after_failure(what: str, error: RankwiseError) -> None:
    warnings.warn(f"The job has failed, so {what}. {error}", RankwiseWarning, stacklevel=3)


def _on_main(name: str, work: Callable[[], Any]) -> Any:
    """`once`, but an OSError is raised as itself on every rank: `except FileNotFoundError` works at any size."""
    return once(name, lambda: outcome_of(work, OSError))


def _try_loading(draft: Path) -> None:
    """Only loading proves that it loads. From a mapped file, no tensor is read."""
    try:
        torch.load(draft, map_location="cpu", weights_only=True, mmap=sys.platform != "win32")
    except (OSError, RuntimeError):  # Not every file system can map a file.
        torch.load(draft, map_location="cpu", weights_only=True)


def _read(path: Path, weights_only: bool) -> tuple[Any, list[Any] | None]:
    if path.is_dir():
        return plain.read_step(path), None
    if (rank := re.fullmatch(r"rank-([0-9]+)", path.name)) and (path.parent / folders.MANIFEST).exists():
        return plain.read_step(path.parent, int(rank[1])), None
    return read_file(path, weights_only=weights_only)


def read_file(path: Path, *, weights_only: bool = True, maps: bool = False) -> tuple[Any, list[Any] | None]:
    """Its state, and its random states. If it `maps` the file, a tensor takes no memory of its own."""
    with path.open("rb") as file:
        try:
            maps = maps and zipfile.is_zipfile(path)
            _verify_checksums(file)
            content = torch.load(path if maps else file, map_location="cpu", weights_only=weights_only, mmap=maps)
        except MemoryError:
            raise
        except (ImportError, AttributeError) as error:
            raise RankwiseError(f"{path} needs code that this program lacks ({summarize(error)})") from error
        except Exception as error:
            if isinstance(error, pickle.UnpicklingError) and refused_global(error):
                raise RankwiseError(
                    f"{path} holds {pickles.refused_in(error)}, and loading that could run code. If you trust the "
                    "file, pass weights_only=False to load_checkpoint."
                ) from error.__context__
            drafts = "".join(f" A save has left {draft}, which may be whole." for draft in files.drafts_of(path))
            raise RankwiseError(
                f"{path} is truncated, damaged or not a checkpoint ({summarize(error)}).{drafts}"
            ) from error
    if not isinstance(content, Mapping) or _FORMAT not in content:
        return content, None
    if content[_FORMAT] != _VERSION:
        raise folders.newer_format(path, content[_FORMAT], _VERSION)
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
