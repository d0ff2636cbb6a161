"""`checkpoints.loop`, and the steps that are kept for their score."""

import itertools
import multiprocessing
import os
import signal
import time

import pytest
import torch
from checkpoints.loop_run import check_every_stop
from checkpoints.run import RUNS_FSDP
from torch import nn

import rankwise as rw

needs_fsdp = pytest.mark.skipif(not RUNS_FSDP, reason="this FSDP2 cannot run on the CPU")


class Job:
    def __init__(self, folder, **options):
        rw.init(seed=0)
        self.model = rw.ddp(nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.loader = rw.TrainLoader(torch.arange(12.0).view(12, 1) / 12, 4)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.checkpoints = rw.Checkpoints(folder, self.state, **{"keep": None, **options})

    def step(self, batch):
        self.model(batch + torch.rand(())).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, loader=None, after=lambda: None, **options):
        with self.checkpoints:
            for batch in self.checkpoints.loop(self.loader if loader is None else loader, **options):
                self.step(batch)
                after()
        return [each.tolist() for each in self.model.parameters()]


@pytest.mark.ranks(1, 2, 3)
def test_a_stop_at_any_step_leaves_no_trace_under_ddp(tmp_path):
    check_every_stop("ddp", tmp_path)


@needs_fsdp
@pytest.mark.ranks(2)
def test_a_stop_at_any_step_leaves_no_trace_under_fsdp(tmp_path):
    check_every_stop("fsdp", tmp_path)


@needs_fsdp
@pytest.mark.slow
@pytest.mark.ranks(4, timeout=300)
def test_a_stop_at_any_step_leaves_no_trace_with_tensor_parallelism(tmp_path):
    check_every_stop("tensor parallel", tmp_path)


@pytest.mark.ranks(2)
def test_it_saves_at_the_multiples_and_at_the_end_and_a_finished_run_does_nothing(tmp_path):
    (job := Job(tmp_path, keep_every=5)).run(epochs=9, steps=11, save_steps=4)
    assert job.checkpoints.steps == [4, 5, 8, 10, 11]
    Job(tmp_path).run(after=pytest.fail, steps=11)
    (job := Job(tmp_path, keep=1, keep_every=5)).run(epochs=4)
    assert job.checkpoints.steps == [5, 10, 12]


@pytest.mark.ranks(2)
def test_one_ranks_clock_makes_a_save_due_and_it_waits_for_an_optimizer_step(tmp_path):
    job = Job(tmp_path)
    with job.checkpoints as checkpoints:
        for batch in checkpoints.loop(job.loader, steps=6, save_every=1e-6 if rw.rank() else "1h"):
            job.step(batch) if job.loader.step % 3 == 0 else time.sleep(0.001)
    assert checkpoints.steps == [3, 6]


@pytest.mark.ranks(2)
def test_a_save_in_the_body_holds_the_whole_pass_and_survives_a_break(tmp_path):
    job = Job(tmp_path)
    with job.checkpoints as checkpoints:
        for batch in checkpoints.loop(job.loader):
            checkpoints.save(score=job.loader.step)
            job.step(batch)
            if job.loader.step == 2:
                break
        assert checkpoints.best == 2
    torch.testing.assert_close(rw.load_checkpoint(tmp_path / "step-00000002")["model"], job.model.module.state_dict())


@pytest.mark.ranks(2)
def test_neither_an_exception_nor_a_later_change_is_saved_as_the_pass(tmp_path):
    def fail():
        job.checkpoints.save()
        raise KeyError

    with pytest.raises(KeyError):
        (job := Job(tmp_path)).run(after=fail)
    job = Job(tmp_path)
    with pytest.raises(rw.RankwiseError, match="the weights have changed"), job.checkpoints as checkpoints:  # noqa: PT012
        for _ in checkpoints.loop(job.loader):
            checkpoints.save(score=1)
            break
        nn.init.zeros_(job.model.module.weight)
    assert checkpoints.steps == []


@pytest.mark.ranks(2)
def test_a_restore_and_a_save_before_the_loop_keep_the_loaders_place(tmp_path):
    unbroken = Job(tmp_path / "a").run(steps=7)
    Job(tmp_path / "b").run(steps=4)
    job = Job(tmp_path / "b")
    job.checkpoints.save(job.checkpoints.restore())
    job = Job(tmp_path / "b")
    assert job.checkpoints.restore() == 4
    assert job.run(steps=7) == unbroken


