"""`init` and the end of a job, with devices."""

import sys

import pytest
import torch
import torch.distributed as dist
from monitor.matrix import last_words, script
from support.gpus import on_gpus
from support.processes import Jobs

import rankwise as rw

pytestmark = pytest.mark.slow
INIT = script("print(rw.init().device)")


@on_gpus(pytest.param(1, marks=pytest.mark.thorough), 2, pytest.param(3, marks=pytest.mark.thorough))
def test_each_rank_has_its_device_and_can_join_again():
    for _ in range(2):
        world = rw.init()
        assert (world.backend, world.device.index) == ("nccl", world.rank % torch.cuda.device_count())
        x = torch.ones(1, device="cuda")
        dist.all_reduce(x)
        dist.barrier()
        assert (x.item(), x.device) == (world.size, world.device)
        rw.shutdown()
        assert not dist.is_initialized()


def test_a_link_that_does_not_work_is_explained_in_init(simulated):
    ranks = simulated.start_ranks(INIT, 2, env={"SIMULATED_GPU_FAULT": "link", "RANKWISE_STARTUP_TIMEOUT": 14})
    ranks[0].wait_for("after 10 s, still waiting for the cuda devices to finish their first all_reduce over nccl")
    for rank in ranks:
        assert (rank.wait().returncode, rank.stdout) == (1, ""), rank
        assert all(hint in last_words(rank) for hint in ("Waited 14 s", "NCCL_P2P_DISABLE=1", "NCCL_SOCKET_IFNAME"))


def test_a_rank_that_dies_while_the_devices_connect_is_named(simulated):
    source = script("""
        if os.environ["RANK"] == "1":
            dist.all_reduce = lambda tensor: os._exit(3)
        rw.init()
    """)
    first, _ = simulated.run_ranks(source, 2)
    assert "cannot finish: rank 1 (" in last_words(first), first


@pytest.mark.parametrize("delay", [0, pytest.param(32, marks=pytest.mark.thorough)], ids=["at once", "late"])
def test_the_store_waits_as_long_as_the_job(gpu, delay):
    """nccl reads a new group's id from it, which rank 0 writes only at its first call."""
    source = script("""
        rw.init(backend="cpu:gloo,cuda:nccl", timeout=500)
        from rankwise.torch_internals.groups import store_of
        print(store_of(dist.group.WORLD).timeout.total_seconds())
        group, x = dist.new_group(), torch.ones(1, device="cuda")
        time.sleep(int(sys.argv[1]) if rw.is_main() else 0)
        dist.all_reduce(x, group=group)
        print(x.item())
    """)
    assert gpu.output_of(source, 2, delay) == ["500.0\n2.0\n"] * 2


@on_gpus(2)
def test_a_gloo_group_of_some_ranks_can_be_made():
    alone = dist.new_group([0], backend="gloo")
    assert not rw.is_main() or rw.all_reduce(1, group=alone) == 1
    assert rw.all_reduce(torch.ones(1, device="cuda")).item() == 2


def test_a_job_that_still_holds_a_graph_with_a_collective_exits(gpu):
    source = script("""
        rw.init()
        x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
        graph.replay()
        print(x.item())
    """)
    assert gpu.output_of(source, 2) == ["2.0\n"] * 2


@pytest.mark.parametrize("code", [pytest.param(0, marks=pytest.mark.thorough), 5])
def test_a_teardown_that_hangs_is_given_up_and_the_exit_code_stays(simulated, code):
    source = script("rw.init()\nsys.exit(int(sys.argv[1]))")
    for rank in simulated.run_ranks(source, 2, code, env={"SIMULATED_GPU_FAULT": "destroy"}):
        assert (rank.returncode, rank.stderr) == (code, ""), rank


@pytest.mark.parametrize(
    "then",
    [pytest.param("pass", marks=pytest.mark.thorough), "rw.shutdown(); print(rw.init().size)"],
    ids=["exit", "join again"],
)
def test_a_rank_may_be_done_long_before_the_others(gpu, then):
    source = script(f"rw.init()\ntime.sleep(16 if rw.is_main() else 0)\n{then}")
    for rank in gpu.run_ranks(source, 2, timeout=120):
        # On a shared GPU, destroying waits for nobody, so it is the second `init` that waits.
        complaints = [line for line in rank.stderr.splitlines() if "rankwise: " in line and "still waiting" not in line]
        assert (rank.returncode, rank.stdout, complaints) == (0, "" if then == "pass" else "2\n", []), rank


def test_a_rank_survives_that_another_leaves_while_its_python_shuts_down(gpu):
    """A thread that still waited for the other in nccl would then return, which aborts the process."""
    source = script("""
        class SlowToFree:
            def __del__(self, sleep=time.sleep, mkdir=os.mkdir, access=os.access):
                mkdir(f"{self.rank} shuts down")
                while not access("0 shuts down", 0):
                    sleep(0.02)
                sleep(1)

        last = SlowToFree()
        last.rank = rw.init().rank
        if rw.is_main():
            until("1 shuts down")
    """)
    assert gpu.output_of(source, 2) == [""] * 2


