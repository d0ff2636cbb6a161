"""Jobs that form, once or several times."""

import re
import socket
from pathlib import Path

import pytest
from support.probe import PROBE, check_job

HERE = socket.gethostname()
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


def outputs(ranks):
    assert [(rank.wait().returncode, rank.stderr) for rank in ranks] == [(0, "")] * len(ranks), ranks
    return [rank.stdout for rank in ranks]


def test_plain_python_gets_a_real_group(jobs):
    check_job(jobs.start(PROBE), "none", [HERE])


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6_loopback(), reason="needs IPv6")
@pytest.mark.parametrize("address", [pytest.param("::1", marks=pytest.mark.thorough), "[::1]"])
def test_ipv6_loopback(jobs, address):
    check_job(jobs.start_ranks(PROBE, 2, env={"MASTER_ADDR": address}), "env", [HERE] * 2)


def test_a_sites_own_placement_can_meet_in_a_file(jobs):
    source = """
        import sys
        import rankwise as rw
        place = rw.Placement(rank=int(sys.argv[1]), world_size=2, launcher="ours", store_file="store")
        for _ in range(2):
            with rw.init(placement=place) as world:
                print(world.launcher, world.local_size, rw.all_reduce(world.rank))
    """
    assert outputs([jobs.start(source, rank) for rank in (0, 1)]) == ["ours 2 1\n" * 2] * 2


