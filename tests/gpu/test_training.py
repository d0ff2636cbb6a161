"""Training, evaluating and resuming on the GPU; the drop-ins; and the examples."""

import copy
import itertools
import re
import signal
import types
from pathlib import Path

import pytest
import torch
from checkpoints.loop_run import check_every_stop
from checkpoints.run import build, train
from support.gpus import never_waiting, on_gpus
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

import rankwise as rw
from rankwise import compat
from rankwise.compat import detr

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
RUN = Path(__file__).parents[1] / "checkpoints" / "run.py"
THOROUGH_1, THOROUGH_2, THOROUGH_3 = (pytest.param(size, marks=pytest.mark.thorough) for size in (1, 2, 3))


@on_gpus(THOROUGH_1, 2, THOROUGH_3)
def test_ddp_with_a_gathered_loss_has_the_gradient_of_one_process():
    rw.seed(0, per_rank=False)
    alone, x = nn.Linear(4, 3).double(), torch.randn(7, 4).double()
    model = rw.ddp(copy.deepcopy(alone))
    for _ in range(3):
        alone(x).logsumexp(0).sum().backward()
        rw.all_gather(model(rw.shard(x).to(rw.device()))).logsumexp(0).sum().backward()
    torch.testing.assert_close(model.module.weight.grad.cpu(), alone.weight.grad)


@on_gpus(THOROUGH_1, 2, THOROUGH_3)
def test_evaluating_borrows_the_main_ranks_buffers():
    rw.seed(0, per_rank=True)
    model = rw.ddp(nn.BatchNorm1d(2))
    model(torch.randn(8, 2, device=rw.device())).sum().backward()
    own = model.module.running_mean.clone()
    with rw.evaluating(model) as net:
        rw.assert_same(net)
        scores = [net(torch.ones(1, 2, device=rw.device())) for _ in range(rw.rank())]
    assert torch.equal(model.module.running_mean, own)
    assert len(rw.all_gather(rw.concat_batches(scores)) if rw.world_size() > 1 else ()) == sum(range(rw.world_size()))


@on_gpus(THOROUGH_1, 2)
def test_a_checkpoint_resumes_each_devices_random_state():
    rw.seed(0, per_rank=True)
    weight = torch.rand(3, device=rw.device())
    assert len(set(rw.all_gather(weight).tolist())) == 3 * rw.world_size()
    rw.save_checkpoint({"weight": weight}, "last.pt")
    following = torch.rand(3, device=rw.device())
    loaded = rw.load_checkpoint("last.pt")["weight"]
    assert (loaded.device.type, loaded.tolist()) == ("cpu", rw.broadcast(weight).tolist())
    assert torch.equal(torch.rand(3, device=rw.device()), following)


@on_gpus(THOROUGH_1, 2)
def test_the_drop_ins():
    args = types.SimpleNamespace(device="cuda")
    compat.init_distributed_mode(args)
    rank, size = compat.get_dist_info()
    assert (args.gpu, args.device, args.dist_backend) == (rw.device().index, str(rw.device()), "nccl")
    own = torch.full((rank + 1,), float(rank), device=args.device)
    assert compat.sync_tensor_across_gpus(own).tolist() == [0, 1, 1][: 2 * size - 1]
    assert detr.reduce_dict({"loss": own[0]})["loss"].item() == (size - 1) / 2
    assert {each.device for each in detr.all_gather(own)} == {rw.device()}
    meter = detr.SmoothedValue()
    meter.update(own[0].item())
    meter.synchronize_between_processes()
    assert meter.global_avg == (size - 1) / 2


def test_the_digits_example(gpu):
    pytest.importorskip("sklearn")
    output, _ = gpu.output_of(EXAMPLES / "train_digits.py", 2, "--epochs", 3)
    assert int(re.search(r"\((\d+) of 359\) after 3 epochs on 2 rank", output)[1]) > 0.85 * 359


def test_the_contrastive_example_gives_the_same_losses_at_any_size(gpu):
    outputs = [gpu.output_of(EXAMPLES / "contrastive.py", size)[0] for size in (1, 3)]
    alone, together = ([*map(float, re.findall(r"loss (\S+)", output))] for output in outputs)
    assert alone[-1] < 0.8 * alone[0]
    assert together == pytest.approx(alone, abs=1e-3)


def test_the_research_style_example(gpu):
    output, _ = gpu.output_of(EXAMPLES / "research_style.py", 2)
    assert "Averaged loss of epoch 2 on 2 rank(s): 0.000" in output
    assert "max mem" in output


@on_gpus(THOROUGH_1, THOROUGH_2, 3)
def test_a_resumed_run_ends_with_the_same_bits():
    unbroken = train(build("ddp"), "unbroken", 6)
    for stop in (1, 3, 6):
        resumed = train(state := build("ddp", seed=stop - 1), "resumed", stop)
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
    assert {each["exp_avg"].device for each in state["optimizer"].state.values()} == {rw.device()}


