"""A file in the manner of the DETR family, with functions of its own in between."""

import builtins
import os
import time
from collections import defaultdict, deque

import torch
import torch.distributed as td

SEED = 3  # This line stays.


class SmoothedValue:
    def __init__(self, window_size=20, fmt=None):
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt
        self.count = 0
        self.total = 0.0
        self.deque = deque(maxlen=window_size)

    def update(self, value, n=1):
        self.deque.append(value)
        self.total += value * n
        self.count += n

    def synchronize_between_processes(self):
        if get_world_size() > 1:
            both = torch.tensor([self.count, self.total], dtype=torch.float64)
            td.all_reduce(both)
            self.count, self.total = int(both[0].item()), both[1].item()

    @property
    def global_avg(self):
        return self.total / self.count


class MetricLogger:
    def __init__(self, delimiter="\t"):
        self.delimiter = delimiter
        self.meters = defaultdict(SmoothedValue)

    def update(self, **numbers):
        for key in numbers:
            number = numbers[key]
            self.meters[key].update(number.item() if isinstance(number, torch.Tensor) else number)

    def synchronize_between_processes(self):
        for key in self.meters:
            self.meters[key].synchronize_between_processes()

    def log_every(self, iterable, print_freq, header=None):
        began = time.time()
        for step, batch in enumerate(iterable):
            yield batch
            if step % print_freq == 0:
                print(header, step, f"{time.time() - began:.1f} s")


def accuracy(guess, label):
    return (guess == label).float().mean()


def is_dist_avail_and_initialized():
    return td.is_available() and td.is_initialized()


def get_world_size():
    """It has a docstring."""
    return td.get_world_size() if is_dist_avail_and_initialized() else 1


def get_rank() -> int:
    if is_dist_avail_and_initialized():
        return td.get_rank()
    return 0


def is_main_process():
    return not get_rank()


def save_on_master(*args, **kwargs):
    if get_rank() > 0:
        return
    torch.save(*args, **kwargs)


def all_gather(data):
    if get_world_size() < 2:
        return [data]
    room = [None] * get_world_size()
    td.all_gather_object(room, data)
    return room


@torch.no_grad()
def reduce_dict(input_dict, average=True):
    size = get_world_size()
    if size == 1:
        return input_dict
    keys = sorted(input_dict)
    stacked = torch.stack([input_dict[key] for key in keys])
    td.all_reduce(stacked, op=td.ReduceOp.SUM)
    if average:
        stacked = stacked / size
    return dict(zip(keys, stacked))  # noqa: B905


def all_reduce_mean(x):
    if get_world_size() == 1:
        return x
    total = torch.tensor([x])
    td.all_reduce(total)
    return total.item() / get_world_size()


def setup_for_distributed(is_master):
    plain = builtins.print

    def quiet(*values, **options):
        if options.pop("force", False) or is_master:
            plain(*values, **options)

    builtins.print = quiet


def init_distributed_mode(args):
    args.distributed = "RANK" in os.environ
    if not args.distributed:
        print("One process.")
        return
    args.rank, args.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    args.gpu = int(os.getenv("LOCAL_RANK", "0"))
    if torch.cuda.is_available():
        torch.cuda.set_device(args.gpu)
    td.init_process_group("nccl" if torch.cuda.is_available() else "gloo", rank=args.rank, world_size=args.world_size)
    setup_for_distributed(args.rank == 0)
