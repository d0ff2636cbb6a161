"""From a placement to a connection with the job's store. One process opens the store, and the others look for it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from rankwise.arguments import local_path
from rankwise.errors import LaunchError
from rankwise.launchers import Placement, registry
from rankwise.launchers.current import current_doubt
from rankwise.launchers.placement import on_one_host
from rankwise.launchers.variables import Variables
from rankwise.messages import notify
from rankwise.rendezvous import network, pmi, routes, store
from rankwise.rendezvous.address import Address, choose_address, listens_on_loopback, store_is_torchruns
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import Deadline
from rankwise.torch_internals.connections import HAS_HASH_STORE

Hosts = Callable[[], list[str]]
"""The names by which the store's host may be reached, best first. More may turn up while a rank waits."""


def connect(placement: Placement, deadline: Deadline, cleanup: contextlib.ExitStack) -> StoreConnection:
    """`cleanup` must stay open until all ranks have met."""
    if placement.store_file is not None:
        if not os.path.isdir(os.path.dirname(placement.store_file) or "."):
            raise LaunchError(f"The folder of the store file {placement.store_file} does not exist. Create it first.")
        return StoreConnection(dist.FileStore(placement.store_file, -1), placement.host)
    if placement.world_size == 1:
        return StoreConnection(dist.HashStore() if HAS_HASH_STORE else _private_file_store())
    return _connect_over_tcp(placement, deadline, cleanup)


def _private_file_store() -> dist.Store:
    handle, path = tempfile.mkstemp(prefix="rankwise-")
    os.close(handle)
    return dist.FileStore(path, 1)  # It removes its file.


def _connect_over_tcp(placement: Placement, deadline: Deadline, cleanup: contextlib.ExitStack) -> StoreConnection:
    has_pmi = pmi.is_available()
    if has_pmi and placement.launcher == "mpich" and "MASTER_ADDR" not in placement.variables:
        # Hydra puts no job id in the environment.
        placement = replace(placement, job_id=pmi.job_name() or placement.job_id)
    address = choose_address(placement, has_pmi=has_pmi)
    hosts = routes.hosts_to_try(placement, address.host, deadline) if address.host else list[str]

    opens_store = placement.rank == 0 if placement.opens_store is None else placement.opens_store
    served = _open_store(placement, address, hosts) if opens_store else None

    announcement = _announcement_of(served) if served and address.channel else None
    file = _meeting_file(placement.job_id or "") if address.channel == "file" else None
    if address.channel == "pmi":
        announcement = pmi.share(announcement, deadline.left)
    elif file and announcement:
        _announce_in_file(file, announcement, cleanup)

    return served or _find_store(placement, address, hosts, announcement, file, deadline)


def _open_store(placement: Placement, address: Address, hosts: Hosts) -> StoreConnection | None:
    """None if another process of this job has opened it."""
    job = placement.job_id or ""
    host = socket.gethostname() if address.channel else address.host
    assert host is not None
    served = store.serve(host, address.ports, job, loopback=listens_on_loopback(placement, address, os.environ))
    if served and len(hosts()) > 1:
        return served._replace(host=routes.own_host(served, hosts(), job))
    return served


def _find_store(
    placement: Placement,
    address: Address,
    hosts: Hosts,
    announcement: str | None,
    file: Path | None,
    deadline: Deadline,
) -> StoreConnection:
    """Rank 0's `announcement` has come over PMI, or will appear in `file`, or there is none."""

    def candidates() -> list[tuple[str, int]]:
        announced = _read_announcement(_read_file(file) if file else announcement or "")
        return announced + [(host, port) for port in address.ports for host in hosts()]

    doubt = current_doubt(placement)
    wrong_address = functools.cache(functools.partial(routes.why_rank_0_cannot_be_found, placement))

    def why_to_give_up() -> str | None:
        is_overdue = doubt and deadline.elapsed >= doubt.seconds
        return f"Rank 0 has not come within {deadline.elapsed:.0f} s." if is_overdue else wrong_address()

    job = None if store_is_torchruns(placement) else placement.job_id or ""
    found = store.find(
        candidates,
        job,
        deadline,
        _advice(placement, file),
        names_are_fixed=routes.names_are_fixed(placement) and not file,  # The file may yet give an address.
        why_it_cannot_succeed=why_to_give_up,
    )
    if address.host and found.port and found.host in hosts()[1:]:
        # The best host may work too: the store may have opened just after that host was tried.
        by_best_host = store.try_address(address.host, found.port, job)
        if isinstance(by_best_host, StoreConnection):
            return by_best_host
    return found


def _advice(placement: Placement, file: Path | None) -> str:
    """What to tell a rank that does not find the store."""
    if file:
        otherwise = registry.named(placement.launcher).how_to_give_address
        return f"Is {file.parent} shared between the hosts? If not: {otherwise}"
    advice = "Check that rank 0 has started, and that this host can reach it."
    if "MASTER_ADDR" in placement.variables and not on_one_host(placement):
        advice += f" MASTER_ADDR={placement.host} must be rank 0's host."
    return advice


def _announcement_of(served: StoreConnection) -> str:
    """Such as 24117,gpu-a01,10.77.0.11: the port, and what the host may be reached by."""
    return ",".join([str(served.port), *network.own_names()])


def _read_announcement(text: str) -> list[tuple[str, int]]:
    port, *hosts = text.split(",")
    return [(host, int(port)) for host in hosts if port.isdigit()]


def _announce_in_file(file: Path, announcement: str, cleanup: contextlib.ExitStack) -> None:
    cleanup.callback(_remove_file, file)
    try:
        _write_file(file, announcement)
    except OSError as error:  # The scheduler's host list may still lead the others here.
        notify(
            f"cannot write rank 0's address to {file.parent}: {error.strerror}. If the other ranks do not find "
            "rank 0, set RANKWISE_MEETING_DIR to a folder that all hosts share."
        )


# Rank 0's address, left in a shared folder, for launchers that offer a job id but no channel


def _meeting_file(job_id: str) -> Path:
    folder = Variables(os.environ).parse("RANKWISE_MEETING_DIR", local_path) or local_path("~/.cache/rankwise")
    return folder / hashlib.sha256(job_id.encode()).hexdigest()[:24]


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def _read_file(path: Path) -> str:
    try:
        # Listing the folder makes NFS forget that the file was missing a moment ago.
        return path.read_text() if path.name in os.listdir(path.parent) else ""
    except (OSError, ValueError):
        return ""


def _remove_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
