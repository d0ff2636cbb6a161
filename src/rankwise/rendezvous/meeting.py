"""From a placement to a rank assignment: connect to the store, then answer the roll call."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from rankwise.errors import LaunchError
from rankwise.keys import NO_KEY, Key, find_key
from rankwise.launchers import Placement, torchrun
from rankwise.launchers.current import current_doubt
from rankwise.launchers.detection import OWN_RANKS_ADVICE, Doubt, is_task_with_rank
from rankwise.launchers.placement import on_one_host
from rankwise.launchers.variables import Variables
from rankwise.rendezvous import connecting, network, pmi, roll_call, routes
from rankwise.rendezvous.address import endpoint, is_loopback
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
    key: Key
    """So is this."""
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
    doubt = None if connection else current_doubt(placement)  # A group that exists has all its ranks.
    if connection:  # It is this job's alone, and the launcher's id may not be known on every rank.
        placement = replace(placement, job_id=None)
    # Only their user can read the file in which these meet, so rank 0's nonce is secret enough.
    key = NO_KEY if placement.launcher == "spawn" and placement.store_file else find_key(placement.world_size)
    pmi.end_job_at_exit(False)
    variables = {name: text for name in torchrun.PLACE if checks_variables and (text := env.text(name))}
    # Until they have met, the ranks cannot agree on who gives a notice. So about one on each node does.
    deadline = Deadline(startup_timeout, gives_notice=placement.rank <= 1 or placement.local_rank == 0)
    if placement.world_size > 1:
        # The store, the monitor and gloo each hold a connection per rank.
        network.allow_open_files(4 * placement.world_size)
    with contextlib.ExitStack() as cleanup:
        while True:
            try:
                reached = connection or connecting.connect(placement, deadline, cleanup)
                request = _join_request(reached, placement, device_request, objection, variables)
                request = replace(request, task_rank=doubt.task_rank if doubt else None)
                return _take_part(reached, placement, request, key, deadline, doubt)
            except _StoreClosedEarlyError:
                if connection or deadline.left <= 0:
                    raise
            except LaunchError as error:
                error.would_repeat = deadline.left > 0  # A rank that is late may be in time at the next start.
                if placement.launcher == "mpich":  # The others may know nothing of it.
                    pmi.end_job_at_exit(True)
                if doubt:
                    error.args = (f"{error}\n{doubt.text}",)
                elif is_task_with_rank(placement) and placement.notice:
                    error.args = (f"{error}\n{placement.notice} {OWN_RANKS_ADVICE}",)
                raise


def _join_request(
    connection: StoreConnection,
    placement: Placement,
    device_request: DeviceRequest,
    objection: str | None,
    variables: Mapping[str, str],
) -> JoinRequest:
    address = None if on_one_host(placement) or not connection.host else network.address_toward(connection.host)
    return JoinRequest(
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
        objection=objection
        or network.fault_in_chosen_interface()
        or routes.objection_to_own_address(placement, connection),
        variables=variables,
        detour=routes.notice_of_wrong_address(placement, connection),
    )


def _take_part(
    connection: StoreConnection,
    placement: Placement,
    request: JoinRequest,
    key: Key,
    deadline: Deadline,
    doubt: Doubt | None,
) -> Meeting:
    """In the roll call. It blocks in the store, so it runs on another thread, and this one keeps the time."""
    store = dist.PrefixStore(f"rankwise/{placement.job_id or ''}", connection.store)
    # A rank 0 that found its store already open is a duplicate, and must not open a round of its own.
    is_duplicate = connection.is_ours and not connection.served_here and placement.opens_store is not False
    leads = placement.rank == 0 and not is_duplicate
    key = key.derive(placement.job_id or "")
    progress = roll_call.Progress(in_open_round=leads)
    place = endpoint(connection.host, connection.port) if connection.host and connection.port else placement.store_file

    hint = functools.cache(functools.partial(routes.why_ranks_are_missing, placement, connection))

    def lead_or_attend() -> roll_call.Admission:
        if leads:
            return roll_call.lead(store, request, key, deadline, placement.launcher, hint, doubt)
        return roll_call.attend(store, request, key, deadline, progress, connection)

    def remind() -> None:  # Once rank 0 is there, it says who is missing.
        deadline.still_waiting(lambda: None if progress.in_open_round else f"rank 0 at {place}")

    timeout = connection.store.timeout  # type: ignore[attr-defined]
    connection.store.set_timeout(timedelta(seconds=FOREVER))  # We keep the time, without C++ noise.
    try:
        admission = within(max(deadline.left, 0) + _VERDICT_DELAY, lead_or_attend, remind)
    except TimeoutError:
        if progress.has_met_another_key:
            raise LaunchError(roll_call.describe_other_key(key)) from None
        raise LaunchError(
            f"Waited {deadline.seconds:g} s (startup_timeout) for rank 0 to answer at {place}. "
            "Check that it has started and reaches rankwise.init()."
        ) from None
    except dist.DistError:
        error = LaunchError if progress.in_open_round or not connection.is_ours else _StoreClosedEarlyError
        raise error(
            f"The process that held the store at {place} ended during start-up. Look for its error in the job's output."
        ) from None
    connection.store.set_timeout(timeout)
    outward = outward_address(request.address, admission.assignment)
    return Meeting(
        connection, admission.store, admission.key, admission.assignment, outward, admission.rank, admission.notices
    )


def outward_address(toward_store: str | None, assignment: RankAssignment) -> str | None:
    """This host's address on the route to the other ranks."""
    if assignment.node_count == 1:
        return "127.0.0.1"
    if toward_store and not is_loopback(toward_store):
        return toward_store
    return network.address_toward(assignment.outward_address) if assignment.outward_address else toward_store
