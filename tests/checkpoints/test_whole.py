"""What is resumed is whole, is in the program's own objects, and is what the program has asked for."""

import collections
import copy
import enum
import gc
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from checkpoints.optimizers import PassesOn, Sharpness, WithMasters, zero
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.optim import lr_scheduler as schedulers

import rankwise as rw
from rankwise.checkpoints import dcp

STEPS = 8


def program(optimizer=lambda parameters: torch.optim.Adam(parameters, 0.01), scheduler=None, dtype=torch.float32):
    rw.seed(0, per_rank=False)
    model = rw.ddp(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype))
    parts = {"model": model, "optimizer": optimizer(model.parameters())}
    parts["loader"] = rw.TrainLoader(torch.randn(18, 3).to(dtype), 6)
    return parts | ({"scheduler": scheduler(parts["optimizer"])} if scheduler else {})


def train(parts, folder, last_step, state=None, each_step=lambda parts: None):
    """Returns the weights. `state` is what is saved, if not all `parts`."""
    progress = {"step": 0}
    with rw.Checkpoints(folder, (parts if state is None else state) | {"progress": progress}) as checkpoints:
        checkpoints.restore()
        while progress["step"] < last_step:
            parts["model"].zero_grad()
            (parts["model"](next(iter(parts["loader"])).to(rw.device())) - 1).square().sum().backward()
            parts["optimizer"].step()
            if "scheduler" in parts:
                parts["scheduler"].step()
            progress["step"] += 1
            each_step(parts)
        checkpoints.save(last_step)
    return nn.utils.parameters_to_vector(parts["model"].parameters()).tolist()


def assert_resumes_exactly(make, folder, **options):
    unbroken = train(make(), folder / "unbroken", STEPS, **options)
    for stop in (2, 6):
        train(make(), folder / "resumed", stop, **options)
    assert train(make(), folder / "resumed", STEPS, **options) == unbroken


def cosine(optimizer, length=STEPS):
    return schedulers.CosineAnnealingLR(optimizer, length)


def refused(pattern):
    return pytest.raises(rw.RankwiseError, match=f"(?s){pattern}")


# Whatever an optimizer steps is saved


@pytest.mark.ranks(2)
def test_float32_copies_that_only_an_optimizer_holds(tmp_path):
    assert_resumes_exactly(lambda: program(WithMasters, dtype=torch.bfloat16), tmp_path / "wrapper")
    weights = []
    for folder, stop in ("unbroken", STEPS), ("resumed", 3), ("resumed", STEPS):
        parts = program(WithMasters, dtype=torch.bfloat16)
        weights.append(train(parts, tmp_path / folder, stop, parts | {"optimizer": parts["optimizer"].inner}))
    assert weights[0] == weights[2]


@pytest.mark.ranks(2)
def test_wrappers_and_zero_with_a_scheduler(tmp_path):
    def adam(parameters):
        return torch.optim.Adam(parameters, 0.01)

    def decay_by_hand(parts):
        parts["optimizer"].param_groups[0]["lr"] *= 0.7

    assert_resumes_exactly(lambda: program(lambda each: Sharpness(adam(each)), cosine), tmp_path / "a")
    assert_resumes_exactly(lambda: program(lambda each: PassesOn(adam(each))), tmp_path / "b", each_step=decay_by_hand)
    assert_resumes_exactly(lambda: program(lambda each: zero(each, torch.optim.Adam, lr=0.01), cosine), tmp_path / "c")
    assert not [key for key in entries_of(tmp_path / "b/resumed/step-00000008") if ".parts." in key]


def entries_of(folder):
    return FileSystemReader(folder).read_metadata().state_dict_metadata


@pytest.mark.ranks(1)
def test_a_frozen_model_that_is_left_out_is_not_saved_through_its_optimizer(tmp_path):
    base, adapter = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
    optimizer = torch.optim.Adam([*base.parameters(), *adapter.parameters()])
    rw.Checkpoints(tmp_path, {"adapter": adapter, "optimizer": optimizer}).save(1)
    assert not [key for key in entries_of(tmp_path / "step-00000001") if ".parts." in key]