@pytest.mark.ranks(1)
def test_a_step_with_no_loader_does_not_start_the_data_again(tmp_path):
    Job(tmp_path).checkpoints.save(4)
    with pytest.raises(rw.RankwiseError, match=r'lacks state\["loader"\]'):
        Job(tmp_path).run(steps=7)
    (job := Job(tmp_path)).checkpoints.restore()
    with pytest.raises(rw.RankwiseError, match="no position for this loader"):
        job.run(steps=7)


class Uneven(torch.utils.data.IterableDataset):
    def __iter__(self):
        return Items()


class Items:
    done = 0

    def __next__(self):
        if self.done == 3 + 2 * rw.rank():
            raise StopIteration
        self.done += 1
        return torch.tensor([float(self.done)])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("kind", ["shuffled", "sampler", "stream"])
def test_another_loader_resumes_exactly_too(tmp_path, kind):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def run(name, steps=None, epochs=3):
        job = Job(tmp_path / name)
        data = Uneven() if kind == "stream" else torch.arange(3.0).view(3, 1) + rw.rank()
        options = {"sampler": stateful.sampler.StatefulDistributedSampler(data, 1, 0)} if kind == "sampler" else {}
        loader = stateful.StatefulDataLoader(data, shuffle=kind == "shuffled", **options)
        weights = job.run(loader, epochs=epochs, steps=steps)
        assert not options or not steps or loader.sampler.epoch == (steps - 1) // 3
        return weights, job.checkpoints.steps[-1]

    for step in range(1, 9):
        run("stopped", step)
    assert run("stopped") == run("unbroken")
    assert [run("unbroken", epochs=epochs)[1] for epochs in (3, 4)] == [9, 12]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("is_listed", [False, True])
def test_another_loaders_workers_survive_the_signal(tmp_path, is_listed):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def signal_all():
        for pid in os.getpid(), *(each.pid for each in multiprocessing.active_children()):
            os.kill(pid, signal.SIGUSR1)
        time.sleep(0.2)

    loader = stateful.StatefulDataLoader(torch.ones(9, 1), num_workers=1, multiprocessing_context="fork")
    job = Job(tmp_path, per_rank={"own": loader} if is_listed else {})
    with pytest.raises(SystemExit):
        job.run(loader, after=signal_all)
    assert job.checkpoints.steps == [1]


@pytest.mark.ranks(2)
def test_it_follows_an_optimizer_that_is_replaced(tmp_path):
    def replace():
        job.optimizer = job.state["optimizer"] = torch.optim.SGD(job.model.parameters(), lr=0.01)

    (job := Job(tmp_path)).run(after=replace, steps=5, save_steps=2)
    assert job.checkpoints.steps == [2, 4, 5]


@pytest.mark.ranks(2)
def test_a_save_inside_an_accumulation_is_followed_by_an_exact_one(tmp_path):
    job = Job(tmp_path, keep_every=6)
    with job.checkpoints as checkpoints:
        for batch in checkpoints.loop(job.loader, steps=11):
            if job.loader.step % 4 == 0:
                job.step(batch)
            if job.loader.step == 1:
                checkpoints.save()
    assert checkpoints.steps == [1, 4, 6, 8, 11]


@pytest.mark.ranks(2)
def test_a_loop_whose_iterator_is_still_held_can_be_left(tmp_path):
    job = Job(tmp_path)
    with job.checkpoints as checkpoints:
        held = checkpoints.loop(job.loader)
        for batch in itertools.islice(held, 2):
            checkpoints.save(loss=job.loader.step * (1 if rw.rank() else -1))
            job.step(batch)
        assert checkpoints.restore(checkpoints.best) == 2
        for batch in checkpoints.loop(job.loader, steps=3):
            job.step(batch)
        with pytest.raises(RuntimeError, match="This loop cannot go on"):
            next(held)
    assert checkpoints.steps == [1, 2, 3]


@pytest.mark.ranks(2)
def test_a_warm_start_leaves_the_seed_alone(tmp_path):
    def draw_after_warm_start(seed):
        rw.init(seed=seed)
        rw.Checkpoints(tmp_path, {"model": model}).restore()
        rw.assert_same(draw := torch.rand(()).item())
        return draw

    with rw.Checkpoints(tmp_path, {"model": (model := Job(tmp_path).model)}) as checkpoints:
        list(checkpoints.loop(rw.TrainLoader(range(2), 2), steps=1))
    assert draw_after_warm_start(1) != draw_after_warm_start(2)


@pytest.mark.ranks(2)
def test_an_enclosing_block_chooses_the_signals(tmp_path):
    job = Job(tmp_path)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR2)), rw.StopSignal(signal.SIGUSR2):
        job.run(after=lambda: rw.rank() and signal.raise_signal(signal.SIGUSR2))
    assert job.checkpoints.steps == [1]


