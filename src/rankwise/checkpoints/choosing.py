"""Choosing the step to restore: the newest one whose files match their checksums."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rankwise import world
from rankwise.checkpoints import folders
from rankwise.checkpoints.folders import Checksum, DamagedError, StepFolder
from rankwise.checkpoints.phases import Phases
from rankwise.errors import RankwiseError
from rankwise.messages import MOST_ROWS


class Choice(NamedTuple):
    """The same on all ranks. Its paths are the main rank's."""

    folder: StepFolder | None
    skipped: Mapping[StepFolder, str]
    """The newer folders, each with what is wrong with it."""

    @property
    def damaged_steps(self) -> set[int]:
        """A step that was saved twice may have a damaged folder beside the chosen one."""
        return {each.step for each in self.skipped if self.folder is None or each.step != self.folder.step}


def choose(directory: Path, step: int | None, phases: Phases) -> Choice:
    """Among the folders of `step`, or of all steps."""
    listed = phases.on_main(lambda: [each for each in folders.find(directory) if step in (None, each.step)])
    if step is not None and not listed:
        raise FileNotFoundError(f"{directory} has no checkpoint of step {step}.")
    skipped: dict[StepFolder, str] = {}
    for folder in listed:
        damage = _find_damage(directory, folder, phases)
        if damage is None:
            return Choice(folder, skipped)
        skipped[folder] = damage
    return Choice(None, skipped)


def report_skipped(choice: Choice, directory: Path, step: int | None, phases: Phases) -> None:
    """Warn of each skipped step, at the line that called `restore`. Raise if the job cannot go on without them."""

    def may_start_from_zero() -> bool:  # If the very first write was cut short, there has never been a checkpoint.
        return step is None and all(folders.is_unfinished(each.path) for each in choice.skipped)

    if choice.skipped and not choice.folder and not phases.on_main(may_start_from_zero):
        shown = "\n  ".join([*choice.skipped.values()][:MOST_ROWS])
        raise RankwiseError(
            f"No checkpoint in {directory} can be restored:\n  {shown}\n"
            "Repair one. To start from zero, move them all out of the directory."
        )
    instead = f"Step {choice.folder.step} is restored" if choice.folder else "The job starts from zero"
    for folder, damage in choice.skipped.items():
        warnings.warn(f"The checkpoint of step {folder.step} is skipped: {damage}. {instead}.", stacklevel=3)


def _find_damage(directory: Path, folder: StepFolder, phases: Phases) -> str | None:
    """The ranks divide the files among them."""

    def read_manifest() -> dict[str, Checksum] | str:
        try:
            return folders.read_manifest(folder.path)
        except DamagedError as error:
            return str(error)

    files = phases.on_main(read_manifest)
    if isinstance(files, str):
        return files
    share = dict([*files.items()][phases.rank :: world.world_size()])
    by_rank = phases.collect(phases.on_all(lambda: folders.first_damage(directory / folder.path.name, share)))
    return phases.on_main(lambda: next(filter(None, by_rank), None))