@pytest.mark.ranks(2)
def test_a_group_that_was_added_on_the_way(tmp_path):
    def make():
        rw.seed(0, per_rank=False)
        model = nn.Sequential(nn.Linear(3, 5).requires_grad_(False), nn.Linear(5, 1)).to(rw.device())
        loader = rw.TrainLoader(torch.ones(18, 3), 6)
        return {"model": model, "optimizer": torch.optim.Adam(model[1].parameters(), 0.01), "loader": loader}

    def unfreeze(parts):
        if parts["loader"].step == 5:
            parts["optimizer"].add_param_group({"params": parts["model"][0].requires_grad_().parameters(), "lr": 0.1})

    assert_resumes_exactly(make, tmp_path, each_step=unfreeze)
    parts = make()
    with refused("also has"):  # A restore that fails leaves the program as it was.
        rw.Checkpoints(tmp_path / "resumed", parts).restore()
    assert (len(parts["optimizer"].param_groups), parts["model"][0].weight.requires_grad) == (1, False)


class WarmUp(schedulers.LRScheduler):
    def __init__(self, optimizer):
        self.then = cosine(optimizer)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 3:
            self.then.step()


class HoldsItsOptimizer(WarmUp):
    def state_dict(self):
        return dict(vars(self))


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.ranks(2)
def test_a_scheduler_that_holds_another(tmp_path):
    for kind in WarmUp, HoldsItsOptimizer:
        assert_resumes_exactly(lambda kind=kind: program(scheduler=kind), tmp_path / kind.__name__)
    assert rw.load_checkpoint(tmp_path / "WarmUp/resumed/step-00000008")["scheduler"]["then"]["last_epoch"] == 5


# What is left out is refused


@pytest.mark.ranks(2)
def test_an_optimizer_or_a_loader_that_is_left_out(tmp_path):
    unbroken = train(program(scheduler=cosine), tmp_path / "unbroken", STEPS)
    for number, (name, stop, in_its_place) in enumerate(
        [
            ("optimizer", 3, lambda parts: {}),
            ("optimizer", 3, lambda parts: {"optimizer": parts["optimizer"].state_dict()}),
            ("loader", 3, lambda parts: {}),
            ("loader", 2, lambda parts: {"loader": parts["loader"].state_dict()}),
        ]
    ):
        parts, folder = program(scheduler=cosine), tmp_path / str(number)
        state = {key: each for key, each in parts.items() if key != name} | in_its_place(parts)
        with refused(rf'{{"{name}": {name}}}.*kept in .*refused-step.*allow\("incomplete-state"\).$'):
            train(parts, folder, stop, state)
        train(program(scheduler=cosine), folder, stop)
        assert train(program(scheduler=cosine), folder, STEPS) == unbroken
    parts = program(WithMasters, dtype=torch.bfloat16)
    with refused(r"an optimizer \(Adam\)"):
        train(parts, tmp_path / "copies", 3, {"model": parts["model"], "loader": parts["loader"]})
    parts = program()
    with rw.allow("incomplete-state"):
        weights = train(parts, tmp_path / "allowed", 3, {"model": parts["model"]})
    with refused(r'lacks state\["optimizer"\].*allow\("incomplete-state"\).$'):
        train(program(), tmp_path / "allowed", 3)
    with rw.allow("incomplete-state"):
        assert train(program(), tmp_path / "allowed", 3) == weights


@pytest.mark.ranks(1)
def test_a_save_before_the_first_step_does_not_excuse_it(tmp_path):
    parts = program()
    with rw.Checkpoints(tmp_path, {"model": parts["model"]}) as checkpoints:
        checkpoints.save(checkpoints.restore())
        parts["model"](torch.ones(3)).backward()
        parts["optimizer"].step()
        with refused(r"an optimizer \(Adam\)"):
            checkpoints.save(1)


