"""The doctor, `spawn` and the pytest plugin, with GPUs."""

import json
import sys

import pytest

pytestmark = pytest.mark.slow
DOCTOR = "import sys; from rankwise.cli import main; sys.exit(main(['doctor', *sys.argv[1:]]))"


def test_the_doctor_shows_the_gpus_and_sums_over_nccl(gpu):
    report = json.loads(gpu.output_of(DOCTOR, 2, "--json")[0])
    assert (report["healthy"], report["collective"]["backend"], report["collective"]["correct"]) == (True, "nccl", True)
    assert all(rank["device_name"] and rank["versions"]["nccl"] for rank in report["ranks"])


@pytest.mark.parametrize("when", ["init", pytest.param("later", marks=pytest.mark.thorough)])
def test_the_doctor_gives_up_on_a_link_that_does_not_work(simulated, when):
    source = f"""
        import os, unittest.mock, rankwise.cli.doctor as doctor
        def cut(*arguments): os.environ["SIMULATED_GPU_FAULT"] = "link"
        unittest.mock.patch.object(doctor, "_interface", cut() if {when == "init"} else cut).start()
        {DOCTOR}
    """
    for rank in simulated.run_ranks(source, 2, env={"RANKWISE_TIMEOUT": 8}):
        assert (rank.returncode, "NCCL_P2P_DISABLE=1" in rank.stdout) == (1, True), rank


def test_spawn_moves_a_tensor_to_each_ranks_own_gpu(gpu):
    source = """
        import torch, rankwise as rw
        def work(x, model):
            return x.device == model.weight.device == rw.device(), rw.all_reduce(x)
        print(rw.spawn(work, torch.ones(1, device="cuda"), torch.nn.Linear(1, 1).cuda(), nprocs=2))
    """
    gpu.use(2)
    job = gpu.start(source).wait(120)
    assert job.stdout == "[(True, tensor([2.])), (True, tensor([2.]))]\n", job


def test_a_marked_test_on_the_cpu_works_in_a_suite_that_has_looked_for_a_gpu(gpu):
    source = """
        import pytest, torch, rankwise as rw
        needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        @pytest.mark.ranks(2)
        def test_it():
            model = rw.ddp(torch.nn.Linear(1, 1))
            model(torch.ones(1)).backward()
            torch.optim.AdamW(model.parameters()).step()
            torch.cuda.init()  # As some versions of torch do in that step.
    """
    command = [sys.executable, "-m", "pytest", "-p", "rankwise.testing.plugin", gpu.script(source, "test_it.py")]
    job = gpu.command(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}).wait(120)
    assert (job.returncode, "1 passed" in job.stdout) == (0, True), job


def test_a_marked_test_runs_several_ranks_on_one_gpu(gpu):
    source = """
        import pytest, torch, rankwise as rw
        @pytest.mark.ranks(2, device="cuda")
        def test_it():
            assert rw.init().backend == "nccl"
            assert rw.all_reduce(torch.ones(1, device="cuda:0")).item() == 2
    """
    command = [sys.executable, "-m", "pytest", "-p", "rankwise.testing.plugin", gpu.script(source, "test_it.py")]
    job = gpu.command(command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}).wait(120)
    assert (job.returncode, "1 passed" in job.stdout) == (0, True), job
