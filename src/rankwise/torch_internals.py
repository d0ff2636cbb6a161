"""All that rankwise takes from torch beyond its documented API: private calls, error texts and version checks.

Each has a test in tests/test_torch_internals.py. If one stops working, its feature is off, and says so once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import importlib
import inspect
import json
import os
import re
import struct
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from math import prod
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from rankwise.log import notify
from rankwise.messages import summarize
from rankwise.timeouts import FOREVER

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Stack = Sequence[tuple[str, int, str]]
"""The file, line and function of each frame, outermost first."""


def _optional(
    feature: str, fallback: Callable[..., Any]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Whenever torch does not have the shape that the function expects, `fallback` answers. That is said once."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        owes_notice = True

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            nonlocal owes_notice
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, LookupError, TypeError) as error:
                *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
                if innermost.f_globals.get("__name__", "").partition(".")[0] not in ("rankwise", "torch", "importlib"):
                    raise  # It is the program's own, as from a signal handler.
                if owes_notice:
                    owes_notice = False
                    notify(f"{feature} is off, as torch {torch.__version__} has changed ({summarize(error)}).")
            answer: Result = fallback(*args, **kwargs)
            return answer

        return call

    return decorate


# Versions

GLOO_CONNECTS_LAZILY = torch.__version__ >= "2.8"
LIBUV_TAKES_A_SOCKET = torch.__version__ >= "2.8"
RECORDS_GLOO_CALLS = torch.__version__ >= "2.8"  # Before 2.11, only if TORCH_FR_BUFFER_SIZE is set.
HAS_HASH_STORE = hasattr(dist, "HashStore")


def accelerator_kind() -> str | None:
    """The kind of accelerator that this torch is built for, whether or not there is one."""
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6, without one
        return None
    return None if accelerator is None else accelerator.type


@_optional("binding nccl to its device", lambda: True)
def should_bind_nccl() -> bool:
    """Whether to pass `device_id` for nccl.

    Up to 2.14, the ranks outside a new group then split nccl's communicator even if that group is for gloo, and hang;
    2.7.0 also hangs at random. Later versions look at the backend, and their new nccl guesses an unbound device.
    """
    return "requested_backend" in inspect.signature(dist.distributed_c10d._get_split_source).parameters


def mute_advice_to_bind() -> None:
    """Without `device_id`, torch's barrier warns that it takes the current device. `init` has selected that one."""
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context|No device id is provided")