@pytest.mark.parametrize("slow", [0, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_init_after_shutdown_with_a_slow_rank(jobs, slow):
    source = f"""
        import time
        import torch.distributed as dist
        import rankwise as rw
        for attempt in range(3):
            with rw.init() as world:
                print(rw.all_reduce(attempt + world.rank), end=" ")
                time.sleep(0.2 * (world.rank == {slow}))
            assert not dist.is_initialized()
            time.sleep(0.2 * (world.rank == {slow}))
    """
    assert outputs(jobs.start_ranks(source, 2)) == ["1 3 5 "] * 2


@pytest.mark.slow
def test_the_next_script_of_a_task_waits_for_a_rank_0_that_is_still_in_the_last(jobs):
    lasting = """
        import pathlib, time
        import rankwise as rw
        with rw.init() as world:
            pass
        while world.rank == 0 and not pathlib.Path("go").exists():
            time.sleep(0.01)
    """
    # The old rank 0 ends just when rank 1 has left its join request in the old store.
    following = """
    import pathlib, sys, time
    from unittest import mock
    from rankwise.rendezvous import connecting, roll_call
    refuse, connect = roll_call._refuse_if_rank_is_taken, connecting.connect
    def refuse_and_let_go(*given):
        refuse(*given)
        pathlib.Path("go").touch()
        while not pathlib.Path("gone").exists():
            time.sleep(0.01)
    mock.patch.object(roll_call, "_refuse_if_rank_is_taken", refuse_and_let_go).start()
    connecting.connect = lambda *given: print("looking", file=sys.stderr) or connect(*given)
    """
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    first = [jobs.start(lasting, env={**job, "RANK": rank}) for rank in (0, 1)]
    outputs([first[1]])
    early = jobs.start(following + PROBE, env={**job, "RANK": 1})
    outputs([first[0]])
    (jobs.folder / "gone").touch()
    early.wait_for("looking", count=2)
    check_job([jobs.start(PROBE, env={**job, "RANK": 0}), early], "env", [HERE] * 2)
    assert early.stderr == "looking\n" * 2


@pytest.mark.slow
def test_a_torchrun_restart_reads_no_stale_key(jobs):
    source = """
        import os, sys
        import rankwise as rw
        world = rw.init()
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        sys.stdout.write(f"attempt {attempt}: {rw.all_reduce(attempt + world.rank)}\\n")
        sys.stdout.flush()
        rw.barrier()
        if attempt == 0:
            os._exit(1)
    """
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}"]
    torchrun = jobs.start("from torch.distributed.run import main; main()", *flags, jobs.script(source), name="tr.py")
    assert (torchrun.wait().returncode, torchrun.stdout) == (0, "attempt 0: 1\n" * 2 + "attempt 1: 3\n" * 2), torchrun


@pytest.mark.slow
def test_submitits_local_executor(jobs):
    source = """
        import submitit

        def task():
            import rankwise as rw
            with rw.init() as world:
                return world.launcher, world.rank, world.local_size, rw.all_reduce(world.rank + 1)

        executor = submitit.LocalExecutor("logs")
        executor.update_parameters(tasks_per_node=2, timeout_min=2)
        print(executor.submit(task).results())
    """
    assert jobs.start(source).wait().stdout == "[('submitit', 0, 2, 3), ('submitit', 1, 2, 3)]\n"


ADOPTING = """
    import torch, torch.distributed as dist
    import rankwise as rw
    dist.init_process_group("gloo")
    group, world = dist.group.WORLD, rw.init()
    assert dist.group.WORLD is group
    del group
    print(world.rank, world.local_size, world.backend, rw.all_reduce(1))
"""


@pytest.mark.parametrize(
    "ending",
    [
        "dist.destroy_process_group()",
        "rw.shutdown(); dist.barrier(); assert rw.init() == world; rw.barrier(); dist.destroy_process_group()",
    ],
    ids=["destroyed by its maker", "outlives shutdown"],
)
def test_a_plain_torch_group_is_adopted(jobs, ending):
    assert outputs(jobs.start_ranks(f"{ADOPTING}    {ending}", 2)) == ["0 2 gloo 2\n", "1 2 gloo 2\n"]


def test_a_group_made_with_no_variables_is_adopted(jobs):
    source = ADOPTING.replace('"gloo"', '"gloo", f"file://{os.getcwd()}/store", rank=int(sys.argv[1]), world_size=2')
    ranks = [jobs.start(f"    import os, sys{source}    dist.destroy_process_group()", rank) for rank in (0, 1)]
    assert outputs(ranks) == ["0 2 gloo 2\n", "1 2 gloo 2\n"]


def test_the_user_may_destroy_our_group_and_init_again(jobs):
    source = """
        import torch.distributed as dist
        import rankwise as rw
        for _ in range(2):
            rw.init()
            print(dist.get_world_size(), rw.all_reduce(1))
            dist.destroy_process_group()
    """
    assert outputs(jobs.start_ranks(source, 2)) == ["2 2\n" * 2] * 2


@pytest.mark.parametrize("size", [1, 2])
def test_a_job_on_one_host_listens_on_loopback_only(jobs, size):
    source = """
        import psutil
        import rankwise as rw
        rw.init()
        print({each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})
        rw.barrier()
    """
    assert outputs(jobs.start_ranks(source, size, env={"MASTER_ADDR": HERE})) == ["{'127.0.0.1'}\n"] * size


@pytest.mark.parametrize("other_size", [2, pytest.param(3, marks=pytest.mark.thorough)])
@pytest.mark.slow
def test_the_same_weights_score_the_same_at_any_size(jobs, other_size):
    def score(size):
        ranks = jobs.run_ranks(EXAMPLE, size, "--epochs", 1, timeout=120)
        assert [rank.returncode for rank in ranks] == [0] * size, ranks
        assert ("epoch 1:" in ranks[0].stdout) == (size == 1)  # Only the first run trains.
        return re.search(r"accuracy .* \((\d+) of 359\) after 1 epochs", ranks[0].stdout)[1]

    trained = score(1)
    assert score(other_size) == trained
    assert 200 < int(trained) < 359  # Some are wrong, so a sample that was lost or doubled would show.


ALONE = """
    import torch
    import rankwise as rw
    for name in rw.__all__:
        getattr(rw, name)
    with rw.init() as world:
        print(world.size, world.device, rw.all_gather(torch.ones(2)).tolist(), rw.all_reduce(3))
"""
NO_DISTRIBUTED = """
    import sys, types, torch
    for name in [name for name in sys.modules if name.startswith("torch.distributed")]:
        del sys.modules[name]
    # All that such a build has.
    torch.distributed = sys.modules["torch.distributed"] = types.ModuleType("torch.distributed")
    torch.distributed.is_available = lambda: False
    torch.distributed.ProcessGroup = type("ProcessGroup", (), {})
"""
NOT_LINUX = """
    import os, signal, sys
    sys.platform = {0!r}
    for name in ("sched_getaffinity", "sched_getscheduler", "sched_setscheduler", "SCHED_BATCH"):
        delattr(os, name)
    if sys.platform == "win32":
        del os.fork, os.register_at_fork, signal.SIGUSR1, signal.SIGURG, signal.SIGKILL
        sys.modules["resource"] = sys.modules["fcntl"] = None
"""


@pytest.mark.parametrize(
    "mock", [NO_DISTRIBUTED, NOT_LINUX.format("darwin"), NOT_LINUX.format("win32")], ids=["torch", "macOS", "Windows"]
)
@pytest.mark.slow
def test_one_process_runs_on_a_lesser_platform(jobs, mock):
    assert outputs([jobs.start(mock + ALONE, env={"GLOO_SOCKET_IFNAME": "lo"})]) == ["1 cpu [1.0, 1.0] 3\n"]


def test_several_ranks_need_torch_distributed(jobs):
    rank = jobs.start(NO_DISTRIBUTED + ALONE, env={"RANK": 1, "WORLD_SIZE": 2}).wait()
    assert "LaunchError: This build of torch has no torch.distributed, so it cannot be one of 2" in rank.stderr


def test_init_prints_nothing_and_loses_nothing(jobs):
    source = "import rankwise as rw; print('before'); rw.init(); print('after')"
    assert [rank.stdout for rank in jobs.run_ranks(source, 2)] == ["before\nafter\n"] * 2
