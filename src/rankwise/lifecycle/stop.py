"""Taking a Runtime apart: telling the job how this rank ends, and ending torch's groups."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import NamedTuple

import torch.distributed as dist

from rankwise import runtime, stacks
from rankwise.errors import Cause, PeerError, RankwiseError
from rankwise.lifecycle import accelerators
from rankwise.messages import notify, printable, summarize
from rankwise.monitor.agent import Monitor
from rankwise.monitor.protocol import Ending, HasLeft
from rankwise.runtime import Runtime, World
from rankwise.stacks import uncaught_exception
from rankwise.timeouts import wait_for_abandoned_calls, within
from rankwise.torch_internals.connections import is_bare_connection_error, is_connection_error
from rankwise.torch_internals.groups import abort_groups, cuda_graphs

_SECONDS_TO_TEAR_DOWN = 10.0
_SECONDS_FOR_LAST_SENDS = 60.0
_SECONDS_AFTER_A_FAILURE = 1.0
_SECONDS_FOR_ABORTED_WORK = 3.0


@dataclass
class Member:
    """What `init` keeps for the moment at which this rank leaves."""

    runtime: Runtime
    size: int
    script: Sequence[FrameType]
    owned_world: World | None = None
    """None if someone else has made torch's groups, and so ends them."""
    monitor: Monitor | None = None


class Departure(NamedTuple):
    """How a rank leaves a job on accelerators."""

    has_failed: bool
    """It has raised, it follows another rank's failure, or its queued work cannot finish."""
    has_error_code: bool
    is_exiting: bool
    all_leave_together: bool
    uses_network: bool


class Teardown(NamedTuple):
    delivers_sends: bool
    """Over a network, a send can be done on the GPU and still wait for its receiver. Aborting would drop it."""
    aborts: bool
    """Destroying would wait for a rank that goes on, and might return as Python shuts down, which aborts it."""
    waits_for_others: bool
    """A program that goes on may join again."""


def plan_teardown(how: Departure) -> Teardown:
    ends_well = not how.has_failed and not how.has_error_code
    exits_alone = how.is_exiting and not how.all_leave_together
    return Teardown(
        delivers_sends=ends_well and exits_alone and how.uses_network,
        aborts=how.has_failed or exits_alone,
        waits_for_others=ends_well and not how.is_exiting,
    )


@stacks.labelled("joining or leaving")
def leave(member: Member, kind: object, raised: BaseException | None, trace: TracebackType | None) -> None:
    """An exit callback. `raised` may be on its way out of the program, or may only be in an `except` block.

    Python does not tell an exit hook the code of `sys.exit`, so outside a `with` block any code ends well.
    """
    old, monitor, world = member.runtime, member.monitor, member.owned_world
    has_error_code = isinstance(raised, SystemExit) and bool(raised.code)
    error = _failure_behind(raised)
    cause = _cause_elsewhere(member, error)
    ends_groups = world is not None and runtime.default_group() is not None  # The user may have destroyed it.
    has_devices = world is not None and ends_groups and accelerators.are_in_use(world)

    # Others may still need this rank's last collectives. The monitor is on meanwhile, and says if one cannot finish.
    ends_well = error is None and cause is None and not has_error_code
    limit = 0.9 * old.communicators.timeout if ends_well else _SECONDS_AFTER_A_FAILURE  # At the timeout, nccl ends us.
    stuck = accelerators.finish_work(old, limit) if has_devices else None
    if error is None and stuck and stuck.ranks:
        cause = cause or stuck
    in_trouble = member.size > 1 and any(each is not None for each in (error, old.activity.first_failure, stuck))
    if monitor:
        monitor.stop(_ending(member, raised, cause), lingers=not in_trouble)
    old.communicators.close()

    if world and has_devices:
        together = monitor is not None and monitor.all_leave_together
        uses_network = world.node_count > 1 or "NCCL_HOSTID" in os.environ  # as ranks that share a GPU do
        how = Departure(bool(stuck or cause or error), has_error_code, is_exiting, together, uses_network)
        _end_device_groups(world, plan_teardown(how), old.communicators.timeout)
    elif ends_groups and in_trouble:
        _tear_down(dist.destroy_process_group, _SECONDS_TO_TEAR_DOWN)
    elif ends_groups:
        dist.destroy_process_group()
    if in_trouble and (cause or (error and is_connection_error(error))):
        let_culprit_exit_first()
    if stuck and error is None:
        _tell_of_aborted_work(stuck, can_raise=not is_exiting and not has_error_code)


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


def _cause_elsewhere(member: Member, error: BaseException | None) -> Cause | None:
    """If this rank ends because of others. It passes that on, so that those who wait for it do not blame it."""
    if error is None:
        return member.runtime.activity.fresh_failure
    if isinstance(error, PeerError):
        return error.cause
    if member.monitor and is_connection_error(error):
        cause = member.monitor.explain_torch_error(error)
        if cause and member.monitor.is_news(cause):
            notify(str(cause), cause.ranks)  # torch's own error, which names nobody, is the one that goes on.
        return cause
    return None


