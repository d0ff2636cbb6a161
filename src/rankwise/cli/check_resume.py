"""`rankwise run --check-resume`: a few steps unbroken, the same with a stop in the middle, and whether they agree."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankwise.arguments import SCRATCH
from rankwise.checkpoints import rehearsal
from rankwise.checkpoints.rehearsal import BATCH, RANDOM, RESUMED, STOPPED, UNBROKEN
from rankwise.errors import RankwiseError
from rankwise.messages import printable

Notes = Sequence[Mapping[str, Any]]

_LEFT_OUT = "is not in the state"
_CAUSES = {
    BATCH: (
        "The loader has gone on at another place. Something may read ahead of the loop, such as a prefetcher around "
        f"the loader. Or the dataset draws from a generator of its own, which {_LEFT_OUT}."
    ),
    RANDOM: (
        f"The resumed run has drawn other random numbers. A counter or a flag that decides about them {_LEFT_OUT}, or "
        "the program draws or seeds between restore() and the loop."
    ),
    '["param_groups"]': f"Most likely a scheduler, or a counter from which the rate is computed, {_LEFT_OUT}.",
    "": (
        f"Something that changes during training {_LEFT_OUT}: a scheduler, a counter such as that of enumerate(), a "
        "generator of your own, a GradScaler, an average of the weights, or a value that one step passes to the next."
    ),
}


def check_resume(run_script: Callable[[], int]) -> int:
    """Prints the verdict, and returns the exit code."""
    # Not under /tmp, which may have no room for a large model.
    with tempfile.TemporaryDirectory(
        prefix=".rankwise-check-", dir=os.getcwd() if os.access(".", os.W_OK) else None
    ) as name:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, cuBLAS is not deterministic.
        os.environ["RANKWISE_STATUS"] = "0"
        notes = [_run_leg(run_script, Path(name), leg) for leg in (UNBROKEN, STOPPED, RESUMED)]
    is_exact, text = verdict(*notes)
    print(text)
    return 0 if is_exact else 1


def verdict(unbroken: Notes, stopped: Notes, resumed: Notes) -> tuple[bool, str]:
    first, middle, end = (unbroken[0][f"{moment} step"] for moment in ("first", "middle", "end"))
    if found := _first_difference(unbroken, stopped, "middle"):
        return False, (
            f"The script is not deterministic: two runs with no stop already differ at step {middle}, in {found}. So "
            "lost state cannot be told from that. Pass a seed to rw.init, and to each generator of your own. If a "
            "kernel is the cause, torch.use_deterministic_algorithms(True) names it."
        )
    if resumed[0]["first step"] != middle:
        return (
            False,
            f"The run does not resume: it was stopped at step {middle}, and went on from another. Its "
            "directory must be the same at each start.",
        )
    if found := _first_difference(unbroken, resumed, "end"):
        cause = next(text for part, text in _CAUSES.items() if part in found)
        return (
            False,
            f"The run does not resume exactly. After a stop at step {middle}, {found} differs by step {end}.\n{cause}",
        )
    return True, (
        f"The run resumes exactly: steps {first + 1} to {end} are equal with and without a stop at step {middle}.\n"
        "That covers only what changes the state or the batches in those steps, and not what happens once an epoch."
    )


def _run_leg(run_script: Callable[[], int], folder: Path, leg: str) -> Notes:
    scratch = folder / (UNBROKEN if leg == UNBROKEN else STOPPED)
    scratch.mkdir(exist_ok=True)
    os.environ.update({SCRATCH: str(scratch), rehearsal.LEG: leg})
    if code := run_script():
        raise RankwiseError(f"the script has failed in the {leg} run, with the exit code {code}.")
    notes = rehearsal.notes_of(folder, leg)
    if not notes or ("middle" if leg == STOPPED else "end") not in notes[0]:
        raise RankwiseError("--check-resume needs a script that runs checkpoints.loop for two optimizer steps or more.")
    return notes


def _first_difference(first: Notes, second: Notes, moment: str) -> str | None:
    pairs = [(one[moment], other[moment]) for one, other in zip(first, second, strict=True)]
    for name in dict.fromkeys(name for pair in pairs for digests in pair for name in digests):
        for rank, (one, other) in enumerate(pairs):
            if one.get(name) != other.get(name):
                return printable(name) + f" on rank {rank}" * (len(pairs) > 1)
    return None
