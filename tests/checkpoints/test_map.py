"""`map`: the same results on any ranks and after any stops."""

import datetime
import os
import pickle
import random
import signal
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints.test_single_file_failures import MakesFolder
from checkpoints.test_steps import flip_a_bit
from support.processes import eventually
from torch.distributed.fsdp import fully_shard

import rankwise as rw

pytestmark = pytest.mark.slow

JOB = """
    import hashlib, os, random, sys, time, numpy as np, torch, rankwise as rw
    rw.init(seed=0)
    def draw(batch):
        os.write(log, f"{batch[0]}\\n".encode())
        open(f"called-{rw.rank()}", "w").close()
        while "MOST" in os.environ and len(open(f"{sys.argv[1]}.log").read().split()) > int(os.environ["MOST"]):
            time.sleep(1)  # The kill may be late.
        time.sleep(float(sys.argv[3]))
        return [(each, random.random(), np.random.random(), torch.rand((), dtype=float).item()) for each in batch]
    log = os.open(f"{sys.argv[1]}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    results = [*rw.map(draw, range(int(sys.argv[2])), sys.argv[1], batch_size=3)]
    assert [each[0] for each in results] == [*range(len(results))] and len({*sum(results, ())}) == 4 * len(results)
    print(hashlib.sha256(repr(results).encode()).hexdigest())
"""


def outcome(ranks):
    assert [rank.returncode for rank in ranks] == [0] * len(ranks), ranks
    (digest,) = {rank.stdout for rank in ranks}
    return digest


def calls_in(jobs, name):
    return (jobs.folder / f"{name}.log").read_text().split() if (jobs.folder / f"{name}.log").exists() else []


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.thorough)])
def test_the_results_depend_on_neither_the_ranks_nor_kills(jobs, kills):
    chance, count = random.Random(0), 200 * kills
    (expected,) = {outcome(jobs.run_ranks(JOB, size, f"on-{size}", count, 0)) for size in (1, 2, 3)}
    for _ in range(kills):
        goal = len(calls_in(jobs, "run")) + chance.randint(1, 60)
        ranks = jobs.start_ranks(JOB, chance.randint(1, 3), "run", count, 0.02, env={"MOST": goal + 10})
        assert eventually(lambda goal=goal: len(calls_in(jobs, "run")) >= goal), ranks
        for rank in ranks:
            rank.signal(signal.SIGKILL)
            rank.wait()
    before = len(calls_in(jobs, "run"))
    assert outcome(jobs.run_ranks(JOB, 2, "run", count, 0)) == expected
    assert len(calls_in(jobs, "run")) - before < count / 3
    assert not [*jobs.folder.glob("run/.*")]


def test_a_signal_to_one_rank_stops_all_and_no_call_is_repeated(jobs):
    ranks = jobs.start_ranks(JOB, 2, "run", 3000, 0.05)
    assert eventually((jobs.folder / "called-1").exists)
    ranks[1].signal(signal.SIGUSR1)
    assert [(rank.wait().returncode, rank.stdout) for rank in ranks] == [(128 + signal.SIGUSR1, "")] * 2
    assert len(calls_in(jobs, "run")) < 1000
    outcome(jobs.run_ranks(JOB, 1, "run", 3000, 0))
    assert sorted(map(int, calls_in(jobs, "run"))) == [*range(0, 3000, 3)]


def test_a_rank_that_is_done_waits_past_the_timeout_with_no_report(jobs):
    source = """
        import time, rankwise as rw
        rw.map  # A slow import would be reported.
        rw.init(timeout=6, stall_warning=3)
        rw.map(time.sleep, [0, 9], "run")
    """
    ranks = jobs.run_ranks(source, 2)
    assert [(rank.returncode, "rankwise" in rank.stderr) for rank in ranks] == [(0, False)] * 2, ranks
    assert ["map: 100% 2/2" in rank.stderr for rank in ranks] == [True, False]


@pytest.mark.ranks(2)
def test_a_free_rank_takes_the_next_items(tmp_path):
    def work(item):
        if item == 0:
            assert eventually((tmp_path / "last").exists)
        (tmp_path / "last").touch() if item == 199 else None
        return rw.rank()

    first, *others = rw.map(work, range(200), tmp_path / "run")
    assert others == [1 - first] * 199


