"""A rank's part in `rankwise run --check-resume`: it notes what it has at two steps, and ends the program there."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rankwise import seeds, world
from rankwise.arguments import scratch_folder
from rankwise.checkpoints import folders
from rankwise.checkpoints.capture import Capture
from rankwise.checkpoints.directory import Directory
from rankwise.checks.digests import checksums, fingerprints
from rankwise.collectives.agreement import barrier
from rankwise.comm.headers import short_hash

LEG = "RANKWISE_CHECK_RESUME_LEG"
UNBROKEN, STOPPED, RESUMED = "unbroken", "stopped", "resumed"
BATCH, RANDOM = "the batch of step ", "the random state"
_PASSES_TO_THE_STOP, _PASSES_TO_THE_END = 5, 7  # Odd, so that a forgotten counter is out of phase.


def notes_of(folder: Path, leg: str) -> list[dict[str, Any]]:
    """By rank."""
    files = sorted(folder.glob(f"{leg}-*.json"), key=lambda file: int(file.stem.rpartition("-")[2]))
    return [json.loads(file.read_text()) for file in files]


def source_of(scratch: Directory, real: Path, step: int | None, *, is_a_run: bool) -> tuple[Directory, int | None]:
    """What a first `restore(step)` reads. A run starts afresh, but a warm start or a teacher is read where it is."""
    if folders.scan(scratch.path):
        return scratch, None
    return scratch if is_a_run and step is None else Directory(real), step


class Rehearsal:
    """`passes` is how many the loop has left, if that is known."""

    def __init__(self, step: int, passes: int | None, capture: Callable[[], Capture]) -> None:
        self._capture = capture
        self._leg, self._batches = os.environ[LEG], dict[str, str]()
        self._notes: dict[str, Any] = {"first step": step}
        self._last_step = None if passes is None else step + passes
        self._middle = step + (_PASSES_TO_THE_STOP if passes is None else min(_PASSES_TO_THE_STOP, passes // 2))
        self._end = step + _PASSES_TO_THE_END if self._leg == RESUMED else None
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = False

    def after_pass(self, step: int, batch: Any, is_whole: bool, save: Callable[[], None]) -> None:
        """`is_whole` says whether the state could now be resumed from."""
        self._batches[f"{BATCH}{step}"] = _digest(batch)
        if moment := self._moment(step, is_whole):
            self._note(moment, step)
            if self._leg == STOPPED:
                save()
            if self._leg == STOPPED or moment == "end":
                self.end_program()

    def end_program(self) -> None:
        barrier("the end of --check-resume")
        raise SystemExit(0)

    def _moment(self, step: int, is_whole: bool) -> str | None:
        if self._end is None:
            self._end = step + _PASSES_TO_THE_END if step >= self._middle and is_whole else None
            return None if self._end is None else "middle"
        return "end" if (step >= self._end and is_whole) or step == self._last_step else None

    def _note(self, moment: str, step: int) -> None:
        """Weights come last, since they differ whenever anything else does."""
        captured = self._capture()
        entries = [*captured.own, *captured.shared.values()]
        entries.sort(key=lambda each: (each.leaf.kind != "value", each.role != "other"))
        digests = self._batches | {RANDOM: _digest(seeds.capture() | {"streams": None})}
        for name, leaf, _, items in entries:
            blocks = [item.content for item in items if item.dtype]
            digests[name] = _digest(leaf.value if leaf.kind == "value" else checksums(blocks))
        self._notes[moment], self._notes[f"{moment} step"], self._batches = digests, step, {}
        Path(str(scratch_folder()), "..", f"{self._leg}-{world.rank()}.json").write_text(json.dumps(self._notes))


def _digest(value: Any) -> str:
    try:
        return short_hash(sorted(fingerprints(value).items())).hex()
    except TypeError:  # Such as a sparse tensor.
        return ""