@pytest.mark.ranks(1)
def test_what_only_looks_left_out(tmp_path):
    parts = program()
    model, optimizer, loader = parts.values()
    earlier, probe = torch.optim.Adam(model.parameters()), nn.Linear(1, 1)
    stateless, probes = torch.optim.SGD(model.parameters()), torch.optim.Adam(probe.parameters())
    model(next(iter(rw.TrainLoader(torch.ones(9, 3), 1)))).sum().backward()
    earlier.step()  # As a search for the rate does.

    def train_a_step():
        probe(model(next(iter(loader)))).sum().backward()
        for each in (optimizer, stateless, probes):
            each.step()
        dropped = torch.optim.Adam(model.parameters())
        dropped.step()
        dropped.itself = dropped
        with torch.no_grad():
            next(iter(validation))
        return [*whole_epochs], example.step or next(iter(example))

    validation, whole_epochs, example = (rw.TrainLoader(range(9), 1) for _ in range(3))
    by_hand = {}
    both = types.SimpleNamespace(parts=parts, load_state_dict=None)
    both.state_dict = lambda: copy.deepcopy({name: each.state_dict() for name, each in parts.items()})
    for number, states in enumerate(
        [
            [parts],
            [{"model": model, "by hand": by_hand}],
            [{"model": model, "rest": both}],
            [{"model": model}, {"optimizer": optimizer, "loader": loader}],
        ]
    ):
        all_of_them = [rw.Checkpoints(tmp_path / f"{number}-{at}", state) for at, state in enumerate(states)]
        assert not any(each.restore() for each in all_of_them)
        train_a_step()
        if "by hand" in states[0]:
            by_hand |= {"optimizer": optimizer.state_dict(), "loader": loader.state_dict()}
        for each in all_of_them:
            each.save(1)
            assert each.steps == [1]


# Edited settings


def adamw(**options):
    return lambda parameters: torch.optim.AdamW(parameters, **{"lr": 0.01} | options)


def in_turn(optimizer, length=6):
    return schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 0.1, 1, 2), cosine(optimizer, length)], [2]
    )


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.ranks(2)
def test_edited_settings_are_refused_before_anything_is_loaded(tmp_path):
    for number, (first, edited, message) in enumerate(
        [
            ((adamw(),), (adamw(lr=0.1),), r'\["optimizer"\].param_groups\[0\] +lr +was 0.01, and is now 0.1\n'),
            ((adamw(), cosine), (adamw(lr=0.1), cosine), r"lr +was 0.01, and is now 0.1\nChange"),
            ((adamw(),), (adamw(betas=(0.9, 0.95)),), r"betas +was \[0.9, 0.999\], and is now \[0.9, 0.95\]"),
            ((adamw(),), (adamw(weight_decay=0),), "weight_decay"),
            (*((lambda each, lr=lr: torch.optim.Adagrad([{"params": each, "lr": lr}]),) for lr in (0.2, 0.5)), "lr"),
            (
                (adamw(), cosine),
                (adamw(), lambda each: cosine(each, 16)),
                r'\["scheduler"\] +T_max +was 8, and is now 16',
            ),
            ((adamw(), in_turn), (adamw(), lambda each: in_turn(each, 9)), r"_schedulers\[1\] +T_max"),
            (
                (lambda each: PassesOn(adamw()(each)),),
                (lambda each: PassesOn(adamw(lr=1)(each)),),
                r"\].inner.param_groups",
            ),
        ]
    ):
        weights = train(program(*first), tmp_path / str(number), 3)
        with refused(rf'{message}.*allow\("changed-settings"\).$'):
            train(parts := program(*edited), tmp_path / str(number), 3)
        assert (parts["loader"].step, train(program(*first), tmp_path / str(number), 3)) == (0, weights)


