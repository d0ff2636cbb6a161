"""Other ways to the store's host when its address does not work, and why the other ranks may not be coming."""

import contextlib
import functools
import os
import re
import socket
from collections.abc import Callable
from typing import NamedTuple

from rankwise.errors import RankwiseError
from rankwise.launchers import Placement, registry, slurm
from rankwise.launchers.detection import OWN_RANKS_ADVICE, is_task_with_rank
from rankwise.launchers.placement import on_one_host
from rankwise.launchers.slurm import scontrol
from rankwise.rendezvous import network, store
from rankwise.rendezvous.address import is_in_a_pod, is_loopback
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import NOTICE_AFTER, Deadline

_SECONDS_FOR_SLURM = 5.0


class Hint(NamedTuple):
    text: str
    is_certain: bool = False
    """Whether no other host can come."""


def hosts_to_try(placement: Placement, host: str, deadline: Deadline) -> Callable[[], list[str]]:
    """Best first. Under Slurm, a task can find the store though MASTER_ADDR is wrong, or no name resolves."""
    first = slurm.first_node(placement)
    if first is None or on_one_host(placement):
        return lambda: [host]
    name = first + placement.variables.get("RANKWISE_HOST_SUFFIX", "")
    resolves, from_slurm = functools.cache(network.resolves), functools.cache(lambda: _from_slurm(first))

    def hosts() -> list[str]:
        # Thousands of tasks should not ask Slurm's controller while MASTER_ADDR may still work.
        must_ask = not resolves(name) and (not resolves(host) or deadline.elapsed >= NOTICE_AFTER)
        return [*dict.fromkeys([host, name, *(from_slurm() if must_ask else ())])]

    return hosts


def names_are_fixed(placement: Placement) -> bool:
    """On a cluster, a name that does not resolve never will. A pod's may take minutes."""
    return registry.named(placement.launcher).starts_tasks and not is_in_a_pod(os.environ)


def why_rank_0_cannot_be_found(placement: Placement) -> str | None:
    """For a rank that has looked for the store for a while."""
    given = placement.variables.get("MASTER_ADDR")
    # Under MPI, rank 0 is the first rank of its host. So the first rank of this host shows that it is not rank 0's.
    rank_0_is_elsewhere = placement.rank > 0 and placement.local_rank == 0 and placement.launcher != "slurm"
    if not given or not rank_0_is_elsewhere:
        return None
    if not names_are_fixed(placement) or not network.is_own(placement.host or ""):
        return None
    return f"MASTER_ADDR={given} is the host of rank {placement.rank}, and not of rank 0. Delete the line that sets it."


def own_host(connection: StoreConnection, hosts: list[str], job: str) -> str:
    """The first of `hosts` that leads to this process's own store."""
    return next((host for host in hosts if _leads_here(connection._replace(host=host), job)), "127.0.0.1")


def notice_of_wrong_address(placement: Placement, connection: StoreConnection) -> str | None:
    """What to say if this process has found the store at another host than MASTER_ADDR."""
    given = placement.variables.get("MASTER_ADDR")
    found_elsewhere = not connection.served_here and connection.host not in (None, placement.host)
    if not given or on_one_host(placement) or not found_elsewhere:
        return None
    return (
        f"MASTER_ADDR={given} does not lead to this job's first host, so the ranks have met at {connection.host}. "
        "Other libraries that read it would hang. Delete the line that sets MASTER_ADDR from the job script."
    )


def objection_to_own_address(placement: Placement, connection: StoreConnection) -> str | None:
    """With RANK, and its own host as the address, this may be a rank of a job that is the task's alone."""
    has_detour = is_task_with_rank(placement) and notice_of_wrong_address(placement, connection)
    if not has_detour or not network.is_own(placement.host or ""):
        return None
    return (
        f"MASTER_ADDR={placement.host} is this task's own host, and not the first. Delete that line. {OWN_RANKS_ADVICE}"
    )


def why_ranks_are_missing(placement: Placement, connection: StoreConnection) -> Hint | None:
    """What rank 0 can tell, once it has waited."""
    if not connection.served_here or connection.host is None:
        return None
    if connection.is_on_loopback:
        return _hint_at_loopback(placement)
    if placement.launcher == "slurm":
        return Hint(f"No name of this host resolves. {store.GIVE_AN_ADDRESS}") if is_loopback(connection.host) else None
    if "MASTER_ADDR" not in placement.variables or _leads_here(connection, placement.job_id or ""):
        return None
    fault = "does not lead to" if network.resolves(connection.host) else "does not resolve on"
    fix = (
        "Delete the line that sets it" if registry.named(placement.launcher).starts_tasks else "Set it to rank 0's host"
    )
    text = f"MASTER_ADDR={connection.host} {fault} {socket.gethostname()}, where rank 0 runs. {fix}."
    return Hint(text, is_certain=names_are_fixed(placement))


def _hint_at_loopback(placement: Placement) -> Hint | None:
    if placement.launcher != "env":  # Any other knows where its processes run.
        return None
    if on_one_host(placement):
        why, fix = "LOCAL_WORLD_SIZE says that all ranks are on this host", "unset that"
    else:
        why, fix = f"MASTER_ADDR={placement.host}", "set it to this host's name"
    return Hint(f"Rank 0 listens on loopback only, since {why}. If ranks run on other hosts, {fix}.")


def _leads_here(connection: StoreConnection, job: str) -> bool:
    """An address may also be one that a router translates."""
    assert connection.host is not None
    assert connection.port is not None
    if network.is_own(connection.host):
        return True
    return isinstance(store.try_address(connection.host, connection.port, job), StoreConnection)


def _from_slurm(node: str) -> list[str]:
    """The node's address in Slurm's own records; and srun's, which in a batch script is that of the first node."""
    addresses = [os.environ.get("SLURM_LAUNCH_NODE_IPADDR")]
    with contextlib.suppress(RankwiseError):
        addresses[:0] = re.findall(r"\bNodeAddr=(\S+)", scontrol("show", "node", node, limit=_SECONDS_FOR_SLURM))
    return [address for address in addresses if address and not is_loopback(address)]
