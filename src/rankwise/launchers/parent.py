"""What `init` leaves in the environment, and what a child process, such as a spawned loader worker, makes of it."""

import json
import os
from collections.abc import Mapping
from typing import Any

from rankwise.launchers.current import current_placement
from rankwise.launchers.placement import Placement
from rankwise.launchers.variables import UNSET

_PARENT = "RANKWISE_PARENT"
# If one of these changes, a new launcher has run since `init`, and the child is a rank of another job.
_LAUNCH_MARKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_OUTER_MARKS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PMI_RANK", "SUBMITIT_LOCAL_JOB_ID")


def exports(world: Mapping[str, Any], more: Mapping[str, str]) -> dict[str, str]:
    """The variables to set for other libraries and for children. What the user has set is left alone."""
    wanted = {
        "RANK": world["rank"],
        "WORLD_SIZE": world["size"],
        "LOCAL_RANK": world["local_rank"],
        "LOCAL_WORLD_SIZE": world["local_size"],
        "GROUP_RANK": world["node_rank"],
        **more,
    }
    new = {name: str(value) for name, value in wanted.items() if os.environ.get(name, "").strip() in UNSET}
    marks = {name: new.get(name, os.environ.get(name)) for name in _LAUNCH_MARKS + _OUTER_MARKS}
    return {**new, _PARENT: json.dumps({"world": world, "marks": marks, "exported": new}, default=str)}


def parents_world() -> dict[str, Any] | None:
    """The fields of the World of the rank whose child this process is."""
    parent = _parent()
    return parent["world"] if parent and _unchanged(parent, _LAUNCH_MARKS + _OUTER_MARKS) else None


def launcher_placement() -> Placement:
    """What the launcher says of this process, leaving aside what a parent's `init` exported."""
    inherited = inherited_exports()
    return current_placement({name: value for name, value in os.environ.items() if name not in inherited})


def inherited_exports() -> list[str]:
    """The variables that a parent's `init` set, and that no launcher has set anew."""
    parent = _parent()
    if parent is None:
        return []
    relaunched = not _unchanged(parent, _LAUNCH_MARKS)
    kept = [name for name, value in parent["exported"].items() if os.environ.get(name) == value]
    return [_PARENT, *(name for name in kept if name == "GLOO_SOCKET_IFNAME" or not relaunched)]


def _parent() -> Any:
    return json.loads(os.environ.get(_PARENT) or "null")


def _unchanged(parent: Any, names: tuple[str, ...]) -> bool:
    return all(os.environ.get(name) == parent["marks"].get(name) for name in names)
