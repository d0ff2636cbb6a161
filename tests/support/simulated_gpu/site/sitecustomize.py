"""Gives each Python that has this folder on its PYTHONPATH the simulated GPU. These are the parts of `torch.cuda`."""

import contextlib
import ctypes
import importlib.util
import json
import os
import types
from datetime import timedelta

ctypes.CDLL(importlib.util.find_spec("_simulated_gpu").origin)

import torch  # noqa: E402

native = importlib.import_module("_simulated_gpu")


def has_fault(name):
    return os.environ.get("SIMULATED_GPU_FAULT") == name


def index_of(device):
    return torch.cuda._get_device_index(device, optional=True)


def is_available():
    """It starts the driver, which does not survive a fork."""
    vars(torch.cuda).setdefault("started_by", os.getpid())
    return not has_fault("driver")


def start():
    if vars(torch.cuda).get("started_by", os.getpid()) != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if has_fault("driver"):
        raise RuntimeError("CUDA driver initialization failed, you might not have a CUDA gpu.")
    torch.cuda._initialized = True


def device_count():
    """It asks NVML, which works without CUDA, and under MIG counts cards that CUDA does not show."""
    return native.device_count() + has_fault("mig")


def set_device(device):
    start()
    native.set_device(index_of(device))


def exchange_device(index):
    before = native.current_device()
    native.set_device(index if index >= 0 else before)
    return before


def get_device_properties(device=None):
    start()
    index = index_of(device)
    if index >= native.device_count():
        raise RuntimeError("device >= 0 && device < num_gpus INTERNAL ASSERT FAILED")
    uuid = f"58580000-0000-0000-0000-{0 if has_fault('uuid') else index + 1:012}"
    address = {"pci_domain_id": 0, "pci_bus_id": index, "pci_device_id": 0}
    return types.SimpleNamespace(name="Simulated GPU", uuid=uuid, major=9, minor=0, **address)


def manual_seed_all(seed):
    for index in range(64):
        native.set_random_state(index, seed % 2**64, 0)


def manual_seed(seed):
    manual_seed_all(seed)


def get_rng_state(device="cuda"):
    return torch.tensor(native.random_state(index_of(device)), dtype=torch.uint64, device="cpu").view(torch.uint8)


def set_rng_state(state, device="cuda"):
    native.set_random_state(index_of(device), *state.view(torch.uint64).tolist())


@contextlib.contextmanager
def graph(cuda_graph):
    native.synchronize()
    cuda_graph.capture_begin()
    yield
    cuda_graph.capture_end()


def dump_nccl_trace_json(with_entries=True, only_active=False):
    assert not with_entries, "listing the entries queries CUDA events, which spoils a graph capture"
    is_on = os.environ.get("TORCH_FR_BUFFER_SIZE") != "0"
    status = {
        uid: {"last_enqueued_collective": str(enqueued), "last_completed_collective": str(completed)}
        for uid, (enqueued, completed) in enumerate(native.progress())
        if is_on and enqueued >= 0
    }
    return json.dumps({"pg_status": status}).encode()


def move_storage(storage, location):
    if location.startswith("cuda"):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()
    return None


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def clone_storage(storage, on_cpu=torch.UntypedStorage.clone):
    return bytes_of(storage).clone().untyped_storage() if storage.is_cuda else on_cpu(storage)


def resize_storage(storage, size, on_cpu=torch.UntypedStorage.resize_):
    """It only ever grows."""
    return bytes_of(storage).resize_(size).untyped_storage() if storage.is_cuda else on_cpu(storage, size)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return torch.accelerator.current_stream()


torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone_storage, resize_storage
vars(torch.cuda).update(
    {each.__name__: each for each in (device_count, set_device, get_device_properties, graph)},
    **{each.__name__: each for each in (manual_seed, manual_seed_all, get_rng_state, set_rng_state)},
    init=start,
    _lazy_init=start,
    _lazy_call=lambda call, **options: None,
    is_available=is_available,
    current_device=native.current_device,
    _exchange_device=exchange_device,
    _maybe_exchange_device=exchange_device,
    synchronize=native.synchronize,
    set_sync_debug_mode=lambda mode: native.forbid_waits(mode == "error"),
    max_memory_allocated=lambda device=None: 0,
    _sleep=native.sleep,
    current_stream=torch.accelerator.current_stream,
    Stream=Stream,
    stream=contextlib.nullcontext,
    Event=torch.Event,
    CUDAGraph=native.CUDAGraph,
    is_current_stream_capturing=native.is_capturing,
    nccl=types.SimpleNamespace(version=lambda: (0, 0, 0)),
)
torch.serialization.register_package(0, lambda storage: None, move_storage)
torch._C._distributed_c10d._dump_nccl_trace_json = dump_nccl_trace_json
vars(torch.distributed.distributed_c10d).update(
    ProcessGroupNCCL=native.ProcessGroupNCCL, _NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10)
)
torch.distributed.constants.default_pg_nccl_timeout = timedelta(minutes=10)
