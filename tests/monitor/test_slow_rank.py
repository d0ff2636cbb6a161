"""A rank that slows the job down, on real processes. `make bench` has the long form, with the cost's accuracy."""

import functools
import json

import pytest
import torch
from monitor import slow_jobs
from monitor.matrix import at, blamed, script, side_by_side, thorough
from support.processes import eventually
from support.status import run_status, shown_with, status

pytestmark = pytest.mark.slow


def start(jobs, model, late, where):
    return jobs, slow_jobs.start(jobs, model, late, where)


started, job = side_by_side(start, at_once=2)


@pytest.mark.parametrize(
    ("model", "late", "where"),
    [
        thorough("ddp", 1, "loader"),
        thorough("plain", 0, "backward"),
        ("buffers", 2, "python"),
        thorough("no optimizer", 1, "gil"),
        ("calls", 2, "loader"),
        pytest.param(
            "fsdp", 1, "backward", marks=pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 needs a GPU")
        ),
    ],
)
def test_it_is_named_once_with_its_line(job, model, late, where):
    jobs, ranks = job
    ranks[0].wait_for("slows the job down", 180)
    # The status judges only the last seconds, in which a busy machine may have held up any rank.
    assert eventually(lambda: (json.loads(status(jobs, "--json"))["balance"] or {}).get("rank") == late, 120, 1)
    slow_jobs.finish(jobs, ranks)
    ((cost, line),) = slow_jobs.REPORT.findall("".join(rank.stderr for rank in ranks))
    assert (ranks[0].blamed(), 10 <= int(cost) < 100) == ([[late]], True)
    place = at(slow_jobs.SOURCE, f"# slow {where}")
    assert line == f"Its extra time goes to {place}.", ranks


@pytest.mark.parametrize(
    ("model", "late", "where"), [thorough("ddp", "nobody", "loader"), ("ddp", "anybody", "loader")]
)
def test_nobody_is_named(job, model, late, where):
    jobs, ranks = job
    ranks[0].wait_for("step 150", 180)
    shown = shown_with(functools.partial(run_status, jobs), "steps/s", *["the work is uneven"] * (late == "anybody"))
    slow_jobs.finish(jobs, ranks)
    assert not blamed(*ranks), ranks
    assert "was the slowest" not in shown, shown


def test_several_optimizers_make_one_step_and_nothing_stays_behind(jobs):
    source = script("""
        import copy, pickle
        from torch.nn.parallel import DistributedDataParallel as DDP
        before = DDP._sync_buffers, DDP.__init__
        rw.init()
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model, timer = rw.ddp(net), rw.runtime.current().activity.timer
        optimizers = [torch.optim.SGD(layer.parameters()) for layer in net]
        def step():
            model(torch.randn(4, 2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        step(), step()
        start = timer.steps
        for _ in range(10):
            step()
        assert b"rankwise" not in pickle.dumps(model) + pickle.dumps(copy.deepcopy(net))
        print(timer.steps - start)
        rw.shutdown()
        assert before == (DDP._sync_buffers, DDP.__init__)
        assert not any(parameter._post_accumulate_grad_hooks for parameter in net.parameters())
    """)
    for rank in jobs.run_ranks(source, 2):
        assert (rank.returncode, rank.stdout, rank.stderr) == (0, "10\n", ""), rank


@pytest.mark.parametrize("reducer", ["c++", thorough("python")])
def test_compiled_code_has_the_graphs_that_it_has_without_the_monitor(jobs, reducer):
    source = script("""
        import contextlib
        rw.init(stall_warning=float(sys.argv[1]))
        graphs, is_whole = [], sys.argv[2] == "python"
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        torch._dynamo.config.optimize_ddp = "python_reducer" if is_whole else True
        model = rw.ddp(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
        optimizer = torch.optim.Adam(model.parameters())
        forward = torch.compile(model, backend=backend, fullgraph=is_whole)
        update = torch.compile(optimizer.step, backend=backend)
        compiler = torch.compile(backend=backend, fullgraph=True)
        for step in range(20):
            loss = forward(torch.randn(4, 2)).sum()
            with torch._dynamo.compiled_autograd._enable(compiler) if is_whole else contextlib.nullcontext():
                loss.backward()
            update()
            time.sleep(0.1)
        print(len(graphs))
    """)
    started = [jobs.start_ranks(source, 2, stall_warning, reducer) for stall_warning in (600, 0)]
    ranks = [rank.wait(300) for job in started for rank in job]
    assert {(rank.returncode, rank.stdout) for rank in ranks} == {(0, ranks[-1].stdout)}, ranks


@pytest.mark.parametrize("has_stage", [False, True])
def test_only_a_pipeline_that_is_in_use_is_not_timed(jobs, has_stage):
    source = script(f"""
        from torch.distributed.pipelining import PipelineStage
        world, net = rw.init(), torch.nn.Linear(2, 2)
        stage = {has_stage} and PipelineStage(net, world.rank, 2, world.device)
        timer, optimizer = rw.runtime.current().activity.timer, torch.optim.SGD(net.parameters())
        while not rw.all_ranks(timer.steps_per_second):
            optimizer.step()
            time.sleep(0.05)
        print(timer._share_to_time > 0)
    """)
    assert [rank.stdout for rank in jobs.run_ranks(source, 2)] == [f"{not has_stage}\n"] * 2
