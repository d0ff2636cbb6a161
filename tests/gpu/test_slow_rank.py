"""A slow rank on nccl, where the host runs ahead of the GPU."""

import pytest
from monitor import slow_jobs
from monitor.matrix import at, script, thorough
from support.status import status

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("model", "where"), [("ddp", "backward"), thorough("buffers", "loader")])
def test_it_is_named(simulated, model, where):
    """Ranks that share a real GPU slow each other down."""
    ranks = slow_jobs.start(simulated, model, 1, where)
    ranks[0].wait_for("slows the job down", 120)
    slow_jobs.finish(simulated, ranks)
    ((_, line),) = slow_jobs.REPORT.findall(ranks[0].stderr)
    assert ranks[0].blamed() == [[1]]
    assert (at(slow_jobs.SOURCE, "# slow loader") if where == "loader" else "Its GPU may be slower") in line


def test_a_host_that_is_late_while_its_gpu_has_work_costs_nothing(simulated):
    ranks = slow_jobs.start(simulated, "ddp", 1, "python")
    ranks[0].wait_for("step 150", 180)
    shown = status(simulated)
    slow_jobs.finish(simulated, ranks)
    assert (ranks[0].blamed(), "was the slowest" in shown) == ([], False), (ranks, shown)


def test_steps_are_timed_without_a_wait_for_the_gpu_and_not_inside_a_graph(gpu):
    source = script("""
        world = rw.init()
        timer = rw.runtime.current().activity.timer
        patch(timer, "_least_interval", 1e-9), patch(timer, "_interval", 1e-9)
        patch(sys.modules[timer.__module__], "_PAUSE_PER_EVENT", 0)  # Or the share is lowered once a second.
        model = rw.ddp(torch.nn.Linear(2, 2))
        optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(1, 2, device=world.device)
        def step():
            patch(timer, "_share_to_time", 1)
            model(x).sum().backward()
            optimizer.step()
        for _ in range(12):  # DDP itself waits in its first ten.
            step()
        take_times = timer.take_times
        patch(timer, "take_times", list)
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(5):
            torch.cuda._sleep(10**8)
            step()
        torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        graph.replay()
        torch.cuda.synchronize()
        step()
        print(sum(each.seconds > 0.02 and each.waits == 1 for each in take_times()) >= 5)
    """)
    assert gpu.output_of(source, 2) == ["True\n"] * 2
