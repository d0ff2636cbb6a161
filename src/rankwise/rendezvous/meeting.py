"""From a placement to a rank assignment: reach the store, then answer the roll call."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from rankwise import torch_internals
from rankwise.errors import LaunchError
from rankwise.launchers import Placement
from rankwise.launchers.placement import on_one_host
from rankwise.launchers.variables import Variables
from rankwise.log import notify
from rankwise.rendezvous import leftovers, meeting_file, network, pmi, roll_call, routes, store
from rankwise.rendezvous.address import (
    choose_address,
    endpoint,
    how_to_give_address,
    is_loopback,
    listens_on_loopback,
    store_is_torchruns,
)
from rankwise.rendezvous.assignment import JoinRequest, RankAssignment
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import FOREVER, Deadline, within

# Rank 0 gives its verdict when the first deadline passes. This is how much later it may arrive.
_VERDICT_DELAY = 5.0


class Meeting(NamedTuple):
    connection: StoreConnection
    store: dist.Store
    """The part of the store that is this attempt's alone."""
    assignment: RankAssignment
    address: str | None
    """Where the other ranks can reach this one."""
    rank: int
    notices: Sequence[str]
    """Of variables that would mislead other libraries. Only rank 0 has them."""


class _StoreClosedEarlyError(LaunchError):
    """The store belonged to the job before, such as the previous script in the same task."""


def meet(
    placement: Placement,
    device_request: DeviceRequest,
    startup_timeout: float,
    connection: StoreConnection | None = None,
    *,
    objection: str | None = None,
    checks_variables: bool = False,
) -> Meeting:
    """Wait for all ranks, or with an `objection`, tell them why the job cannot form.

    `connection` is given if someone else has already brought them together. With `checks_variables`, torch's variables
    are compared with the outcome.
    """
    env = Variables(os.environ)
    if connection:  # It is this job's alone, and the launcher's id may not be known on every rank.
        placement = replace(placement, job_id=None)
    pmi.end_job_at_exit(False)
    variables = {name: text for name in leftovers.VARIABLES if checks_variables and (text := env.text(name))}
    # Until they have met, ranks cannot agree who speaks: let it be about one on each node.
    deadline = Deadline(startup_timeout, speaks=placement.rank <= 1 or placement.local_rank == 0)
    if placement.world_size > 1:
        # The store, the watch and gloo each hold a connection per rank.
        network.allow_open_files(4 * placement.world_size)
    with contextlib.ExitStack() as cleanup:
        while True:
            try:
                reached = connection or _reach(placement, deadline, cleanup)
                return _answer(reached, placement, device_request, deadline, objection, variables)
            except _StoreClosedEarlyError:
                if connection or deadline.left <= 0:
                    raise
            except LaunchError:
                if placement.launcher == "mpich":  # The others may know nothing of it.
                    pmi.end_job_at_exit(True)
                raise


def _reach(placement: Placement, deadline: Deadline, cleanup: contextlib.ExitStack) -> StoreConnection:
    if placement.store_file is not None:
        if not os.path.isdir(os.path.dirname(placement.store_file) or "."):
            raise LaunchError(f"The folder of the store file {placement.store_file} does not exist.")
        return StoreConnection(dist.FileStore(placement.store_file, -1), placement.host)
    if placement.world_size == 1:
        return StoreConnection(dist.HashStore() if torch_internals.HAS_HASH_STORE else _private_file_store())
    has_pmi = pmi.is_available()
    if has_pmi and placement.launcher == "mpich" and "MASTER_ADDR" not in placement.variables:
        # Hydra puts no job id in the environment.
        placement = replace(placement, job_id=pmi.job_name() or placement.job_id)
    address = choose_address(placement, has_pmi=has_pmi)
    job = placement.job_id or ""
    opens = placement.rank == 0 if placement.opens_store is None else placement.opens_store
    connection, hosts = None, routes.hosts_to_try(placement, address.host, deadline) if address.host else list[str]
    if opens:
        host = socket.gethostname() if address.channel else address.host
        assert host is not None
        connection = store.serve(host, address.ports, job, loopback=listens_on_loopback(placement, address, os.environ))
    if connection and len(hosts()) > 1:
        connection = connection._replace(host=routes.own_host(connection, hosts(), job))
    told = _announcement(connection) if connection and address.channel else None
    file = meeting_file.path_for(job) if address.channel == "file" else None
    if address.channel == "pmi":
        told = pmi.share(told, deadline.left)
    elif file and told:
        cleanup.callback(meeting_file.remove, file)
        try:
            meeting_file.write(file, told)
        except OSError as error:  # The scheduler's host list may still lead the others here.
            notify(f"cannot leave rank 0's address in {file.parent}: {error.strerror}.")

    def candidates() -> list[tuple[str, int]]:
        announced = _read_announcement(meeting_file.read(file) if file else told or "")
        return announced + [(host, port) for port in address.ports for host in hosts()]

    advice = "Check that rank 0 has started, and that this host can reach it."
    if "MASTER_ADDR" in placement.variables and not on_one_host(placement):
        advice += f" MASTER_ADDR={placement.host} must be rank 0's host."
    if file:
        advice = f"Is {file.parent} shared between the hosts? If not: {how_to_give_address(placement)}"
    if connection:
        return connection
    names_are_fixed = routes.names_are_fixed(placement) and not file  # The file may yet give an address.
    wanted = None if store_is_torchruns(placement) else job
    in_vain = functools.cache(functools.partial(routes.why_it_is_in_vain, placement))
    found = store.find(candidates, wanted, deadline, advice, names_are_fixed=names_are_fixed, why_it_is_in_vain=in_vain)
    if address.host and found.port and found.host in hosts()[1:]:  # It may have opened between two knocks.
        again = store.knock(address.host, found.port, wanted)
        return again if isinstance(again, StoreConnection) else found
    return found


