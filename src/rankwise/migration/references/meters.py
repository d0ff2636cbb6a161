"""The DETR family's running statistics and training log."""

import statistics
from collections import defaultdict, deque
from typing import Any

import torch

from rankwise.migration.references.collectives import reduce_across_processes
from rankwise.migration.references.marks import any_messages, variant_of
from rankwise.migration.references.queries import get_world_size, is_initialized


class SmoothedValue:
    def __init__(self, window_size: int = 20, fmt: Any = None) -> None:
        self.deque: Any = deque(maxlen=window_size)
        self.count, self.total = 0, 0.0
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt

    @variant_of("__init__")
    def init_with_or(self, window_size: int = 20, fmt: Any = None) -> None:
        self.deque, self.count, self.total = deque(maxlen=window_size), 0, 0.0
        self.fmt = fmt or "{median:.4f} ({global_avg:.4f})"

    @variant_of("__init__")
    def init_without_a_format(self, window_size: int = 20) -> None:
        self.deque, self.count, self.total = deque(maxlen=window_size), 0, 0.0

    def update(self, value: Any, n: int = 1) -> None:
        self.deque.append(value)
        self.count += n
        self.total += value * n

    def synchronize_between_processes(self) -> None:
        if is_initialized():
            count, self.total = reduce_across_processes([self.count, self.total]).tolist()
            self.count = int(count)

    @variant_of("synchronize_between_processes")
    def synchronize_alone_too(self) -> None:
        count, self.total = reduce_across_processes([self.count, self.total]).tolist()
        self.count = int(count)

    @variant_of("synchronize_between_processes")
    def leave_alone(self) -> None:
        assert get_world_size() == 1

    @property
    def median(self) -> Any:
        return statistics.median_low(self.deque)

    @variant_of("median")
    def median_by_torch(self) -> Any:
        return torch.tensor(list(self.deque)).median().item()

    @variant_of("median")
    def median_by_sorting(self) -> Any:
        return sorted(self.deque)[(len(self.deque) - 1) // 2]

    @property
    def avg(self) -> Any:
        return sum(self.deque) / len(self.deque)

    @variant_of("avg")
    def avg_by_torch(self) -> Any:
        return torch.tensor(list(self.deque)).mean().item()

    @property
    def global_avg(self) -> Any:
        return self.total / self.count

    @property
    def max(self) -> Any:
        return max(self.deque)

    @property
    def value(self) -> Any:
        return self.deque[-1]

    def __str__(self) -> Any:
        return self.fmt.format(
            avg=self.avg, global_avg=self.global_avg, max=self.max, median=self.median, value=self.value
        )


class SixDecimals(SmoothedValue):
    def __init__(self, window_size: int = 20, fmt: Any = None) -> None:
        self.deque, self.count, self.total = deque(maxlen=window_size), 0, 0.0
        self.fmt = "{median:.6f} ({global_avg:.6f})" if fmt is None else fmt

    @variant_of("__init__")
    def init_with_or(self, window_size: int = 20, fmt: Any = None) -> None:
        self.deque, self.count, self.total = deque(maxlen=window_size), 0, 0.0
        self.fmt = fmt or "{median:.6f} ({global_avg:.6f})"


class MetricLogger:
    def __init__(self, delimiter: str = "\t") -> None:
        self.meters: Any = defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, /, **values: Any) -> None:
        for name, value in values.items():
            if value is not None:
                self.meters[name].update(value.item() if isinstance(value, torch.Tensor) else value)

    @variant_of("update")
    def update_without_none(self, /, **values: Any) -> None:
        for name, value in values.items():
            self.meters[name].update(value.item() if isinstance(value, torch.Tensor) else value)

    @variant_of("update")
    def update_with_floats(self, /, **values: Any) -> None:
        for name, value in values.items():
            self.meters[name].update(float(value))

    def add_meter(self, name: str, meter: Any) -> None:
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        for meter in self.meters.values():
            meter.synchronize_between_processes()

    def log_every(self, iterable: Any, print_freq: int, header: Any = None, max_iter: Any = None) -> Any:
        any_messages()
        for index, item in enumerate(iterable):
            yield item
            if max_iter and index >= max_iter:
                break

    def global_avg(self) -> Any:
        return self.delimiter.join(f"{name}: {meter.global_avg:.4f}" for name, meter in self.meters.items())

    def __getattr__(self, name: str) -> Any:
        if name in self.meters:
            return self.meters[name]
        raise AttributeError(name)

    @variant_of("__getattr__")
    def what_python_has_tried_already(self, name: str) -> Any:
        assert name not in self.meters
        assert name in self.__dict__
        return self.__dict__[name]

    def __str__(self) -> Any:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())
