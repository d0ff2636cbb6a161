"""How long a step takes on this rank, and for how much of that the rank waits for others.

On a GPU the host runs ahead, so its clock says little. There the times are those of events in the stream, which are
read once they have passed. A wait thus counts only as far as it leaves the GPU without work.
"""

import collections
import contextlib
import enum
import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise.monitor.protocol import StepTime
from rankwise.monitor.stragglers import steps_to_time
from rankwise.torch_internals.groups import accelerator_kind
from rankwise.torch_internals.hooks import (
    after_each_ddp,
    call_after_backward,
    fsdp_is_loaded,
    has_pipeline_stage,
    wrap_ddps_broadcast,
    wrap_fsdps_waits,
)

_GOLDEN_RATIO = 0.6180339887  # Its multiples choose steps evenly, and in no rhythm that a loop could share.
_STEPS_PER_RESTART = 1_000_003
_MOST_MARKS = 10_000
_MOST_STEPS_AHEAD = 64
_SECONDS_OF_RATE = 30
_PAUSE_PER_EVENT = 0.005  # An event costs some 15 µs. So much time passes for each before the next timed step.


class StepEnd(enum.IntEnum):
    """What ends a step. The last of these that the program has shown is the one that counts."""

    RANKWISE_CALL = 0
    BACKWARD = 1
    OPTIMIZER = 2


class _StepCount(NamedTuple):
    time: float
    steps: int


class _TimedStep(NamedTuple):
    number: int
    marks: list[Any]


