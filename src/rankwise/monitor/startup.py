"""Starting the monitors of a job, and connecting them to the coordinators."""

import contextlib
import hashlib
import os
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rankwise.activity import Activity
from rankwise.launchers.schedulers import job_names
from rankwise.launchers.variables import Variables
from rankwise.messages import notify, summarize
from rankwise.monitor import times
from rankwise.monitor.agent import Monitor
from rankwise.monitor.overview import Job
from rankwise.monitor.protocol import Contact, decode, encode
from rankwise.monitor.reporter import Settings
from rankwise.monitor.status_files import id_of_run
from rankwise.rendezvous.meeting import Meeting
from rankwise.rendezvous.network import listen
from rankwise.runtime import World


def start_monitor(
    meeting: Meeting, world: World, activity: Activity, threshold: float, status_folder: Path | None
) -> Monitor | None:
    """Every rank must call this. A `threshold` of 0 leaves the monitor off, and so does a failure to start it."""
    rank, size, coordinators = world.rank, world.size, sorted({0, meeting.assignment.backup_coordinator})
    monitor, contact = None, None
    try:
        if threshold:
            listener = listen(meeting.address, 0) if size > 1 else None
            monitor = Monitor(rank, size, world.device, threshold, activity, listener)
            if rank in coordinators:
                host, port = socket.gethostname(), monitor.port
                contact = Contact(rank, host, os.getpid(), meeting.address or host, port, os.urandom(16).hex())
                monitor.coordinate(contact.token)
    except OSError as error:
        notify(f"the monitor of rank {rank} cannot start, and is off ({summarize(error)}). The job goes on.")
    if rank in coordinators:
        meeting.store.set(f"coordinator/{rank}", encode(contact).decode())
    if monitor:
        with contextlib.ExitStack() as on_error:
            on_error.callback(monitor.close_sockets)
            introductions = (meeting.store.get(f"coordinator/{each}") for each in coordinators)
            contacts = [decode(Contact, text) for text in introductions if text != encode(None)]
            for each in contacts:
                if size > 1:
                    _connect(monitor, rank, each, meeting.address)
                else:
                    monitor.report_to_itself(each)
            settings = Settings(status_folder, size == 1 and hasattr(sys, "ps1"), world.device.index is not None)
            monitor.start(_describe_job(contacts, world), settings)
            on_error.pop_all()
    return monitor


def _connect(monitor: Monitor, rank: int, coordinator: Contact, own_address: str | None) -> None:
    try:
        connection = socket.create_connection((coordinator.address, coordinator.port), times.FIRST_CONNECTION)
        monitor.report_to(coordinator, connection, own_address)
    except OSError as error:
        notify(
            f"rank {rank} cannot send heartbeats to {coordinator.address} ({error}), so reports may not show this "
            f"rank. The job goes on. Check whether a firewall blocks port {coordinator.port} there."
        )


def _describe_job(coordinators: Sequence[Contact], world: World) -> Job:
    """Its id is the same for both coordinators, and does not give their tokens away."""
    own_id = hashlib.sha256("".join(each.token for each in coordinators).encode()).hexdigest()[:8]
    job_id = id_of_run(os.environ) if world.launcher == "torchrun" else None
    return Job(
        job_id or own_id, job_names(Variables(os.environ)), _script_name(), world.size, world.node_count, time.time()
    )


def _script_name() -> str:
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    return module or os.path.basename(getattr(main, "__file__", None) or "python")
