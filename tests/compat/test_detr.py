import contextlib
import copy
import io
import math
import os
import re
import stat

import numpy as np
import pytest
import torch

import rankwise as rw
from rankwise.compat import detr


@pytest.mark.ranks(1, 3)
def test_objects_dicts_and_numbers():
    rank, size = detr.get_rank(), detr.get_world_size()
    assert detr.all_gather(data={"ids": [rank] * rank}) == [{"ids": [r] * r} for r in range(size)]
    assert detr.all_reduce_mean(x=rank) == (size - 1) / 2
    losses = {"a": torch.tensor(float(rank), requires_grad=True), "b": torch.tensor(10.0)}
    losses = dict(reversed(losses.items())) if rank == 1 else losses
    mean, total = detr.reduce_dict(input_dict=losses), detr.reduce_dict(losses, average=False)
    if size == 1:
        assert mean is total is losses
    else:
        assert (mean, total, losses["a"]) == ({"a": 1, "b": 10}, {"a": 3, "b": 30}, rank)
        assert not mean["a"].requires_grad


@pytest.mark.ranks(2)
def test_save_on_master_saves_once_and_needs_no_other_rank(tmp_path):
    detr.save_on_master({"rank": rw.rank()}, tmp_path / f"{rw.rank()}.pth")
    if detr.is_main_process():
        detr.save_on_master(obj=5, f=str(tmp_path / "named.pth"), pickle_protocol=2)
    detr.barrier()
    assert {file.name: torch.load(file) for file in tmp_path.iterdir()} == {"0.pth": {"rank": 0}, "named.pth": 5}


def test_a_failed_save_keeps_the_old_file(tmp_path):
    detr.save_on_master(1, tmp_path / "a.pth")
    with pytest.raises(TypeError, match="pickle"):
        detr.save_on_master((x for x in ()), tmp_path / "a.pth")
    assert [torch.load(file) for file in tmp_path.iterdir()] == [1]


def test_files_and_pipes_are_written_to_not_replaced(tmp_path):
    detr.save_on_master(1, buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())) == 1
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        detr.save_on_master(2, pipe)
        assert torch.load(io.BytesIO(reader.read())) == 2
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_smoothed_value():
    meter = detr.SmoothedValue(window_size=4)
    assert str(meter) == "nan (nan)"
    for value in (100, 4, 1, 8):
        meter.update(value)
    meter.update(value=torch.tensor(3.0), n=6)
    assert (list(meter.deque), meter.count, meter.total) == ([4, 1, 8, 3], 10, 131)
    assert (meter.median, meter.avg, meter.max, meter.value, meter.global_avg) == (3, 4, 8, 3, 13.1)
    assert str(meter) == "3.0000 (13.1000)"
    meter.fmt = "{avg} {max} {value}"
    assert str(meter) == "4.0 8 3.0"
    meter.update(math.nan)
    assert math.isnan(meter.median)


def test_metric_logger_takes_numbers_and_tensors():
    logger = detr.MetricLogger(delimiter=" | ")
    logger.add_meter(name="lr", meter=detr.SmoothedValue(fmt="{value:.1f}"))
    logger.update(lr=np.float32(0.5), loss=torch.ones(1, requires_grad=True), skipped=None)
    assert str(copy.deepcopy(logger)) == "lr: 0.5 | loss: 1.0000 (1.0000)"
    assert logger.loss is logger.meters["loss"]
    assert not hasattr(logger, "skipped")
    with pytest.raises(TypeError, match=r"acc has shape \[2\]"):
        logger.update(acc=torch.ones(2))
    with pytest.raises(TypeError, match="acc must be a real number, not str"):
        logger.update(acc="high")
    assert list(logger.meters) == ["lr", "loss"]


@pytest.mark.ranks(3)
def test_meters_that_only_some_ranks_have_or_in_another_order():
    logger = detr.MetricLogger()
    logger.update(**[{"a": 1, "b": 10}, {"b": 20, "a": 3, "c": 5}, {}][rw.rank()])
    logger.synchronize_between_processes()
    totals = {name: (meter.count, meter.total, meter.global_avg) for name, meter in logger.meters.items()}
    assert totals == {"a": (2, 4, 2), "b": (2, 30, 15), "c": (1, 5, 5)}
    assert list(logger.a.deque) == [[1], [3], []][rw.rank()]
    assert "c: 5.0000 (5.0000)" in str(logger)


def logged(iterable, print_freq, **options):
    logger, items = detr.MetricLogger(delimiter="  "), []
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for item in logger.log_every(iterable, print_freq=print_freq, **options):
            logger.update(x=item)
            items.append(item)
    return items, re.sub(r"\d:\d\d:\d\d|(?<=time: |data: )\S+|\S+(?= s / it)", "T", output.getvalue()).splitlines()


@pytest.mark.ranks(2)
def test_log_every_prints_now_and_then_and_on_the_last():
    assert logged(range(12), 10, header="Test:") == (
        [*range(12)],
        [
            "Test:  [ 0/12]  eta: T  x: 0.0000 (0.0000)  time: T  data: T",
            "Test:  [10/12]  eta: T  x: 5.0000 (5.0000)  time: T  data: T",
            "Test:  [11/12]  eta: T  x: 5.0000 (5.5000)  time: T  data: T",
            "Test: Total time: T T s / it)",
        ],
    )


def test_log_every_survives_no_items_and_no_length():
    assert logged([], 1) == ([], ["Total time: T T s / it)"])
    assert [line.split()[0] for line in logged(iter(range(3)), 2)[1]] == ["[0]", "[2]", "Total"]
    with pytest.raises(ValueError, match="print_freq must be at least 1, not 0"):
        logged([1], 0)


def test_log_every_shows_peak_gpu_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 300 * 2**20)
    assert logged([1], 1)[1][0].endswith("  max mem: 300")
