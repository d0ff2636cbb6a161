"""Waiting for the accelerators, at the start and at the end of a job.

Nothing can interrupt such a wait. So another thread does it, and this one keeps the time.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.errors import Cause, LaunchError, passing
from rankwise.lifecycle.options import Options
from rankwise.messages import NCCL_ADVICE, notify, summarize
from rankwise.rendezvous import devices
from rankwise.runtime import Runtime, World
from rankwise.timeouts import NOTICE_AFTER, Deadline, Result, within

_USUAL_SECONDS_TO_CONNECT = 30.0


def are_in_use(world: World) -> bool:
    """Whether the default group moves data from device to device."""
    pairs = [part.rpartition(":") for part in world.backend.split(",")]  # nccl, or cpu:gloo,cuda:nccl
    backends = (name for kind, _, name in pairs if kind in ("", world.device.type))
    return world.device.index is not None and next(backends, "gloo") != "gloo"


def connect(joined: Runtime, make_group: Callable[[], None], options: Options) -> None:
    """Make the default group, and finish one all-reduce. Or a broken link would show only as a hang in training."""
    world = joined.world
    assert world is not None

    def launch() -> torch.Tensor:
        make_group()
        total = torch.ones(1, dtype=torch.int32, device=world.device)
        dist.all_reduce(total)
        return total

    limit = max(options.startup_timeout, options.timeout)
    total = wait_for(joined, "to connect", launch, limit, _USUAL_SECONDS_TO_CONNECT + world.size / 20)
    limit = min(options.startup_timeout, options.timeout / 2)  # At the timeout, nccl ends the process.
    count = wait_for(joined, "to finish their first all_reduce", total.item, limit, NOTICE_AFTER)
    if count != world.size:
        raise passing(LaunchError(f"The first all_reduce gave {count} where {world.size} is right. {_advice(world)}"))


def wait_for(joined: Runtime, what: str, call: Callable[[], Result], limit: float, usual: float) -> Result:
    """Rank 0 gives a notice after `usual` seconds. After `limit`, or when another rank has ended, it is an error."""
    world, clock = joined.world, Deadline(limit)
    assert world is not None
    subject = f"the {world.device.type} devices {what} over {world.backend}"
    owes_notice = world.rank == 0
    joined.activity.obstacle = None  # That of an earlier wait. If it holds for this one, it is announced again.

    def look() -> None:
        nonlocal owes_notice
        if cause := joined.activity.obstacle:
            raise cause.as_error(f"The wait for {subject} cannot finish: ")
        if clock.elapsed >= usual and owes_notice:
            owes_notice = False
            notify(f"after {usual:.0f} s, still waiting for {subject}. {_advice(world)}")

    try:
        return within(limit, on_device(world, call), look)
    except TimeoutError:
        raise passing(LaunchError(f"Waited {limit:g} s for {subject}. {_advice(world)}")) from None


def finish_work(joined: Runtime, limit: float) -> Cause | None:
    """Wait until this rank's device is idle, for as long as that can happen. Returns why it is not."""
    assert joined.world is not None
    synchronize = functools.partial(torch.get_device_module(joined.world.device).synchronize, joined.world.device)
    try:
        wait_for(joined, "to finish", synchronize, limit, math.inf)
    except LaunchError:
        return Cause(f"it has not finished within {limit:g} s.")
    except RuntimeError as error:  # Ours, or CUDA's after a fault.
        return joined.activity.obstacle or Cause(summarize(error))
    return None


def on_device(world: World, call: Callable[[], Result]) -> Callable[[], Result]:
    """For another thread, on which device 0 would be the current one."""

    def run() -> Result:
        devices.select(world.device)
        return call()

    return run


def _advice(world: World) -> str:
    return NCCL_ADVICE if "nccl" in world.backend else "The connection between the devices may not work."
