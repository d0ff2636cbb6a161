"""Telling the timer where torch's steps end, and where DDP and FSDP2 wait.

Nothing is stored in a model, so it pickles and copies as before. Inside compiled code the hooks do nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise.monitor.timing.timer import StepEnd, StepTimer
from rankwise.torch_internals.hooks import (
    after_each_ddp,
    call_after_backward,
    fsdp_is_loaded,
    wrap_ddps_broadcast,
    wrap_fsdps_waits,
)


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
