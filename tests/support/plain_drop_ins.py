"""What the drop-ins do, in plain torch. tests/compat/test_references.py holds them to it on real ranks."""

import functools
import os
import statistics
from collections import defaultdict, deque
from itertools import zip_longest

import numpy as np
import torch
import torch.distributed as dist

import rankwise as rw


def is_initialized():
    return dist.is_initialized()


def get_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process():
    return get_rank() == 0


def get_dist_info():
    return (get_rank(), get_world_size())


def get_dist_info_with_gpus(return_gpu_per_machine=False):
    return (*get_dist_info(), torch.cuda.device_count()) if return_gpu_per_machine else get_dist_info()


def local_rank():
    return rw.local_rank() if dist.is_initialized() else 0


def local_size():
    return rw.local_size() if dist.is_initialized() else 1


def launchers_local_rank():
    return rw.local_rank()


def launchers_local_size():
    return rw.local_size()


def is_rank_zero(args):
    return args.rank == 0


def is_local_primary(args):
    return args.local_rank == 0


def is_primary(args, local=False):
    return is_local_primary(args) if local else is_rank_zero(args)


def has_launcher():
    return any(name in os.environ for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"))


def world_info_from_env():
    return (rw.local_rank(), rw.rank(), rw.world_size()) if has_launcher() else (0, 0, 1)


def is_distributed_env():
    return has_launcher() and rw.world_size() > 1


def dev():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def should_stop():
    return False


def update_progress(cur, total):
    pass


def master_only(func):

    @functools.wraps(func)
    def on_rank_0(*args, **kwargs):
        return func(*args, **kwargs) if is_main_process() else None

    return on_rank_0


def barrier():
    if dist.is_initialized():
        dist.barrier()


def all_gather(data):
    return all_gather_in_group(data)


def all_gather_in_group(data, group=None):
    return [data] if get_world_size() == 1 else _objects(data, group)


def _objects(own, group=None):
    by_rank = [None] * dist.get_world_size(group)
    dist.all_gather_object(by_rank, own, group)
    return by_rank


def gather(data, dst=0, group=None):
    if get_world_size() == 1:
        return [data]
    by_rank = _objects(data, group)
    return by_rank if dist.get_world_size(group) == 1 or dist.get_rank(group) == dst else []


def all_gather_object(args, obj, dst=0):
    return [obj] if get_world_size() == 1 else _objects(obj)


def broadcast_object(args, obj, src=0):
    box = [obj]
    if get_world_size() > 1:
        dist.broadcast_object_list(box, src)
    return box[0]


def shared_random_seed():
    return all_gather(np.random.randint(2**31))[0]


def sync_string_across_gpus(keys, device=None, dim=0):
    return [key for own in all_gather(keys) for key in own]


def merge_results_dist(result_part, size, tmpdir=None):
    turns = zip_longest(*all_gather(result_part))
    return [each for turn in turns for each in turn if each is not None][:size] if get_rank() == 0 else None


def _tensors(own):
    by_rank = [torch.empty_like(own) for _ in range(get_world_size())]
    dist.all_gather(by_rank, own.detach())
    return by_rank


def stack_tensors(x):
    if get_world_size() == 1:
        return x
    by_rank = _tensors(x)
    by_rank[get_rank()] = x
    return torch.stack(by_rank)


def sync_tensor_across_gpus(t, dim=0, cat=True):
    if t is None or not dist.is_initialized():
        return t
    by_rank = _tensors(torch.atleast_1d(t))
    return torch.cat(by_rank, dim) if cat else by_rank


def all_gather_batch(tensors):
    return tensors if get_world_size() == 1 else [torch.cat(_tensors(each)) for each in tensors]


class _WithTrueGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, own):
        return tuple(_tensors(own))

    @staticmethod
    def backward(context, *by_rank):
        return _total(torch.stack(by_rank))[get_rank()]


def all_gather_batch_with_grad(tensors):
    if get_world_size() == 1:
        return tensors
    return [torch.cat(_WithTrueGradient.apply(each)) for each in tensors]


def sync_params(params):
    for param in params:
        if get_world_size() > 1:
            dist.broadcast(param.detach(), 0)


def _total(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def reduce_sum(tensor):
    return _total(tensor.clone()) if dist.is_initialized() else tensor


def reduce_tensor(tensor, n=None):
    return reduce_sum(tensor) / (get_world_size() if n is None else n)


def all_reduce_mean(x):
    return x if get_world_size() == 1 else (_total(torch.tensor(x, device=dev())) / get_world_size()).item()


def reduce_across_processes(val):
    return _total(torch.tensor(val, device=dev())) if dist.is_initialized() else torch.tensor(val)


def reduce_dict(input_dict, average=True):
    if get_world_size() == 1:
        return input_dict
    divisor = get_world_size() if average else 1
    return {key: _total(input_dict[key].detach().clone()) / divisor for key in sorted(input_dict)}


def reduce_loss_dict(loss_dict):
    return reduce_dict(loss_dict)


def scaled_all_reduce(tensors, is_scale=True):
    for tensor in tensors:
        _total(tensor).div_(get_world_size() if is_scale else 1)
    return tensors


def gather_grad(params):
    for param in params:
        if param.grad is not None:
            _total(param.grad).div_(get_world_size())


def distribute_bn(model, world_size, reduce=False):
    for name, buffer in model.named_buffers():
        if "running_mean" in name or "running_var" in name:
            if reduce:
                _total(buffer).div_(world_size)
            elif get_world_size() > 1:
                dist.broadcast(buffer, 0)


class SmoothedValue:
    def __init__(self, window_size=20, fmt=None):
        self.deque = deque(maxlen=window_size)
        self.count, self.total = (0, 0.0)
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt

    def update(self, value, n=1):
        self.deque.append(value)
        self.count += n
        self.total += value * n

    def synchronize_between_processes(self):
        if is_initialized():
            count, self.total = reduce_across_processes([self.count, self.total]).tolist()
            self.count = int(count)

    @property
    def median(self):
        return statistics.median_low(self.deque)

    @property
    def avg(self):
        return sum(self.deque) / len(self.deque)

    @property
    def global_avg(self):
        return self.total / self.count

    @property
    def max(self):
        return max(self.deque)

    @property
    def value(self):
        return self.deque[-1]

    def __str__(self):
        return self.fmt.format(
            avg=self.avg, global_avg=self.global_avg, max=self.max, median=self.median, value=self.value
        )


class SixDecimals(SmoothedValue):
    def __init__(self, window_size=20, fmt=None):
        self.deque, self.count, self.total = (deque(maxlen=window_size), 0, 0.0)
        self.fmt = "{median:.6f} ({global_avg:.6f})" if fmt is None else fmt


class MetricLogger:
    def __init__(self, delimiter="\t"):
        self.meters = defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, /, **values):
        for name, value in values.items():
            if value is not None:
                self.meters[name].update(value.item() if isinstance(value, torch.Tensor) else value)

    def add_meter(self, name, meter):
        self.meters[name] = meter

    def synchronize_between_processes(self):
        for meter in self.meters.values():
            meter.synchronize_between_processes()

    def log_every(self, iterable, print_freq, header=None, max_iter=None):
        for index, item in enumerate(iterable):
            yield item
            if max_iter and index >= max_iter:
                break

    def global_avg(self):
        return self.delimiter.join((f"{name}: {meter.global_avg:.4f}" for name, meter in self.meters.items()))

    def __getattr__(self, name):
        if name in self.meters:
            return self.meters[name]
        raise AttributeError(name)

    def __str__(self):
        return self.delimiter.join((f"{name}: {meter}" for name, meter in self.meters.items()))
