"""The copies' questions about the job. Unlike rankwise's own, they describe the default group, not the launcher."""

import contextlib
import functools
import socket
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.world import joined_world

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_dist_avail_and_initialized() -> bool:
    """Whether a default group exists."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """This process's rank in the default group; 0 without one."""
    return dist.get_rank() if is_dist_avail_and_initialized() else 0


def get_world_size() -> int:
    """The size of the default group; 1 without one."""
    return dist.get_world_size() if is_dist_avail_and_initialized() else 1


def is_main_process() -> bool:
    """Whether this is rank 0 of the default group; True without one."""
    return get_rank() == 0


def get_dist_info() -> tuple[int, int]:
    """The rank and the world size."""
    return get_rank(), get_world_size()


def get_local_rank() -> int:
    """This process's index on its node. In a group made without a launcher, all ranks must make the first call."""
    return _about_node(rw.local_rank)


def get_local_size() -> int:
    """The number of ranks on this node. In a group made without a launcher, all ranks must make the first call."""
    return _about_node(rw.local_size)


def is_rank_zero(args: Any) -> bool:
    """Whether `args.rank` is 0."""
    return bool(args.rank == 0)


def master_only(func: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """Decorate a function so that it runs on rank 0, and returns None on the others. There is no barrier."""

    @functools.wraps(func)
    def on_rank_0(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        return func(*args, **kwargs) if is_main_process() else None

    return on_rank_0


def dev() -> torch.device:
    """This rank's device. Before the job is joined: the current GPU, or the CPU."""
    if world := joined_world():
        return world.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def parse_nodelist(nodelist: str) -> list[str]:
    """The host names in a Slurm node list, such as "gpu-a[01-02],gpu-b7"."""
    return rw.launchers.expand_hostlist(nodelist)


def nodename_to_ip(nodename: str) -> str:
    """A host's IPv4 address, or else its IPv6 address."""
    try:
        found = socket.getaddrinfo(nodename, None)
    except (OSError, UnicodeError) as error:
        raise rw.LaunchError(f"Cannot find the address of the host {nodename!r}: {error}") from None
    addresses = [(family, str(host)) for family, _, _, _, (host, *_) in found]
    ipv4 = [host for family, host in addresses if family == socket.AF_INET]
    return (ipv4 or [host for _, host in addresses])[0]


def learn_about_the_node() -> None:
    """In a group that the program has made without a launcher, it takes all ranks to find out who shares a host."""
    try:
        rw.local_rank(), rw.local_size()
    except rw.RankwiseError:
        if is_dist_avail_and_initialized():
            rw.init()  # It adopts the group.


def _about_node(query: Callable[[], int]) -> int:
    """It communicates only if the launcher has not given this number."""
    with contextlib.suppress(rw.RankwiseError):
        return query()
    learn_about_the_node()
    return query()
