"""Taking a Runtime apart: telling the job how this rank ends, and ending torch's groups."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from rankwise import runtime, torch_internals
from rankwise.errors import Cause, PeerError, RankwiseError
from rankwise.lifecycle import accelerators, exits
from rankwise.lifecycle.exit_line import Exit
from rankwise.log import notify
from rankwise.messages import printable, summarize
from rankwise.monitor import stacks
from rankwise.monitor.records import Ending, HasLeft
from rankwise.monitor.stacks import labelled
from rankwise.runtime import Runtime
from rankwise.timeouts import wait_for_abandoned_calls, within
from rankwise.world import World

_SECONDS_TO_TEAR_DOWN = 10.0
_SECONDS_FOR_LAST_SENDS = 60.0
_SECONDS_AFTER_A_FAILURE = 1.0
_SECONDS_FOR_ABORTED_WORK = 3.0


@labelled("joining or leaving")
def leave(
    old: Runtime, kind: object, error: BaseException | None, trace: TracebackType | None, *, owns_groups: bool
) -> None:
    """An exit callback. `error` may be on its way out of the program, or may only be in an `except` block."""
    assert old.world is not None
    has_error_code = isinstance(error, SystemExit) and bool(error.code)
    departure = _departure(old, error)
    error = _failure_behind(error)
    cause = _cause_elsewhere(old, error)
    ends_well = error is None and cause is None and not has_error_code
    ends_groups = owns_groups and runtime.default_group() is not None  # The user may have destroyed it.
    has_devices = ends_groups and accelerators.are_in_use(old.world)

    # Others may still need this rank's last collectives. The monitor is on meanwhile, and says if one cannot finish.
    stuck = accelerators.finish_work(old, _seconds_for_queued_work(old, ends_well)) if has_devices else None
    if error is None and stuck and stuck.ranks:
        cause = cause or stuck
    in_trouble = old.world.size > 1 and (error is not None or old.failure is not None or stuck is not None)

    if old.monitor:
        has_left: HasLeft = "everything" if owns_groups or old.is_exiting else "rankwise"
        old.monitor.stop(_ending(old, error, cause, has_left, departure), lingers=not in_trouble)
    old.communicators.close()

    if has_devices:
        exits_alone = old.is_exiting and not (old.monitor and old.monitor.all_leave_together)
        has_failed = bool(stuck or cause or error)
        if exits_alone and not has_failed and not departure.has_error_code and _uses_network(old.world):
            _deliver_last_sends(old)
        if runtime.default_group() is not None:
            # Destroying would wait for a rank that goes on, and might return as Python shuts down, which aborts it.
            _end_device_groups(old, aborts=has_failed or exits_alone, ends_well=ends_well)
    elif ends_groups and in_trouble:
        _tear_down(dist.destroy_process_group, _SECONDS_TO_TEAR_DOWN)
    elif ends_groups:
        dist.destroy_process_group()
    if in_trouble and (cause or (error and torch_internals.is_connection_error(error))):
        exits.let_culprit_exit_first(now=old.is_exiting)
    if stuck and error is None:
        _tell_of_aborted_work(stuck, can_raise=not old.is_exiting and not has_error_code)


def _seconds_for_queued_work(old: Runtime, ends_well: bool) -> float:
    """Python does not tell an exit hook the code of `sys.exit`, so outside a `with` block any code ends well."""
    return 0.9 * old.communicators.timeout if ends_well else _SECONDS_AFTER_A_FAILURE  # At the timeout, nccl ends us.


def _tell_of_aborted_work(why: Cause, *, can_raise: bool) -> None:
    """An aborted call leaves garbage in its output, with no error."""
    lead = "this rank's queued work on the GPU was aborted, so its last results are wrong: "
    if can_raise:
        raise why.as_error(lead) if why.ranks else RankwiseError(f"{lead}{why}")
    notify(f"{lead}{why}", why.ranks)


def _failure_behind(error: BaseException | None) -> BaseException | None:
    if isinstance(error, SystemExit):  # torch.multiprocessing, for one, turns an exception into exit(1).
        error = error.__context__ if error.code else None
    return None if isinstance(error, SystemExit | GeneratorExit) else error


def _cause_elsewhere(old: Runtime, error: BaseException | None) -> Cause | None:
    """If this rank ends because of others. It passes that on, so that those who wait for it do not blame it."""
    if error is None:
        return old.activity.fresh_failure
    if isinstance(error, PeerError):
        return error.cause
    if old.monitor and torch_internals.is_connection_error(error):
        cause = old.monitor.explain_torch_error(error)
        if cause and old.monitor.is_news(cause):
            notify(str(cause), cause.ranks)  # torch's own error, which names nobody, is the one that goes on.
        return cause
    return None


def _departure(old: Runtime, error: BaseException | None) -> Exit:
    """Where the program leaves, unless that is by an exception."""
    here = stacks.frames_in(stacks.chain_of(sys._getframe()))
    if isinstance(error, SystemExit):
        return Exit(stacks.frames_of_error(error), bool(error.code))
    return old.exit_line.read() if old.is_exiting and old.exit_line else Exit(here)


def _ending(old: Runtime, error: BaseException | None, cause: Cause | None, has_left: HasLeft, where: Exit) -> Ending:
    if error is None:
        stack, muted = stacks.condense(where.frames), printable(old.muted_print)
        return Ending("left", "", stack, cause, has_left, where.has_error_code, muted)
    return Ending("raised", summarize(error), stacks.condense(stacks.frames_of_error(error)), cause, has_left)


def _uses_network(world: World) -> bool:
    """Ranks that share a GPU each claim a host of their own."""
    return world.node_count > 1 or "NCCL_HOSTID" in os.environ


def _deliver_last_sends(old: Runtime) -> None:
    """Over a network, a send can be done on the GPU and still wait for its receiver. Aborting would drop it."""
    assert old.world is not None
    for graph in torch_internals.cuda_graphs():
        graph.reset()
    _tear_down(accelerators.on_device(old.world, dist.destroy_process_group), _SECONDS_FOR_LAST_SENDS, is_quiet=True)


def _end_device_groups(old: Runtime, *, aborts: bool, ends_well: bool) -> None:
    """Unlike aborting, destroying waits for the host's other ranks. Both wait until CUDA graphs are freed."""
    assert old.world is not None
    graphs = torch_internals.cuda_graphs()

    def end_groups() -> None:
        for graph in graphs if old.is_exiting else ():
            graph.reset()
        if aborts:
            torch_internals.abort_groups()
        else:
            dist.destroy_process_group()

    # A program that goes on may join again, so it waits for the others.
    may_join_again = ends_well and not aborts and not old.is_exiting
    limit = old.communicators.timeout if may_join_again and not graphs else _SECONDS_TO_TEAR_DOWN
    _tear_down(accelerators.on_device(old.world, end_groups), limit, is_quiet=old.is_exiting and not aborts)
    if aborts:
        wait_for_abandoned_calls(_SECONDS_FOR_ABORTED_WORK)


def _tear_down(end_groups: Callable[[], None], limit: float, *, is_quiet: bool = False) -> None:
    try:
        within(limit, end_groups)
    except TimeoutError:
        if not is_quiet:
            notify(f"torch has not closed its groups within {limit:g} s, so they are left open.")
    except RuntimeError as error:  # It must not take the place of the user's exception.
        notify(f"torch's groups cannot be closed, and are left open ({summarize(error)}).")
