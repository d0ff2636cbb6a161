"""This process's threads, as the probe describes them."""

import os
import threading
from collections.abc import Container, Hashable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from rankwise import stacks
from rankwise.messages import summarize
from rankwise.monitor.protocol import Thread
from rankwise.timeouts import ServiceThread
from rankwise.torch_internals.frames import CallArguments, call_arguments, is_new_forward, waiting_call
from rankwise.torch_internals.loaders import awaited_workers

_IDLE_IN = tuple(os.sep + name for name in ("threading.py", "selectors.py", os.path.join("futures", "thread.py")))
_JOINS = {"threading.py": ("join", "_shutdown"), "_base.py": ("result", "exception", "wait", "as_completed")}


class ThreadSample(NamedTuple):
    frames: list[stacks.Frame]
    instruction: int
    is_new_forward: bool
    """An evaluation may spend nearly all its time in one call, so that its stack looks the same in each sample."""
    arguments: CallArguments | None
    workers: Sequence[tuple[int, int]]
    """The ids and pids of a DataLoader's workers, if it waits for one."""


def sample_threads(wanted: Container[int | None] | None) -> dict[int, ThreadSample]:
    """By thread id. A pool may have hundreds of idle threads, so of those only the `wanted` are taken, if given."""
    tops = stacks.other_threads()
    return {
        thread: _sample(top)
        for thread, top in tops.items()
        if wanted is None or thread in wanted or not top.f_code.co_filename.endswith(_IDLE_IN)
    }


def describe_threads(
    samples: dict[int, ThreadSample], still: Mapping[int, float], *, with_exceptions: bool
) -> list[Thread]:
    """The main thread; then those that run the user's code; then those in a library."""
    main = threading.main_thread().ident
    known = {thread.ident: thread for thread in threading.enumerate()}
    handling = stacks.handled_exceptions() if with_exceptions else {}
    shown = [thread for thread, sample in samples.items() if thread == main or stacks.leaves_python(sample.frames)]
    shown.sort(key=lambda thread: (thread != main, not stacks.has_users_code(samples[thread].frames)))
    programs = {thread: stacks.before_debugger(whole_stack(samples, thread)) for thread in shown}
    return [
        Thread(
            id=thread,
            stack=stacks.condense(programs[thread]),
            name=known[thread].name if thread in known else "a thread of torch",
            is_joining=_is_joining(samples[thread].frames),
            handling=summarize(handling[thread]) if thread in handling else "",
            site=stacks.site(programs[thread]),
            inside=_inside(samples[thread]),
            still=still[thread],
        )
        for thread in shown
        if not isinstance(known.get(thread), ServiceThread)
    ]


def whole_stack(samples: dict[int, ThreadSample], thread: int) -> list[stacks.Frame]:
    return stacks.continued(samples[thread].frames, (other.frames for other in samples.values()))


def frames_of_main_thread() -> list[stacks.Frame]:
    return stacks.frames_in(stacks.chain_of_other(stacks.other_threads().get(threading.main_thread().ident or 0)))


def _sample(top: FrameType) -> ThreadSample:
    chain = stacks.chain_of_other(top)
    arguments, workers = call_arguments(chain), awaited_workers(chain)
    return ThreadSample(stacks.frames_in(chain), top.f_lasti, is_new_forward(chain), arguments, workers)


def _inside(sample: ThreadSample) -> str:
    frames = sample.frames
    if len(stacks.before_debugger(frames)) < len(frames):
        return "debugger"
    if "checkpoint" in (work := stacks.work_in(frames)):
        return "checkpoint"
    if "joining or leaving" in work:
        return "rankwise"
    return "DataLoader" if sample.workers else waiting_call(frames) or ""


def _is_joining(frames: Sequence[stacks.Frame]) -> bool:
    return any(function in _JOINS.get(os.path.basename(file), ()) for file, _, function in frames[-3:])


# For how long the probe has seen the same thing


class Stopwatch:
    """Since when each thing has been seen in every sample. A thing that one sample does not ask for starts again."""

    def __init__(self) -> None:
        self.now = 0.0
        self._seen: dict[Hashable, float] = {}
        self._seen_before: dict[Hashable, float] = {}

    def next_sample(self, now: float) -> None:
        self.now, self._seen_before, self._seen = now, self._seen, {}

    def since(self, *thing: Hashable) -> float:
        return self._seen.setdefault(thing, self._seen_before.get(thing, self.now))
