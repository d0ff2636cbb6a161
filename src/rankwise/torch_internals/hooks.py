"""The places at which DDP and FSDP2 wait, for the step timer."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankwise.torch_internals import instances_of, optional

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@optional("timing DDP's backward", lambda call: None)
def call_after_backward(call: Callable[[], None]) -> None:
    """From within backward, or within such a call. They run in the order in which they were asked for."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


@optional("timing DDP's broadcast of buffers", lambda wrap: lambda: None)
def wrap_ddps_broadcast(wrap: Wrap) -> Callable[[], None]:
    """Returns the call that undoes it. The compiler skips DDP's own frames, and must skip the wrapper's too."""
    from torch._compile import _disable_dynamo

    kind = torch.nn.parallel.DistributedDataParallel
    return _wrap_methods([(kind, "_sync_buffers")], lambda method: _disable_dynamo(wrap(method)))


def after_each_ddp(call: Callable[[torch.nn.Module], None]) -> Callable[[], None]:
    """`call` gets the model inside each new DDP wrapper. Unlike a hook on all modules, the compiler never meets it."""

    def wrap(set_up: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(set_up)
        def set_up_and_call(self: Any, *args: Any, **kwargs: Any) -> None:
            set_up(self, *args, **kwargs)
            call(self.module)

        return set_up_and_call

    return _wrap_methods([(torch.nn.parallel.DistributedDataParallel, "__init__")], wrap)


@optional("telling a pipeline from a slow rank", lambda: True)
def has_pipeline_stage() -> bool:
    """Libraries import torch.distributed.pipelining whether they use it or not."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return stages is not None and bool(instances_of(stages._PipelineStageBase))


def fsdp_is_loaded() -> bool:
    return hasattr(sys.modules.get("torch.distributed.fsdp"), "fully_shard")


@optional("timing FSDP2's waits", lambda wrap: lambda: None)
def wrap_fsdps_waits(wrap: Wrap) -> Callable[[], None]:
    """The same for the methods in which the compute stream waits for an all-gather or a reduce-scatter."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    methods: list[tuple[type, str]] = [(FSDPState, "_root_post_backward_final_callback")]
    methods += [(FSDPParamGroup, name) for name in ("pre_forward", "pre_backward", "post_backward")]
    return _wrap_methods(methods, wrap)


def _wrap_methods(methods: Sequence[tuple[type, str]], wrap: Wrap) -> Callable[[], None]:
    originals = {(kind, name): vars(kind)[name] for kind, name in methods}
    wrappers = {method: wrap(original) for method, original in originals.items()}
    for (kind, name), wrapper in wrappers.items():
        setattr(kind, name, wrapper)

    def undo() -> None:
        for (kind, name), original in originals.items():
            if vars(kind)[name] is wrappers[kind, name]:
                setattr(kind, name, original)

    return undo
