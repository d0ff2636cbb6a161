"""A run that is stopped and resumed ends as one that never was."""

import random

import pytest
import torch
from checkpoints.run import RUNS_FSDP, build, train

import rankwise as rw

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork:DeprecationWarning"),
]
needs_fsdp = pytest.mark.skipif(not RUNS_FSDP, reason="this FSDP2 cannot run on the CPU")
thorough = pytest.mark.thorough
STEPS = 14


def assert_identical(first, second):
    for name in ("model", "optimizer"):
        part = "state" if name == "optimizer" else None
        torch.testing.assert_close(*(each[name].get(part, each[name]) for each in (first, second)), rtol=0, atol=0)
    assert first["optimizer"]["param_groups"] == second["optimizer"]["param_groups"]
    assert [first[name] == second[name] for name in ("scheduler", "scaler", "loader")] == [True] * 3


def on(size, kind, *marks):
    return pytest.param(kind, id=f"{kind}-{size}", marks=[pytest.mark.ranks(size, timeout=180), *marks])


@pytest.mark.parametrize(
    "kind",
    [
        on(3, "ddp"),  # The sum of two gradients does not depend on their order.
        on(2, "fsdp", needs_fsdp),
        on(1, "ddp", thorough),
        on(1, "fsdp", needs_fsdp, thorough),
        on(3, "fsdp", needs_fsdp, thorough),
    ],
)
def test_a_run_that_stops_at_random_steps_ends_with_the_same_bits(tmp_path, kind):
    unbroken = train(build(kind, workers=2), tmp_path / "unbroken", STEPS)
    chance = random.Random(kind)
    # Besides: before any step, before DDP has laid its buckets out anew, at an epoch's end, and twice at one step.
    for number, stop in enumerate([*sorted([0, 1, 4, 4, *chance.sample(range(2, STEPS), 3)]), STEPS]):
        state = build(kind, workers=chance.choice([0, 1]), seed=number)
        resumed = train(state, tmp_path / "resumed", stop)
    assert_identical(resumed, unbroken)
    assert unbroken["scaler"]["scale"] != 2**16


@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param(["ddp", "fsdp", "ddp"], marks=needs_fsdp),
        pytest.param(["ddp"] * 3, marks=[thorough] if RUNS_FSDP else []),
        pytest.param(["fsdp"] * 3, marks=[needs_fsdp, thorough]),
    ],
    ids="-".join,
)
def test_two_then_three_then_one_rank_end_as_an_unbroken_run(jobs, kinds):
    source = f"""
        import sys
        sys.path.insert(0, {__file__.rpartition("/checkpoints/")[0]!r})
        import rankwise as rw
        from checkpoints.run import build, train
        rw.init()
        train(build(sys.argv[1], is_smooth=True), sys.argv[2], int(sys.argv[3]))
    """
    legs = [(1, kinds[0], "unbroken", STEPS), *zip((2, 3, 1), kinds, ["resumed"] * 3, (3, 9, STEPS), strict=True)]
    for size, *arguments in legs:
        ranks = jobs.run_ranks(source, size, *arguments, timeout=120)
        assert [rank.returncode for rank in ranks] == [0] * size, ranks
    resumed, unbroken = (rw.load_checkpoint(jobs.folder / name / "step-00000014") for name in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=1e-9)


@pytest.mark.ranks(3)
def test_ddp_gets_its_buckets_back_and_the_program_does_not_notice(tmp_path):
    def order(model):
        return [
            parameter.shape
            for bucket in model.reducer._get_zeros_like_grad_buckets()
            for parameter in bucket.parameters()
        ]

    first, second = build("ddp"), build("ddp")
    train(first, tmp_path, 2)
    parameter, calls = next(second["model"].parameters()), []
    parameter.register_post_accumulate_grad_hook(calls.append)
    assert order(second["model"]) != order(first["model"])
    rw.Checkpoints(tmp_path, second).restore()
    assert (order(second["model"]), parameter.grad, calls) == (order(first["model"]), None, [])
