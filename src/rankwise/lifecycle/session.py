"""One process's time in one job: the only place that wires the parts together, and takes them apart."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise import world
from rankwise.collectives import groups, wire
from rankwise.collectives.call import Call
from rankwise.errors import LaunchError, is_echo
from rankwise.launchers import Placement
from rankwise.lifecycle import exits
from rankwise.lifecycle.greeting import without_gloos_greeting
from rankwise.lifecycle.options import Options
from rankwise.messages import notify
from rankwise.rendezvous import devices, network, roll_call
from rankwise.rendezvous.assignment import RankAssignment
from rankwise.rendezvous.meeting import Meeting, meet
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import within
from rankwise.watch import control, torch_groups
from rankwise.watch.state import Cause
from rankwise.world import World

# Closing a gloo connection drops what is still unsent, and rank 0 takes the store with it.
# So a rank that is done stays this long for the others.
_LINGER = 3.0
_SECONDS_TO_CONNECT = 60.0
_SECONDS_TO_ABORT = 5.0
_SECONDS_TO_OBJECT = 30.0


class Session:
    """Joins the job. `connection` is given if someone else has made the default group."""

    def __init__(
        self, placement: Placement, options: Options, connection: StoreConnection | None, leave: Callable[[], None]
    ) -> None:
        self.pid = os.getpid()
        self._failed = False
        self._gave_up = False  # because of another rank
        self._exiting = False
        self.group: dist.ProcessGroup | None = None
        device_request = _request_device(placement, options, connection)
        meeting = meet(placement, device_request, options.startup_timeout, connection) if dist.is_available() else None
        assignment = meeting.assignment if meeting else _assignment_without_distributed(placement, device_request)
        self.world = World(
            rank=placement.rank,
            size=placement.world_size,
            local_rank=assignment.local_rank,
            local_size=assignment.local_size,
            node_rank=assignment.node_rank,
            node_count=assignment.node_count,
            device=torch.device(
                device_request.kind
                if assignment.device_index is None
                else f"{device_request.kind}:{assignment.device_index}"
            ),
            backend=device_request.backend,
            launcher=placement.launcher,
        )
        with contextlib.ExitStack() as undo:
            self._export(undo, world.exports(self.world, _network_variables(meeting)))
            node_group = functools.cache(lambda: _node_group(meeting, options.timeout))
            world.set_membership(world.Membership(self.world, self.pid, node_group, leave))
            undo.callback(world.set_membership, None)
            if meeting:
                with without_gloos_greeting():
                    self._connect(undo, meeting, options, adopts=connection is not None)
            else:
                devices.select(self.world.device)
            self._undo = undo.pop_all()

    def close(self, *, exiting: bool) -> None:
        self._exiting = exiting
        if (error := exits.current_failure(exiting=exiting)) and (cause := self._fail(error)):
            notify(cause.text)  # torch's own error, which names nobody, is the one that goes on.
        if groups.job_has_failed():
            self._failed = self._gave_up = True
        if exiting and self._failed and self.world.size > 1:
            exits.exit_soon()
        self._undo.close()
        if self._gave_up and exiting:
            exits.let_culprit_exit_first()
        elif self._gave_up:
            exits.at_exit(exits.let_culprit_exit_first)

    def _connect(self, undo: contextlib.ExitStack, meeting: Meeting, options: Options, *, adopts: bool) -> None:
        rank, size = self.world.rank, self.world.size
        # Our own connections come first, because we can tell the user why they fail.
        patience = min(options.startup_timeout, _SECONDS_TO_CONNECT + size / 100)
        store = dist.PrefixStore("wire", meeting.store)
        groups.open_job(wire.connect(store, rank, size, options.timeout, patience) if size > 1 else None, rank, size)
        undo.callback(groups.close_job)
        if not adopts:
            undo.callback(self._destroy_groups)
        if size > 1:  # Before the device and the default group, which is where nccl fails or hangs.
            # nccl ends the process at the timeout, so the report has to come well before.
            threshold = min(options.stall_warning, options.timeout / 2)
            control.start(meeting, rank, size, threshold, asynchronous=self.world.backend != "gloo")
            undo.callback(lambda: control.stop(0 if self._failed else _LINGER))
        hook = sys.excepthook
        try:
            devices.select(self.world.device)
            if not adopts:
                self._make_default_group(meeting, options.timeout)
        except BaseException as error:
            self._fail(error)
            raise
        self.group = groups.default_group()
        undo.callback(setattr, self, "group", None)
        if size == 1:
            sys.excepthook = hook  # torch's would put "[rank0]:" before every line.
            return
        sys.excepthook = ours = exits.reporting_hook(sys.excepthook, self._fail)
        # After a failure the hook stays: the exception may be on its way there, through a `finally`.
        undo.callback(lambda: setattr(sys, "excepthook", hook) if sys.excepthook is ours and not self._failed else None)
        with Call("init", None) as call:  # Nobody leaves, and takes the store along, while others need it.
            call.agree()

    def _make_default_group(self, meeting: Meeting, timeout: float) -> None:
        dist.init_process_group(
            self.world.backend,
            store=dist.PrefixStore("default", meeting.store),
            rank=self.world.rank,
            world_size=self.world.size,
            timeout=timedelta(seconds=timeout),
            device_id=self.world.device if self.world.backend == "nccl" else None,
        )

    def _fail(self, error: BaseException) -> Cause | None:
        if self._failed:
            return None
        self._failed = True
        cause = exits.announce(error)
        self._gave_up = is_echo(error)
        return cause

    def _destroy_groups(self) -> None:
        if groups.default_group() is None:  # The user has done it.
            return
        if self._failed and self.world.size > 1:
            torch_groups.break_gloo_groups()  # Or the destructors would wait for unfinished work.
            if self.world.backend != "gloo":
                if not self._exiting:
                    with contextlib.suppress(RuntimeError, TimeoutError):
                        within(_SECONDS_TO_ABORT, torch_groups.abort_groups)
                return
        dist.destroy_process_group()

    @staticmethod
    def _export(undo: contextlib.ExitStack, variables: Mapping[str, str]) -> None:
        for name, value in variables.items():
            before = os.environ.get(name)
            if before is None:
                undo.callback(os.environ.pop, name, None)
            else:
                undo.callback(os.environ.__setitem__, name, before)
            os.environ[name] = value


def _request_device(
    placement: Placement, options: Options, connection: StoreConnection | None
) -> devices.DeviceRequest:
    try:
        return devices.make_request(options.device, options.backend)
    except LaunchError as error:
        if placement.world_size > 1 and dist.is_available():  # Or the others would wait for this rank in vain.
            with contextlib.suppress(LaunchError):
                patience = min(options.startup_timeout, _SECONDS_TO_OBJECT)
                meet(placement, devices.DeviceRequest("cpu", "gloo"), patience, connection, objection=str(error))
        raise


def _assignment_without_distributed(placement: Placement, device_request: devices.DeviceRequest) -> RankAssignment:
    if placement.world_size > 1:
        raise LaunchError(
            f"This build of torch has no torch.distributed, so it cannot be one of {placement.world_size} ranks."
        )
    return RankAssignment(0, 1, 0, 1, devices.assign("", {0: device_request})[0], None)


def _network_variables(meeting: Meeting | None) -> dict[str, str]:
    if meeting is None:
        return {}
    variables = {
        "GLOO_SOCKET_IFNAME": network.gloo_interface(meeting.address),
        "MASTER_ADDR": meeting.connection.host,
        "MASTER_PORT": meeting.connection.port,
    }
    return {name: str(value) for name, value in variables.items() if value}


def _node_group(meeting: Meeting | None, timeout: float) -> dist.ProcessGroup:
    assert meeting is not None, "this build of torch has no process groups"
    nodes = roll_call.read_nodes(meeting.store)
    own: dist.ProcessGroup = dist.new_subgroups_by_enumeration(nodes, timeout=timedelta(seconds=timeout))[0]
    return own
