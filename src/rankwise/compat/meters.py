"""The DETR family's running statistics and training log."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch

import rankwise as rw
from rankwise.arguments import one_number
from rankwise.compat._collectives import all_gather_objects
from rankwise.compat._queries import get_world_size

Item = TypeVar("Item")


class SmoothedValue:
    """A series of numbers, with statistics over the latest ones and the average of all.

    Args:
        window_size: How many of the latest numbers `median`, `avg` and `max` cover.
        fmt: The format for `str`. It may use `median`, `avg`, `global_avg`, `max` and `value`.
    """

    _decimals = 4

    def __init__(self, window_size: int = 20, fmt: str | None = None) -> None:
        self.deque: deque[float] = deque(maxlen=window_size)
        self.count = 0
        self.total = 0.0
        self.fmt = f"{{median:.{self._decimals}f}} ({{global_avg:.{self._decimals}f}})" if fmt is None else fmt

    def update(self, value: Any, n: int = 1) -> None:
        """Add a value.

        Args:
            value: A number, or a tensor with one element.
            n: The number of samples that it stands for.

        Raises:
            TypeError: `value` is not one number.
        """
        number = one_number(value, "value")
        self.deque.append(number)
        self.count += n
        self.total += number * n

    def synchronize_between_processes(self) -> None:
        """Sum `count` and `total` over the ranks, but not the window. Every rank must call this."""
        if get_world_size() > 1:
            self.count, self.total = rw.all_reduce((int(self.count), float(self.total)))

    @property
    def median(self) -> float:
        """The lower one, for a window of even length."""
        return math.nan if any(map(math.isnan, self._window)) else statistics.median_low(self._window)

    @property
    def avg(self) -> float:
        return sum(self._window) / len(self._window)

    @property
    def global_avg(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def max(self) -> float:
        return max(self._window)

    @property
    def value(self) -> float:
        return self._window[-1]

    @property
    def _window(self) -> Sequence[float]:
        return self.deque or [self.global_avg]  # Perhaps only other ranks have had values.

    def __str__(self) -> str:
        return self.fmt.format(
            median=self.median, avg=self.avg, global_avg=self.global_avg, max=self.max, value=self.value
        )


class MetricLogger:
    """SmoothedValues by name, in `meters` and as attributes. `global_avg()` is one line with their global averages.

    Args:
        delimiter: The text between the parts of a printed line.
    """

    _meter_class = SmoothedValue

    def __init__(self, delimiter: str = "\t") -> None:
        self.meters: defaultdict[str, SmoothedValue] = defaultdict(self._meter_class)
        self.delimiter = delimiter

    def update(self, /, **values: Any) -> None:
        """Add a value to each named meter. A new name gets a new meter.

        Args:
            **values: Numbers, or tensors with one element. None is skipped.

        Raises:
            TypeError: A value is not one number.
        """
        for name, value in values.items():
            if value is not None:
                number = one_number(value, name)
                self.meters[name].update(number)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Use a meter with settings of your own."""
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        """Synchronize every meter. Every rank must call this, and gets the meters that only other ranks have too."""
        by_rank = all_gather_objects({name: _settings_of(meter) for name, meter in self.meters.items()})
        settings: dict[str, Any] = {name: setting for own in by_rank for name, setting in own.items()}
        for name, setting in settings.items():
            self.meters.setdefault(name, self._meter_class(*setting)).synchronize_between_processes()

    def log_every(
        self, iterable: Iterable[Item], print_freq: int, header: str | None = None, max_iter: int | None = None
    ) -> Iterator[Item]:
        """Loop over `iterable`, and print the progress and the meters. At the end, print the total time.

        Args:
            iterable: It needs no length.
            print_freq: Print after every so many items, and after the last.
            header: The start of each line.
            max_iter: Stop after the item with this index, as in CroCo. That is `max_iter + 1` items.

        Yields:
            The items.

        Raises:
            ValueError: `print_freq` is below 1.
        """
        if print_freq < 1:
            raise ValueError(f"print_freq must be at least 1, not {print_freq!r}.")
        length = _length(iterable)
        if max_iter:
            iterable = islice(iterable, max_iter + 1)
            length = max_iter if length is None else min(length, max_iter)
        seconds_format = f".{self._meter_class._decimals}f"
        step_time, data_time = SmoothedValue(), SmoothedValue()

        def report(index: int) -> None:
            position = [f"[{index}]"]
            if length is not None:
                left = _clock(step_time.global_avg * max(0, length - index - 1))
                position = [f"[{index:{len(str(length))}}/{length}]", f"eta: {left}"]
            times = [f"time: {step_time.avg:{seconds_format}}", f"data: {data_time.avg:{seconds_format}}"]
            parts = [header, *position, str(self), *times]
            if torch.cuda.is_initialized():
                parts.append(f"max mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}")
            print(self.delimiter.join(filter(None, parts)))

        index = -1
        start = last = time.perf_counter()
        for index, item in enumerate(iterable):
            data_time.update(time.perf_counter() - last)
            yield item
            step_time.update(time.perf_counter() - last)
            if index % print_freq == 0:
                report(index)
            last = time.perf_counter()
        if index > 0 and index % print_freq:
            report(index)
        seconds = time.perf_counter() - start
        each = seconds / max(1, index + 1)
        print(f"{header or ''} Total time: {_clock(seconds)} ({each:{seconds_format}} s / it)".lstrip())

    def __getattr__(self, name: str) -> Any:
        meters: dict[str, SmoothedValue] = vars(self).get("meters", {})  # pickle asks before there are any.
        if name in meters:
            return meters[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def global_avg(self) -> str:
        """Each meter's average since the start, as one line."""
        return self.delimiter.join(f"{name}: {meter.global_avg:.4f}" for name, meter in self.meters.items())

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())


def _settings_of(meter: object) -> tuple[Any, ...]:
    """`add_meter` also takes a meter of the program's own class."""
    return (meter.deque.maxlen, meter.fmt) if isinstance(meter, SmoothedValue) else ()


def _length(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except TypeError:  # A DataLoader has __len__ even if its dataset has none.
        return None


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=int(seconds))
