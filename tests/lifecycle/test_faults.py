"""Jobs that cannot form: every process that came gets a LaunchError that names the cause."""

import contextlib
import re
import socket
import socketserver
import threading

import psutil
import pytest
from support.probe import PROBE, check_job
from support.processes import eventually

from rankwise.rendezvous.address import derived_ports
from rankwise.torch_internals.connections import STORE_HAS_TLS

HERE = socket.gethostname()
# So that a short startup_timeout does not have to cover a slow import.
AFTER_IMPORT = """
    import pathlib, time
    import rankwise as rw
    init = rw.init
    print("loaded", flush=True)
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    init()
"""
# Rank 0 starts to read once two others have come, however late they are.
AFTER_TWO = f"""
    import time
    from unittest import mock
    from rankwise.rendezvous import roll_call
    def collect(arrivals, *rest, real=roll_call._collect):
        while arrivals._round.add("tickets", 0) < 2:
            time.sleep(0.01)
        print("reading", flush=True)
        real(arrivals, *rest)
    mock.patch.object(roll_call, "_collect", collect).start()
    {AFTER_IMPORT}
"""


@pytest.fixture
def port(jobs):
    return jobs.free_port()


@pytest.fixture
def start(jobs, port):
    def start(rank, size, source=PROBE, **env):
        job = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return jobs.start(source, env=job | env)

    return start


def release(jobs, processes):
    for process in processes:
        process.wait_for("loaded")
    (jobs.folder / "go").touch()
    return processes


def error_of(process):
    assert process.wait().returncode == 1, process
    assert process.stderr.count("Traceback") == 1, process
    return process.stderr.partition("rankwise.errors.LaunchError: ")[2]


def slurm_task(job, rank, **env):
    step = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1}
    return step | {"SLURM_PROCID": rank} | env


@contextlib.contextmanager
def stranger(port, says):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                self.request.sendall(says)
                while self.request.recv(100):
                    pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", port), Handler, bind_and_activate=False) as server:
        server.daemon_threads = server.allow_reuse_address = True
        server.server_bind()
        server.server_activate()
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.slow
def test_missing_ranks_are_named_on_all_that_came(jobs, start):
    for rank in release(jobs, [start(rank, 4, AFTER_IMPORT, RANKWISE_STARTUP_TIMEOUT=3) for rank in (0, 2)]):
        assert error_of(rank).startswith(
            f"The startup_timeout passed without ranks 1, 3 of 4; ranks 0, 2 came from {HERE}."
        )


def test_missing_rank_0(start, port):
    assert error_of(start(1, 2, RANKWISE_STARTUP_TIMEOUT=0.3)).startswith(
        f"Waited 0.3 s (startup_timeout) for rank 0 to open the store at 127.0.0.1:{port} (Connection refused)."
    )


@pytest.mark.slow
def test_after_10_s_one_notice_says_who_is_awaited_and_the_job_still_forms(jobs, start):
    other = {"MASTER_PORT": jobs.free_port()}
    early, without_rank_0 = [start(0, 3), start(1, 3)], start(1, 2, **other)
    early[0].wait_for("still waiting")
    without_rank_0.wait_for(f"still waiting for rank 0 to open the store at 127.0.0.1:{other['MASTER_PORT']}")
    check_job([*early, start(2, 3)], "env", [HERE] * 3)
    check_job([start(0, 2, **other), without_rank_0], "env", [HERE] * 2)
    notice = rf"rankwise: after 1\d s, still waiting for rank 2 of 3; ranks 0-1 came from {HERE}\. "
    notice += "Rank 0 listens on loopback only, since MASTER_ADDR=127.0.0.1.*\n"
    assert re.fullmatch(notice, early[0].stderr + early[1].stderr)


@pytest.mark.parametrize("ranks", [pytest.param((0, 1, 1), marks=pytest.mark.thorough), (0, 0, 1)])
@pytest.mark.slow
def test_duplicates_are_named_on_all_that_came(jobs, start, ranks):
    processes = release(jobs, [start(rank, 3, AFTER_TWO) for rank in ranks])
    twins = {(str(rank), str(each.pid)) for rank, each in zip(ranks, processes, strict=True) if rank == ranks[1]}
    for error in map(error_of, processes):
        assert error.startswith("Several processes claim the same rank.")
        assert set(re.findall(rf"rank (\d)  {HERE}  pid (\d+)", error)) == twins


def test_a_duplicate_does_not_take_the_place_of_a_rank_that_is_a_moment_later(jobs, start):
    early = AFTER_TWO.replace("    init()", "    roll_call._SECONDS_FOR_LATE_RANKS *= 10\n    init()")
    late = AFTER_IMPORT.replace('"go"', '"later"').replace("    init()", "    time.sleep(0.5)\n    init()")
    processes = release(jobs, [*(start(rank, 3, early) for rank in (0, 1, 1)), start(2, 3, late)])
    processes[0].wait_for("reading")
    (jobs.folder / "later").touch()
    assert all(error_of(process).startswith("Several processes claim the same rank.") for process in processes)


def test_a_job_that_has_formed_turns_latecomers_away_and_goes_on(jobs, start):
    source = """
        import pathlib, time
        import rankwise as rw
        rw.init()
        print("joined", flush=True)
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        print(rw.all_reduce(1))
    """
    ranks = [rank.wait_for("joined") for rank in [start(0, 2, source), start(1, 2, source)]]
    twin_0, twin_1, extra = start(0, 2), start(1, 2), start(2, 3)
    for rank, twin in zip(ranks, (twin_0, twin_1), strict=True):
        assert re.match(
            rf"Several processes claim the same rank.\n.*pid {rank.pid}\n.*pid {twin.pid}\n", error_of(twin)
        )
    assert error_of(extra).startswith("This is rank 2 of 3, but the job at this address has formed with world size 2.")
    (jobs.folder / "go").touch()
    assert [(rank.wait().stdout, rank.stderr) for rank in ranks] == [("joined\n2\n", "")] * 2