@pytest.mark.ranks(2)
def test_when_it_is_allowed_the_edited_settings_win_for_good(tmp_path):
    def rates(parts, last_step, folder):
        found = []
        train(parts, tmp_path / folder, last_step, each_step=lambda _: found.extend(parts["scheduler"].get_last_lr()))
        return found

    def edited():
        return program(adamw(lr=0.1, weight_decay=0.5), cosine)

    rates(program(adamw(), cosine), 3, "rate")
    with rw.allow("changed-settings"):
        resumed = rates(parts := edited(), 5, "rate")
    assert parts["optimizer"].param_groups[0]["weight_decay"] == 0.5
    assert resumed + rates(edited(), STEPS, "rate") == pytest.approx(rates(edited(), STEPS, "unbroken")[3:])

    rates(program(adamw(), cosine), STEPS, "longer")
    with rw.allow("changed-settings"):
        resumed = rates(program(adamw(), lambda each: cosine(each, 16)), 16, "longer")
    assert resumed == pytest.approx(rates(program(adamw(), lambda each: cosine(each, 16)), 16, "long")[STEPS:])


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.ranks(1)
def test_settings_that_move_in_a_run_are_no_edits(tmp_path):
    def by_hand(parts):
        parts["optimizer"].param_groups[0].update(lr=0.1 / parts["loader"].step, weight_decay=parts["loader"].step / 99)

    for number, scheduler in enumerate(
        [
            in_turn,
            lambda each: schedulers.OneCycleLR(each, 0.1, 20),
            lambda each: schedulers.CyclicLR(each, 0.001, 0.1, 3),
            lambda each: schedulers.CosineAnnealingWarmRestarts(each, 2, 2),
            lambda each: schedulers.MultiStepLR(each, [5, 1]),
            lambda each: schedulers.LambdaLR(each, lambda step: step / 9),
        ]
    ):
        assert_resumes_exactly(lambda scheduler=scheduler: program(adamw(), scheduler), tmp_path / str(number))
    assert_resumes_exactly(program, tmp_path / "by hand", each_step=by_hand)
    for folder, stop in ("replaced", 1), ("replaced", 2):  # The run puts a new optimizer in the place of the first.
        with rw.Checkpoints(tmp_path / folder, parts := program()) as checkpoints:
            assert (checkpoints.restore(), parts["optimizer"].param_groups[0]["lr"]) == [(0, 0.01), (1, 0.5)][stop - 1]
            parts["optimizer"] = torch.optim.Adam(parts["model"].parameters(), 0.5)
            checkpoints.save(stop)
    train(program(adamw(foreach=True)), tmp_path / "kernel", 1)
    train(program(adamw(foreach=False, lr=torch.tensor(0.01))), tmp_path / "kernel", 1)

    parts = program()  # A Checkpoints that is made late cannot know how the run began.
    parts["model"](next(iter(parts["loader"]))).sum().backward()
    parts["optimizer"].step()
    by_hand(parts)
    rw.Checkpoints(tmp_path / "late", parts).save(1)
    assert rw.Checkpoints(tmp_path / "late", program()).restore() == 1


@pytest.mark.ranks(2)
def test_a_restore_that_fails_on_one_rank_leaves_the_job_usable(tmp_path):
    rw.Checkpoints(tmp_path, {}, per_rank={"own": nn.Linear(1, 1)}).save(1)
    with refused("does not fit this program"):
        rw.Checkpoints(tmp_path, {}, per_rank={"own": nn.Linear(1, 1 + rw.rank())}).restore()
    assert rw.all_reduce(1) == 2


# Whatever saves also restores, in place


