"""What the Python frames inside torch tell of a thread that waits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from rankwise.torch_internals import optional

Stack = Sequence[tuple[str, int, str]]
"""The file, line and function of each frame, outermost first."""
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_DDP = (os.path.join("torch", "nn", "parallel", "distributed.py"), os.path.join("torch", "distributed", "utils.py"))
_AUTOGRAD = os.path.join("torch", "autograd", "")
_POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list")
AUTOGRAD_THREAD_PREFIX = "pt_autograd"


class CallArguments(NamedTuple):
    group: dist.ProcessGroup | None
    """None while a group is being made."""
    peers: Sequence[int] | None = None
    """The ranks that it can wait for, if not the whole group. Empty for a receive from any rank."""


def waiting_call(frames: Stack) -> str | None:
    """The call into torch that a stack ends in, if that is one that can wait for other ranks."""
    if not frames:
        return None
    file, _, _ = frames[-1]
    if file.endswith(_C10D):
        return "torch.distributed." + next(function for path, _, function in frames if path.endswith(_C10D))
    if file.endswith(_DDP):
        return "DistributedDataParallel"
    return "backward" if _AUTOGRAD in file else None


def is_new_forward(frames: Sequence[FrameType]) -> bool:
    """Whether a stack is inside a module's call that no earlier look has seen.

    A frame's address is used again, and holding the frame would hold its tensors. So it gets a mark: a flag that only
    keeps a debugger from stepping through this one frame of torch's.
    """
    calls = [each for each in frames if each.f_code.co_name == "_call_impl" and each.f_trace_lines]
    for each in calls:
        each.f_trace_lines = False
    return bool(calls)


def is_autograd_thread(frames: Stack) -> bool:
    """Such a thread starts in C++, and enters Python for the backward of a custom function."""
    return any(_AUTOGRAD in file for file, _, _ in frames[:1])


@optional("naming the group that a torch.distributed call waits on", lambda frames: None)
def call_arguments(frames: Sequence[FrameType]) -> CallArguments | None:
    """What was passed to the torch.distributed function that a stack ends in, if it ends in one."""
    if not frames or not frames[-1].f_code.co_filename.endswith(_C10D):
        return None
    inside = [frame for frame in frames if frame.f_code.co_filename.endswith(_C10D)]
    if making := [frame for frame in inside if frame.f_code.co_name == "new_group"]:
        return CallArguments(None, _as_ranks(making[0].f_locals["ranks"]))
    function, variables = inside[0].f_code.co_name, inside[0].f_locals
    if function == "init_process_group":
        return CallArguments(None)
    group = variables.get("group") or dist.group.WORLD
    if "group" not in variables or not isinstance(group, dist.ProcessGroup):
        return None
    return CallArguments(group, _peer(group, variables) if function in _POINT_TO_POINT else None)


def _peer(group: dist.ProcessGroup, variables: Mapping[str, Any]) -> list[int]:
    in_job = variables.get("src", variables.get("dst"))
    in_group = variables.get("group_src", variables.get("group_dst"))
    if in_job is not None:
        return [int(in_job)]
    with contextlib.suppress(KeyError):  # Another thread is destroying the group.
        return [] if in_group is None else dist.get_process_group_ranks(group)[in_group : in_group + 1]
    return []


def _as_ranks(ranks: object) -> list[int] | None:
    """Looking at a generator would use it up."""
    return sorted(map(int, ranks)) if isinstance(ranks, list | tuple | range) else None
