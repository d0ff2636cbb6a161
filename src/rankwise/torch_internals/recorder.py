"""The flight recorders, which tell which collectives are unfinished."""

from __future__ import annotations

import json
from math import prod
from typing import Any, NamedTuple

import torch

from rankwise.torch_internals import optional
from rankwise.torch_internals.groups import sequence_number

RECORDS_GLOO_CALLS = torch.__version__ >= "2.8"  # Before 2.11, only if TORCH_FR_BUFFER_SIZE is set.
_NEEDS_EVERY_MEMBER = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


class RecordedCall(NamedTuple):
    """A gloo collective that this rank has started."""

    backend_id: int
    group_name: str
    name: str
    number: int
    """Which of the group's collectives it is."""
    thread: int
    is_done: bool
    elements: int

    @property
    def needs_every_member(self) -> bool:
        """Whether no member can finish it before all have started it."""
        return self.name.startswith(_NEEDS_EVERY_MEMBER)


@optional("naming the gloo collective that a rank waits in", dict)
def gloo_progress() -> dict[int, tuple[int, int]]:
    """For each backend with a recorded call, by id: marks of the call last started, and of that last done."""
    if not RECORDS_GLOO_CALLS:
        return {}
    return _marks_in(_recorder(with_entries=False))


@optional("naming the gloo collective that a rank waits in", lambda: ([], False))
def recorded_gloo_calls() -> tuple[list[RecordedCall], bool]:
    """The last 2,000 or so, oldest first, and whether those are all. It holds the GIL for some 40 ms."""
    if not RECORDS_GLOO_CALLS:
        return [], False
    recorded = _recorder(with_entries=True)
    entries, is_on = recorded.get("entries", ()), bool(recorded["pg_config"])
    calls = [
        RecordedCall(
            backend_id=entry["pg_id"],
            group_name=entry["process_group"][0],
            name=entry["profiling_name"].removeprefix("gloo:").lstrip("_"),
            number=entry["collective_seq_id"],
            thread=int(entry["thread_id"]) if entry["thread_id"].isdigit() else 0,
            is_done=entry["retired"],
            elements=0 if entry["retired"] else sum(map(prod, entry["input_sizes"] + entry["output_sizes"])),
        )
        for entry in entries
        if not entry["is_p2p"]  # Recorded from torch 2.15, under the number of the last collective.
    ]
    return calls, is_on and (not entries or entries[0]["record_id"] == 0)


@optional("seeing whether the GPU has finished a collective", lambda backend, group_name: None)
def nccl_is_in_a_collective(backend: Any, group_name: str) -> bool | None:
    """True if a collective is unfinished, and False if all of the group's work is done. None if neither is sure.

    It makes no call to CUDA, which could spoil a graph capture. Listing the old backend's entries would.
    """
    c10d: Any = torch._C._distributed_c10d
    if backend.name() != "nccl":
        return has_unfinished_collective(backend.name(), group_name)
    if not hasattr(c10d, "_dump_nccl_trace_json"):
        return None
    started, done = _marks_in(json.loads(c10d._dump_nccl_trace_json(False, False))).get(backend.uid, (-1, -1))
    if started == done:
        return None if started < 0 else False
    return True if started == sequence_number(backend) else None  # Otherwise the mark is that of a send or a receive.


def has_unfinished_collective(backend_name: str, group_name: str) -> bool | None:
    """The same for a backend that torch records through a hook, as it does from 2.15."""
    c10d: Any = torch._C._distributed_c10d
    recorded = json.loads(c10d._dump_fr_trace_json(True, True, backend_name))
    own = [
        each for each in recorded.get("entries", ()) if each["process_group"][0] == group_name and not each["retired"]
    ]
    if any(not entry["is_p2p"] for entry in own):
        return True
    return None if own or not recorded["pg_status"] else False


def _recorder(*, with_entries: bool) -> Any:
    c10d: Any = torch._C._distributed_c10d
    return json.loads(c10d._dump_fr_trace_json(with_entries, False))


def _marks_in(recorded: Any) -> dict[int, tuple[int, int]]:
    return {
        int(backend_id): (int(marks["last_enqueued_collective"]), int(marks["last_completed_collective"]))
        for backend_id, marks in (recorded["pg_status"] or {}).items()
    }
