"""Random things happen to a directory, and a plain model says what a restore must give.

As a script it runs the sequences. Each job in them is a process of its own, which takes its orders from a pipe.
"""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import rankwise as rw
from rankwise.checkpoints import lease

KEEP, EVERY = 2, 7


def network():
    """Its frozen part is large enough for a file of its own."""
    model = torch.nn.Linear(40, 40)
    model.frozen = torch.nn.Parameter(torch.zeros(1 << 18), requires_grad=False)
    return model


def values_of(model):
    """The frozen part changes at every fourth value."""
    values = {*torch.cat([model.weight.flatten(), model.bias]).tolist()}
    assert model.frozen.unique().tolist() == [min(values) // 4]
    return values


def score_of(value):
    return value * 7 % 10 if value % 3 else None


def serve(orders, folder, attempt):
    os.environ |= {"SLURM_JOB_ID": str(attempt[0]), "SLURM_RESTART_COUNT": str(attempt[1])}
    model = network()
    with rw.Checkpoints(folder, {"model": model}, keep=KEEP, keep_every=EVERY) as checkpoints:

        def restore(step=None):
            found = checkpoints.restore(step)
            return found, values_of(model) if found else None

        def save(step, value, lines_to_live=None):
            for parameter in model.parameters():
                parameter.data.fill_(value if parameter.requires_grad else value // 4)
            if lines_to_live is not None:
                die_after(lines_to_live)
            checkpoints.save(step, score=score_of(value))
            checkpoints.wait()

        for name, *arguments in iter(orders.recv, None):
            try:
                orders.send({"restore": restore, "save": save}[name](*arguments))
            except (rw.RankwiseError, FileNotFoundError) as error:
                orders.send(error)


def die_after(lines):
    def count_down(frame, event, argument):
        nonlocal lines
        if frame.f_code.co_filename.endswith(("folders.py", "files.py", "directory.py", "frozen.py")):
            lines -= 1
            if lines < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return count_down
        return None

    threading.settrace(count_down)
    sys.settrace(count_down)


class Job:
    def __init__(self, folder, attempt=(0, 0)):
        self.orders, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, folder, attempt))
        self.process.start()
        theirs.close()

    def ask(self, *order):
        self.orders.send(order)
        try:
            return self.orders.recv()
        except EOFError:
            return "killed"

    def end(self, *, by_force=False):
        self.process.kill() if by_force else self.orders.send(None)
        self.process.join()