def test_a_job_that_is_stopped_by_a_signal_resumes_to_the_same_bits(gpu):
    ranks = gpu.start_ranks(RUN, 2, "resumed")
    ranks[0].wait_for("waiting", 120).signal(signal.SIGUSR1)
    assert "stopped: signal" in ranks[0].wait().stdout, ranks
    ranks[1].wait()
    (gpu.folder / "go").touch()
    assert gpu.output_of(RUN, 2, "resumed")[0].startswith("from step 7")
    gpu.output_of(RUN, 2, "unbroken")
    resumed, unbroken = (rw.load_checkpoint(gpu.folder / name / "step-00000012") for name in ("resumed", "unbroken"))
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@on_gpus(2)
def test_a_stop_at_any_step_of_the_loop_leaves_no_trace():
    check_every_stop("ddp", "runs")


@on_gpus(2)
def test_a_stop_at_any_step_leaves_no_trace_under_fsdp():
    check_every_stop("fsdp", "runs")


@on_gpus(4)
def test_a_stop_at_any_step_leaves_no_trace_with_tensor_parallelism():
    check_every_stop("tensor parallel", "runs")


@on_gpus(2)
def test_the_loop_never_waits_for_the_gpu_outside_a_save():
    model, x = nn.Linear(1, 1, device=rw.init(seed=0).device), torch.ones(1, device=rw.device())
    optimizer = torch.optim.SGD(model.parameters())
    with rw.Checkpoints("run", {"model": model, "optimizer": optimizer}) as checkpoints:
        batches = checkpoints.loop(rw.TrainLoader(range(4), 2))
        with never_waiting():
            for _ in itertools.islice(batches, 5):
                model(x).sum().backward()
                optimizer.step()


@on_gpus(THOROUGH_1, 2)
def test_fsdp_resumes_to_the_same_bits():
    unbroken = train(build("fsdp"), "unbroken", 5)
    for stop in (2, 5):
        resumed = train(build("fsdp", seed=stop - 2), "resumed", stop)
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@on_gpus(2)
def test_with_the_gpu_as_the_default_device():
    torch.set_default_device(rw.device())
    for workers in (0, 1):
        loader = rw.TrainLoader(range(8), 4, num_workers=workers, multiprocessing_context="fork" if workers else None)
        model = rw.ddp(nn.BatchNorm1d(1))
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.5), "loader": loader}
        with rw.Checkpoints(f"run-{workers}", state) as checkpoints:
            seen = torch.cat([batch.to(rw.device()) for batch in loader])
            model(seen.float()[:, None]).sum().backward()
            state["optimizer"].step()
            checkpoints.save(1)
            assert checkpoints.restore() == 1
        with rw.evaluating(model):
            assert sorted(rw.all_gather(seen).tolist()) == [*range(8)]
        rw.save_checkpoint(model.state_dict(), "last.pt")
        assert rw.load_checkpoint("last.pt")["module.weight"].is_cpu


@on_gpus(2)
def test_sharded_and_new_tensors_are_restored_on_the_ranks_own_device():
    mesh, own = init_device_mesh("cuda", (2,)), torch.full([30_000], 1.0 + rw.rank(), device=rw.device())
    values = {"sharded": DTensor.from_local(own, mesh, [Shard(0)]), "new": torch.ones(30_000, device=rw.device())}
    with rw.Checkpoints("run", {"values": values}) as checkpoints:
        torch.cuda._sleep(10**9)
        own += 2  # It is still queued when `save` begins.
        checkpoints.save(1)
        own.zero_()
        del values["new"]
        checkpoints.restore()
    assert (own.mean().item(), values["new"].device) == (3 + rw.rank(), rw.device())
    assert rw.load_checkpoint("run/step-00000001")["values"]["sharded"].unique().tolist() == [3, 4]


@on_gpus(2)
def test_a_warm_start_from_the_meta_device_and_frozen_weights():
    def build(device):
        with torch.device(device):
            model = nn.Sequential(nn.Linear(900, 900).requires_grad_(False), nn.Linear(900, 1))
        model.register_buffer("scale", torch.ones(1), persistent=False)
        return model

    rw.seed(0, per_rank=False)
    rw.save_checkpoint({"model": (saved := build("cpu")).state_dict()}, "base.pt")
    rw.load_into(model := fully_shard(build("meta")), "base.pt")
    assert (model[0].weight.device, model.scale.device) == (rw.device(), rw.device())
    with rw.Checkpoints("run", {"model": model}) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
    rw.load_into(offloaded := fully_shard(build("meta"), offload_policy=CPUOffloadPolicy(pin_memory=False)), "run")
    assert offloaded[0].weight.to_local().is_cpu
    rw.load_into(other := build("meta"), "run")
    assert torch.equal(other[0].weight.cpu(), saved[0].weight)
    assert Path(f"run/step-00000002/__{rw.rank()}_1.distcp").stat().st_nlink == 2


@on_gpus(2)
def test_map_seeds_the_gpu_and_brings_its_results_to_the_host():
    def draw(batch):
        return torch.rand(len(batch), 2, device=rw.device())

    before = torch.cuda.get_rng_state()
    first, second = (torch.stack([*rw.map(draw, range(40), name, batch_size=4)]) for name in "ab")
    assert (first.is_cpu, torch.equal(first, second), len(first.unique())) == (True, True, 80)
    assert torch.equal(torch.cuda.get_rng_state(), before)