@pytest.mark.ranks(1)
def test_mistakes_are_named(tmp_path):
    job = Job(tmp_path)
    with pytest.raises(RuntimeError, match="Call loop inside"):
        job.checkpoints.loop(job.loader)
    with pytest.raises(TypeError, match="DataLoader has no state_dict"):
        job.run(torch.utils.data.DataLoader([1]))
    with pytest.raises(ValueError, match="save_every must be seconds"):
        job.run(save_every="soon")
    with pytest.raises(ValueError, match="is at step 1, not 7"):
        job.run(after=lambda: job.checkpoints.save(7))
    with pytest.raises(ValueError, match="another loader"):
        job.run(rw.TrainLoader(range(4), 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "sign"), [("score", 1), ("loss", -1)])
def test_the_best_steps_are_kept_across_a_resume(tmp_path, name, sign):
    for step, value in enumerate([3, 9, float("nan"), 7, 9, 1, 2], 1):
        checkpoints = rw.Checkpoints(tmp_path, {"values": {}}, keep=1, keep_best=2)
        assert (checkpoints.restore(), checkpoints.best is None) == (step - 1, step == 1)
        checkpoints.save(step, **{name: torch.tensor(sign * value) if rw.is_main() else 0})
        checkpoints.save(step)
    assert (checkpoints.steps, checkpoints.best) == ([2, 5, 7], 2)


# A loop by hand


@pytest.mark.ranks(2)
def test_a_save_at_an_epochs_last_batch_does_not_skip_the_end_of_that_epoch(tmp_path):
    def run(last_step):
        loader, ended = rw.TrainLoader(range(8), 4), {"epochs": []}
        checkpoints = rw.Checkpoints(tmp_path, {"loader": loader, "ended": ended})
        checkpoints.restore()
        while loader.epoch < 2:
            for _ in loader:
                if loader.step == last_step:
                    return checkpoints.save(last_step)
            ended["epochs"].append(loader.epoch)
        return ended["epochs"]

    assert [run(step) for step in (1, 2, 3, 4, None)][-1] == [1, 2]


@pytest.mark.ranks(1)
def test_a_score_among_losses_deletes_neither_best(tmp_path):
    checkpoints = rw.Checkpoints(tmp_path, {}, keep=1)
    for step, rating in enumerate([{"loss": 0.1}, {"loss": 0.9}, {"score": -100}, {"loss": 5}]):
        checkpoints.save(step, **rating)
    assert (checkpoints.steps, checkpoints.best) == ([0, 2, 3], 0)


@pytest.mark.ranks(2)
def test_load_into_after_a_break_first_makes_the_save(tmp_path):
    model, loader = torch.nn.Linear(1, 1, bias=False), rw.TrainLoader(range(8), 2)
    with rw.Checkpoints(tmp_path, {"model": model}) as checkpoints:
        for _ in checkpoints.loop(loader):
            torch.nn.init.constant_(model.weight, loader.step)
            checkpoints.save()
            if loader.step == 2:
                break
        rw.load_into(model, tmp_path / "step-00000001")
    assert (model.weight.item(), checkpoints.restore(), model.weight.item()) == (1, 2, 2)


@pytest.mark.ranks(2)
def test_a_warm_start_that_undoes_a_restore_is_refused_and_its_look_alikes_are_not(tmp_path):
    base, run = tmp_path / "base.pt", tmp_path / "run"
    rw.init(seed=0)
    rw.save_checkpoint({"model": nn.Linear(1, 1).state_dict()}, base)

    def start(*actions):
        model, teacher = nn.Linear(1, 1), nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        with rw.Checkpoints(run, {"model": model, "teacher": teacher, "optimizer": optimizer}) as checkpoints:
            known = {
                "restore": checkpoints.restore,
                "base": lambda: rw.load_into(model, base),
                "teacher": lambda: rw.load_into(teacher, base),
                "own": lambda: rw.load_into(model, run),
                "train": lambda: (model(torch.ones(1)).backward(), optimizer.step()),
                "save": lambda: checkpoints.save(max(checkpoints.steps, default=0) + 1),
            }
            for action in actions:
                known[action]()
        return checkpoints.steps[-1]

    assert start("restore", "base", "train", "save") == 1  # There was nothing to restore.
    with pytest.raises(rw.RankwiseError, match=r"load_into at test_loop.py:\d+ has replaced .* from step 1"):
        start("restore", "base", "train", "save")
    assert start("restore", "base") == 1
    assert start("base", "restore", "train", "save") == 2
    assert start("restore", "base", "own", "teacher", "train", "save") == 3
    assert start("restore", "train", "base", "train", "save") == 4
    assert start("restore", "base", "restore", "train", "save") == 5