def test_a_rank_that_is_done_lets_its_last_collective_finish(gpu):
    source = script("""
        rw.init()
        x = torch.ones(1, device="cuda")
        time.sleep(15 * rw.rank())  # Longer than a teardown may take.
        dist.all_reduce(x)
        if rw.rank():
            print(x.item())
    """)
    assert gpu.output_of(source, 2) == ["", "2.0\n"]


def test_the_last_send_of_a_rank_that_exits_reaches_a_late_rank_on_another_host(gpu):
    source = script("""
        rw.init()
        x = torch.full([1], 7.0 * rw.is_main(), device="cuda")
        dist.send(x.clone(), 1) if rw.is_main() else dist.recv(x.clone(), 0)  # The first one connects the two.
        dist.send(x, 1) if rw.is_main() else (time.sleep(8), dist.recv(x, 0), print(x.item()))
    """)
    gpu.use(1)  # Ranks that share a GPU are on different hosts for nccl.
    ranks = Jobs.start_ranks(gpu, source, 2, env={"RANKWISE_SHARE_GPU": 1, "RANKWISE_TIMEOUT": 40})
    assert [(rank.wait(90).returncode, rank.stdout) for rank in ranks] == [(0, ""), (0, "7.0\n")], ranks


def test_nccl_is_kept_off_its_fast_links_only_if_ranks_really_share(simulated):
    source = script('rw.init()\nprint(*(os.environ.get(name) for name in ("NCCL_NET", "NCCL_IB_DISABLE")))')
    assert simulated.output_of(source, 2, env={"RANKWISE_SHARE_GPU": 1}) == ["None None\n"] * 2
    assert simulated.output_of(source, 3, env={"RANKWISE_SHARE_GPU": 1, "SIMULATED_GPU_COUNT": 2}) == ["Socket 1\n"] * 3


def test_a_node_whose_cuda_cannot_start_is_named_by_every_rank(simulated):
    source = script("""
        os.environ["SIMULATED_GPU_FAULT"] = "driver" if os.environ.get("RANK", "1") == "1" else ""
        rw.init()
    """)
    *others, own = [*simulated.run_ranks(source, 2), simulated.start(source).wait()]
    assert last_words(others[0]).startswith("LaunchError: rank 1 (")
    for rank in (*others, own):
        assert all(part in rank.stderr for part in ("CUDA driver initialization failed", "RANKWISE_DEVICE=cpu")), rank
    fallback = simulated.start(INIT, env={"SIMULATED_GPU_FAULT": "driver", "RANKWISE_DEVICE": "cpu"}).wait()
    assert (fallback.returncode, fallback.stdout) == (0, "cpu\n"), fallback


@pytest.mark.parametrize("fault", ["uuid", "mig"])
def test_devices_that_describe_themselves_oddly_are_told_apart(simulated, fault):
    assert simulated.output_of(INIT, 2, env={"SIMULATED_GPU_FAULT": fault}) == ["cuda:0\n", "cuda:1\n"]


def test_a_rank_whose_nccl_runs_out_of_memory_keeps_its_own_error(simulated):
    source = script("""
        os.environ["SIMULATED_GPU_FAULT"] = "memory" if os.environ["RANK"] == "1" else ""
        rw.init()
    """)
    first, second = simulated.run_ranks(source, 2)
    assert ("out of memory" in second.stderr, "PeerError" in second.stderr) == (True, False), second
    assert "rank 1 (" in last_words(first), first
    assert "out of memory" in last_words(first)


def test_ranks_share_a_gpu_only_when_asked_to(gpu):
    train = gpu.script(script("rw.init()\nprint(rw.all_reduce(torch.ones(1, device='cuda')).item(), rw.device())"))
    gpu.use(1)
    for refused in Jobs.start_ranks(gpu, train, 2):  # Unlike `gpu.start_ranks`, it does not ask to share.
        assert (refused.wait(120).returncode, "use `rankwise run --share-gpu`" in refused.stderr) == (1, True), refused
    shared = gpu.command([sys.executable, "-m", "rankwise", "run", "-n", 2, "--share-gpu", train])
    assert (shared.wait(120).returncode, shared.stdout.count("2.0"), shared.stdout.count("cuda:0")) == (0, 2, 2), shared


def test_a_group_that_someone_else_made_is_adopted_with_its_device(gpu):
    source = script("""
        from rankwise.rendezvous.devices import sharing_variables
        from rankwise.torch_internals.groups import should_bind_nccl
        rank = int(os.environ["RANK"])
        if "RANKWISE_SHARE_GPU" in os.environ:
            os.environ.update(sharing_variables(rank, 1, os.environ))
        index = (1 - rank) % torch.cuda.device_count()
        torch.cuda.set_device(index)
        # From torch 2.15, a group that is not bound takes LOCAL_RANK, and not the current device.
        dist.init_process_group("nccl", device_id=torch.device(index) if should_bind_nccl() else None)
        x = torch.ones(1, device="cuda")
        print(rw.all_reduce(x).item(), rw.init().device.index == index, rw.all_reduce(x).item())
        rw.shutdown()
        dist.destroy_process_group()
    """)
    assert gpu.output_of(source, 2) == ["2.0 True 2.0\n"] * 2
