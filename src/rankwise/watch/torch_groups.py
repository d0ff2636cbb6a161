"""What the watch needs of torch's groups: how far each has come, and a way to wake whoever waits in one."""

import contextlib
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = 2**31 - 1


def issued_counts() -> dict[str, int]:
    """How many collectives this rank has started in each group. Empty if this torch does not tell."""
    counts = {}
    for group in _groups():
        with contextlib.suppress(AttributeError, RuntimeError):
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def break_gloo(backend: Any, peers: Iterable[int]) -> None:
    """Close a gloo group's connections, so that every call that waits in it raises.

    Nothing in torch does this, but gloo does it itself when a receive times out.
    """
    for peer in peers:
        try:
            backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if "Timed out" in str(error):
                return  # Any other error means that only this peer's connection is closed.


def break_gloo_groups() -> None:
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":  # The receive would wait for a connection.
        return
    for group in _groups():
        with contextlib.suppress(ValueError):  # It was destroyed meanwhile.
            if "gloo" in dist.get_backend(group):
                break_gloo(group, (peer for peer in range(group.size()) if peer != group.rank()))


def _groups() -> list[Any]:
    try:
        return [group for group in list(dist.distributed_c10d._world.pg_map) if not isinstance(group, int)]
    except AttributeError:  # The list is private.
        return [dist.group.WORLD] if dist.is_initialized() else []