@pytest.mark.slow
def test_world_sizes_that_disagree(jobs, start):
    for process in release(jobs, [start(0, 2, AFTER_IMPORT), start(1, 3, AFTER_IMPORT)]):
        assert error_of(process).startswith(
            f"The ranks disagree on the world size.\n  rank 0 ({HERE})  world size 2\n  rank 1 ({HERE})  world size 3\n"
        )


@pytest.mark.slow
def test_another_job_on_the_port_is_named_and_left_alone(jobs, port):
    first = jobs.start(PROBE, env=slurm_task(1, 0, MASTER_PORT=port))
    assert eventually(lambda: psutil.Process(first.pid).net_connections())
    for intruder in [jobs.start(PROBE, env=slurm_task(2, rank, MASTER_PORT=port)) for rank in (0, 1)]:
        assert f"{port} is held by another job (slurm-1.0). Set MASTER_PORT to a free port" in error_of(intruder)
    check_job([first, jobs.start(PROBE, env=slurm_task(1, 1, MASTER_PORT=port))], "slurm", [HERE] * 2)


@pytest.mark.slow
def test_a_stranger_that_talks(start, port):
    or_tls = ", or a store that wants TORCH_TCPSTORE_TLS_PSK" if STORE_HAS_TLS else ""
    with stranger(port, b"SSH-2.0\r\n"):
        for rank in [start(0, 2), start(1, 2)]:
            assert f"{port} is held by a program that is not torch's store{or_tls}. Set MASTER_PORT" in error_of(rank)


@pytest.mark.slow
def test_a_stranger_that_is_silent(start, port):
    with stranger(port, b""):
        for rank in [start(rank, 2, RANKWISE_STARTUP_TIMEOUT=1) for rank in (0, 1)]:
            assert f"{port} is held by a program that does not answer. Set MASTER_PORT" in error_of(rank)


def test_a_derived_port_that_is_taken_has_fallbacks(jobs, port):
    with stranger(derived_ports(f"slurm-{port}.0")[0], b"SSH-2.0\r\n"):
        check_job([jobs.start(PROBE, env=slurm_task(port, rank)) for rank in (0, 1)], "slurm", [HERE] * 2)


def test_two_jobs_with_different_ids_never_join_each_other(jobs):
    ids = {add: jobs.free_port() for add in (0, 100)}  # As good as any id that no other test run has.
    ranks = {add: [] for add in ids}
    for add, rank in (0, 0), (100, 1), (100, 0), (0, 1):
        ranks[add].append(jobs.start(PROBE, env=slurm_task(ids[add], rank, ADD=add)))
    for add in ids:
        check_job(ranks[add], "slurm", [HERE] * 2, add=add)


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_an_interface_that_one_rank_lacks_is_named_on_all(start, size):
    ranks = [start(rank, size, GLOO_SOCKET_IFNAME="lo,ib7" if rank == size - 1 else None) for rank in range(size)]
    for error in map(error_of, ranks):
        assert error.startswith(f"rank {size - 1} ({HERE}): GLOO_SOCKET_IFNAME=lo,ib7 names an interface")
        assert re.search(r"Choose among .*\blo\b", error)


def test_ranks_that_have_met_but_cannot_connect_get_the_remedy(jobs):
    source = """
        import torch.distributed as dist
        from rankwise.keys import NO_KEY
        from rankwise.comm import transport
        transport.connect_through_store(dist.HashStore(), rank=0, size=2, key=NO_KEY, patience=0.2)
    """
    error = error_of(jobs.start(source, env={"GLOO_SOCKET_IFNAME": "lo"}))
    assert error.startswith(f"The ranks have met, but gloo cannot connect rank 0 ({HERE}) to the others over lo")
    assert "Set GLOO_SOCKET_IFNAME to an interface" in error


def test_an_error_shows_the_bad_variable_and_no_other(start):
    process = start("one", 2, API_TOKEN="hunter2")
    assert error_of(process).startswith("RANK='one' cannot be used")
    assert "hunter2" not in process.stdout + process.stderr


def test_a_device_that_one_rank_lacks_is_named_on_all(jobs):
    source = "import rankwise as rw; rw.init(device='xpu' if rw.rank() else 'cpu')"
    first, second = jobs.run_ranks(source, 2)
    assert re.search(r"LaunchError: rank 1 \(.*\): device='xpu' was asked for", first.stderr)
    assert "LaunchError: device='xpu' was asked for" in second.stderr


def test_a_device_that_cannot_be_selected_is_named_on_all(jobs):
    source = """
        import rankwise as rw
        from rankwise.rendezvous import devices

        def busy(device):
            raise RuntimeError("the device is busy")

        if rw.rank():
            devices.select = busy
        rw.init()
    """
    first, second = jobs.run_ranks(source, 2)
    assert (first.returncode, second.returncode) == (1, 1)
    assert re.search(r"rank 1 \(.*\) failed in init at train.py:10: RuntimeError: the device is busy", first.stderr)


def test_a_hang_in_making_the_default_group_is_reported(jobs):
    source = """
        import time, rankwise as rw
        import torch.distributed as dist

        if rw.rank():
            dist.init_process_group = lambda *given, **more: time.sleep(600)
        rw.init(stall_warning=1)
    """
    jobs.start_ranks(source, 2)[0].wait_for("in torch.distributed.init_process_group at train.py:7 for rank 1")