def _ending(member: Member, raised: BaseException | None, cause: Cause | None) -> Ending:
    groups_live_on = not member.owned_world and not is_exiting and runtime.default_group() is not None
    has_left: HasLeft = "rankwise" if groups_live_on else "everything"
    if (error := _failure_behind(raised)) is not None:
        return Ending("raised", summarize(error), stacks.condense(stacks.frames_of_error(error)), cause, has_left)
    if isinstance(raised, SystemExit):
        frames = stacks.frames_of_error(raised)
    else:  # By the time that exit handlers run, Python has dropped the stack.
        frames = stacks.frames_in(member.script if is_exiting else stacks.chain_of(sys._getframe()))
    activity = member.runtime.activity
    return Ending(
        "left",
        stack=stacks.condense(frames),
        cause=cause,
        has_left=has_left,
        has_error_code=isinstance(raised, SystemExit) and bool(raised.code),
        muted=printable(activity.muted_print),
        stop_reason=activity.stop_reason,
    )


def _end_device_groups(world: World, plan: Teardown, timeout: float) -> None:
    """Unlike aborting, destroying waits for the host's other ranks. Both wait until CUDA graphs are freed."""
    graphs = cuda_graphs()

    def end(end_groups: Callable[[], None], limit: float, *, is_quiet: bool) -> None:
        def free_graphs_and_end() -> None:
            for graph in graphs if is_exiting else ():
                graph.reset()
            end_groups()

        _tear_down(accelerators.on_device(world, free_graphs_and_end), limit, is_quiet=is_quiet)

    if plan.delivers_sends:
        end(dist.destroy_process_group, _SECONDS_FOR_LAST_SENDS, is_quiet=True)
    if not plan.aborts:
        limit = timeout if plan.waits_for_others and not graphs else _SECONDS_TO_TEAR_DOWN
        end(dist.destroy_process_group, limit, is_quiet=is_exiting)
    elif runtime.default_group() is not None:
        end(abort_groups, _SECONDS_TO_TEAR_DOWN, is_quiet=False)
        wait_for_abandoned_calls(_SECONDS_FOR_ABORTED_WORK)


def _tear_down(end_groups: Callable[[], None], limit: float, *, is_quiet: bool = False) -> None:
    try:
        within(limit, end_groups)
    except TimeoutError:
        if not is_quiet:
            notify(f"torch has not closed its groups within {limit:g} s, so they are left open.")
    except RuntimeError as error:  # It must not take the place of the user's exception.
        notify(f"torch's groups cannot be closed, and are left open ({summarize(error)}).")


# The end of the process: leaving the job after the user's own clean-up, and showing why torch lost a connection

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

_HEAD_START = 1.0
is_exiting = False
"""Whether the program has ended, so that no exception can reach it any more."""


def close_at_exit(joined: Runtime) -> Callable[[], None]:
    """Returns the call that cancels it.

    `atexit` would run us before the handlers that the user registered before `init`, which may still communicate.
    Finalizers run from one handler, which importing torch has registered, so after all of those.
    """
    noted: list[BaseException | None] = []

    def close() -> None:
        global is_exiting
        if runtime.current() is joined:  # Not in a forked child.
            is_exiting = True
            joined.close(noted[0] if noted else uncaught_exception())

    def end_of_multiprocessing_child() -> None:
        noted.append(sys.exc_info()[1])  # multiprocessing catches it, and exits with 1.
        if multiprocessing.get_start_method(allow_none=True) != "spawn":  # A forked one runs no finalizer.
            _after_other_threads(close)

    last = weakref.finalize(joined, close)
    in_child = multiprocessing.parent_process() and multiprocessing.util.Finalize(
        None, end_of_multiprocessing_child, exitpriority=0
    )

    def cancel() -> None:
        last.detach()
        if in_child:
            in_child.cancel()

    return cancel


def _after_other_threads(call: Callable[[], None]) -> None:
    """Python waits for the threads only later. Waiting here would hang on a pool, which is ended in between."""

    def others() -> list[threading.Thread]:
        own = threading.current_thread()
        return [
            thread for thread in threading.enumerate() if thread is not own and thread.is_alive() and not thread.daemon
        ]

    def wait_and_call() -> None:
        while running := others():
            running[0].join()
        call()

    if others():
        threading.Thread(target=wait_and_call, name="rankwise-exit").start()
    else:
        call()


def install_excepthook(monitor: Monitor | None, *, restores: ExceptHook) -> Callable[[], None]:
    """Show the first cause in place of torch's "Connection closed by peer". Returns the call that undoes it.

    It only changes what is shown. Programs and C extensions also call the hook for errors that they survive.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if monitor and (cause := _cause_of(error)):
            monitor.is_news(cause)
            kind, error = PeerError, with_its_cause(error)
        previous(kind, error, trace)

    def uninstall() -> None:
        nonlocal previous
        previous = restores  # If another hook has wrapped ours, that must no longer lead to torch's.
        if sys.excepthook is hook:
            sys.excepthook = restores

    sys.excepthook = hook
    return uninstall


def with_its_cause(error: BaseException) -> BaseException:
    """A PeerError in place of torch's "Connection closed by peer", if the cause is known."""
    cause = _cause_of(error)
    if cause is None:
        return error
    clearer = cause.as_error().with_traceback(error.__traceback__)
    clearer.__context__ = error.__context__
    return clearer


def _cause_of(error: BaseException) -> Cause | None:
    monitor = runtime.current().activity.monitor
    return monitor.explain_torch_error(error) if monitor and is_bare_connection_error(error) else None


def let_culprit_exit_first() -> None:
    """Launchers take the first process that fails for the cause, and pass on its exit code."""
    if is_exiting:
        time.sleep(_HEAD_START)
    else:
        weakref.finalize(sys, time.sleep, _HEAD_START)
