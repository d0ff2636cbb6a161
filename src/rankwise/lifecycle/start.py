"""Building the Runtime of a job: the only place that wires the parts together."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise import runtime, stacks
from rankwise.checks import replicas
from rankwise.collectives import splits
from rankwise.collectives.dispatch import run
from rankwise.comm.communicator import Call
from rankwise.comm.pool import SECONDS_TO_CONNECT
from rankwise.coordination.stop import holding_slurms_warning
from rankwise.errors import LaunchError
from rankwise.launchers import Placement, inherited
from rankwise.lifecycle import accelerators, stop
from rankwise.lifecycle.options import Options
from rankwise.lifecycle.stop import Member, leave
from rankwise.monitor.startup import Seat, start_monitor
from rankwise.monitor.step_timer import TorchHooks, timer_for
from rankwise.rendezvous import devices, network
from rankwise.rendezvous.assignment import RankAssignment
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.meeting import Meeting, meet
from rankwise.rendezvous.store import StoreConnection
from rankwise.runtime import Runtime, World
from rankwise.torch_internals.groups import chosen_timeout, mute_advice_to_bind, nccl_counter, should_bind_nccl

_SECONDS_TO_OBJECT = 30.0


def join(placement: Placement, options: Options, adopted: StoreConnection | None) -> World:
    """Install a new Runtime. `adopted` leads to the store of a default group that someone else has made."""
    request = _request_device(placement, options, adopted)
    # torchrun sets them all itself. With a group or a Placement of their own, users know what theirs mean.
    checks_variables = bool(placement.variables) and placement.launcher != "torchrun" and adopted is None
    if dist.is_available():
        meeting = meet(placement, request, options.startup_timeout, adopted, checks_variables=checks_variables)
        world = _world(meeting.rank, placement, request, meeting.assignment)
    else:
        meeting = None
        world = _world(0, placement, request, _assign_without_distributed(placement, request))

    runtime.current().close(None)  # Under `rankwise watch`, that ends the monitor of the group that is adopted.
    runtime.current().communicators.close()  # All ranks have come, so their earlier calls are complete.
    earlier, new = runtime.current(), Runtime(world)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(holding_slurms_warning())
        runtime.install(new)
        cleanup.callback(lambda: runtime.install(Runtime()))
        cleanup.callback(splits.pending.clear)
        cleanup.callback(replicas.forget_wrappers)
        _export(cleanup, inherited.exports(vars(world), _network_variables(meeting), corrects=checks_variables))
        if meeting and meeting.assignment.shares_gpus and "nccl" in world.backend:
            _export(cleanup, devices.sharing_variables(world.rank, world.node_count, os.environ))
        if meeting:
            _connect(new, cleanup, meeting, options, adopts=adopted is not None)
        else:
            devices.select(world.device)
        cleanup.callback(stop.close_at_exit(new))
        new.cleanup = cleanup.pop_all()
    new.saves = earlier.saves  # `ddp` joins by itself, perhaps after a restore.
    return world


def _connect(new: Runtime, cleanup: contextlib.ExitStack, meeting: Meeting, options: Options, *, adopts: bool) -> None:
    world, communicators = new.world, new.communicators
    assert world is not None
    new.meeting = meeting
    member = Member(new, world.size, stacks.script_frames(), owned_world=None if adopts else world)
    cleanup.push(functools.partial(leave, member))

    # Our own connections come first, because we can tell the user why they fail.
    patience = min(options.startup_timeout, SECONDS_TO_CONNECT + world.size / 100)
    communicators.connect_job(
        dist.PrefixStore("job", meeting.store), world.rank, world.size, meeting.key, options.timeout, patience
    )
    # The monitor comes before the device and the default group, which is where nccl fails or hangs.
    threshold = min(options.stall_warning, options.timeout / 2)  # nccl ends the process at the timeout.
    timer = timer_for(world.device, world.size, threshold)
    own_timeout = chosen_timeout(dist.group.WORLD) if adopts and dist.group.WORLD else None
    seat = Seat(
        world.rank,
        world.size,
        meeting.assignment,
        meeting.address,
        world.device.index is not None,
        max(options.timeout, own_timeout or 0),
        meeting.key,
    )
    monitor = member.monitor = start_monitor(
        seat, meeting.store, meeting.store.get, new.activity, timer, threshold, options.status_folder
    )

    def prepare(call: Call) -> None:  # In a checked call, as nothing could end the others' wait for the group.
        devices.select(world.device)
        communicators.open_directory(call)

    run("init", None, prepare)
    users_hook = sys.excepthook

    def make_group() -> None:
        if not adopts:
            _make_default_group(world, meeting.store, options.timeout)

    if accelerators.are_in_use(world):
        accelerators.connect(new, make_group, options)
    else:
        make_group()
    assert dist.group.WORLD is not None
    assert communicators.job is not None
    communicators.job.count_nccl_calls = nccl_counter(dist.group.WORLD)
    new.joined_group = weakref.ref(dist.group.WORLD)
    if world.size == 1:
        sys.excepthook = users_hook  # torch's would put "[rank0]:" before every line.
    else:
        cleanup.callback(stop.install_excepthook(monitor, restores=users_hook))
    run("init", None, Call.meet)  # Nobody leaves, and takes the store along, while others need it.
    if monitor:
        new.activity.timer = timer
        cleanup.callback(TorchHooks(timer, times_waits=world.size > 1).remove)


def _make_default_group(world: World, store: dist.Store, timeout: float) -> None:
    store.set_timeout(timedelta(seconds=timeout))  # nccl waits in it for a group's first rank, as does gloo.
    binds = "nccl" in world.backend and should_bind_nccl()
    if world.device.index is not None and not binds:
        mute_advice_to_bind()
    dist.init_process_group(
        world.backend,
        store=dist.PrefixStore("default", store),
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=timeout),
        device_id=world.device if binds else None,
    )


def _world(rank: int, placement: Placement, request: DeviceRequest, assignment: RankAssignment) -> World:
    index = assignment.device_index
    return World(
        rank=rank,
        size=placement.world_size,
        local_rank=assignment.local_rank,
        local_size=assignment.local_size,
        node_rank=assignment.node_rank,
        node_count=assignment.node_count,
        device=torch.device(request.kind if index is None else f"{request.kind}:{index}"),
        backend=request.backend,
        launcher=placement.launcher,
    )


def _export(cleanup: contextlib.ExitStack, variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        before = os.environ.get(name)
        if before is None:
            cleanup.callback(os.environ.pop, name, None)
        else:
            cleanup.callback(os.environ.__setitem__, name, before)
        os.environ[name] = value


def _request_device(placement: Placement, options: Options, adopted: StoreConnection | None) -> DeviceRequest:
    try:
        return devices.make_request(options.device, options.backend, may_share=options.shares_gpu)
    except LaunchError as error:
        if placement.world_size > 1 and dist.is_available():  # Tell the others, or they would wait for this rank.
            with contextlib.suppress(LaunchError):
                patience = min(options.startup_timeout, _SECONDS_TO_OBJECT)
                meet(placement, DeviceRequest("cpu", "gloo"), patience, adopted, objection=str(error))
        raise


def _assign_without_distributed(placement: Placement, request: DeviceRequest) -> RankAssignment:
    if placement.world_size > 1:
        raise LaunchError(
            f"This build of torch has no torch.distributed, so it cannot be one of {placement.world_size} ranks. "
            "Install a build that has it, or start one process."
        )
    index = devices.assign("", {0: request})[0]
    return RankAssignment(
        local_rank=0, local_size=1, node_rank=0, node_count=1, device_index=index, outward_address=None
    )


def _network_variables(meeting: Meeting | None) -> dict[str, str]:
    if meeting is None:
        return {}
    variables = {
        "GLOO_SOCKET_IFNAME": network.gloo_interface(meeting.address),
        "MASTER_ADDR": meeting.connection.host,
        "MASTER_PORT": meeting.connection.port,
    }
    return {name: str(value) for name, value in variables.items() if value}