class Model:
    """What should be in the directory."""

    def __init__(self, chance, folder):
        self.chance, self.folder = chance, folder
        self.history = {}  # The value of each step that no rollback has left, pruned or not.
        self.scores = {}
        self.left = set()  # The values of the steps that were on the disk when a rollback left them.
        self.values = iter(range(1, 999))
        self.launch, self.asked, self.has_saved = (1, 0), None, False
        self.start()

    @property
    def newest(self):
        return (step := max(self.history, default=0)), {self.history[step]} if step else None

    def start(self):
        self.job, self.owns = Job(self.folder, self.launch), False
        self.step, values = self.job.ask("restore", self.asked)
        expected = self.newest if self.asked is None or self.has_saved else (self.asked, {self.history[self.asked]})
        assert (self.step, values) == expected

    def on_disk(self):
        steps = sorted(self.history)
        return [each for each in steps if each in steps[-KEEP:] or each % EVERY == 0 or each == self.best]

    @property
    def best(self):
        scored = (each for each in sorted(self.history) if self.scores[each] is not None)
        return max(scored, key=self.scores.get, default=None)

    def save(self, lines_to_live=None):
        step, value = max(1, self.step + self.chance.choice([0, 1, 2, 5])), next(self.values)
        later = {self.history[each] for each in self.on_disk() if each > self.step}
        outcome = self.job.ask("save", step, value, lines_to_live)
        assert outcome in (None, "killed")
        if outcome is None or self.read() == (step, {value}):
            inherited = self.scores.get(step) if step == self.step else None
            self.history = {each: self.history[each] for each in self.on_disk() if each <= self.step} | {step: value}
            self.scores[step] = inherited if score_of(value) is None else score_of(value)
            self.step, self.left, self.has_saved, self.owns = step, self.left | later, True, True

    def save_nan(self):
        assert isinstance(self.job.ask("save", self.step + self.chance.randrange(3), float("nan")), rw.NonFiniteError)
        assert len(list(self.folder.glob("refused-*"))) == 1
        self.owns = True

    def kill_in_a_save(self):
        self.save(self.chance.randrange(450))
        self.requeue(by_force=True)

    def requeue(self, by_force=None):
        self.job.end(by_force=by_force or self.chance.random() < 0.5)
        self.launch = self.launch[0], self.launch[1] + 1
        self.start()

    def submit_again(self, asked=None):
        self.job.end(by_force=self.chance.random() < 0.5)
        self.launch, self.asked, self.has_saved = (self.launch[0] + 1, 0), asked, False
        self.start()

    def roll_back(self):
        self.submit_again(self.chance.choice(self.on_disk() or [None]))

    def move_to_a_copy(self):
        """As rsync does: over a copy that may be from any earlier time, and with no file deleted."""
        copy = self.folder.with_name(f"{self.folder.name}+")
        self.back_up()
        self.folder = copy
        self.submit_again()

    def back_up(self):
        shutil.copytree(self.folder, self.folder.with_name(f"{self.folder.name}+"), dirs_exist_ok=True)

    def second_writer(self):
        forgets = self.chance.random() < 0.5
        if self.owns or (forgets and self.history):
            second = Job(self.folder)
            assert forgets or second.ask("restore") == self.newest
            assert ("in use" if self.owns else "overwrite") in str(second.ask("save", self.step + 1, 0))
            second.end(by_force=self.chance.random() < 0.5)

    def read(self, step=None):
        model = network()
        found = rw.Checkpoints(self.folder, {"model": model}).restore(step)
        return found, values_of(model) if found else None

    def check(self):
        assert self.read() == self.newest
        assert [self.read(each) for each in self.on_disk()] == [(each, {self.history[each]}) for each in self.on_disk()]
        # A kill or a copy may leave steps that were to be pruned, and so a better one than the model knows.
        best = rw.Checkpoints(self.folder, {}).best
        assert best == self.best or best not in self.on_disk()
        assert best is not None or self.best is None

    def finish(self):
        self.job.end()
        for folder in self.folder.glob("**/step-*"):
            with contextlib.suppress(rw.RankwiseError):  # A kill has left it unfinished.
                self.left.discard(rw.load_checkpoint(folder)["model"]["bias"][0].item())
        assert not self.left


EVENTS = [*[Model.save] * 5, Model.save_nan, *[Model.kill_in_a_save] * 2, Model.requeue, Model.submit_again]
EVENTS += [*[Model.roll_back] * 2, Model.back_up, Model.move_to_a_copy, Model.second_writer]


def run_sequence(seed):
    chance = random.Random(seed)
    model = Model(chance, Path(str(seed), "run").absolute())
    for event in chance.choices(EVENTS, k=12):
        print(seed, event.__name__, flush=True)
        event(model)
        model.check()
    model.finish()
    shutil.rmtree(str(seed))


SLICES = [pytest.param(first, first + 35, marks=pytest.mark.thorough) for first in range(20, 1000, 35)]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "stop"), [(0, 20), *SLICES])
def test_the_last_good_step_is_always_restored(jobs, first, stop):
    job = jobs.start(Path(__file__), first, stop).wait(1800)
    assert job.returncode == 0, (job.stdout.splitlines()[-12:], job.stderr)


if __name__ == "__main__":
    import torch.distributed.checkpoint  # Once, and not in each job.

    warnings.simplefilter("error", UserWarning)
    torch.set_num_threads(1)
    mock.patch.object(lease, "SECONDS_TO_RENEW", 0.02).start()
    try:
        for seed in range(*map(int, sys.argv[1:])):
            run_sequence(seed)
    finally:
        for child in multiprocessing.active_children():
            child.kill()
