"""Taking a Runtime apart: telling the job how this rank ends, and ending torch's groups."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType

import torch.distributed as dist

from rankwise import runtime, torch_internals
from rankwise.errors import LaunchError, PeerError
from rankwise.lifecycle import accelerators, exits
from rankwise.log import notify
from rankwise.messages import summarize
from rankwise.monitor import stacks
from rankwise.monitor.records import Cause, Ending, HasLeft
from rankwise.runtime import Runtime
from rankwise.timeouts import within

# Closing a gloo connection drops what is still unsent, and rank 0 takes the store with it.
# So a rank that is done stays this long for the others.
_LINGER = 3.0
_SECONDS_TO_TEAR_DOWN = 10.0


def leave(
    old: Runtime, kind: object, error: BaseException | None, trace: TracebackType | None, *, owns_groups: bool
) -> None:
    """An exit callback. `error` may be on its way out of the program, or may only be in an `except` block."""
    assert old.world is not None
    has_error_code = isinstance(error, SystemExit) and bool(error.code)
    error = _failure_behind(error)
    cause = _cause_elsewhere(old, error)
    in_trouble = old.world.size > 1 and (error is not None or old.failure is not None)
    ends_groups = owns_groups and runtime.default_group() is not None  # The user may have destroyed it.
    has_devices = accelerators.are_in_use(old.world)

    # Others may still need this rank's last collectives. The monitor is on meanwhile, and says if one cannot finish.
    # Python does not tell an exit hook the code of `sys.exit`, so outside a `with` block any code waits here.
    is_stuck = False
    if ends_groups and has_devices and not (error is not None or cause or has_error_code):
        limit = 0.9 * old.communicators.timeout  # At the timeout, nccl ends the process.
        is_stuck = in_trouble = not accelerators.finish_work(old, limit)
        cause = old.monitor.obstacle if is_stuck and old.monitor else cause

    if old.monitor:
        has_left: HasLeft = "everything" if owns_groups or old.is_exiting else "rankwise"
        old.monitor.stop(_ending(error, cause, has_left), linger=0 if in_trouble else _LINGER)
    old.communicators.close()

    if ends_groups and has_devices:
        is_fatal = isinstance(error, LaunchError) or (error is not None and old.is_exiting)
        _end_device_groups(old, is_hopeless=is_stuck or is_fatal or cause is not None)
    elif ends_groups and in_trouble:
        _tear_down_with_a_limit(dist.destroy_process_group)
    elif ends_groups:
        dist.destroy_process_group()
    if in_trouble and (cause or (error and torch_internals.is_connection_error(error))):
        exits.let_culprit_exit_first(now=old.is_exiting)


def _failure_behind(error: BaseException | None) -> BaseException | None:
    if isinstance(error, SystemExit):  # torch.multiprocessing, for one, turns an exception into exit(1).
        error = error.__context__ if error.code else None
    return None if isinstance(error, SystemExit | GeneratorExit) else error


def _cause_elsewhere(old: Runtime, error: BaseException | None) -> Cause | None:
    """If this rank ends because of others. It passes that on, so that those who wait for it do not blame it."""
    if error is None:
        return old.activity.fresh_failure
    if isinstance(error, PeerError):
        known = (cause for cause in old.activity.failures.copy().values() if str(error).endswith(cause.text))
        return next(known, None) or Cause(str(error), error.ranks)
    if old.monitor and torch_internals.is_connection_error(error):
        cause = old.monitor.explain_torch_error(error)
        if cause and old.monitor.is_news(cause):
            notify(cause.text)  # torch's own error, which names nobody, is the one that goes on.
        return cause
    return None


def _ending(error: BaseException | None, cause: Cause | None, has_left: HasLeft) -> Ending:
    if error is None:
        return Ending("left", cause=cause, has_left=has_left)
    return Ending("raised", summarize(error), stacks.condense(stacks.frames_of_error(error)), cause, has_left)


def _end_device_groups(old: Runtime, *, is_hopeless: bool) -> None:
    """Destroying waits for unfinished work, so work that cannot finish is aborted. Both wait for CUDA graphs to die."""
    assert old.world is not None
    aborts = is_hopeless or not accelerators.finish_work(old, _SECONDS_TO_TEAR_DOWN)
    graphs = torch_internals.cuda_graphs() if old.is_exiting else []

    def tear_down() -> None:
        for graph in graphs:
            graph.reset()
        torch_internals.abort_groups() if aborts else dist.destroy_process_group()

    _tear_down_with_a_limit(accelerators.on_device(old.world, tear_down))


def _tear_down_with_a_limit(tear_down: Callable[[], None]) -> None:
    try:
        within(_SECONDS_TO_TEAR_DOWN, tear_down)
    except TimeoutError:
        notify(f"torch has not closed its groups within {_SECONDS_TO_TEAR_DOWN:g} s, so they are left open.")
    except RuntimeError as error:  # It must not take the place of the user's exception.
        notify(f"torch's groups cannot be closed, and are left open ({summarize(error)}).")