@pytest.mark.ranks(2)
def test_arrays_generators_and_containers_are_restored_in_place(tmp_path):
    def make():
        flat = np.zeros(4)
        generators = [torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()]
        generators += [np.random.Generator(np.random.Philox())]
        return {
            "array": np.zeros((2, 3)).T,
            "halves": (flat[:2], flat[2:]),
            "all": generators,
            "seen": [{"ids": set()}],
        }

    def draws(generators):
        return [torch.rand(1, generator=generators[0]).item(), *(each.random() for each in generators[1:])]

    first, second, empty = make(), make(), {}
    draws(first["all"])
    first["array"] += 1
    first["halves"][1][:] = 2
    first["seen"][0]["ids"].add(7)
    first["recent"], second["recent"] = collections.deque(range(5), 3), (recent := collections.deque(maxlen=3))
    rw.Checkpoints(tmp_path, {}, per_rank={"own": first}).save(1)
    own = dict(second, all=[*second["all"]], seen=second["seen"][0]["ids"])
    for restored in (second, empty):
        rw.Checkpoints(tmp_path, {}, per_rank={"own": restored}).restore()
    assert (own["array"].sum(), own["halves"][0].base.tolist(), own["seen"]) == (6, [0, 0, 2, 2], {7})
    assert second["array"] is own["array"]
    assert repr(recent) == repr(empty["recent"]) == "deque([2, 3, 4], maxlen=3)"
    assert draws(own["all"]) == draws(empty["all"]) == draws(first["all"])


@pytest.mark.ranks(1)
def test_a_row_of_another_array_is_replaced_and_not_overwritten(tmp_path):
    rw.Checkpoints(tmp_path, {"d": {"best": np.ones(2)}}).save(1)
    dataset = np.zeros((3, 2))
    rw.Checkpoints(tmp_path, {"d": (own := {"best": dataset[0]})}).restore()
    assert (dataset.sum(), own["best"].sum()) == (0, 2)


@pytest.mark.ranks(1)
def test_a_key_comes_back_or_is_refused_at_once(tmp_path):
    keys = np.int64(3), np.float32(0.5), np.str_("a"), (1, "b"), None, torch.float16
    first = {"tensors": dict.fromkeys(keys, torch.ones(1)), "many": dict.fromkeys(np.arange(300), 1.5)}
    rw.Checkpoints(tmp_path, {"d": first}).save(1)
    rw.Checkpoints(tmp_path, {"d": (second := {})}).restore()
    assert second == first
    for key in (enum.Enum("Split", "TRAIN").TRAIN, tmp_path, (np.int64(1),)):
        with pytest.raises(TypeError, match=r'state\["d"\]\["by"\] has the key'):
            rw.Checkpoints(tmp_path / "other", {"d": {"by": {key: torch.ones(1)}}}).restore()


def metrics():
    torchmetrics = pytest.importorskip("torchmetrics")
    options = {"task": "multiclass", "num_classes": 3}
    model = nn.Module()
    model.scores = torchmetrics.MetricCollection([torchmetrics.Precision(**options), torchmetrics.Recall(**options)])
    state = {"sum": torchmetrics.SumMetric(), "all": torchmetrics.CatMetric(), "model": model}
    return {name: each.to(rw.device()) for name, each in state.items()}


def update(state, numbers):
    for number in numbers:
        state["sum"].update(number)
        state["all"].update(number)
        state["model"].scores.update(*torch.tensor([[number % 3], [number % 2]], device=rw.device()))


def computed(state):
    scores = {name: each.item() for name, each in state["model"].scores.compute().items()}
    return state["sum"].compute().item(), sorted(state["all"].compute().tolist()), scores


@pytest.mark.ranks(2)
def test_a_metrics_states_are_saved_and_an_empty_state_dict_is_no_fault(tmp_path):
    unbroken, first, second = (metrics() | {"scaler": torch.amp.GradScaler(enabled=False)} for _ in range(3))
    update(unbroken, rw.shard(range(9)))
    update(first, rw.shard(range(9))[:2])
    rw.Checkpoints(tmp_path, first).save(1)
    rw.Checkpoints(tmp_path, second).restore()
    update(second, rw.shard(range(9))[2:])
    assert computed(second) == computed(unbroken)
    assert computed(second)[0] == 36