class StepTimer:
    """For the training loop, and autograd's threads while it waits for them. The monitor only reads.

    It times about one step in `interval` seconds. All ranks choose the same steps, from their numbers.
    With no `device`, it takes the one that the program has selected by its first step.
    """

    def __init__(self, device: torch.device | None, interval: float) -> None:
        self.steps = self.optimizer_steps = 0
        self.steps_per_second = 0.0
        self.device_memory = 0
        """The most bytes that tensors have taken."""
        self._times: collections.deque[StepTime] = collections.deque(maxlen=256)
        self.step_end = StepEnd.RANKWISE_CALL
        self._device = device
        self._is_waiting = False
        self._has_stages: bool | None = None
        self._module: Any = None  # From the first step on, if the device is an accelerator.
        self._least_interval = self._interval = interval
        self._marks: list[Any] | None = None  # Of a timed step: its start, and each wait's start and end.
        self._unread: collections.deque[_TimedStep] = collections.deque()
        self._counts: collections.deque[_StepCount] = collections.deque(maxlen=_SECONDS_OF_RATE)
        self._share_to_time = 0.0
        self._number = self._restarts = 0  # The step's number is the same on all ranks.
        self._main_thread = threading.main_thread().ident

    @property
    def is_timing(self) -> bool:
        return self._marks is not None

    def take_times(self) -> list[StepTime]:
        """The steps that were timed since the last call."""
        return [self._times.popleft() for _ in range(len(self._times))]

    def begin_wait(self) -> bool:
        """False inside another wait."""
        if self._is_waiting:
            return False
        self._is_waiting = True
        self._mark()
        return True

    def end_wait(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._mark()

    def begin_call(self, *, on_purpose: bool) -> bool:
        """`begin_wait` for one of our collectives. What another thread waits for costs the loop nothing."""
        if threading.get_ident() != self._main_thread:
            return False
        if on_purpose:  # A wait on purpose makes no rank slow.
            self._marks = None
        return self.begin_wait()

    def end_call(self, *, is_of_whole_job: bool, on_purpose: bool) -> None:
        self.end_wait()
        if is_of_whole_job and on_purpose:  # The main rank may have taken steps of its own meanwhile.
            self._restarts += 1
            self._number = self._restarts * _STEPS_PER_RESTART
        if is_of_whole_job:
            self.end_step(StepEnd.RANKWISE_CALL)

    def end_step(self, kind: StepEnd) -> None:
        self.end_wait()
        if kind < self.step_end:
            return
        if kind > self.step_end:
            self.step_end, self._marks, self._has_stages = kind, None, None
            self._counts.clear()
        self._mark()
        if marks := self._marks:
            self._unread.append(_TimedStep(self._number, marks))
        self.steps += 1
        self.optimizer_steps += kind is StepEnd.OPTIMIZER
        self._number += 1
        now = time.monotonic()
        if not self._counts or now >= self._counts[-1].time + 1:
            self._update_figures(now)
        if self._unread:
            self._read_marks()
        is_chosen = self._number * _GOLDEN_RATIO % 1 < self._share_to_time
        self._marks = [] if is_chosen and len(self._unread) < _MOST_STEPS_AHEAD else None
        self._mark()

    def _update_figures(self, now: float) -> None:
        if not self._counts:
            self._device = self._device or _selected_device()
            self._module = None if self._device.index is None else torch.get_device_module(self._device)
        self._counts.append(_StepCount(now, self.steps))
        pairs = itertools.pairwise(self._counts)
        spans = sorted((end.time - start.time, end.steps - start.steps) for start, end in pairs)
        if spans := spans[:-1] or spans:  # The longest may hold an evaluation.
            rate = sum(steps for _, steps in spans) / sum(seconds for seconds, _ in spans)
            # A pipeline's first stage ends last in every step, and we do not see for whom it has waited.
            if self._has_stages is None:
                self._has_stages = has_pipeline_stage()
            self._share_to_time = 0 if self._has_stages else 1 / (rate * self._interval)
            self.steps_per_second = rate if self.step_end > StepEnd.RANKWISE_CALL else 0.0
        # Not from the monitor's thread, which would hold the GIL while it waits for the allocator's lock.
        with contextlib.suppress(RuntimeError, AttributeError):
            self.device_memory = self._module.max_memory_allocated(self._device) if self._module else 0

    def _mark(self) -> None:
        if (marks := self._marks) is None:
            return
        mark = self._record_event() if self._module else time.perf_counter()
        if mark is None:
            self._marks = None
        elif len(marks) >= _MOST_MARKS:
            self._marks, self._interval = None, max(self._least_interval, len(marks) * _PAUSE_PER_EVENT)
        else:
            marks.append(mark)

    def _record_event(self) -> Any:
        with contextlib.suppress(RuntimeError):  # After a fault on the GPU, it is the user's next call that raises.
            if not self._is_capturing():
                event = self._module.Event(enable_timing=True)
                event.record(self._module.current_stream(self._device))
                return event
        return None

    def _read_marks(self) -> None:
        try:
            while self._unread and self._have_passed(self._unread[0].marks):
                step, marks = self._unread.popleft()
                times = [marks[0].elapsed_time(mark) / 1000 for mark in marks] if self._module else marks
                waits = [end - start for start, end in zip(times[1:-1:2], times[2::2], strict=False)]
                self._times.append(StepTime(step, len(waits), round(times[-1] - times[0], 6), round(sum(waits), 6)))
                if self._module:
                    self._interval = max(self._least_interval, len(marks) * _PAUSE_PER_EVENT)
        except (RuntimeError, IndexError):  # A fault on the GPU, or a second thread that trains.
            self._unread.clear()

    def _have_passed(self, marks: list[Any]) -> bool:
        return not self._module or (not self._is_capturing() and all(event.query() for event in reversed(marks)))

    def _is_capturing(self) -> bool:
        """An event would become a part of the graph, and asking for one would spoil it."""
        return hasattr(self._module, "is_current_stream_capturing") and self._module.is_current_stream_capturing()


def timer_for(device: torch.device | None, size: int, threshold: float) -> StepTimer:
    return StepTimer(device, threshold / steps_to_time(size) if size > 1 else math.inf)


def _selected_device() -> torch.device:
    """It does not start an accelerator that the program has not used."""
    kind = accelerator_kind() or "cuda"
    module = torch.get_device_module(kind)
    is_used = hasattr(module, "is_initialized") and module.is_initialized()
    return torch.device(kind, module.current_device()) if is_used else torch.device("cpu")


# Telling the timer where torch's steps end, and where DDP and FSDP2 wait.
#
# Nothing is stored in a model, so it pickles and copies as before. Inside compiled code the hooks do nothing.


class TorchHooks:
    def __init__(self, timer: StepTimer, *, times_waits: bool) -> None:
        self._timer, self._undo = timer, contextlib.ExitStack()
        self._counted_optimizer: int | None = None  # by id
        self._other_optimizers: set[int] = set()  # those that have stepped since it did
        self._watched: weakref.WeakSet[Module] = weakref.WeakSet()
        self._looks_for_fsdp = times_waits

        def on_optimizer_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
            if not torch.compiler.is_compiling():
                self._count_step(id(optimizer))

        self._undo.enter_context(register_optimizer_step_post_hook(on_optimizer_step))
        self._undo.callback(after_each_ddp(self._watch_backward))
        if times_waits:
            self._undo.callback(wrap_ddps_broadcast(self._as_wait))

    def remove(self) -> None:
        self._undo.close()

    def _count_step(self, optimizer: int) -> None:
        """A step with several optimizers is one step."""
        if optimizer != self._counted_optimizer and optimizer not in self._other_optimizers:
            self._other_optimizers.add(optimizer)
            return
        self._counted_optimizer = optimizer
        self._other_optimizers.clear()
        if self._looks_for_fsdp and fsdp_is_loaded():  # It takes a second to import.
            self._looks_for_fsdp = False
            self._undo.callback(wrap_fsdps_waits(self._as_wait))
        self._timer.end_step(StepEnd.OPTIMIZER)

    def _as_wait(self, method: Callable[..., Any]) -> Callable[..., Any]:
        timer = self._timer

        @functools.wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not timer.begin_wait():
                return method(*args, **kwargs)
            try:
                return method(*args, **kwargs)
            finally:
                timer.end_wait()

        return timed

    def _watch_backward(self, model: Module) -> None:
        """DDP's wait begins with the last gradient, and ends in a callback after backward. Ours comes after that."""
        timer = self._timer

        def on_last_gradient() -> None:
            if (timer.is_timing or timer.step_end <= StepEnd.BACKWARD) and timer.begin_wait():
                call_after_backward(queue_behind_ddp)

        def queue_behind_ddp() -> None:
            call_after_backward(functools.partial(timer.end_step, StepEnd.BACKWARD))

        if model not in self._watched:
            self._watched.add(model)
            self._undo.callback(_LastGradient(model, on_last_gradient).remove)


class _LastGradient:
    """It hooks all parameters for one backward pass, and from then on only the one whose gradient came last."""

    def __init__(self, model: Module, call: Callable[[], None]) -> None:
        self._call = call
        self._order: dict[int, None] | None = {}  # of the first pass
        trained = (each for each in model.parameters() if each.requires_grad and not is_lazy(each))
        self._handles = {
            index: parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, index))
            for index, parameter in enumerate(trained)
        }

    def remove(self, *, but: int | None = None) -> None:
        for index in self._handles.keys() - {but}:
            if handle := self._handles.pop(index, None):
                handle.remove()

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        if (order := self._order) is not None:
            if index not in order:
                order[index] = None
                return
            self._order = None
            self.remove(but=[*order][-1])
        if index in self._handles:
            self._call()