def _private_file_store() -> dist.Store:
    handle, path = tempfile.mkstemp(prefix="rankwise-")
    os.close(handle)
    return dist.FileStore(path, 1)  # It removes its file.


def _announcement(connection: StoreConnection) -> str:
    """Such as 24117,gpu-a01,10.77.0.11: the port, and what the host may be reached by."""
    return ",".join([str(connection.port), *network.own_names()])


def _read_announcement(text: str) -> list[tuple[str, int]]:
    port, *hosts = text.split(",")
    return [(host, int(port)) for host in hosts if port.isdigit()]


def _answer(
    connection: StoreConnection,
    placement: Placement,
    device_request: DeviceRequest,
    deadline: Deadline,
    objection: str | None,
    variables: Mapping[str, str],
) -> Meeting:
    address = None if on_one_host(placement) or not connection.host else network.address_toward(connection.host)
    request = JoinRequest(
        rank=placement.rank,
        size=placement.world_size,
        host=socket.gethostname(),
        pid=os.getpid(),
        device=device_request,
        machine=network.machine_id(),
        local_rank=placement.local_rank,
        node_rank=placement.node_rank,
        address=address,
        interface=os.environ.get("GLOO_SOCKET_IFNAME"),
        objection=objection or network.fault_in_chosen_interface(),
        variables=variables,
        detour=routes.detour(placement, connection),
    )
    keys = dist.PrefixStore(f"rankwise/{placement.job_id or ''}", connection.store)
    # A rank 0 that found its store already open is a duplicate, and must not open a round of its own.
    duplicate = connection.is_ours and not connection.served_here and placement.opens_store is not False
    leads = placement.rank == 0 and not duplicate
    progress = roll_call.Progress(in_open_round=leads)
    place = endpoint(connection.host, connection.port) if connection.host and connection.port else placement.store_file

    hint = functools.cache(functools.partial(routes.why_nobody_comes, placement, connection))

    def take_part() -> roll_call.Admission:
        if leads:
            return roll_call.lead(keys, request, deadline, placement.launcher, hint)
        return roll_call.attend(keys, request, deadline, progress, connection)

    def remind() -> None:  # Once rank 0 is there, it says who is missing.
        deadline.still_waiting(lambda: None if progress.in_open_round else f"rank 0 at {place}")

    timeout = connection.store.timeout  # type: ignore[attr-defined]
    connection.store.set_timeout(timedelta(seconds=FOREVER))  # We keep the time, without C++ noise.
    try:
        admission = within(max(deadline.left, 0) + _VERDICT_DELAY, take_part, remind)
    except TimeoutError:
        raise LaunchError(
            f"Waited {deadline.seconds:g} s (startup_timeout) for rank 0 to call the roll at {place}. "
            "Check that it has started and reaches rankwise.init()."
        ) from None
    except dist.DistError:
        error = LaunchError if progress.in_open_round or not connection.is_ours else _StoreClosedEarlyError
        raise error(f"The process that held the store at {place} ended during start-up.") from None
    connection.store.set_timeout(timeout)
    outward = _outward(address, admission.assignment)
    return Meeting(connection, admission.store, admission.assignment, outward, admission.rank, admission.notices)


def _outward(toward_store: str | None, assignment: RankAssignment) -> str | None:
    if assignment.node_count == 1:
        return "127.0.0.1"
    if toward_store and not is_loopback(toward_store):
        return toward_store
    return network.address_toward(assignment.outward_address) if assignment.outward_address else toward_store