@pytest.mark.ranks(1)
def test_metrics_that_wrap_others(tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def results(state, numbers):
        return [[each.update(number), str(each.compute())] for number in numbers for each in state.values()]

    first, second = (
        {"extremes": torchmetrics.MinMaxMetric(torchmetrics.MeanMetric()), "recent": torchmetrics.RunningMean(3)}
        for _ in range(2)
    )
    results(first, [9, 1, 2, 3])
    rw.Checkpoints(tmp_path, first).save(1)
    rw.Checkpoints(tmp_path, second).restore()
    assert results(second, [4, 5]) == results(first, [4, 5])


@pytest.mark.slow
def test_on_another_number_of_ranks_metrics_add_up_and_the_rest_needs_no_per_rank_state(jobs):
    pytest.importorskip("torchmetrics")
    source = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        from checkpoints.test_whole import *
        rw.init()
        state, own = metrics(), {{"own": {{"rank": rw.rank()}}}} if "own" in sys.argv else {{}}
        with rw.Checkpoints("run", state, per_rank=own) as checkpoints:
            step = checkpoints.restore()
            update(state, rw.shard(range(step, step + 3)))
            checkpoints.save(step + 3)
        print(computed(state)[:2])
    """
    jobs.run_ranks(source, 2, "own")
    advice = jobs.start(source, "own").wait().stderr.splitlines()[-1]
    assert 'so per_rank["own"] cannot be restored. Use 2 rank(s) again, or leave it out of per_rank' in advice
    call = advice[advice.index("rw.load_checkpoint") : advice.index(" returns")]
    assert [eval(call.replace("rank-0", f"rank-{rank}")) for rank in (0, 1)] == [
        {"own": {"rank": rank}} for rank in (0, 1)
    ]
    jobs.run_ranks(source, 3)
    assert jobs.start(source).wait().stdout == f"{(36.0, [*map(float, range(9))])}\n"


@pytest.mark.ranks(2)
def test_a_model_on_the_meta_device_is_refused(tmp_path):
    rw.seed(0, per_rank=False)
    rw.Checkpoints(tmp_path, {"model": (saved := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))}).save(1)
    partly, wholly = copy.deepcopy(saved), copy.deepcopy(saved).to("meta")
    partly[1].to("meta")
    for model, folder in (partly, tmp_path), (wholly, tmp_path), (wholly, tmp_path / "empty"):
        with pytest.raises(
            (rw.RankwiseError, TypeError), match=r"is on the meta device.*to_empty\(device=rw.device\(\)\)"
        ):
            rw.Checkpoints(folder, {"model": model}).restore()
    assert rw.Checkpoints(tmp_path, {"model": wholly.to_empty(device=rw.device())}).restore() == 1
    assert torch.equal(wholly[1].weight.cpu(), saved[1].weight)


# Memory and time


@pytest.mark.ranks(2)
def test_what_is_loaded_is_freed_without_the_garbage_collector(tmp_path):
    parts = program()
    train(parts, tmp_path, 1)
    rw.save_checkpoint({"weight": torch.ones(99_999)}, tmp_path / "last.pt")

    def tensors():
        return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())

    checkpoints = rw.Checkpoints(tmp_path, parts | {"progress": {}})
    gc.collect()
    gc.disable()
    before = tensors()
    weight = weakref.ref(rw.load_checkpoint(tmp_path / "last.pt")["weight"].untyped_storage())
    rw.load_checkpoint(tmp_path / "step-00000001")
    checkpoints.restore()
    assert (weight(), tensors()) == (None, before)
    gc.enable()


@pytest.mark.ranks(1)
def test_the_work_of_a_restore_is_linear(tmp_path):
    def lines(size):
        def make():
            return {"lists": {at: [at] for at in range(size)}, "views": dict(enumerate(torch.zeros(size, 2)))}

        def count(frame, event, argument):
            counts[frame.f_code.co_filename.startswith(dcp.__file__.removesuffix("dcp.py"))] += 1
            return count

        counts = collections.Counter()
        rw.Checkpoints(tmp_path / str(size), make()).save(1)
        sys.settrace(count)
        rw.Checkpoints(tmp_path / str(size), make()).restore()
        sys.settrace(None)
        return counts[True]

    assert lines(600) < 4.2 * lines(150)