@pytest.mark.ranks(1, 2)
def test_an_exception_names_the_item_and_keeps_what_is_done(tmp_path):
    def work(item, fails=True):
        seen.append(item)
        return 1 / (item - 70 if fails else 1)

    seen = []
    with pytest.raises(rw.RankwiseError, match="for item 70: ZeroDivisionError") as caught:
        rw.map(work, range(100), tmp_path)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == (70 in seen)
    assert len(rw.map(lambda item: work(item, fails=False), range(100), tmp_path)) == 100
    assert sorted(each for own in rw.all_gather_object(seen) for each in own) == sorted([*range(100), 70])


@pytest.mark.ranks(1)
def test_what_results_can_hold_and_how_they_are_read(tmp_path):
    buffer, before = torch.zeros(9999, 2, dtype=torch.bfloat16, requires_grad=True), torch.get_rng_state()

    def work(item):
        buffer.detach().fill_(item)
        return {"view": buffer[:3, 0], "array": np.full((2, 1), item).T, "more": (np.float32(item), None, [str(item)])}

    results = rw.map(work, range(50), tmp_path)
    last = results[-1]
    assert (last["view"].tolist(), last["view"].dtype, last["array"].tolist()) == ([49] * 3, buffer.dtype, [[49, 49]])
    assert (last["more"], type(last["more"][0])) == ((49, None, ["49"]), np.float32)
    for chosen in slice(None), slice(7, 31), slice(40, 2, -3):
        assert [each["more"][0] for each in results[chosen]] == [*range(50)][chosen]
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 50 * 500
    assert torch.equal(torch.get_rng_state(), before)
    assert ([*rw.map(work, [], tmp_path / "none")], len(rw.map(None, range(50), tmp_path))) == ([], 50)
    with pytest.raises(IndexError):
        results[50]


@pytest.mark.ranks(1)
def test_damage_is_found_and_a_file_runs_no_code(tmp_path):
    results = rw.map(str, [10**99], tmp_path / "run")
    flip_a_bit(file := next(tmp_path.glob("run/*.results")))
    with pytest.raises(rw.RankwiseError, match=r"is damaged\. Delete it"):
        results[0]
    file.write_bytes(
        (data := pickle.dumps(MakesFolder(tmp_path / "ran"))) + struct.pack("<QQ", len(data), zlib.crc32(data))
    )
    with pytest.raises(pickle.UnpicklingError, match="could run code"):
        results[0]
    file.unlink()
    assert ([*rw.map(str, [10**99], tmp_path / "run")], (tmp_path / "ran").exists()) == ([str(10**99)], False)


def test_a_directory_of_version_1_is_read():
    items = ["a", Path("b"), {"c": np.arange(2)}]
    tensor, array, plain = rw.map(None, items, Path(__file__).with_name("map_version_1"), seed=0)
    assert (tensor.tolist(), array.tolist(), plain) == ([1.5], [[2]], {"x": (np.float32(3), "y")})


class Rows:
    def __init__(self, shift=0, flips=0):
        self.shift, self.flips, self.unseeded = shift, flips, np.random.default_rng()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full([2], index + self.shift) + torch.rand(2), self.unseeded.random() < self.flips


class Request:
    def __init__(self, prompt):
        self._prompt, self.siblings = prompt, [self]


class Image:
    def __init__(self, shade):
        self._pixels = np.full((2, 2), shade)

    @property
    def __array_interface__(self):
        return self._pixels.__array_interface__


def row(_, number):
    import pandas as pd

    return [pd.Series({"text": f"text {number}", "id": 1})]


def mapped(folder, number):
    np.save(folder / "tokens.npy", np.arange(99) + number)
    return np.load(folder / "tokens.npy", mmap_mode="r")


