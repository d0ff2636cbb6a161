"""Where a job's store should be: a pure choice."""

import hashlib
import ipaddress
from collections.abc import Mapping
from typing import Literal, NamedTuple

from rankwise.errors import LaunchError
from rankwise.launchers import Placement, registry
from rankwise.launchers.placement import on_one_host

# Below the ephemeral range, where outgoing connections would take ports at random, and clear of
# torch's 29400 and 29500 and of Kubernetes' node ports.
PORTS = range(20000, 29000)
FALLBACKS = 8
TORCH_DEFAULT_PORT = 29500


class Address(NamedTuple):
    host: str | None
    """None if only `channel` can tell."""
    ports: tuple[int, ...]
    """The store is on the first of these that was free."""
    channel: Literal["pmi", "file"] | None = None
    """How rank 0 tells the others where it is, if it has to."""


def choose_address(placement: Placement, *, has_pmi: bool) -> Address:
    ports = (placement.port,) if placement.port else derived_ports(placement.job_id)
    host, launcher = placement.host, registry.named(placement.launcher)
    if host and store_is_torchruns(placement):
        return Address(host, ports)
    if on_one_host(placement):
        return Address(host if host and is_loopback(host) else "127.0.0.1", ports)
    surely_spans_hosts = launcher.starts_tasks and placement.local_size
    if host and is_loopback(host) and surely_spans_hosts:
        raise LaunchError(
            f"MASTER_ADDR={host} is a loopback address, but this job runs on several hosts. "
            "Delete the line that sets it."
        )
    # A scheduler's first host is only a good guess at where an MPI launcher puts rank 0.
    if launcher.kind == "mpi" and "MASTER_ADDR" not in placement.variables and placement.variables:
        if has_pmi and launcher.speaks_pmi:
            return Address(None, ports if placement.job_id or placement.port else (0,), "pmi")
        if placement.job_id:
            return Address(host, ports, "file")
    if host is None:
        raise LaunchError(
            f"This is rank {placement.rank} of {placement.world_size}, but nothing tells where rank 0 is. "
            + launcher.how_to_give_address
        )
    return Address(host, ports)


def listens_on_loopback(placement: Placement, address: Address, env: Mapping[str, str]) -> bool:
    """Rank 0 may know itself as localhost, and the others by its name. So any hint at other hosts counts."""
    if address.channel or not is_loopback(address.host or ""):
        return False
    if on_one_host(placement):
        return True
    launcher_hints = placement.local_size or (placement.node_count or 1) > 1
    platform_hints = is_in_a_pod(env) or env.get("PET_NNODES", "1") != "1"
    return not (launcher_hints or platform_hints)


def is_in_a_pod(env: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in env


def store_is_torchruns(placement: Placement) -> bool:
    return placement.launcher == "torchrun" and placement.opens_store is False


def derived_ports(job_id: str | None) -> tuple[int, ...]:
    """The ports that all ranks of a job agree to try, in order."""
    if job_id is None:  # With no id to know our own store by, a second port could be another job's.
        return (TORCH_DEFAULT_PORT,)
    digests = (hashlib.sha256(f"{job_id}/{attempt}".encode()).digest() for attempt in range(FALLBACKS))
    return tuple(PORTS[int.from_bytes(digest, "big") % len(PORTS)] for digest in digests)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("localhost", "localhost.localdomain")


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
