"""Starting the monitors of a job, and connecting them to the coordinators."""

import contextlib
import json
import os
import socket

from rankwise.log import notify
from rankwise.messages import summarize
from rankwise.monitor.activity import Activity
from rankwise.monitor.heartbeat import Contact
from rankwise.monitor.service import Monitor
from rankwise.rendezvous.meeting import Meeting
from rankwise.rendezvous.network import listen

_SECONDS_TO_CONNECT = 30.0


def start_monitor(meeting: Meeting, rank: int, size: int, threshold: float, activity: Activity) -> Monitor | None:
    """Every rank must call this. A `threshold` of 0 leaves the monitor off, and so does a failure to start it."""
    coordinators = (0, meeting.assignment.backup_coordinator)
    monitor, contact = None, None
    try:
        if threshold:
            listener = listen(meeting.address, 0)
            monitor = Monitor(rank, size, threshold, activity, listener)
            if rank in coordinators:
                host, port = socket.gethostname(), listener.getsockname()[1]
                contact = Contact(rank, host, os.getpid(), meeting.address or host, port, os.urandom(16).hex())
                monitor.coordinate(contact.token)
    except OSError as error:
        notify(f"the monitor of rank {rank} cannot start, and is off ({summarize(error)}). The job goes on.")
    if rank in coordinators:
        meeting.store.set(f"coordinator/{rank}", json.dumps(contact))
    if monitor:
        with contextlib.ExitStack() as on_error:
            on_error.callback(monitor.close_sockets)
            for coordinator in coordinators:
                if fields := json.loads(meeting.store.get(f"coordinator/{coordinator}")):
                    _connect(monitor, rank, Contact(*fields), meeting.address)
            monitor.start()
            on_error.pop_all()
    return monitor


def _connect(monitor: Monitor, rank: int, coordinator: Contact, own_address: str | None) -> None:
    try:
        connection = socket.create_connection((coordinator.address, coordinator.port), _SECONDS_TO_CONNECT)
        monitor.report_to(coordinator, connection, own_address)
    except OSError as error:
        notify(f"rank {rank} cannot send heartbeats to {coordinator.address} ({error}); reports will lack it.")