KINDS = {
    "objects": lambda _, number: [Request(number)],
    "sets": lambda _, number: [{"a", "b", number}],
    "slices": lambda _, number: [slice(0, number)],
    "rows": row,
    "dates": lambda _, number: [datetime.date(2000, 1, 1 + number)],
    "images": lambda _, number: [Image(number)],
    "one float": lambda _, number: torch.zeros(99, 8, dtype=torch.bfloat16).put_(
        torch.tensor(13), torch.tensor(number).bfloat16()
    ),
    "a mapped file": mapped,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.ranks(1)
def test_items_of_each_kind_are_told_apart(tmp_path, kind):
    rw.map(lambda _: 0, KINDS[kind](tmp_path, 0), tmp_path / "run")
    assert rw.map(None, KINDS[kind](tmp_path, 0), tmp_path / "run")[0] == 0
    with pytest.raises(rw.RankwiseError, match="made for other items"):
        rw.map(None, KINDS[kind](tmp_path, 1), tmp_path / "run")


@pytest.mark.ranks(2)
def test_a_dataset_with_a_coin_of_its_own_is_not_refused(tmp_path):
    assert [len(rw.map(lambda _: 0, Rows(flips=0.5), tmp_path)) for _ in range(2)] == [40, 40]


@pytest.mark.ranks(1)
def test_odd_scalars_can_be_read(tmp_path):
    assert [*rw.map(lambda _: [*np.array(["a", ""]), 1j], range(3), tmp_path, batch_size=3)] == ["a", "", 1j]


@pytest.mark.ranks(2)
def test_other_items_are_refused_and_the_same_are_not(tmp_path):
    texts = [f"text {at}" for at in range(999)]
    edited = [*texts[:501], "edited", *texts[502:]]
    for number, (items, other) in enumerate(
        [(texts, edited), (Rows(), Rows(1)), (torch.arange(9), torch.arange(9) + 1)]
    ):
        rw.map(lambda _: 0, items, folder := tmp_path / str(number))
        assert len(rw.map(None, Rows() if number == 1 else items, folder, batch_size=2)) == len(items)
        with pytest.raises(rw.RankwiseError, match="made for other items"):
            rw.map(None, other, folder)
    for options, text in ({"items": texts[1:]}, "made for 999 items"), ({"items": texts, "seed": 5}, "the seed 5"):
        with pytest.raises(rw.RankwiseError, match=text):
            rw.map(None, directory=tmp_path / "0", **options)
    with pytest.raises(rw.MismatchError, match="different items"):
        rw.map(None, [texts, edited][rw.rank()], tmp_path / "new")
    with rw.allow("different-data"):
        assert len(rw.map(None, edited, tmp_path / "0")) == 999


@pytest.mark.ranks(2)
def test_a_function_that_cannot_work_is_refused(tmp_path):
    sharded, wrapped = fully_shard(torch.nn.Linear(2, 2)), rw.ddp(torch.nn.Linear(2, 2))
    for fn, text in [
        (lambda batch: sharded(torch.stack(batch)), "must keep in step"),
        (lambda batch: wrapped(torch.stack(batch)), "rw.evaluating"),
        (rw.all_reduce, "inside map"),
        (lambda batch: batch[:1], "1 results for 2 items"),
        (lambda batch: (batch, batch), "returned a tuple"),
        (lambda batch: {"a": 1, "b": 2}, "returned a dict"),
        (lambda batch: [1, object()], "holds a object"),
    ]:
        with pytest.raises(rw.RankwiseError, match=text):
            rw.map(fn, torch.ones(8, 2), tmp_path, batch_size=2)
    with rw.evaluating(wrapped) as net:
        assert len(rw.map(net, torch.ones(8, 2), tmp_path)) == 8


@pytest.mark.ranks(1)
def test_inside_a_loop_it_leaves_a_signal_to_the_loop_which_saves(tmp_path):
    def work(item):
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.3)

    with pytest.raises(SystemExit) as stopped, rw.Checkpoints(tmp_path / "run", {}) as checkpoints:  # noqa: PT012
        for _ in checkpoints.loop(rw.TrainLoader(range(4), 1)):
            scores = rw.map(work, range(3), tmp_path / "scores")
    assert (stopped.value.code, len(scores), checkpoints.steps) == (128 + signal.SIGUSR1, 3, [1])