def all_gather_single(output: torch.Tensor, own: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    # This name and the next changed in 2.13, where the old ones warn.
    (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(output, own, group=group)


def reduce_scatter_single(output: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(output, whole, group=group)


# Error texts

_LOST_CONNECTION = re.compile(r"gloo.transport|caused pair closure")
# nccl's other errors, such as running out of memory, are the rank's own.
_NCCL_LOST_CONNECTION = re.compile(
    r"(?s)NCCL.*(ncclRemoteError|remote process exited|Connection (reset by peer|closed by remote peer))"
)
_FROM_TORCH = re.compile(r"\[(enforce fail at )?\S*gloo\S*:\d+\]|Gloo connect|Application timeout|NCCL ")
_TIMED_OUT = re.compile(r"Timed out waiting (\d+)ms")


def is_connection_error(error: BaseException) -> bool:
    """Whether torch only says that some other rank has gone, or is late."""
    return isinstance(error, RuntimeError) and bool(
        is_from_gloo(error) or _NCCL_LOST_CONNECTION.search(summarize(error))
    )


def is_from_gloo(error: BaseException) -> bool:
    return bool(_LOST_CONNECTION.search(summarize(error)))


def is_bare_connection_error(error: BaseException) -> bool:
    """Whether it is such an error as torch raised it. A program may quote one in an exception of its own."""
    return is_connection_error(error) and bool(_FROM_TORCH.match(str(error)))


def seconds_waited(error: BaseException) -> float | None:
    """The timeout that a gloo call has run into. None for any other error."""
    found = _TIMED_OUT.search(str(error))
    return int(found[1]) / 1000 if found else None


def refused_global(error: BaseException) -> str | None:
    """The class or function that `torch.load(weights_only=True)` has refused."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found else None


# Process groups


def _default_group_alone() -> list[dist.ProcessGroup]:
    return [dist.group.WORLD] if dist.is_initialized() and dist.group.WORLD else []


@_optional("watching torch's groups other than the default one", _default_group_alone)
def all_groups() -> list[dist.ProcessGroup]:
    """The groups that this rank is a member of."""
    return [group for group in dist.distributed_c10d._world.pg_map.copy() if not isinstance(group, int)]


@_optional("counting torch's collectives", lambda group: None)
def sequence_number(group: Any) -> int | None:
    """How many collectives this rank has started in a group or a backend. gloo counts sends and receives too."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # A backend that does not count.
        return None


@_optional("looking into torch's backends", lambda group: {})
def backends_of(group: dist.ProcessGroup) -> dict[str, Any]:
    """By name. A group such as "cpu:gloo,cuda:nccl" has two."""
    backends = (group._get_backend(device) for device in group._device_types)
    unwrapped = (getattr(backend, "wrapped_pg", backend) for backend in backends)  # TORCH_DISTRIBUTED_DEBUG wraps them.
    return {backend.name(): backend for backend in unwrapped}


def is_nccl(backend_name: str) -> bool:
    return backend_name.startswith("nccl")  # From torch 2.15, "nccl" makes one that calls itself nccl2.


def nccl_counter(group: dist.ProcessGroup) -> Callable[[], int | None] | None:
    """A function that tells how many collectives this rank has started on the group's nccl, if it has one.

    nccl leaves sends and receives out of that count. gloo and xccl do not. The function keeps no group alive.
    """
    name = next(filter(is_nccl, backends_of(group)), None)
    reference = weakref.ref(group)

    def count() -> int | None:
        living = reference()
        return None if living is None else sequence_number(backends_of(living).get(name or "", living))

    return count if name else None


def nccl_backends() -> list[Any]:
    groups = all_groups() if dist.is_available() else ()
    return [backend for group in groups for name, backend in backends_of(group).items() if is_nccl(name)]


def nccl_error() -> str | None:
    """Why the watchdog has aborted one of this rank's groups, such as "TIMEOUT". torch 2.6 does not tell."""
    errors = (backend.get_error().name for backend in nccl_backends() if hasattr(backend, "get_error"))
    return next((name for name in errors if name != "SUCCESS"), None)


def splits_new_groups(group: dist.ProcessGroup) -> bool:
    """Whether each `new_group` would split this group's communicator, which takes all its ranks."""
    return group.bound_device_id is not None and should_bind_nccl()


def cuda_graphs() -> list[torch.cuda.CUDAGraph]:
    return instances_of(torch.cuda.CUDAGraph)


@_optional("using a group's own timeout", lambda group: None)
def chosen_timeout(group: dist.ProcessGroup) -> float | None:
    """The group's timeout in seconds, unless it is the default of its backend."""
    backends = backends_of(group)
    timeouts = {backend.options._timeout for backend in backends.values() if hasattr(backend, "options")}
    has_only_nccl = all(map(is_nccl, backends))
    defaults = {dist.constants.default_pg_timeout, dist.constants.default_pg_nccl_timeout if has_only_nccl else None}
    return max((timeout.total_seconds() for timeout in timeouts - defaults), default=None)


def backend_for(group: dist.ProcessGroup | None, kind: str) -> str:
    """The backend that a group has for a kind of device, from such as "cpu:gloo,cuda:nccl"; else gloo."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((backend for device, _, backend in pairs if device == kind), "gloo")


def store_of(group: dist.ProcessGroup) -> dist.Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # torch 2.6 and 2.7


@_optional("ending nccl's unfinished work", lambda: dist.destroy_process_group())
def abort_groups() -> None:
    """Destroy all groups without waiting for their work."""
    default: Any = dist.group.WORLD
    can_abort = torch.__version__ >= "2.7" or any(map(is_nccl, backends_of(default)))
    if can_abort:
        dist.distributed_c10d._abort_process_group(default)
    else:
        dist.destroy_process_group()


def never_destroy(more: object) -> None:
    """In a forked child. gloo's destructors would wait for the parent's threads, and unhook its sockets."""
    keep_forever((more, all_groups()))


def keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# gloo

_UNUSED_TAG = 2**31 - 1
_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"


def _public_gloo(store: dist.Store, rank: int, size: int, *, lazy: bool) -> Callable[[], Any]:
    return lambda: dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=FOREVER))


@_optional("connecting ranks on demand", _public_gloo)
def prepare_gloo(store: dist.Store, rank: int, size: int, *, lazy: bool) -> Callable[[], Any]:
    """Listen, and return the call that makes a gloo backend with no timeout. Unless `lazy`, it waits for all ranks."""
    gloo: Any = dist.ProcessGroupGloo
    how = {"lazy_init": lazy} if GLOO_CONNECTS_LAZILY and _LAZY_INIT not in os.environ else {}
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]  # Sends use only the first.
    options = gloo._Options()
    options._devices = [
        gloo.create_device(interface=interface, **how) if interface else gloo.create_default_device(**how)
    ]
    options._timeout = timedelta(seconds=FOREVER)
    options._threads = 1  # They serve collectives, and we only send and receive.
    return lambda: gloo(store, rank, size, options)


def gloo_address_key(rank: int) -> str:
    """Where a gloo backend puts its address in its store, and where it looks for that of another rank."""
    return f"0/{rank}"


def break_gloo(backend: Any, peers: Iterable[int]) -> bool:
    """Close a gloo backend's connections, so that every call that waits in it raises.

    Nothing in torch does this, but gloo does it itself when a receive times out. So it takes a connection that is
    still open. If none to `peers` is, nothing is changed, and the answer is False.
    """
    for peer in peers:
        try:
            backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except RuntimeError as error:
            if seconds_waited(error) is not None:
                return True
    return False


def torchs_gloo_is_lazy() -> bool:
    """Then a receive may block until the peer connects, whatever its timeout."""
    return os.environ.get(_LAZY_INIT, "0") != "0"


# The flight recorder

_NEEDS_EVERY_MEMBER = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


class RecordedCall(NamedTuple):
    """A gloo collective that this rank has started."""

    backend_id: int
    group_name: str
    name: str
    number: int
    """Which of the group's collectives it is."""
    thread: int
    is_done: bool
    elements: int

    @property
    def needs_every_member(self) -> bool:
        """Whether no member can finish it before all have started it."""
        return self.name.startswith(_NEEDS_EVERY_MEMBER)


@_optional("naming the gloo collective that a rank waits in", dict)
def gloo_progress() -> dict[int, tuple[int, int]]:
    """For each backend with a recorded call, by id: marks of the call last started, and of that last done."""
    if not RECORDS_GLOO_CALLS:
        return {}
    return _marks_in(_recorder(with_entries=False))


@_optional("naming the gloo collective that a rank waits in", lambda: ([], False))
def recorded_gloo_calls() -> tuple[list[RecordedCall], bool]:
    """The last 2,000 or so, oldest first, and whether those are all. It holds the GIL for some 40 ms."""
    if not RECORDS_GLOO_CALLS:
        return [], False
    recorded = _recorder(with_entries=True)
    entries, is_on = recorded.get("entries", ()), bool(recorded["pg_config"])
    calls = [
        RecordedCall(
            backend_id=entry["pg_id"],
            group_name=entry["process_group"][0],
            name=entry["profiling_name"].removeprefix("gloo:").lstrip("_"),
            number=entry["collective_seq_id"],
            thread=int(entry["thread_id"]) if entry["thread_id"].isdigit() else 0,
            is_done=entry["retired"],
            elements=0 if entry["retired"] else sum(map(prod, entry["input_sizes"] + entry["output_sizes"])),
        )
        for entry in entries
        if not entry["is_p2p"]  # Recorded from torch 2.15, under the number of the last collective.
    ]
    return calls, is_on and (not entries or entries[0]["record_id"] == 0)


@_optional("seeing whether the GPU has finished a collective", lambda backend, group_name: None)
def nccl_is_in_a_collective(backend: Any, group_name: str) -> bool | None:
    """True if a collective is unfinished, and False if all of the group's work is done. None if neither is sure.

    It makes no call to CUDA, which could spoil a graph capture. Listing the old backend's entries would.
    """
    c10d: Any = torch._C._distributed_c10d
    if backend.name() != "nccl":
        return has_unfinished_collective(backend.name(), group_name)
    if not hasattr(c10d, "_dump_nccl_trace_json"):
        return None
    started, done = _marks_in(json.loads(c10d._dump_nccl_trace_json(False, False))).get(backend.uid, (-1, -1))
    if started == done:
        return None if started < 0 else False
    return True if started == sequence_number(backend) else None  # Otherwise the mark is that of a send or a receive.


def has_unfinished_collective(backend_name: str, group_name: str) -> bool | None:
    """The same for a backend that torch records through a hook, as it does from 2.15."""
    c10d: Any = torch._C._distributed_c10d
    recorded = json.loads(c10d._dump_fr_trace_json(True, True, backend_name))
    own = [
        each for each in recorded.get("entries", ()) if each["process_group"][0] == group_name and not each["retired"]
    ]
    if any(not entry["is_p2p"] for entry in own):
        return True
    return None if own or not recorded["pg_status"] else False


def _recorder(*, with_entries: bool) -> Any:
    c10d: Any = torch._C._distributed_c10d
    return json.loads(c10d._dump_fr_trace_json(with_entries, False))


def _marks_in(recorded: Any) -> dict[int, tuple[int, int]]:
    return {
        int(backend_id): (int(marks["last_enqueued_collective"]), int(marks["last_completed_collective"]))
        for backend_id, marks in (recorded["pg_status"] or {}).items()
    }


# Python frames inside torch

_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_DDP = (os.path.join("torch", "nn", "parallel", "distributed.py"), os.path.join("torch", "distributed", "utils.py"))
_AUTOGRAD = os.path.join("torch", "autograd", "")
_POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list")
AUTOGRAD_THREAD_PREFIX = "pt_autograd"


class CallArguments(NamedTuple):
    group: dist.ProcessGroup | None
    """None while a group is being made."""
    peers: Sequence[int] | None = None
    """The ranks that it can wait for, if not the whole group. Empty for a receive from any rank."""


def waiting_call(frames: Stack) -> str | None:
    """The call into torch that a stack ends in, if that is one that can wait for other ranks."""
    if not frames:
        return None
    file, _, _ = frames[-1]
    if file.endswith(_C10D):
        return "torch.distributed." + next(function for path, _, function in frames if path.endswith(_C10D))
    if file.endswith(_DDP):
        return "DistributedDataParallel"
    return "backward" if _AUTOGRAD in file else None


def is_autograd_thread(frames: Stack) -> bool:
    """Such a thread starts in C++, and enters Python for the backward of a custom function."""
    return any(_AUTOGRAD in file for file, _, _ in frames[:1])


@_optional("naming the group that a torch.distributed call waits on", lambda frames: None)
def call_arguments(frames: Sequence[FrameType]) -> CallArguments | None:
    """What was passed to the torch.distributed function that a stack ends in, if it ends in one."""
    if not frames or not frames[-1].f_code.co_filename.endswith(_C10D):
        return None
    inside = [frame for frame in frames if frame.f_code.co_filename.endswith(_C10D)]
    if making := [frame for frame in inside if frame.f_code.co_name == "new_group"]:
        return CallArguments(None, _as_ranks(making[0].f_locals["ranks"]))
    function, variables = inside[0].f_code.co_name, inside[0].f_locals
    if function == "init_process_group":
        return CallArguments(None)
    group = variables.get("group") or dist.group.WORLD
    if "group" not in variables or not isinstance(group, dist.ProcessGroup):
        return None
    return CallArguments(group, _peer(group, variables) if function in _POINT_TO_POINT else None)


def _peer(group: dist.ProcessGroup, variables: Mapping[str, Any]) -> list[int]:
    in_job = variables.get("src", variables.get("dst"))
    in_group = variables.get("group_src", variables.get("group_dst"))
    if in_job is not None:
        return [int(in_job)]
    with contextlib.suppress(KeyError):  # Another thread is destroying the group.
        return [] if in_group is None else dist.get_process_group_ranks(group)[in_group : in_group + 1]
    return []


def _as_ranks(ranks: object) -> list[int] | None:
    """Looking at a generator would use it up."""
    return sorted(map(int, ranks)) if isinstance(ranks, list | tuple | range) else None


# DDP's buckets


def _has_plain_buckets(wrapper: Any) -> bool:
    """With unused parameters they never change. A static graph, or a hook with a state, would notice an extra pass."""
    others = wrapper.find_unused_parameters, wrapper.static_graph, wrapper._comm_hooks, wrapper.mixed_precision
    return not any(others) and not wrapper._delay_all_reduce_params and not wrapper._use_python_reducer


@_optional("resuming with DDP's buckets", lambda wrapper: None)
def ddp_bucket_order(wrapper: Any) -> list[int] | None:
    if not _has_plain_buckets(wrapper):
        return None
    if not wrapper._get_ddp_logging_data().get("has_rebuilt_buckets"):
        # The next forward passes would do both.
        wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
        if wrapper._has_rebuilt_buckets:
            wrapper.logger.set_runtime_stats_and_log()
    listed = wrapper._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [int(index) for index in re.findall(r"\d+", listed)] or None


@_optional("resuming with DDP's buckets", lambda wrapper, order: None)
def set_ddp_bucket_order(wrapper: Any, order: Sequence[int]) -> None:
    """DDP takes the order from its first backward pass. So it is shown one, of zeros, in which no model code runs."""
    parameters, are_sparse = wrapper._build_params_for_reducer()
    if not _has_plain_buckets(wrapper) or sorted(order) != [*range(len(parameters))] or any(are_sparse):
        return
    reducer, gradients = wrapper.reducer, [parameter.grad for parameter in parameters]

    def mark_ready(gradient: torch.Tensor) -> None:
        for index in order:
            reducer._autograd_hook(index)

    with torch.inference_mode(False), torch.enable_grad():
        trigger = torch.zeros((), device=parameters[0].device, requires_grad=True)
        trigger.register_hook(mark_ready)
        for parameter in parameters:
            parameter.grad = None
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        trigger.clone().backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


# Which parameters are replicas


def is_dtensor(value: object) -> bool:
    """Without the import, which takes a second."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_fsdp(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return any(isinstance(module, getattr(fsdp, name, ())) for name in ("FSDPModule", "FullyShardedDataParallel"))


def fsdp2_modules(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if hasattr(type(each), "reshard") and is_fsdp(each)]


@_optional("checking FSDP2's parameters while they are unsharded", lambda model: {})
def fsdp_shards(model: torch.nn.Module) -> dict[tuple[int, str], torch.Tensor]:
    """By the module's id and the parameter's name. After a forward pass, a module may hold a whole copy instead."""
    shards = {}
    for module in fsdp2_modules(model):
        for each in (each for group in _fsdp_groups(module) for each in group.fsdp_params):
            shards[id(each._module_info.module), each._module_info.param_name] = each.sharded_param
    return shards


@_optional("telling tensor parallelism from FSDP2", lambda: None)
def fsdp_meshes() -> list[Any] | None:
    """The meshes over which FSDP2 shards and replicates this process's models."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    groups = [group for module in (instances_of(kind) if kind else ()) for group in _fsdp_groups(module)]
    return [each.mesh for group in groups for each in (group.mesh_info, group.post_forward_mesh_info) if each]


def _fsdp_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return [
        *filter(None, state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
    ]


def ignored_by_ddp(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By name, the parameters that a DDP wrapper leaves alone, or that one around this module would."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        module = module.module
    names = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return (
        {name: each for name, each in module.named_parameters(remove_duplicate=False) if name in names} if names else {}
    )


def pass_on_ignored(model: torch.nn.Module, holder: Any, prefix: str) -> None:
    """Make DDP ignore in `holder` what it would in its child `model`."""
    names = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    holder._ddp_params_and_buffers_to_ignore = [*names, *(prefix + name for name in names)]


# Where DDP and FSDP2 wait

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@_optional("timing DDP's backward", lambda call: None)
def call_after_backward(call: Callable[[], None]) -> None:
    """From within backward, or within such a call. They run in the order in which they were asked for."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


@_optional("timing DDP's broadcast of buffers", lambda wrap: lambda: None)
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


@_optional("telling a pipeline from a slow rank", lambda: True)
def has_pipeline_stage() -> bool:
    """Libraries import torch.distributed.pipelining whether they use it or not."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return stages is not None and bool(instances_of(stages._PipelineStageBase))


def fsdp_is_loaded() -> bool:
    return hasattr(sys.modules.get("torch.distributed.fsdp"), "fully_shard")


@_optional("timing FSDP2's waits", lambda wrap: lambda: None)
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


# Checkpoints

PORTABLE_TENSOR_PROPERTIES = 5  # The fields that every supported torch unpickles. 2.16 writes a sixth, but needs none.


def storage_info(file: str, offset: int, length: int) -> object:
    """Where an entry is stored, as `.metadata` records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def times_changed(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. Most optimizers' kernels count."""
    return 0 if tensor.is_inference() else tensor._version


@_optional("reading many tensors in one launch", lambda tensors: [each.abs().max() for each in tensors])
def largest_magnitudes(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """One for each tensor. It is NaN if the tensor has one."""
    return torch._foreach_norm(tensors, float("inf"))


def storage_id(tensor: torch.Tensor) -> int:
    """It is the same for a tensor's views, also if there is no memory."""
    return int(tensor.untyped_storage()._cdata)


def is_zero(optimizer: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, without the import."""
    return isinstance(optimizer, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ()))


def scheduled_rates(scheduler: Any) -> list[Any] | None:
    """The rates at the scheduler's step by its formula, if it has one. Its own steps build on the last rate."""
    return scheduler._get_closed_form_lr() if hasattr(scheduler, "_get_closed_form_lr") else None


def keeping_optimizer_dtypes() -> contextlib.AbstractContextManager[None]:
    """From 2.16, torch can be told not to cast the state that an optimizer loads, and warns if it is not."""
    return getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)()


def dtensor_chunks(tensor: Any) -> list[tuple[tuple[int, ...], torch.Tensor]]:
    """Each block that this rank holds, with its offsets in the whole, as torch.distributed.checkpoint asks for them."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    chunks = enumerate(tensor.__create_chunk_list__())
    return [
        (tuple(each.offsets), tensor.__get_tensor_shard__(MetadataIndex("", each.offsets, at))) for at, each in chunks
    ]


# Loader workers

LOADER_WORKER_NAME = "pt_data_worker"
_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")
_QUEUES = os.path.join("multiprocessing", "queues.py")


@_optional("naming the loader worker that a rank waits for", lambda frames: [])
def awaited_workers(frames: Sequence[FrameType]) -> list[tuple[int, int]]:
    """If a stack waits for a DataLoader: the ids and pids of its workers, first the one whose batch is next."""
    for frame in frames:
        if frame.f_code.co_name == "_get_data" and frame.f_code.co_filename.endswith(_LOADER):
            if (batches := frame.f_locals.get("self")) is None:  # It has returned meanwhile.
                break
            awaited = batches._task_info.get(batches._rcvd_idx, (None,))[0]
            return sorted(enumerate(worker.pid for worker in batches._workers), key=lambda each: each[0] != awaited)
    return []


def init_function_of_worker(frames: Iterable[FrameType]) -> Any:
    """In a loader worker, with the frames of its stack: the loader's `worker_init_fn`."""
    return next((each.f_locals.get("init_fn") for each in frames if is_worker_loop(each)), None)


def is_worker_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_worker_loop"


def frames_of_loading(frames: Stack) -> Stack:
    """Of a worker's stack, what its loop has called. Nothing while it waits for work."""
    start = next((index for index, (_, _, function) in enumerate(frames) if function == "_worker_loop"), len(frames))
    called = frames[start + 1 :]
    is_idle = any(file.endswith(_QUEUES) for file, _, _ in called[:1])
    return () if is_idle else called


@_optional("finding a DataLoader's workers", list)
def loader_workers() -> list[Any]:
    """The processes of the iterators that are alive."""
    kind = torch.utils.data.dataloader._BaseDataLoaderIter  # That of torchdata's loader too.
    return [worker for each in instances_of(kind) for worker in vars(each).get("_workers", ())]


@contextlib.contextmanager
def hiding_loader_worker() -> Iterator[None]:
    """Inside, `get_worker_info` gives None."""
    earlier = _swap_worker_info(None)
    try:
        yield
    finally:
        _swap_worker_info(earlier)


@_optional("sharding a stream that divides itself among loader workers", lambda info: None)
def _swap_worker_info(info: object) -> object:
    worker: Any = torch.utils.data._utils.worker
    earlier, worker._worker_info = worker._worker_info, info
    return earlier


@_optional("shielding the workers of torch's DataLoader", lambda call: None)
def when_loader_worker_starts(call: Callable[[], None]) -> None:
    """In a forked child. If it becomes a DataLoader's worker, `call` runs once torch has set its signal handlers."""
    handling: Any = torch.utils.data._utils.signal_handling
    set_handlers = handling._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        set_handlers()
        call()

    handling._set_worker_signal_handlers = set_handlers_and_call


# The rest

STORE_PING_REPLY = b"\r\n\r\n"  # It makes a line-based server reply too.
STORE_PING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + STORE_PING_REPLY  # validate, its magic number, ping


STORAGE_LOADER = ("torch.storage", "_load_from_bytes")  # What a pickled storage calls, with the bytes of a torch.save.


def instances_of(kind: type[Result]) -> list[Result]:
    """Those that are alive, as torch keeps no list. It takes some 0.1 s for a million objects.

    A list of all objects would hold the tuples that other threads are building, which makes those threads raise.
    """
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]


def compiler_is_loaded() -> bool:
    """It takes seconds to import, and without it nothing has been compiled."""
    return "torch._dynamo" in sys.modules


@_optional("loading the compiler ahead of the tests", lambda: None)
def load_compiler() -> None:
    importlib.import_module("torch._dynamo")


@_optional("unwrapping a compiled model", lambda model: False)
def is_compiled(model: torch.nn.Module) -> bool:
    return compiler_is_loaded() and isinstance(model, sys.modules["torch._dynamo"].OptimizedModule)


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """By module name. `load_state_dict` reads them to convert old entries."""
    return getattr(state_dict, "_metadata", {})


def set_module_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    state_dict._metadata = versions
