"""Starting the monitors of a job, and connecting them to the coordinators."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rankwise import attempt
from rankwise.activity import Activity
from rankwise.keys import Key, nonce
from rankwise.launchers.schedulers import job_names
from rankwise.launchers.variables import Variables
from rankwise.messages import notify, summarize
from rankwise.monitor import times
from rankwise.monitor.agent import Monitor
from rankwise.monitor.overview import Job
from rankwise.monitor.protocol import Contact, decode, encode
from rankwise.monitor.reporter import Settings
from rankwise.monitor.status_files import id_of_run
from rankwise.monitor.step_timer import StepTimer
from rankwise.rendezvous.assignment import RankAssignment
from rankwise.rendezvous.network import listen

if TYPE_CHECKING:
    from torch.distributed import Store


class Seat(NamedTuple):
    """A rank's place in the job, as far as the monitor needs it."""

    rank: int
    size: int
    assignment: RankAssignment
    address: str | None
    """Where the other ranks can reach this one."""
    is_on_gpus: bool
    timeout: float
    key: Key
    is_passive: bool = False
    """Whether the monitor only reports, and never interrupts a call."""


def start_monitor(
    seat: Seat,
    store: Store,
    read: Callable[[str], bytes],
    activity: Activity,
    timer: StepTimer,
    threshold: float,
    status_folder: Path | None,
) -> Monitor | None:
    """Every rank must call this. A `threshold` of 0 leaves the monitor off, and so does a failure to start it.

    `read` waits for a key of the store, and returns its value.
    """
    rank, size, coordinators = seat.rank, seat.size, sorted({0, seat.assignment.backup_coordinator})
    monitor, contact = None, None
    try:
        if threshold:
            listener = listen(seat.address, 0) if size > 1 else None
            monitor = Monitor(
                rank, size, threshold, activity, timer, listener, seat.timeout, is_passive=seat.is_passive
            )
            if rank in coordinators:
                host, port = socket.gethostname(), monitor.port
                contact = Contact(rank, host, os.getpid(), seat.address or host, port, nonce())
                monitor.coordinate(_token(contact, seat))
    except OSError as error:
        notify(f"the monitor of rank {rank} cannot start, and is off ({summarize(error)}). The job goes on.")
    if rank in coordinators:
        store.set(f"coordinator/{rank}", encode(contact).decode())
    if monitor:
        with contextlib.ExitStack() as on_error:
            on_error.callback(monitor.close_sockets)
            introductions = (read(f"coordinator/{each}") for each in coordinators)
            contacts = [decode(Contact, text) for text in introductions if text != encode(None)]
            for each in contacts:
                if size > 1:
                    _connect(monitor, each, seat)
                else:
                    monitor.report_to_itself(each, _token(each, seat))
            settings = Settings(status_folder, size == 1 and hasattr(sys, "ps1"), seat.is_on_gpus)
            monitor.start(_describe_job(contacts, seat), settings)
            on_error.pop_all()
    return monitor


def _token(coordinator: Contact, seat: Seat) -> str:
    """It covers the address, so whoever puts another in the store gets nothing that the coordinator would take."""
    return seat.key.tag("monitor", encode(coordinator))


def _connect(monitor: Monitor, coordinator: Contact, seat: Seat) -> None:
    try:
        connection = socket.create_connection((coordinator.address, coordinator.port), times.FIRST_CONNECTION)
        monitor.report_to(coordinator, connection, _token(coordinator, seat), seat.address)
    except OSError as error:
        notify(
            f"rank {seat.rank} cannot send heartbeats to {coordinator.address} ({error}), so reports may not show "
            f"this rank. The job goes on. Check whether a firewall blocks port {coordinator.port} there."
        )


def _describe_job(coordinators: Sequence[Contact], seat: Seat) -> Job:
    """Its id is the same for both coordinators."""
    own_id = hashlib.sha256("".join(each.nonce for each in coordinators).encode()).hexdigest()[:8]
    is_runs_job = (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) == (str(seat.rank), str(seat.size))
    job_id = id_of_run(os.environ) if is_runs_job else None
    return Job(
        job_id or own_id,
        job_names(Variables(os.environ)),
        _script_name(),
        seat.size,
        seat.assignment.node_count,
        time.time(),
        attempt.number() if job_id else 1,
    )


def _script_name() -> str:
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    return module or os.path.basename(getattr(main, "__file__", None) or "python")
