"""A GPU and nccl for a machine that has neither. It patches torch for good, so use it only in a `ranks` test.

A tensor is "on the GPU" if its storage carries a mark, which every operation passes on, in backward too.
"""

import contextlib
import dataclasses
import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import rankwise as rw
from rankwise import runtime
from rankwise.collectives import accelerator, buffers

_NCCL_DTYPES = ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
_SYNCHRONISING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")


class RefusedError(AssertionError):
    """What a real GPU or nccl would not do, or not without waiting."""


def require(condition, complaint):
    if not condition:
        raise RefusedError(complaint)


def is_marked(tensor):
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def mark(tensor, on_gpu=True):
    if on_gpu:
        tensor.untyped_storage().on_gpu = True
    return tensor


class RealGpu:
    def __init__(self):
        self.device = rw.device()

    @contextlib.contextmanager
    def never_waiting(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch calls it a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class FakeGpu(TorchDispatchMode):
    """Rank r has the device cuda:r, and every group has `backend` for it."""

    def __init__(self, backend="nccl"):
        super().__init__()
        self.device, self._may_wait = torch.device("cuda", rw.rank()), True
        world = dataclasses.replace(rw.init(), device=self.device)
        buffers.joined_world = lambda: world
        dist.get_backend_config = lambda group=None: f"cuda:{backend}"
        self.nccl = accelerator.dist = StrictNccl()
        for name in ("all_gather_single", "reduce_scatter_single"):
            setattr(dist, name, getattr(self.nccl, name))
        peers = runtime.current().communicators.job.peers
        if peers.size > 1:
            peers.backend = HostOnly(peers.backend)
        self._patch_tensors()
        self.__enter__()

    @contextlib.contextmanager
    def never_waiting(self):
        self._may_wait = False
        try:
            yield
        finally:
            self._may_wait = True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_gpu = any(map(is_marked, tensors))
        if on_gpu:
            require(all(is_marked(each) or not each.ndim for each in tensors), f"{func} mixes devices")
            require(self._may_wait or func.overloadpacket.__name__ not in _SYNCHRONISING, f"{func} waits for the GPU")
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            mark(each, on_gpu and isinstance(each, torch.Tensor))
        return result

    def _is_gpu(self, device):
        device = torch.device(device or "cpu")
        require(device.type != "cuda" or device == self.device, f"{device} is not this rank's GPU")
        return device.type == "cuda"

    def _patch_tensors(self):
        real_to, real_empty = torch.Tensor.to, torch.empty

        def to(tensor, target):
            if isinstance(target, torch.dtype):
                return real_to(tensor, target)
            if isinstance(target, torch.Tensor):
                return to(to(tensor, target.device), target.dtype)
            if self._is_gpu(target) == is_marked(tensor):
                return tensor
            require(self._may_wait or not tensor.numel(), "a copy between host and GPU")
            return Move.apply(tensor)

        def host_only(name, real, tensor, *args):
            require(not is_marked(tensor) or (name == "tolist" and self._may_wait), f"{name}() of a tensor on the GPU")
            return real(tensor, *args)

        torch.empty = lambda *size, device=None, **options: mark(real_empty(*size, **options), self._is_gpu(device))
        torch.Tensor.to = to
        torch.Tensor.cpu = lambda tensor: to(tensor, "cpu")
        torch.Tensor.is_cpu = property(lambda tensor: not is_marked(tensor))
        torch.Tensor.device = property(lambda tensor: self.device if is_marked(tensor) else buffers.CPU)
        for name in ("data_ptr", "numpy", "tolist"):
            guarded = functools.partial(host_only, name, getattr(torch.Tensor, name))
            setattr(torch.Tensor, name, lambda tensor, *args, guarded=guarded: guarded(tensor, *args))


class Move(torch.autograd.Function):
    """From the host to the GPU, or back."""

    @staticmethod
    def forward(ctx, tensor):
        with _disable_current_modes():
            return mark(tensor.clone(), not is_marked(tensor))

    @staticmethod
    def backward(ctx, gradient):
        return Move.apply(gradient)


class HostOnly:
    def __init__(self, gloo):
        self._gloo = gloo

    def __getattr__(self, name):
        def post(tensors, peer, tag):
            require(not any(map(is_marked, tensors)), "gloo cannot send a tensor on the GPU")
            return getattr(self._gloo, name)(tensors, peer, tag)

        return post


def operation(method):
    @functools.wraps(method)
    def checked(self, *args, group):
        self.calls.append(method.__name__)
        for tensor in (arg for arg in args if isinstance(arg, torch.Tensor)):
            require(is_marked(tensor), "nccl takes no CPU tensor")
            require(tensor.is_contiguous(), "nccl takes only contiguous tensors")
            require(str(tensor.dtype).removeprefix("torch.") in _NCCL_DTYPES, f"nccl has no {tensor.dtype}")
        with _disable_current_modes():
            method(self, *args, group=group)

    return checked


class StrictNccl:
    """In place of torch.distributed. The values move over the real gloo group."""

    ReduceOp = dist.ReduceOp

    def __init__(self):
        self.calls = []

    @operation
    def all_gather_single(self, output, own, *, group):
        parts = _exchange("all_gather", own, group)
        require(output.dtype == own.dtype and output.numel() == len(parts) * own.numel(), "unequal sizes")
        output.view(-1).copy_(torch.stack(parts).view(-1))

    @operation
    def broadcast(self, tensor, source, *, group):
        parts = _exchange(f"broadcast from {source}", tensor, group)
        tensor.copy_(parts[dist.get_group_rank(group or dist.group.WORLD, source)])

    @operation
    def all_reduce(self, tensor, op=dist.ReduceOp.SUM, *, group):
        # These lose a NaN, as nccl may, and the sum of bools is their maximum.
        combine = {"SUM": torch.add, "MIN": torch.fmin, "MAX": torch.fmax}[op.name]
        tensor.copy_(functools.reduce(combine, _exchange(op.name, tensor, group)))

    @operation
    def reduce_scatter_single(self, output, whole, *, group):
        parts = _exchange("reduce_scatter", whole, group)
        require(output.dtype == whole.dtype and whole.numel() == len(parts) * output.numel(), "unequal sizes")
        output.copy_(functools.reduce(torch.add, parts).chunk(len(parts))[dist.get_rank(group)])

    @operation
    def send(self, tensor, peer, *, group):
        _meet(tensor, peer, group, sends=True)
        dist.send(tensor, peer, group=group)

    @operation
    def recv(self, tensor, peer, *, group):
        _meet(tensor, peer, group, sends=False)
        dist.recv(tensor, peer, group=group)


def _exchange(name, tensor, group):
    entries = [None] * dist.get_world_size(group)
    own = name, tensor.dtype, tensor.numel()
    dist.all_gather_object(entries, own, group=group)
    require(set(entries) == {own}, f"unequal sizes, dtypes or calls: {entries}")
    parts = [torch.empty_like(tensor) for _ in entries]
    dist.all_gather(parts, tensor, group=group)
    return parts


def _meet(tensor, peer, group, *, sends):
    """An unbatched call blocks its stream until the peer makes the opposite call. nccl ignores tags."""
    own, theirs = torch.tensor([sends, tensor.nbytes]), torch.tensor([0, 0])
    for work in [dist.isend(own, peer, group=group, tag=1), dist.irecv(theirs, peer, group=group, tag=1)]:
        work.wait()
    require(theirs[0] != sends, "an unbatched send and recv would deadlock")
    require(theirs[1] == tensor.nbytes, "unequal sizes")
