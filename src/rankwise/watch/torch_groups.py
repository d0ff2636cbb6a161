"""What we need of torch's groups that torch has no plain call for. All private API is here."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = 2**31 - 1


def store_of(group: dist.ProcessGroup) -> dist.Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)


def backend_for(group: dist.ProcessGroup | None, kind: str) -> str:
    """The backend that a group has for a kind of device, from such as "cpu:gloo,cuda:nccl"; else gloo."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((backend for device, _, backend in pairs if device == kind), "gloo")


def abort_groups() -> None:
    """End all groups without waiting for their work, where torch can."""
    getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)()


def never_destroy(more: object) -> None:
    """In a forked child. gloo's destructors would wait for the parent's threads, and unhook its sockets."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((more, _groups())))


def issued_counts() -> dict[str, int]:
    """How many collectives this rank has started in each group. Empty if this torch does not tell."""
    counts = {}
    for group in _groups():
        with contextlib.suppress(AttributeError, RuntimeError):
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def without_gloo(counts: Mapping[str, int]) -> dict[str, int]:
    gloo = {group.group_name for group in _gloo_groups()}
    return {name: count for name, count in counts.items() if name not in gloo}


def break_gloo(backend: Any, peers: Iterable[int]) -> None:
    """Close a gloo group's connections, so that every call that waits in it raises.

    Nothing in torch does this, but gloo does it itself when a receive times out.
    """
    for peer in peers:
        try:
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return  # Any other error means that only this peer's connection is closed.


def break_gloo_groups() -> None:
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":  # The receive would wait for a connection.
        return
    for group in _gloo_groups():
        break_gloo(group, (peer for peer in range(group.size()) if peer != group.rank()))


def _gloo_groups() -> Iterator[Any]:
    for group in _groups():
        with contextlib.suppress(ValueError):  # It was destroyed meanwhile.
            if "cpu:gloo" in dist.get_backend_config(group):
                yield group


def _groups() -> list[Any]:
    try:
        return [group for group in list(dist.distributed_c10d._world.pg_map) if not isinstance(group, int)]
    except AttributeError:  # The list is private.
        return [dist.group.WORLD] if dist.is_available() and dist.is_initialized() else []
